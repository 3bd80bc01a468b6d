"""A compatibility wrapper for FlashMLA's dense and sparse calls."""

from typing import Any

import torch
from torch import Tensor

from softfuse._paged import paged_attention
from softfuse.compat import _conventions
from softfuse.compat._mla import DEEPSEEK_ROW_BYTES, latent_cache


class FlashMLASchedMeta:
    """It holds nothing, since each call plans on the device."""


def get_mla_metadata(*args: Any, **kwargs: Any) -> tuple[FlashMLASchedMeta, None]:
    return FlashMLASchedMeta(), None


def flash_mla_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    block_table: Tensor | None,
    cache_seqlens: Tensor | None,
    head_dim_v: int,
    tile_scheduler_metadata: Any,
    num_splits: Any = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    is_fp8_kvcache: bool = False,
    indices: Tensor | None = None,
    attn_sink: Tensor | None = None,
    extra_k_cache: Tensor | None = None,
    extra_indices_in_kvcache: Tensor | None = None,
    topk_length: Tensor | None = None,
    extra_topk_length: Tensor | None = None,
    out: Tensor | None = None,
    enable_batch_invariant: bool = False,
) -> tuple[Tensor, Tensor]:
    """Returns out `[B, Sq, Hq, Dv]` and lse `[B, Hq, Sq]`. `indices` are slots of the cache."""
    _conventions.refuse_if(
        extra_k_cache=extra_k_cache is not None,
        extra_indices_in_kvcache=extra_indices_in_kvcache is not None,
        extra_topk_length=extra_topk_length is not None,
    )
    if q.dim() != 4:
        _conventions.refuse_shape("q", q, "[B, Sq, Hq, D]")
    if (is_fp8_kvcache or k_cache.itemsize == 1) and k_cache.shape[-1] != DEEPSEEK_ROW_BYTES:
        _conventions.refuse(
            f"an FP8 k_cache with {k_cache.shape[-1]} bytes for a token",
            f"it must have DeepSeek-V3.2's {DEEPSEEK_ROW_BYTES}",
        )
    batch, queries = q.shape[:2]
    if indices is not None:
        if causal:
            raise ValueError("softfuse: causal is given with indices, which alone choose the keys")
        if indices.dim() != 3:
            _conventions.refuse_shape("indices", indices, "[B, Sq, topk]")
        keys = _slots(k_cache, _first_of(indices, topk_length).flatten(0, 1))
    elif block_table is None or cache_seqlens is None or topk_length is not None:
        raise ValueError(
            "softfuse: without indices, block_table and cache_seqlens are needed, and topk_length "
            "has no meaning"
        )
    else:
        offsets = torch.arange(batch + 1, dtype=torch.int32, device=q.device)
        keys = {
            "block_table": block_table,
            "cu_seqlens_q": offsets if queries == 1 else offsets * queries,
            "seqlens_k": cache_seqlens,
        }
    result, lse = _attend(
        q.flatten(0, 1), attn_sink, **latent_cache(k_cache, head_dim_v), **keys,
        causal=causal,
        scale=_conventions.number(softmax_scale),
        batch_invariant=enable_batch_invariant,
        out=None if out is None else out.view(batch * queries, *out.shape[2:]),
    )  # fmt: skip
    lse = lse.unflatten(1, (batch, queries)).transpose(0, 1).contiguous()
    return result.unflatten(0, (batch, queries)) if out is None else out, lse


def flash_mla_sparse_fwd(
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    sm_scale: float,
    d_v: int = 512,
    attn_sink: Tensor | None = None,
    topk_length: Tensor | None = None,
    out: Tensor | None = None,
) -> tuple[Tensor, None, Tensor]:
    """Returns out `[Tq, Hq, Dv]`, None for the largest scores, and lse `[Tq, Hq]`."""
    if indices.dim() != 3 or indices.shape[1] != 1:
        _conventions.refuse_shape("indices", indices, "[Tq, 1, topk]")
    cache = kv[None] if len(kv) else kv[:, None]
    out, lse = _attend(
        q, attn_sink, **latent_cache(cache, d_v),
        **_slots(cache, _first_of(indices, topk_length)[:, 0]),
        causal=False, scale=_conventions.number(sm_scale), out=out,
    )  # fmt: skip
    return out, None, lse.T.contiguous()


def _first_of(indices: Tensor, counts: Tensor | None) -> Tensor:
    if counts is None:
        return indices
    entries = torch.arange(indices.shape[-1], device=indices.device)
    return indices.where(entries < counts[:, None, None], -1)


def _slots(cache: Tensor, indices: Tensor) -> dict[str, Tensor]:
    """The whole cache is then one sequence, whose keys are its slots."""
    pages, page_size = cache.shape[:2]
    numbers = torch.arange(max(pages, 2), device=cache.device)
    return {
        "block_table": numbers[None, :pages],
        "cu_seqlens_q": numbers[:2] * len(indices),
        "seqlens_k": numbers.new_full((1,), pages * page_size),
        "key_indices": indices,
    }


def _attend(q: Tensor, sinks: Tensor | None, **arguments: Any) -> tuple[Tensor, Tensor]:
    """There a sink is no part of the lse, and a row without keys has an lse of +inf."""
    out, lse = paged_attention(q, **arguments, return_lse=True)
    lse = lse.nan_to_num(nan=torch.nan, posinf=torch.inf, neginf=torch.inf)
    if sinks is not None:
        # A row without keys is 0, and stays so beside an infinite sink.
        out.mul_((lse.T - sinks).sigmoid().nan_to_num()[..., None])
    return out, lse
