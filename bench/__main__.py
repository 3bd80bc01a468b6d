"""Checks and times softfuse beside each installed peer."""

import argparse
import json
from collections.abc import Callable
from dataclasses import asdict
from fnmatch import fnmatch
from functools import partial
from pathlib import Path
from typing import Any

import torch

from bench import compat, random_sweep, sweep
from bench.arch import busy, cpu, second_stream
from bench.harness import report
from bench.harness.timing import added_microseconds, host_microseconds
from bench.integrations import batching, model
from bench.ops.attention import backward, dense, eight_bit, masks, options, wide
from bench.ops.kv_cache import paged
from bench.ops.vocab import loss, post

# What builds each suite's cases, and what reports their results.
SUITES: dict[str, tuple[Callable[..., Any], Callable[..., str]]] = {
    "dense": (dense.build, report.table),
    "dense-options": (dense.build, report.table),
    "backward": (backward.build, report.table),
    "backward-others": (backward.build, report.table),
    "masks": (masks.build, report.table),
    "masks-others": (masks.build, report.table),
    "masks-backward": (partial(masks.build, is_backward=True), report.table),
    "masks-others-backward": (partial(masks.build, is_backward=True), report.table),
    "options": (options.build, report.table),
    "options-backward": (partial(options.build, is_backward=True), report.table),
    "padding": (options.build, report.table),
    "padding-backward": (partial(options.build, is_backward=True), report.table),
    "fp8": (eight_bit.build, report.table),
    "fp8-others": (eight_bit.build, report.table),
    "fp8-paged": (paged.build, report.table),
    "token-scales": (paged.build, report.table),
    "paged": (paged.build, report.table),
    "wide": (wide.build, report.table),
    "wide-others": (wide.build, report.table),
    "paged-wide": (paged.build, report.table),
    "paged-limited": (paged.build, report.table),
    "mla": (paged.build, report.table),
    "sweep-dense": (dense.build, report.table),
    "sweep-backward": (backward.build, report.table),
    "sweep-paged": (paged.build, report.table),
    "random-dense": (dense.build, report.worst_first(report.table)),
    "random-backward": (backward.build, report.worst_first(report.table)),
    "random-paged": (paged.build, report.worst_first(report.table)),
    "random-masks": (masks.build, report.worst_first(report.table)),
    "random-masks-backward": (
        partial(masks.build, is_backward=True),
        report.worst_first(report.table),
    ),
    "random-loss": (loss.Case, report.worst_first(loss.table)),
    "loss": (loss.Case, loss.table),
    "loss-others": (loss.Case, loss.table),
    "loss-sizes": (loss.Case, loss.table),
    "post": (post.Case, loss.table),
    "busy": (busy.Case, busy.table),
    "second-stream": (second_stream.Case, second_stream.table),
    "model": (model.Case, model.table),
    "generate": (batching.Case, batching.table),
    "cpu": (cpu.Case, cpu.table),
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument("patterns", nargs="*", default=["*"], help="as in 'dense/causal-*' or host")
    parser.add_argument("--rounds", type=int, default=9, help="bursts for each contender")
    parser.add_argument(
        "--backend", choices=["sm90", "sm80", "cdna"], help="forces the operators' own"
    )
    parser.add_argument("--seed", type=int, default=0, help="of the shapes of 'random-*'")
    parser.add_argument("--shapes", type=int, default=40, help="in each suite of 'random-*'")
    parser.add_argument("--json", type=Path, default=Path("results/bench.json"))
    arguments = parser.parse_args()

    def is_chosen(name: str) -> bool:
        return any(fnmatch(name, pattern) for pattern in arguments.patterns)

    workloads = json.loads(Path(__file__).with_name("workloads.json").read_text())
    workloads["backward"] = workloads["dense"]
    for family in random_sweep.FAMILIES:
        workloads[f"random-{family}"] = random_sweep.draw(family, arguments.seed, arguments.shapes)
    workloads["random-backward"] = workloads["random-dense"]
    for suite in ("masks", "masks-others", "random-masks", "options", "padding"):
        workloads[f"{suite}-backward"] = workloads[suite]
    workloads["sweep-dense"] = workloads["sweep-backward"] = sweep.dense()
    workloads["sweep-paged"] = sweep.paged()
    workloads["busy"] = busy.shapes(workloads)
    chosen = {
        suite: matches
        for suite, shapes in workloads.items()
        if (matches := [shape for shape in shapes if is_chosen(f"{suite}/{shape['name']}")])
    }
    if not chosen and not is_chosen("host"):
        parser.error(f"no shape matches; the suites are {', '.join(workloads)} and host")
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")
    if arguments.backend and (is_chosen("host") or chosen.keys() & {"model", "generate", "cpu"}):
        parser.error("--backend does not apply to whole models, 'cpu/*' or host; name other shapes")
    needs_gpu = is_chosen("host") or [*chosen] != ["cpu"]
    if needs_gpu and not torch.cuda.is_available():
        parser.error("every suite but 'cpu/*' needs a GPU")

    torch.manual_seed(0)
    if needs_gpu:
        # A backward pass runs on its forward pass's stream, and the default one cannot be captured.
        torch.cuda.set_stream(torch.cuda.Stream())
    record: dict[str, Any] = {
        "device": torch.cuda.get_device_name() if needs_gpu else "CPU",
        "threads": torch.get_num_threads(),
        "torch": torch.__version__,
        "backend": arguments.backend or "automatic",
        "seed": arguments.seed,
        "cudnn": torch.backends.cudnn.version(),
    }
    print(", ".join(f"{key} {value}" for key, value in record.items()))
    for suite, shapes in chosen.items():
        build, table = SUITES[suite]
        results = [
            build(shape | {"backend": arguments.backend}).measure(arguments.rounds)
            for shape in shapes
        ]
        record[suite] = [asdict(result) for result in results]
        print(f"\n## {suite}\n\n{table(results)}", flush=True)
    if is_chosen("host"):
        calls = dense.small_calls() | backward.small_calls() | paged.small_calls()
        record["host"] = {name: host_microseconds(calls[name], arguments.rounds) for name in calls}
        for name, pair in compat.small_calls().items():
            record["host"][f"added by compat: {name}"] = added_microseconds(*pair, arguments.rounds)
        print(
            "\n## host\n", *(f"{name}: {us:.1f}" for name, us in record["host"].items()), sep="\n"
        )

    arguments.json.parent.mkdir(parents=True, exist_ok=True)
    arguments.json.write_text(json.dumps(record, indent=1))


if __name__ == "__main__":
    main()
