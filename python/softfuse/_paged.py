"""Attention over a paged KV cache, and the writing of that cache."""

from typing import Any

import torch
from torch import Tensor

from softfuse import _arguments, _no_gradient, _results
from softfuse._arguments import BACKENDS, HALF_TYPES, Backend
from softfuse._autograd import has_no_gradient
from softfuse._library import call, ops

Scale = float | Tensor | None


def _tensor_or_number(scale: Scale) -> tuple[Tensor | None, float | None]:
    return (scale, None) if isinstance(scale, Tensor) else (None, scale)


def _autocast(tensor: Tensor, cache: Tensor, out: Tensor | None = None) -> Tensor:
    """Autocast's type counts last, since a cache is never cast and nothing is rounded twice."""
    dtype = _arguments.autocast_type(tensor)
    if dtype is None:
        return tensor
    for decider in (tensor, out, cache):
        dtype = _arguments.type_of(decider, HALF_TYPES) or dtype
    return _arguments.autocast(tensor, dtype)


def paged_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    block_table: Tensor,
    cu_seqlens_q: Tensor,
    seqlens_k: Tensor,
    *,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    causal: bool = True,
    scale: float | None = None,
    window: tuple[int, int] | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    qq_bias: Tensor | None = None,
    k_scale: Scale = None,
    v_scale: Scale = None,
    out_scale: Scale = None,
    num_splits: int | None = None,
    batch_invariant: bool = False,
    return_lse: bool = False,
    out: Tensor | None = None,
    backend: Backend | None = None,
) -> Any:
    """Attention for any mix of decodes, drafts and prefill chunks. Asking for a gradient raises.

    Options that are not listed here mean what they do in `softfuse.attention`.

    Args:
        q: `[Tq, Hq, D]`, bfloat16 or float16.
        k_cache: `[pages, page_size, Hkv, D]`, of q's type or FP8. It is read in place.
        v_cache: Like k_cache, with its own head size Dv.
        block_table: `[B, max_pages]`: each sequence's pages, in order.
        cu_seqlens_q: `[B + 1]` offsets into q.
        seqlens_k: `[B]`. It counts the new tokens, which must already be in the cache.
        qq_bias: A float matrix. Element `[i, j]` is added to the score of a sequence's query i for
            the key of its query j; -inf drops that key, as a tree of drafts needs.
        k_scale, v_scale, out_scale: For FP8 tensors: real = stored * scale. A number, or float32
            `[1]` or `[Hkv]`.
        num_splits: How many ways to split each sequence's keys. By default the device decides.
        batch_invariant: A sequence's bits do not depend on the rest of the batch.
        out: Where to write the result. It may be FP8.

    Returns:
        out `[Tq, Hq, Dv]`; or `(out, lse)`, with lse `[Hq, Tq]`.
    """
    _arguments.check_numbers(
        scale=scale, softcap=softcap, max_seqlen_q=max_seqlen_q, max_seqlen_k=max_seqlen_k
    )
    left, right = (-1, -1) if window is None else _arguments.window_sides(window)
    arguments = (
        _autocast(q, k_cache, out), k_cache, v_cache, block_table, cu_seqlens_q, seqlens_k,
        max_seqlen_q, max_seqlen_k, causal, scale, left, right, softcap, alibi_slopes, sinks,
        qq_bias, *_tensor_or_number(k_scale), *_tensor_or_number(v_scale),
        *_tensor_or_number(out_scale), num_splits, batch_invariant,
        None if backend is None else _arguments.choice("backend", backend, BACKENDS),
        return_lse,
    )  # fmt: skip
    inputs = q, k_cache, v_cache, alibi_slopes, sinks, qq_bias
    if out is None:
        out, lse = call(ops.paged_attention, *arguments)
        if _no_gradient.is_expected(*inputs):
            out, lse = _no_gradient.guard_both(out, lse, "paged_attention", *inputs)
    elif _no_gradient.is_expected(*inputs, out):
        result = torch.empty_like(out)
        lse = call(ops.paged_attention_into, *arguments, result)
        result, lse = _no_gradient.guard_both(result, lse, "paged_attention", *inputs)
        out.copy_(result)
    else:
        lse = call(ops.paged_attention_into, *arguments, out)
        _arguments.mark_written(out)
    return (out, lse) if return_lse else out


def paged_attention_by_offsets(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    *indices: Tensor,
    causal: bool,
    scale: float | None,
    window: tuple[int, int] | None,
    softcap: float | None,
    alibi_slopes: Tensor | None,
    return_lse: bool,
) -> Any:
    """With `cu_seqlens_k` in the place of `seqlens_k`. Its differences would cost a launch."""
    out, lse = call(
        ops.paged_attention_by_offsets, _autocast(q, k_cache), k_cache, v_cache, *indices,
        None, None, causal, scale, *_arguments.window_sides(window or (-1, -1)), softcap,
        alibi_slopes, *[None] * 9, False, None, return_lse,
    )  # fmt: skip
    inputs = q, k_cache, v_cache, alibi_slopes
    if _no_gradient.is_expected(*inputs):
        out, lse = _no_gradient.guard_both(out, lse, "attention with a block_table", *inputs)
    return (out, lse) if return_lse else out


def write_kv_cache(
    k: Tensor,
    v: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    slots: Tensor,
    *,
    k_scale: Scale = None,
    v_scale: Scale = None,
) -> None:
    """Puts token t of k and v, `[T, Hkv, D or Dv]`, at page `slots[t] // page_size` of the caches.

    A negative slot skips its token. For an FP8 cache, values are divided by the scale and saturate.
    """
    k, v = _autocast(k, k_cache), _autocast(v, v_cache)
    scales = *_tensor_or_number(k_scale), *_tensor_or_number(v_scale)
    if torch.compiler.is_compiling():
        from softfuse import _compiled_write

        with torch.no_grad():
            _compiled_write.write(k, v, k_cache, v_cache, slots, *scales)
    else:
        call(ops.write_kv_cache, k, v, k_cache, v_cache, slots, *scales)
        _arguments.mark_written(k_cache, v_cache)


def _fake(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> tuple[Tensor, Tensor | None]:
    *_, return_lse = rest
    _results.check_devices(q, k, v, *rest)
    return _results.empty_out(q, v), _results.empty_lse(q) if return_lse else None


_WRITES = "write_kv_cache", "write_k_cache", "write_v_cache"
for _write in _WRITES:
    torch.library.register_fake(f"softfuse::{_write}", _results.check_devices)
torch.library.register_fake("softfuse::paged_attention", _fake)
torch.library.register_fake("softfuse::paged_attention_by_offsets", _fake)
torch.library.register_fake("softfuse::paged_attention_into", _results.fake_into)
has_no_gradient("paged_attention", "paged_attention_by_offsets", "paged_attention_into", *_WRITES)
