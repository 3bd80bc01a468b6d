"""Stands in for the functions of FlashAttention-2's `flash_attn`."""

from typing import Any, NoReturn

from torch import Tensor

from softfuse import _arguments
from softfuse._attention import attend, attention
from softfuse._library import call, ops
from softfuse._paged import paged_attention_by_offsets
from softfuse.compat._conventions import positive_or_none, refuse


def _options(
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size: tuple[int, int],
    softcap: float,
    alibi_slopes: Tensor | None,
    return_attn_probs: bool,
) -> dict[str, Any]:
    if dropout_p:
        refuse("dropout_p")
    return {
        "scale": softmax_scale,
        "causal": causal,
        "window": None if window_size == (-1, -1) else window_size,
        "softcap": positive_or_none(softcap),
        "alibi_slopes": alibi_slopes,
        "return_lse": return_attn_probs,
    }


def _with_probs(result: Any, return_attn_probs: bool) -> Any:
    """Without dropout, FlashAttention's third result is empty too."""
    return (*result, result[0].new_empty(0)) if return_attn_probs else result


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    options = _options(
        dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, return_attn_probs
    )
    result = attention(q, k, v, deterministic=deterministic or None, **options)
    return _with_probs(result, return_attn_probs)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Any:
    """The longest lengths are not needed, so a tensor given for one costs no wait."""
    options = _options(
        dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, return_attn_probs
    )
    if block_table is None:
        result = attention(
            q, k, v, cu_seqlens_q=cu_seqlens_q, cu_seqlens_k=cu_seqlens_k,
            deterministic=deterministic or None, **options,
        )  # fmt: skip
    elif _arguments.needs_gradient(q, k, v):
        refuse("block_table together with gradients")
    else:
        result = paged_attention_by_offsets(
            q, k, v, block_table, cu_seqlens_q, cu_seqlens_k, **options
        )
    return _with_probs(result, return_attn_probs)


def _refuse_shape(name: str, tensor: Tensor, axes: str) -> NoReturn:
    raise ValueError(f"softfuse: {name} has shape {[*tensor.shape]}; it must be {axes}")


def _given(kv: Tensor | None) -> Tensor:
    if kv is None:
        raise ValueError("softfuse: kv is None; it must be a tensor")
    return kv


def _attend_joined(
    q: Tensor,
    kv: Tensor | None,
    cu_seqlens_q: Tensor | None,
    cu_seqlens_k: Tensor | None,
    /,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """Without kv, q is qkv."""
    name, joined, parts = ("qkv", q, 3) if kv is None else ("kv", kv, 2)
    tokens, rank = ("B, S", 5) if cu_seqlens_q is None else ("T", 4)
    shape = joined.shape
    if len(shape) != rank or shape[-3] != parts:
        _refuse_shape(name, joined, f"[{tokens}, {parts}, H, D]")
    options = _options(
        dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, return_attn_probs
    )
    result = attend(
        q, kv, None, cu_seqlens_q=cu_seqlens_q, cu_seqlens_k=cu_seqlens_k,
        deterministic=deterministic or None, **options,
    )  # fmt: skip
    return _with_probs(result, return_attn_probs)


def flash_attn_qkvpacked_func(qkv: Tensor, *args: Any, **kwargs: Any) -> Any:
    """qkv is `[B, S, 3, H, D]`. The rest is as in `flash_attn_func`."""
    return _attend_joined(qkv, None, None, None, *args, **kwargs)


def flash_attn_kvpacked_func(q: Tensor, kv: Tensor, *args: Any, **kwargs: Any) -> Any:
    """kv is `[B, S, 2, Hkv, D]`. The rest is as in `flash_attn_func`."""
    return _attend_joined(q, _given(kv), None, None, *args, **kwargs)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor, cu_seqlens: Tensor, max_seqlen: int, *args: Any, **kwargs: Any
) -> Any:
    """qkv is `[T, 3, H, D]`. The rest is as in `flash_attn_func`."""
    return _attend_joined(qkv, None, cu_seqlens, cu_seqlens, *args, **kwargs)


def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """kv is `[T, 2, Hkv, D]`. The rest is as in `flash_attn_func`."""
    return _attend_joined(q, _given(kv), cu_seqlens_q, cu_seqlens_k, *args, **kwargs)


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
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """`cache_seqlens` counts the tokens before k and v, which are written behind them in place."""
    if rotary_cos is not None or rotary_sin is not None:
        refuse("rotary_sin" if rotary_cos is None else "rotary_cos")
    if cache_leftpad is not None:
        refuse("cache_leftpad")
    shape = q.shape
    if len(shape) != 4:
        _refuse_shape("q", q, "[B, S, H, D]")
    for name, new in (("k", k), ("v", v)):
        if new is not None and (new.dim() != 4 or new.shape[0] != shape[0]):
            _refuse_shape(name, new, f"[B, S, Hkv, D], with q's B = {shape[0]}")
    if cache_batch_idx is not None and cache_batch_idx.shape != (shape[0],):
        _refuse_shape("cache_batch_idx", cache_batch_idx, f"[B] = [{shape[0]}]")
    if block_table is not None and cache_batch_idx is not None:
        raise ValueError("softfuse: block_table and cache_batch_idx are both given; give one")
    if cache_seqlens is None:
        if k is not None:
            raise ValueError("softfuse: k is given without cache_seqlens, which says where it goes")
        cache_seqlens = k_cache.shape[1] * (1 if block_table is None else block_table.shape[-1])

    # An unpaged cache is a paged one with a page for each sequence.
    out, lse = call(
        ops.append_and_attend, q.flatten(0, 1), k_cache, v_cache, shape[0],
        cache_batch_idx if block_table is None else block_table,
        *((cache_seqlens, 0) if isinstance(cache_seqlens, Tensor) else (None, cache_seqlens)),
        None if k is None else k.flatten(0, 1), None if v is None else v.flatten(0, 1),
        causal, softmax_scale, *window_size, positive_or_none(softcap), alibi_slopes,
        num_splits or None, return_softmax_lse,
    )  # fmt: skip
    if k is not None:
        _arguments.mark_written(k_cache, v_cache)
    if not shape[0]:
        out = out.view(*shape[:3], out.shape[3])
    if return_softmax_lse:
        return out, lse.view(shape[2], shape[0], shape[1]).transpose(0, 1)
    return out
