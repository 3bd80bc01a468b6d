"""FlashAttention-2's `flash_attn_with_kvcache`."""

from typing import Any

import torch
from torch import Tensor

from softfuse import _no_gradient
from softfuse._autograd import without_gradient
from softfuse._library import Arguments
from softfuse._paged import paged_attention, write_kv_cache
from softfuse.compat import _left_padding, _rotary
from softfuse.compat._conventions import Window, number, positive_or_none, refuse_shape, sides
from softfuse.compat._descales import Descales, widened

_append = without_gradient("append_and_attend")


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
    *,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
) -> Any:
    """`cache_seqlens` counts the tokens before k and v, which are written behind them in place.

    It counts the left padding too, and so do the rotary positions. Asking for a gradient raises.
    """
    inputs = q, k_cache, v_cache, k, v, rotary_cos, rotary_sin, alibi_slopes
    is_guarded = _no_gradient.is_expected(*inputs)
    if is_guarded:
        q, k_cache, v_cache, k, v, rotary_cos, rotary_sin, alibi_slopes = map(_detached, inputs)
    shape = q.shape
    if len(shape) != 4:
        refuse_shape("q", q, "[B, S, H, D]")
    for name, new in (("k", k), ("v", v)):
        if new is not None and (len(own := new.shape) != 4 or own[0] != shape[0]):
            refuse_shape(name, new, f"[B, S, Hkv, D], with q's B = {shape[0]}")
    if cache_batch_idx is not None and cache_batch_idx.shape != (shape[0],):
        refuse_shape("cache_batch_idx", cache_batch_idx, f"[B] = [{shape[0]}]")
    if block_table is not None and (cache_batch_idx is not None or cache_leftpad is not None):
        other = "cache_leftpad" if cache_batch_idx is None else "cache_batch_idx"
        raise ValueError(f"softfuse: block_table and {other} are both given; give one")
    if cache_seqlens is None:
        if k is not None:
            raise ValueError("softfuse: k is given without cache_seqlens, which says where it goes")
        cache_seqlens = _capacity(k_cache, block_table)
    descales = None
    if q.itemsize == 1 or (k_cache.itemsize == 1 and not k_descale is v_descale is None):
        descales = Descales(q, k_cache, (q_descale, k_descale, v_descale))
        q = descales.queries()
        k, v = None if k is None else widened("k", k), None if v is None else widened("v", v)
    left, right = sides(window_size)
    options = {
        "causal": causal,
        "scale": number(softmax_scale),
        "window_left": left,
        "window_right": right,
        "softcap": positive_or_none(softcap),
        "alibi_slopes": alibi_slopes,
        "num_splits": num_splits or None,
    }

    if rotary_cos is not None or rotary_sin is not None:
        if rotary_cos is None or rotary_sin is None or k is None:
            raise ValueError("softfuse: rotary_cos and rotary_sin need each other, and k and v")
        capacity = _capacity(k_cache, block_table)
        _rotary.check_tables(rotary_cos, rotary_sin, q, k, capacity)
        # FlashAttention does not count a side that spans the whole cache as a window.
        queries_advance = causal or 0 <= left < capacity or 0 <= right < capacity
        q, k = _rotary.rotate_step(
            q, k, rotary_cos, rotary_sin, _per_sequence("cache_seqlens", cache_seqlens, q),
            queries_advance, rotary_interleaved,
        )  # fmt: skip

    # An unpaged cache is a paged one with a page for each sequence.
    pages = cache_batch_idx if block_table is None else block_table
    if cache_leftpad is None and not torch.compiler.is_compiling():
        out, lse = _append_and_attend(
            q, k_cache, v_cache, k, v, pages, cache_seqlens, options, return_softmax_lse
        )
    else:
        out, lse = _step_by_step(
            q, k_cache, v_cache, k, v, pages, cache_seqlens, cache_leftpad, options,
            return_softmax_lse,
        )  # fmt: skip
    if descales is not None:
        out = descales.result(out)
    if is_guarded:
        out, lse = _no_gradient.guard_both(out, lse, "flash_attn_with_kvcache", *inputs)
    if return_softmax_lse:
        return out, lse.view(shape[2], shape[0], shape[1]).transpose(0, 1).contiguous()
    return out


def _detached(tensor: Any) -> Any:
    """Only if need be: the compiler copies a cache that is written through a detached view."""
    return tensor.detach() if tensor is not None and tensor.requires_grad else tensor


def _capacity(cache: Tensor, block_table: Tensor | None) -> int:
    """How many tokens a sequence can have."""
    if cache.dim() != 4:
        refuse_shape("k_cache", cache, "[pages, page_size, Hkv, D]")
    return cache.shape[1] * (1 if block_table is None else block_table.shape[-1])


def _check_index_type(name: str, indices: Tensor, q: Tensor) -> None:
    if indices.dtype not in (torch.int32, torch.int64) or indices.device != q.device:
        raise ValueError(
            f"softfuse: {name} is {indices.dtype} on {indices.device}; it must be int32 or int64 "
            f"and on q's device, {q.device}"
        )


