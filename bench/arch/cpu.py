"""The CPU back end, beside PyTorch's own operators on the same threads."""

import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, scaled_dot_product_attention

import softfuse
from bench.harness.case import OURS
from bench.harness.report import markdown
from bench.ops.vocab import objectives

PEER = "PyTorch"
# Each rounds its result once, in its own order.
LARGEST_GAP = {torch.float32: 1e-4, torch.bfloat16: 0.01}
Pair = tuple[Callable[[], Tensor], Callable[[], Tensor]]


@dataclass(frozen=True)
class Result:
    name: str
    microseconds: dict[str, float]


def _sdpa(q: Tensor, k: Tensor, v: Tensor, causal: bool, mask: Tensor | None = None) -> Tensor:
    q, k, v = (t.transpose(1, 2) for t in (q, k, v))
    out = scaled_dot_product_attention(q, k, v, mask, is_causal=causal, enable_gqa=True)
    return out.transpose(1, 2)


def _attention(batch: int, seq: int, heads: int, kv_heads: int, dim: int, causal: bool) -> Pair:
    q, k, v = (torch.randn(batch, seq, count, dim) for count in (heads, kv_heads, kv_heads))
    return partial(softfuse.attention, q, k, v, causal=causal), partial(_sdpa, q, k, v, causal)


def _blocks(seq: int, heads: int, dim: int, block: int, density: float) -> Pair:
    q, k, v = torch.randn(3, 1, seq, heads, dim)
    grid = torch.rand(seq // block, seq // block) < density
    mask = softfuse.Mask.from_blocks(grid, (block, block), seq, seq)
    theirs = partial(_sdpa, q, k, v, False, mask.to_tensor())
    return partial(softfuse.attention, q, k, v, mask=mask), theirs


def _decode(batch: int, seq: int, heads: int, kv_heads: int, dim: int, page: int) -> Pair:
    table = torch.randperm(batch * seq // page).view(batch, -1)
    q = torch.randn(batch, heads, dim, dtype=torch.bfloat16)
    k, v = torch.randn(2, table.numel(), page, kv_heads, dim, dtype=torch.bfloat16)
    indices = table, torch.arange(batch + 1), torch.full((batch,), seq)

    def gathering() -> Tensor:
        keys, values = (
            t.index_select(0, table.flatten()).view(batch, seq, kv_heads, dim) for t in (k, v)
        )
        return _sdpa(q[:, None], keys, values, False)[:, 0]

    return partial(softfuse.paged_attention, q, k, v, *indices), gathering


def _loss(tokens: int, vocab: int, dim: int) -> Pair:
    hidden = torch.randn(tokens, dim, requires_grad=True)
    weight = (torch.randn(vocab, dim) / dim**0.5).requires_grad_()
    targets = torch.randint(vocab, (tokens,))

    def step(loss: Callable[[], Tensor]) -> Tensor:
        return torch.autograd.grad(loss(), (hidden, weight))[0]

    return (
        partial(step, lambda: softfuse.linear_cross_entropy(hidden, weight, targets)),
        partial(step, lambda: cross_entropy(hidden @ weight.T, targets)),
    )


def _post(tokens: int, vocab: int, dim: int, **shape: Any) -> Pair:
    head = [
        tensor.requires_grad_() for tensor in objectives.head(tokens, vocab, dim, torch.float32)
    ]
    constants = objectives.constants(shape, tokens, vocab, torch.float32)

    def step(objective: objectives.Objective) -> Tensor:
        return torch.autograd.grad(objective(*head, *constants), head)[0]

    return partial(step, objectives.ours(shape)), partial(step, objectives.plain(shape))


OPERATORS: dict[str, Callable[..., Pair]] = {
    "attention": _attention,
    "blocks": _blocks,
    "decode": _decode,
    "loss": _loss,
    "post": _post,
}


def _microseconds(call: Callable[[], Tensor]) -> float:
    start = time.perf_counter()
    call()
    return 1e6 * (time.perf_counter() - start)


@dataclass(frozen=True)
class Case:
    shape: dict[str, Any]

    def measure(self, rounds: int) -> Result:
        name = self.shape["name"]
        calls = OPERATORS[name.split("-")[0]](**self.shape["sizes"])
        ours, theirs = (call() for call in calls)
        gap = float((ours - theirs).float().norm() / theirs.float().norm())
        if not gap <= LARGEST_GAP[ours.dtype]:
            raise RuntimeError(f"wrong result on {name}: relative gap {gap:.3g}")
        laps = [[*map(_microseconds, calls)] for _ in range(rounds)]
        medians = map(statistics.median, zip(*laps, strict=True))
        return Result(name, dict(zip((OURS, PEER), medians, strict=True)))


def table(results: Sequence[Result]) -> str:
    rows = [
        [
            result.name,
            *(f"{result.microseconds[who] / 1e3:,.1f}" for who in (OURS, PEER)),
            f"{result.microseconds[PEER] / result.microseconds[OURS]:.2f}x",
        ]
        for result in results
    ]
    return "\n".join(markdown(["Shape", f"{OURS}, ms", f"{PEER}, ms", "Speed"], rows))
