"""Attention over a paged KV cache, and the writing of that cache."""

from typing import Any, Literal

import torch
from torch import Tensor

from softfuse import _arguments, _no_gradient, _results
from softfuse._arguments import BACKENDS, HALF_TYPES, Backend, Scale, add_scale
from softfuse._autograd import without_gradient
from softfuse._library import Arguments

_paged = without_gradient("paged_attention")
_paged_by_offsets = without_gradient("paged_attention_by_offsets")
_paged_into = without_gradient("paged_attention_into")
_write = without_gradient("write_kv_cache")
_write_with_scales = without_gradient("write_kv_cache_and_scales")
# By the name of the one tensor that each writes.
WRITERS = {
    name: without_gradient(f"write_{name}") for name in ("k_cache", "v_cache", "k_scale", "v_scale")
}

_NUMBERS = ("scale", "softcap", "max_seqlen_q", "max_seqlen_k", "max_sms")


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
    key_spans: Tensor | None = None,
    key_indices: Tensor | None = None,
    k_rope_cache: Tensor | None = None,
    q_scale: Scale = None,
    k_scale: Scale = None,
    v_scale: Scale = None,
    out_scale: Scale = None,
    precision: Literal["fp8"] | None = None,
    num_splits: int | None = None,
    batch_invariant: bool = False,
    max_sms: int | None = None,
    return_lse: bool = False,
    out: Tensor | None = None,
    backend: Backend | None = None,
) -> Any:
    """Attention for any mix of decodes, drafts and prefill chunks. Asking for a gradient raises.

    Options that are not listed here mean what they do in `softfuse.attention`.

    Args:
        q: `[Tq, Hq, D]`, bfloat16 or float16; or float8_e4m3fn, if the caches are.
        k_cache: `[pages, page_size, Hkv, D]`, of q's type or FP8. It is read in place.
        v_cache: Like k_cache, with its own head dim Dv.
        block_table: `[B, max_pages]`: each sequence's pages, in order.
        cu_seqlens_q: `[B + 1]` offsets into q.
        seqlens_k: `[B]`. It counts the new tokens, which must already be in the cache.
        qq_bias: A float matrix. Element `[i, j]` is added to the score of a sequence's query i for
            the key of its query j; -inf drops that key, as a tree of drafts needs. With a first
            axis of size B, each sequence has its own.
        key_spans: `[Tq, n, 2]`. A sequence's keys count from its first, cached ones included.
        key_indices: `[Tq, K]`: the only keys that each query reads, counted in the same way.
            Entries outside the sequence are unused, and one that repeats counts each time.
        k_rope_cache: `[pages, page_size, Hkv, Dr]`, of q's type: the keys' last columns, which
            k_cache then lacks. It goes with scales for each token, as in DeepSeek's FP8 cache.
        k_scale, v_scale, out_scale: For FP8 tensors: real = stored * scale. A number, or float32
            `[1]` or `[Hkv]`. Both caches may instead have `[pages, page_size, Hkv]`, with one more
            axis for groups of columns if there are several.
        num_splits: How many ways to split each sequence's keys. By default the device decides.
        batch_invariant: A sequence's bits do not depend on the rest of the batch.
        out: Where to write the result. It may be FP8.

    Returns:
        out `[Tq, Hq, Dv]`; or `(out, lse)`, with lse `[Hq, Tq]`.
    """
    arguments: Arguments = {
        "q": _autocast(q, k_cache, out),
        "k_cache": k_cache,
        "v_cache": v_cache,
        "block_table": block_table,
        "cu_seqlens_q": cu_seqlens_q,
        "seqlens_k": seqlens_k,
        "max_seqlen_q": max_seqlen_q,
        "max_seqlen_k": max_seqlen_k,
        "causal": causal,
        "scale": scale,
        "return_lse": return_lse,
    }
    # An entry takes time even if it is None.
    if softcap is not None or alibi_slopes is not None or sinks is not None or qq_bias is not None:
        arguments.update(softcap=softcap, alibi_slopes=alibi_slopes, sinks=sinks, qq_bias=qq_bias)
    if key_spans is not None or key_indices is not None or k_rope_cache is not None:
        arguments.update(key_spans=key_spans, key_indices=key_indices, k_rope_cache=k_rope_cache)
    if max_sms is not None or num_splits is not None or batch_invariant is not False:
        arguments.update(max_sms=max_sms, num_splits=num_splits, batch_invariant=batch_invariant)
    _arguments.check_numbers(arguments, _NUMBERS)
    if window is not None:
        _arguments.add_window(arguments, window)
    if q_scale is not None or k_scale is not None or v_scale is not None or out_scale is not None:
        add_scale(arguments, "q_scale", q_scale)
        add_scale(arguments, "k_scale", k_scale)
        add_scale(arguments, "v_scale", v_scale)
        add_scale(arguments, "out_scale", out_scale)
    if precision is not None:
        _arguments.choice("precision", precision, ("fp8",))
        arguments["precision"] = _arguments.PRECISIONS.index(precision)
    if backend is not None:
        arguments["backend"] = _arguments.choice("backend", backend, BACKENDS)
    inputs = q, k_cache, v_cache, k_rope_cache, alibi_slopes, sinks, qq_bias
    if (precision or getattr(q, "itemsize", 0) == 1) and _no_gradient.is_wanted(*inputs):
        _arguments.refuse_8_bit_gradients(q, arguments.get("precision"))
    if out is None:
        out, lse = _paged.call(arguments)
        if _no_gradient.is_expected(*inputs):
            out, lse = _no_gradient.guard_both(out, lse, "paged_attention", *inputs)
    elif _no_gradient.is_expected(*inputs, out):
        result = arguments["out"] = torch.empty_like(out)
        lse = _paged_into.call(arguments)
        result, lse = _no_gradient.guard_both(result, lse, "paged_attention", *inputs)
        out.copy_(result)
    else:
        arguments["out"] = out
        lse = _paged_into.call(arguments)
        _arguments.mark_written(out)
    return (out, lse) if return_lse else out


