"""Attention over a paged KV cache, and the writing of that cache."""

from typing import Any

import torch
from torch import Tensor

from softfuse import _arguments, _no_gradient, _results
from softfuse._arguments import BACKENDS, HALF_TYPES, Backend
from softfuse._autograd import without_gradient
from softfuse._library import Arguments

Scale = float | Tensor | None

_paged = without_gradient("paged_attention")
_paged_by_offsets = without_gradient("paged_attention_by_offsets")
_paged_into = without_gradient("paged_attention_into")
_write = without_gradient("write_kv_cache")
write_k_cache = without_gradient("write_k_cache")
write_v_cache = without_gradient("write_v_cache")

_NUMBERS = ("scale", "softcap", "max_seqlen_q", "max_seqlen_k")


def _add_scale(arguments: Arguments, name: str, scale: Scale) -> None:
    if scale is not None:
        arguments.update(_arguments.tensor_or_number(name, scale))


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
        v_cache: Like k_cache, with its own head dim Dv.
        block_table: `[B, max_pages]`: each sequence's pages, in order.
        cu_seqlens_q: `[B + 1]` offsets into q.
        seqlens_k: `[B]`. It counts the new tokens, which must already be in the cache.
        qq_bias: A float matrix. Element `[i, j]` is added to the score of a sequence's query i for
            the key of its query j; -inf drops that key, as a tree of drafts needs.
        key_spans: `[Tq, n, 2]`. A sequence's keys count from its first, cached ones included.
        k_scale, v_scale, out_scale: For FP8 tensors: real = stored * scale. A number, or float32
            `[1]` or `[Hkv]`.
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
        "softcap": softcap,
        "alibi_slopes": alibi_slopes,
        "sinks": sinks,
        "qq_bias": qq_bias,
        "key_spans": key_spans,
        "num_splits": num_splits,
        "batch_invariant": batch_invariant,
        "return_lse": return_lse,
    }
    _arguments.check_numbers(arguments, _NUMBERS)
    arguments["window_left"], arguments["window_right"] = _arguments.window_sides(window)
    _add_scale(arguments, "k_scale", k_scale)
    _add_scale(arguments, "v_scale", v_scale)
    _add_scale(arguments, "out_scale", out_scale)
    if backend is not None:
        arguments["backend"] = _arguments.choice("backend", backend, BACKENDS)
    inputs = q, k_cache, v_cache, alibi_slopes, sinks, qq_bias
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
    arguments["window_left"], arguments["window_right"] = _arguments.window_sides(window)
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
    """
    k, v = _autocast(k, k_cache), _autocast(v, v_cache)
    arguments = {"k": k, "v": v, "k_cache": k_cache, "v_cache": v_cache, "slots": slots}
    _add_scale(arguments, "k_scale", k_scale)
    _add_scale(arguments, "v_scale", v_scale)
    if torch.compiler.is_compiling():
        from softfuse import _compiled_write

        with torch.no_grad():
            _compiled_write.write(**{**_write.defaults, **arguments})
    else:
        _write.call(arguments)
        _arguments.mark_written(k_cache, v_cache)


@_paged.register_fake
@_paged_by_offsets.register_fake
def _fake(call: Any) -> tuple[Tensor, Tensor | None]:
    lse = _results.empty_lse(call.q) if call.return_lse else None
    return _results.empty_out(call.q, call.v_cache), lse


_paged_into.register_fake(_results.fake_into)
for _operator in (_write, write_k_cache, write_v_cache):
    _operator.register_fake(lambda _: None)
