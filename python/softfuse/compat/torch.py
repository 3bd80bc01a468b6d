"""Compatibility wrappers for `scaled_dot_product_attention` and `linear_cross_entropy`."""

from math import lcm
from typing import Any, Literal

import torch
from torch import Tensor

from softfuse._attention import attend
from softfuse._library import Arguments
from softfuse.compat import _conventions, _nested
from softfuse.compat._torch_loss import linear_cross_entropy

__all__ = ["linear_cross_entropy", "scaled_dot_product_attention"]

Alignment = Literal["UPPER_LEFT", "LOWER_RIGHT"] | None


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Tensors are `[..., heads, tokens, D]`, and under `is_causal` query i sees keys up to i."""
    if query.dtype is torch.float64:
        _conventions.refuse("query of type torch.float64")
    options = {"scale": _conventions.number(scale), "dropout_p": dropout_p}
    if query.is_nested or key.is_nested or value.is_nested:
        _check_nested(query, key, value, attn_mask)
        return _attend_nested(query, key, value, is_causal, options, enable_gqa)
    alignment: Alignment = "UPPER_LEFT" if is_causal else None
    # By name, since importing its module loads the compiler.
    if attn_mask is not None and type(attn_mask).__name__ == "CausalBias":
        alignment, attn_mask = _alignment_of(attn_mask, query, key, is_causal), None
    shape, key_shape, value_shape = query.shape, key.shape, value.shape
    if (
        len(shape) == len(key_shape) == len(value_shape) == 4
        and shape[0] == key_shape[0] == value_shape[0]
        and key_shape[1] == value_shape[1]
        and (enable_gqa or shape[1] == key_shape[1])
    ):
        return _attend(query, key, value, attn_mask, alignment, options)
    q, k, v, mask, leading = _with_one_batch_axis(query, key, value, attn_mask, enable_gqa)
    out = _attend(q, k, v, mask, alignment, options)
    out = out.reshape(*leading, *out.shape[-2:])
    # PyTorch's result follows the query's strides only where its fused kernels apply.
    is_fused = len(shape) <= 4 and shape[:-2] == leading and shape[:-3] == key_shape[:-3]
    return out if is_fused else out.contiguous()


def _alignment_of(bias: Any, query: Tensor, key: Tensor, is_causal: bool) -> Alignment:
    if is_causal:
        raise ValueError("softfuse: attn_mask is a CausalBias, and is_causal is set; give one")
    lengths = bias.seq_len_q, bias.seq_len_kv
    if bias.variant.name == "UPPER_LEFT" or lengths[0] == lengths[1]:
        return "UPPER_LEFT"
    if lengths != (query.shape[-2], key.shape[-2]):
        raise ValueError(
            f"softfuse: attn_mask is a CausalBias for lengths {lengths}; query and key have "
            f"{query.shape[-2]} and {key.shape[-2]}"
        )
    return "LOWER_RIGHT"


def _check_nested(q: Any, k: Any, v: Any, mask: Tensor | None) -> None:
    if mask is not None:
        raise ValueError("softfuse: attn_mask is given; as in PyTorch, nested tensors take none")
    for name, tensor in (("query", q), ("key", k), ("value", v)):
        if not (
            tensor.is_nested
            and (tensor.layout, tensor.dim(), tensor.size(0)) == (q.layout, q.dim(), q.size(0))
            and (q.layout != torch.jagged or tensor._ragged_idx == q._ragged_idx)
        ):
            raise ValueError(
                f"softfuse: {name} is unlike the others; if one is nested all must be, with the "
                "same layout, rank, batch size and ragged axis"
            )


def _attend_nested(
    q: Any, k: Any, v: Any, is_causal: bool, options: Arguments, enable_gqa: bool
) -> Tensor:
    is_jagged, rank = q.layout == torch.jagged, q.dim()
    if is_jagged and rank > 3 and q._ragged_idx == 1:
        # The ragged axis is then one more batch axis.
        queries, keys, values = (_nested.values_of(tensor) for tensor in (q, k, v))
        out = scaled_dot_product_attention(
            queries, keys, values, is_causal=is_causal, enable_gqa=enable_gqa, **options
        )
        return _nested.with_values(q, out)
    if rank not in (3, 4) or (is_jagged and q._ragged_idx != rank - 2):
        raise ValueError("softfuse: a nested query must be [B, heads, ragged, D] or [B, ragged, D]")
    if rank == 4 and not enable_gqa and k.size(1) not in (1, q.size(1)):
        raise ValueError(
            f"softfuse: query has {q.size(1)} heads, and key {k.size(1)}; they must match, or "
            "enable_gqa must be set"
        )
    if is_jagged:
        return _nested.with_values(q, _nested.attend_jagged(q, k, v, is_causal, options))
    return _nested.attend_strided(q, k, v, is_causal, options)


def _attend(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: Alignment, options: Arguments
) -> Tensor:
    right = -1 if causal is None else 0
    if causal == "UPPER_LEFT":
        queries, keys = q.shape[2], k.shape[2]
        if keys > queries:
            k, v = k[:, :, :queries], v[:, :, :queries]
            if mask is not None:
                mask = mask.expand(*mask.shape[:-1], keys)[..., :queries]
        right = max(queries - keys, 0)
    out: Tensor = attend(q, k, v, window=(-1, right), bias=mask, heads_first=True, **options)
    return out


def _with_one_batch_axis(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, enable_gqa: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor | None, torch.Size]:
    """Broadcasts the leading axes, as PyTorch does. Also returns the output's leading shape."""
    for name, tensor in (("query", q), ("key", k), ("value", v)):
        if tensor.dim() < 2:
            raise ValueError(f"softfuse: {name} has shape {[*tensor.shape]}; it needs two axes")
    rank = max(q.dim(), k.dim(), v.dim())
    q, k, v = (t[(None,) * (max(rank, 3) - t.dim())] for t in (q, k, v))
    if enable_gqa and 1 < k.shape[-3] != v.shape[-3] > 1:
        shared = lcm(k.shape[-3], v.shape[-3])
        k, v = (t.repeat_interleave(shared // t.shape[-3], -3) for t in (k, v))
    try:
        batch = torch.broadcast_shapes(q.shape[:-3], k.shape[:-3], v.shape[:-3])
        (kv_heads,) = torch.broadcast_shapes(k.shape[-3], v.shape[-3])
        (heads,) = torch.broadcast_shapes(q.shape[-3], 1 if enable_gqa else kv_heads)
    except RuntimeError:
        raise ValueError(
            f"softfuse: query, key and value have shapes {[*q.shape]}, {[*k.shape]} and "
            f"{[*v.shape]}; their leading axes must broadcast, or enable_gqa must be set"
        ) from None

    def flat(tensor: Tensor, own_heads: int) -> Tensor:
        tail = (own_heads, *tensor.shape[-2:])
        return tensor.expand(*batch, *tail).reshape(batch.numel(), *tail)

    if mask is not None and mask.dim() > 3:
        mask = flat(mask, mask.shape[-3])
    leading = torch.Size((*batch, heads)[: rank - 2])
    return flat(q, heads), flat(k, kv_heads), flat(v, kv_heads), mask, leading
