"""Attention under masks, in either pass, beside FlexAttention and cuDNN."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import softfuse
from bench.harness.case import OURS, Case, Cycle
from bench.ops.attention import backward
from bench.ops.attention.dense import count_work, make_inputs, sample, sdpa

Keep = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]


def _spans(*edges: Tensor) -> dict[str, Any]:
    return {"key_spans": torch.stack(edges, -1).view(1, len(edges[0]), -1, 2).int()}


def pattern(shape: dict[str, Any]) -> tuple[Keep, dict[str, Any]]:
    """The mask as FlexAttention takes it, and as we do."""
    length, device = shape["seq"], shape.get("device", "cuda")
    end = torch.arange(1, length + 1, device=device)
    zero = torch.zeros_like(end)
    if shape["kind"] == "documents":
        lengths = torch.tensor(shape["lengths"], device=device)
        start = (lengths.cumsum(0) - lengths).repeat_interleave(lengths)
        return lambda b, h, i, j: (start[i] <= j) & (j <= i), _spans(start, end)
    if shape["kind"] == "prefix":
        prefix = shape["prefix"]
        return lambda b, h, i, j: (j <= i) | (j < prefix), _spans(zero, end.clamp(min=prefix))
    if shape["kind"] == "window":
        window, first = shape["window"], shape["first"]
        return (
            lambda b, h, i, j: (j <= i) & ((i - j < window) | (j < first)),
            _spans(end - window, end, zero, end.clamp(max=first)),
        )
    if shape["kind"] == "neighbourhood":
        side, reach = shape["side"], shape["reach"]

        def is_near(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
            rows, columns = (i // side - j // side).abs(), (i % side - j % side).abs()
            return torch.maximum(rows, columns).le(reach)

        return is_near, {
            "mask": softfuse.Mask.from_function(is_near, None, None, length, length, device=device)
        }
    size = shape["block"]
    blocks = -(-length // size)
    grid = torch.rand(blocks, blocks, device=device) < shape["density"]
    # Peers give NaN for a row without keys.
    grid.diagonal().logical_or_(~grid.any(dim=1))
    mask = softfuse.Mask.from_blocks(grid, (size, size), length, length)
    return lambda b, h, i, j: grid[i // size, j // size], {"mask": mask}


def _flex(keep: Keep, q: Tensor, k: Tensor, v: Tensor) -> Cycle:
    torch.compiler.reset()
    block_mask = create_block_mask(keep, None, None, q.shape[1], k.shape[1], device=q.device)
    attend: Any = partial(torch.compile(flex_attention), block_mask=block_mask, enable_gqa=True)
    return [lambda: attend(*(t.transpose(1, 2) for t in (q, k, v))).transpose(1, 2)]


def build(shape: dict[str, Any], is_backward: bool = False) -> Case:
    q, k, v = (t.requires_grad_(is_backward) for t in make_inputs({"batch": 1} | shape))
    keep, options = pattern(shape)
    index = torch.arange(shape["seq"], device=q.device)
    kept = keep(index[0], index[0], index[:, None], index)
    forwards: dict[str, Cycle] = {
        OURS: [partial(softfuse.attention, q, k, v, **options, backend=shape["backend"])],
        "FlexAttention": _flex(keep, q, k, v),
        # PyTorch gives cuDNN a mask only as a bias.
        "cuDNN": [partial(sdpa, SDPBackend.CUDNN_ATTENTION, q, k, v, False, attn_mask=kept)],
    }
    flop, bytes_moved = count_work(q, k, v, causal=False)
    work = flop * float(kept.count_nonzero()) / kept.numel(), bytes_moved
    reference = partial(softfuse.reference.attention, bias=sample(kept[None]))
    if is_backward:
        return backward.case_of(shape, (q, k, v), forwards, reference, work)
    exact = reference(sample(q), k, v)
    return Case(shape, *work, forwards, sample, exact, exact)
