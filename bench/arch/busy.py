"""Each family's largest shapes, alone and while another stream's kernel holds one SM."""

import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

import softfuse
from bench.harness.case import OURS
from bench.harness.report import markdown
from bench.harness.timing import Burst, Call
from bench.ops.attention.dense import make_inputs
from bench.ops.kv_cache.paged import Batch
from bench.ops.vocab import loss

Shape = dict[str, Any]

# A ratio of bursts that take turns needs few, and the suite stays under 25 seconds.
MAX_ROUNDS = 5


def _forward(shape: Shape) -> Sequence[Call]:
    options: Shape = {key: shape.get(key) for key in ("causal", "backend")}
    return [partial(softfuse.attention, *make_inputs(shape), **options)]


def _backward(shape: Shape) -> Sequence[Call]:
    q, k, v = (tensor.requires_grad_() for tensor in make_inputs(shape))
    out = softfuse.attention(q, k, v, causal=shape["causal"], backend=shape.get("backend"))
    return [partial(torch.autograd.grad, out, (q, k, v), torch.randn_like(out), retain_graph=True)]


def _paged(shape: Shape) -> Sequence[Call]:
    return Batch(shape).ours()


def _loss(shape: Shape) -> Sequence[Call]:
    case = loss.Case({key: value for key, value in shape.items() if key != "peers"})
    return [partial(case.step, case.contenders[OURS], *case.inputs)]


# What makes each one's calls, and the suite and the name of its shape.
CASES: dict[str, tuple[Callable[[Shape], Sequence[Call]], str, str]] = {
    "forward-full": (_forward, "dense", "full-d128-4k"),
    "forward-causal": (_forward, "dense", "causal-d128-16k"),
    "forward-wide": (_forward, "wide", "bf16-d512"),
    "backward-full": (_backward, "dense", "full-d128-4k"),
    "backward-causal": (_backward, "dense", "causal-d128-16k"),
    "backward-wide": (_backward, "backward-others", "bf16-d512"),
    "paged-prefill": (_paged, "paged", "prefill-1x8k"),
    "paged-decode": (_paged, "paged", "decode-64x4k"),
    "paged-one-round": (_paged, "paged", "decode-1x128k"),
    "loss": (_loss, "loss", "v256k-d2304-flat"),
}


def shapes(workloads: Mapping[str, Sequence[Shape]]) -> list[Shape]:
    return [
        next(shape for shape in workloads[suite] if shape["name"] == source) | {"name": name}
        for name, (_, suite, source) in CASES.items()
    ]


@dataclass(frozen=True)
class Result:
    name: str
    alone_us: float
    busy_us: float | None  # None if the calls waited for the holder to end


@dataclass(frozen=True)
class Case:
    shape: Shape

    def measure(self, rounds: int) -> Result:
        from bench.harness.holder import Holder  # The other suites need no Triton.

        name = self.shape["name"]
        cycle = CASES[name][0](self.shape)
        for call in cycle:
            call()
        burst, holder = Burst(cycle, is_eager=True), Holder()
        alone, busy = [], []
        for _ in range(min(rounds, MAX_ROUNDS)):
            alone.append(burst.microseconds_per_call())
            held = holder.during(burst.microseconds_per_call)
            if held is None:
                return Result(name, statistics.median(alone), None)
            busy.append(held)
        return Result(name, statistics.median(alone), statistics.median(busy))


def table(results: Sequence[Result]) -> str:
    def row(result: Result) -> list[str]:
        alone, busy = result.alone_us, result.busy_us
        held = [f"{busy:,.0f}", f"{busy / alone - 1:+.1%}"] if busy else ["waited for it", ""]
        return [result.name, CASES[result.name][2], f"{alone:,.0f}", *held]

    heading = ["Call", "Shape", "Alone, us", "One SM held, us", "Slowdown"]
    return "\n".join(markdown(heading, [*map(row, results)]))
