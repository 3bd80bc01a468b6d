"""A compatibility wrapper for the functions of FlashAttention-2's `flash_attn`.

The descales of FP8 inputs are FlashAttention-3's.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from softfuse._attention import attend, attention
from softfuse._paged import paged_attention_by_offsets
from softfuse.compat._conventions import (
    Window,
    number,
    positive_or_none,
    refuse,
    refuse_shape,
    sides,
)
from softfuse.compat._descales import attend_descaled
from softfuse.compat._kvcache import flash_attn_with_kvcache

__all__ = [
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
]


def _options(
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size: Window,
    softcap: float,
    alibi_slopes: Tensor | None,
    return_attn_probs: bool,
) -> dict[str, Any]:
    if dropout_p and return_attn_probs:
        refuse("return_attn_probs with dropout_p")
    window = sides(window_size)
    return {
        "scale": number(softmax_scale),
        "causal": causal,
        "window": None if window == (-1, -1) else window,
        "softcap": positive_or_none(softcap),
        "alibi_slopes": alibi_slopes,
        "return_lse": return_attn_probs,
        "dropout_p": dropout_p,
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
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    *,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
) -> Any:
    options = _options(
        dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, return_attn_probs
    )
    if q_descale is k_descale is v_descale is None:
        result = attention(q, k, v, deterministic=deterministic or None, **options)
    else:
        run = partial(attention, deterministic=deterministic or None, **options)
        result = attend_descaled(run, q, k, v, (q_descale, k_descale, v_descale))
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
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
    *,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
) -> Any:
    """The longest lengths are not needed, so a tensor given for one costs no wait.

    With `block_table`, asking for a gradient raises.
    """
    options = _options(
        dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, return_attn_probs
    )
    options["cu_seqlens_q"], options["cu_seqlens_k"] = cu_seqlens_q, cu_seqlens_k
    run: Callable[..., Any] = attention
    if block_table is None:
        options["deterministic"] = deterministic or None
    elif options.pop("dropout_p"):
        refuse("dropout_p with block_table")
    else:
        run, options["block_table"] = paged_attention_by_offsets, block_table
    if q_descale is k_descale is v_descale is None:
        result = run(q, k, v, **options)
    else:
        given, is_paged = (q_descale, k_descale, v_descale), block_table is not None
        result = attend_descaled(partial(run, **options), q, k, v, given, cu_seqlens_q, is_paged)
    return _with_probs(result, return_attn_probs)


def _given(kv: Tensor | None) -> Tensor:
    if kv is None:
        raise ValueError("softfuse: kv is None; it must be a tensor")
    return kv


def _attend_stacked(
    q: Tensor,
    kv: Tensor | None,
    cu_seqlens_q: Tensor | None,
    cu_seqlens_k: Tensor | None,
    /,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """Without kv, q is qkv."""
    name, stacked, parts = ("qkv", q, 3) if kv is None else ("kv", kv, 2)
    tokens, rank = ("B, S", 5) if cu_seqlens_q is None else ("T", 4)
    shape = stacked.shape
    if len(shape) != rank or shape[-3] != parts:
        refuse_shape(name, stacked, f"[{tokens}, {parts}, H, D]")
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
    return _attend_stacked(qkv, None, None, None, *args, **kwargs)


def flash_attn_kvpacked_func(q: Tensor, kv: Tensor, *args: Any, **kwargs: Any) -> Any:
    """kv is `[B, S, 2, Hkv, D]`. The rest is as in `flash_attn_func`."""
    return _attend_stacked(q, _given(kv), None, None, *args, **kwargs)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor, cu_seqlens: Tensor, max_seqlen: int, *args: Any, **kwargs: Any
) -> Any:
    """qkv is `[T, 3, H, D]`. The rest is as in `flash_attn_func`."""
    return _attend_stacked(qkv, None, cu_seqlens, cu_seqlens, *args, **kwargs)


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
    return _attend_stacked(q, _given(kv), cu_seqlens_q, cu_seqlens_k, *args, **kwargs)
