"""The loss, forward plus backward and eager, beside PyTorch, Cut Cross-Entropy and Liger."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

import softfuse
from bench.harness import report
from bench.harness.case import OURS
from bench.harness.timing import race

Loss = Callable[..., Tensor]

MIB = 1 << 20
TIGHT, FILTERED, COMPILED = f"{OURS}, 256 MiB", f"{OURS}, filtered", "torch.compile"
LARGEST_ERROR = 0.004
# As in training, so that no gradient of a mean underflows in float16.
LOSS_SCALE = {torch.float16: 4096.0}
REFERENCE_TOKENS = 2048


@dataclass(frozen=True)
class Result:
    name: str
    microseconds: dict[str, float]
    scratch_bytes: dict[str, int]
    errors: dict[str, float]


def make_inputs(shape: dict[str, Any]) -> tuple[Tensor, Tensor, Tensor]:
    """Targets follow a Zipf law. Peaked inputs also predict them, as a trained model's do."""
    tokens, vocab_size, dim = shape["tokens"], shape["vocab"], shape["dim"]
    with torch.device(shape.get("device", "cuda")):
        prior = (torch.randperm(vocab_size) + 1.0) ** -1.2
        targets = torch.multinomial(prior, tokens, replacement=True)
        hidden, weight = torch.randn(tokens, dim), torch.randn(vocab_size, dim) / dim**0.5
        if shape.get("peaked"):
            hidden = 2 * hidden + 8 * weight[targets]
            hidden[:, 0], weight[:, 0] = 4, (prior.log() - prior.log().mean()) / 4
        targets[torch.rand(tokens) < shape.get("ignored", 0)] = -100
    dtype = getattr(torch, shape.get("dtype", "bfloat16"))
    return hidden.to(dtype), weight.to(dtype), targets


def _plain(hidden: Tensor, weight: Tensor, targets: Tensor, softcap: float | None) -> Tensor:
    logits = hidden @ weight.T
    if softcap is not None:
        logits = softcap * torch.tanh(logits / softcap)
    return torch.nn.functional.cross_entropy(logits.float(), targets)


def _peers(softcap: float | None, may_filter: bool) -> dict[str, Loss]:
    peers: dict[str, Loss] = {}
    if find_spec("cut_cross_entropy"):
        apple = partial(import_module("cut_cross_entropy").linear_cross_entropy, softcap=softcap)
        if may_filter:
            peers["Apple, filtered"] = apple
        peers["Apple, exact"] = partial(apple, impl="cce_exact")
    if find_spec("liger_kernel"):
        liger = import_module("liger_kernel.transformers.functional")
        peers["Liger"] = partial(liger.liger_fused_linear_cross_entropy, softcap=softcap)
    return peers


class Measured(ABC):
    """Contenders that turn a head's inputs into a scalar."""

    name: str
    inputs: Sequence[Tensor]
    wanted: list[int]  # The inputs whose gradients are computed
    scale: float
    contenders: dict[str, Loss]

    @abstractmethod
    def in_float32(self) -> list[Tensor]:
        """What `step` should give."""

    def step(self, function: Loss, *inputs: Tensor) -> Sequence[Tensor]:
        """The wanted gradients, or the loss if there are none."""
        leaves = [t.detach().requires_grad_(i in self.wanted) for i, t in enumerate(inputs)]
        loss = function(*leaves)
        if not self.wanted:
            return [loss]
        return torch.autograd.grad(self.scale * loss, [leaves[index] for index in self.wanted])

    def measure(self, rounds: int) -> Result:
        exact = self.in_float32()
        calls = {name: partial(self.step, f, *self.inputs) for name, f in self.contenders.items()}
        scratch, errors = {}, {}
        for name, call in calls.items():
            call()
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
            before = torch.cuda.memory_allocated()
            results = call()
            scratch[name] = (
                torch.cuda.max_memory_allocated() - before - sum(r.nbytes for r in results)
            )
            errors[name] = max(
                float((result - truth).norm() / truth.norm())
                for result, truth in zip(results, exact, strict=True)
            )
            del results
        if not all(errors.get(name, 0) <= LARGEST_ERROR for name in (OURS, TIGHT)):
            raise RuntimeError(f"wrong result on {self.name}: relative errors {errors}")
        times = race({name: [call] for name, call in calls.items()}, rounds, is_eager=True)
        return Result(self.name, times, scratch, errors)