def _per_sequence(name: str, values: int | Tensor, q: Tensor) -> Tensor:
    if not isinstance(values, Tensor):
        return torch.full(q.shape[:1], values, dtype=torch.int64, device=q.device)
    if values.shape != q.shape[:1]:
        refuse_shape(name, values, f"[B] = [{q.shape[0]}]")
    _check_index_type(name, values, q)
    return values.long()


def _append_and_attend(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None,
    v: Tensor | None,
    pages: Tensor | None,
    cached: int | Tensor,
    options: Arguments,
    return_lse: bool,
) -> tuple[Tensor, Tensor]:
    """One operator, which checks everything before it writes."""
    batch = q.shape[0]
    is_each = isinstance(cached, Tensor)
    arguments = {
        "q": q.flatten(0, 1),
        "k_cache": k_cache,
        "v_cache": v_cache,
        "sequences": batch,
        "block_table": pages,
        "cache_seqlens": cached if is_each else None,
        "cache_seqlen": 0 if is_each else cached,
        "k": None if k is None else k.flatten(0, 1),
        "v": None if v is None else v.flatten(0, 1),
        "return_lse": return_lse,
        **options,
    }
    out, lse = _append.call(arguments)
    if k is not None:
        torch.autograd.graph.increment_version((k_cache, v_cache))
    return out if batch else out.view(*q.shape[:3], out.shape[3]), lse


def _step_by_step(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None,
    v: Tensor | None,
    pages: Tensor | None,
    cached: int | Tensor,
    leftpad: Tensor | None,
    options: Arguments,
    return_lse: bool,
) -> tuple[Tensor, Any]:
    """For left padding, and for the compiler, which cannot write both caches in one operator."""
    batch, queries = q.shape[:2]
    if (k is None) != (v is None):
        raise ValueError("softfuse: only one of k and v is given; new tokens need both")
    _check_cache(k_cache, v_cache, batch if pages is None else min(batch, 1))
    if pages is None:
        pages = torch.arange(batch, device=q.device)
    _check_index_type("cache_batch_idx" if pages.dim() == 1 else "block_table", pages, q)
    table = pages[:, None] if pages.dim() == 1 else pages
    cached = _per_sequence("cache_seqlens", cached, q)
    # A length that is wrong stays wrong, so that attention reports it.
    ends = cached if k is None else (cached + k.shape[1]).where(cached >= 0, cached)

    if leftpad is not None:
        leftpad = _per_sequence("cache_leftpad", leftpad, q)
        _left_padding.check_values(pages, leftpad, cached, k_cache)
        leftpad = leftpad.where(leftpad <= cached, -1)
    if k is not None and v is not None:
        if torch.compiler.is_compiling():
            slots = _slots(k_cache, table, cached, k.shape[1])
            write_kv_cache(k.flatten(0, 1), v.flatten(0, 1), k_cache, v_cache, slots)
        else:
            _append_and_attend(q[:, :0], k_cache, v_cache, k, v, pages, cached, options, False)

    lse: Tensor | None
    if not batch:
        out, lse = q.new_empty(0, q.shape[2], v_cache.shape[3]), q.new_empty(0, dtype=torch.float32)
    elif leftpad is not None:
        out, lse = _left_padding.attend(q, k_cache, v_cache, pages.long(), leftpad, ends, **options)
    else:
        rest = {**options}
        window = rest.pop("window_left"), rest.pop("window_right")
        result = paged_attention(
            q.flatten(0, 1), k_cache, v_cache, table,
            torch.arange(batch + 1, device=q.device) * queries, ends, max_seqlen_q=queries,
            window=window, return_lse=return_lse, **rest,
        )  # fmt: skip
        out, lse = result if return_lse else (result, None)
    return out.view(batch, queries, *out.shape[1:]), lse


def _check_cache(k_cache: Tensor, v_cache: Tensor, min_rows: int) -> None:
    if k_cache.dim() != 4 or k_cache.shape[0] < min_rows or k_cache.shape[1] < 1:
        refuse_shape("k_cache", k_cache, f"[at least {min_rows}, at least 1, Hkv, D]")
    if v_cache.shape[:-1] != k_cache.shape[:-1]:
        refuse_shape("v_cache", v_cache, f"k_cache's, {[*k_cache.shape]}, but for the head dim")


def _slots(cache: Tensor, table: Tensor, cached: Tensor, new_tokens: int) -> Tensor:
    """Where each new token goes, or -1 if its sequence's length or its page is wrong."""
    page_count, page_size = cache.shape[:2]
    fits = ((cached >= 0) & (cached <= table.shape[1] * page_size - new_tokens))[:, None]
    positions = (cached[:, None] + torch.arange(new_tokens, device=cached.device)).where(fits, 0)
    page = table.long().gather(1, positions // page_size)
    is_sound = fits & (page >= 0) & (page < page_count)
    return (page * page_size + positions % page_size).where(is_sound, -1).flatten()
