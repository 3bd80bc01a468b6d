"""Empty results of the right shapes, which the compiler gets from the operators' fake kernels."""

from collections.abc import Sequence
from math import inf
from typing import Any

import torch
from torch import Tensor


def out_type(q: Tensor) -> torch.dtype:
    return torch.bfloat16 if q.dtype == torch.float8_e4m3fn else q.dtype


def empty_out(q: Tensor, v: Tensor) -> Tensor:
    return q.new_empty((*q.shape[:-1], v.shape[-1]), dtype=out_type(q))


def operands(q: Tensor, k: Tensor | None, v: Tensor | None) -> Sequence[Tensor]:
    """q, k and v, which may have come stacked."""
    if k is None:
        return q.unbind(-3)
    return (q, *k.unbind(-3)) if v is None else (q, k, v)


def empty_like(like: Tensor, head_dim: int, heads_first: bool) -> Tensor:
    """As `Call::add_result_like` in src/torch/call.cpp."""
    shape = (*like.shape[:-1], head_dim)
    if not heads_first or like.dim() != 4:
        return like.new_empty(shape, dtype=out_type(like))
    strides = like.stride()
    order = sorted(range(3), key=lambda axis: -strides[axis] if strides[axis] else -inf)
    return torch.empty_permuted(shape, [*order, 3], dtype=out_type(like), device=like.device)


def empty_lse(q: Tensor) -> Tensor:
    return q.new_empty((*q.shape[:-3], q.shape[-2], q.shape[-3]), dtype=torch.float32)


def fake_into(call: Any) -> Tensor:
    """The fake kernel of an operator that writes to `out`, and returns the lse."""
    q: Tensor = call.q
    return empty_lse(q) if call.return_lse else q.new_empty(0, dtype=torch.float32)