class Case(Measured):
    def __init__(self, shape: dict[str, Any]) -> None:
        self.name = shape["name"]
        self.inputs = make_inputs(shape)
        self.wanted = [
            index
            for index, name in enumerate(("hidden", "weight"))
            if name not in shape.get("frozen", ())
        ]
        self.options = {
            key: shape[key] for key in ("softcap", "label_smoothing", "z_loss") if key in shape
        }
        self.scale = LOSS_SCALE.get(self.inputs[0].dtype, 1)
        ours = partial(softfuse.linear_cross_entropy, **self.options, backend=shape.get("backend"))
        self.contenders = {OURS: ours}
        if shape.get("peers") == "all":
            self.contenders[TIGHT] = partial(ours, max_scratch_bytes=256 * MIB)
            self.contenders[FILTERED] = partial(ours, filter_eps="auto")
        plain = partial(_plain, softcap=shape.get("softcap"))
        if shape.get("peers") in ("all", "torch"):
            self.contenders["torch"] = plain
        if shape.get("peers") in ("all", "exact", "compiled"):
            # Past its limit on recompiling, PyTorch would run it eagerly.
            torch.compiler.reset()
            self.contenders[COMPILED] = torch.compile(plain, dynamic=False)
        if shape.get("peers") in ("all", "exact"):
            self.contenders |= _peers(shape.get("softcap"), shape["peers"] == "all")

    def in_float32(self) -> list[Tensor]:
        hidden, weight, targets = self.inputs
        reference = partial(
            softfuse.reference.linear_cross_entropy,
            **self.options,
            divisor=(targets >= 0).sum(),
            compute_dtype=torch.float32,
        )
        weight = weight.float()
        exact: list[Tensor] = []
        for part in zip(*(t.split(REFERENCE_TOKENS) for t in (hidden, targets)), strict=True):
            results = self.step(reference, part[0].float(), weight, part[1])
            exact = [
                torch.cat([total, result]) if index == 0 else total + result
                for index, total, result in zip(self.wanted or [1], exact, results, strict=False)
            ] or [*results]
        return exact


def table(results: Sequence[Result]) -> str:
    """Each cell is milliseconds / MiB of scratch / the larger relative error of the gradients."""

    def cell(result: Result, name: str) -> str:
        if name not in result.microseconds:
            return ""
        milliseconds, mib = result.microseconds[name] / 1e3, result.scratch_bytes[name] / MIB
        return f"{milliseconds:.1f} / {mib:,.0f} / {result.errors[name]:.2g}"

    names = list(dict.fromkeys(name for result in results for name in result.microseconds))
    rows = [[result.name, *(cell(result, name) for name in names)] for result in results]
    lines = report.markdown(["Shape", *names], rows)
    for who, peer, suffix in (
        (OURS, COMPILED, ""),
        (TIGHT, "Apple, exact", ""),
        (FILTERED, COMPILED, "peaked"),
    ):
        raced = [r.microseconds for r in results if r.name.endswith(suffix)]
        if ratios := [times[peer] / times[who] for times in raced if peer in times]:
            lines.append(report.speed_line(f"{who} over {peer}", ratios))
    has_other_peers = sum(not name.startswith(OURS) for name in names) > 1
    if has_other_peers and FILTERED not in names:
        speeds = (report.speed_over_best_peer(result.microseconds) for result in results)
        lines.append(report.speed_line(f"{OURS} over the best peer", [*filter(None, speeds)]))
    return "\n".join(lines)