def paged_attention_by_offsets(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    block_table: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    *,
    window: tuple[int, int] | None,
    **arguments: Any,
) -> Any:
    """With `cu_seqlens_k` in the place of `seqlens_k`. Its differences would cost a launch."""
    arguments.update(
        q=_autocast(q, k_cache), k_cache=k_cache, v_cache=v_cache, block_table=block_table,
        cu_seqlens_q=cu_seqlens_q, seqlens_k=cu_seqlens_k,
    )  # fmt: skip
    if window is not None:
        _arguments.add_window(arguments, window)
    out, lse = _paged_by_offsets.call(arguments)
    inputs = q, k_cache, v_cache, arguments["alibi_slopes"]
    if _no_gradient.is_expected(*inputs):
        out, lse = _no_gradient.guard_both(out, lse, "attention with a block_table", *inputs)
    return (out, lse) if arguments["return_lse"] else out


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
    Scales for each token, `[pages, page_size, Hkv]` or with groups of columns, are computed and
    written too.
    """
    k, v = _autocast(k, k_cache), _autocast(v, v_cache)
    arguments = {"k": k, "v": v, "k_cache": k_cache, "v_cache": v_cache, "slots": slots}
    add_scale(arguments, "k_scale", k_scale)
    add_scale(arguments, "v_scale", v_scale)
    written = {"k_cache": k_cache, "v_cache": v_cache}
    operator = _write
    if isinstance(k_scale, Tensor) and isinstance(v_scale, Tensor) and k_scale.dim() >= 3:
        written.update(k_scale=k_scale, v_scale=v_scale)
        operator = _write_with_scales
    if torch.compiler.is_compiling():
        from softfuse import _compiled_write

        with torch.no_grad():
            _compiled_write.write(len(written), **{**_write.defaults, **arguments})
    else:
        operator.call(arguments)
        _arguments.mark_written(*written.values())


@_paged.register_fake
@_paged_by_offsets.register_fake
def _fake(call: Any) -> tuple[Tensor, Tensor | None]:
    lse = _results.empty_lse(call.q) if call.return_lse else None
    return _results.empty_out(call.q, call.v_cache), lse


_paged_into.register_fake(_results.fake_into)
for _operator in (_write, _write_with_scales, *WRITERS.values()):
    _operator.register_fake(lambda _: None)
