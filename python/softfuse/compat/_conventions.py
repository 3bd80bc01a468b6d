"""What the peers' signatures have in common."""

from collections.abc import Sequence
from functools import partial
from operator import index
from typing import Any, NoReturn

import torch
from torch import Tensor

from softfuse._paged import paged_attention
from softfuse.compat._vllm_masks import Queries

Window = Sequence[int] | Tensor

_FP8 = (torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz)


def refuse(name: str, why: str = "") -> NoReturn:
    raise NotImplementedError(f"softfuse: {name} is not supported{why and '; '}{why}")


def refuse_if(**is_used: Any) -> None:
    for name, used in is_used.items():
        if used:
            refuse(name)


def refuse_shape(name: str, tensor: Tensor, axes: str) -> NoReturn:
    raise ValueError(f"softfuse: {name} has shape {[*tensor.shape]}; it must be {axes}")


def number(value: Any) -> Any:
    """The peers read a tensor given for a number."""
    if value is None or type(value) is float or not isinstance(value, Tensor):
        return value
    if value.requires_grad and torch.is_grad_enabled():
        raise ValueError("softfuse: a scale or softcap needs a gradient, and has none; detach it")
    return value.item()


def positive_or_none(softcap: float | None) -> Any:
    """The peers switch a softcap off with 0."""
    return None if softcap is None or softcap <= 0 else number(softcap)


def sides(window_size: Any) -> tuple[int, int]:
    """The peers take any two integers, and any negative one is unbounded."""
    try:
        left, right = (-1, -1) if window_size is None else window_size
        if type(left) is not int or type(right) is not int:
            left, right = index(left), index(right)
    except (TypeError, ValueError):
        raise ValueError(
            f"softfuse: window_size is {window_size!r}; it must be two integers, (left, right)"
        ) from None
    return -1 if left < 0 else left, -1 if right < 0 else right


def first_element(scale: Any) -> Any:
    """Servers expand one scale to `[B, Hkv]`, and the peers read only its first element."""
    return scale.as_strided((1,), (1,)) if isinstance(scale, Tensor) else scale


def unified_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    cu_seqlens_q: Tensor,
    seqused_k: Tensor,
    softmax_scale: float,
    causal: bool,
    window_size: Window,
    block_table: Tensor,
    softcap: float | None,
    q_descale: Any,
    k_descale: Any,
    v_descale: Any,
    alibi_slopes: Tensor | None,
    output_scale: Any,
    qq_bias: Tensor | None,
    sinks: Tensor | None,
    key_spans: Tensor | None = None,
    token_scales: tuple[Tensor | None, Tensor | None] | None = None,
) -> None:
    """The part of the call that vLLM and aiter share.

    The longest lengths are left out, since a server freezes them when it captures a graph.
    """
    if q.itemsize != 2 and q.dtype != torch.float8_e4m3fn:
        refuse(f"q of type {q.dtype}", "it must be bfloat16, float16 or float8_e4m3fn")
    if q_descale is not None and q.itemsize == 2:
        refuse(f"q_descale with a q of type {q.dtype}")
    is_quantised = k.itemsize == 1
    if is_quantised and k.dtype not in _FP8:
        refuse(
            f"k of type {k.dtype}",
            "an 8-bit cache must be float8_e4m3fn, float8_e5m2 or float8_e4m3fnuz",
        )
    if output_scale is not None and out.dtype not in _FP8:
        refuse(f"output_scale with an out of type {out.dtype}")
    # Their ALiBi grows with the key's index, which is ours only for the keys behind a query.
    if alibi_slopes is not None and not causal:
        refuse("alibi_slopes without causal")
    left, _ = sides(window_size)
    scales = (first_element(k_descale), first_element(v_descale)) if is_quantised else (None, None)
    k_scale, v_scale = token_scales or scales
    attend = partial(
        paged_attention, q, k, v, block_table, cu_seqlens_q, seqused_k,
        causal=causal,
        scale=number(softmax_scale),
        window=None if left < 0 else (left, left),
        softcap=positive_or_none(softcap),
        alibi_slopes=alibi_slopes,
        qq_bias=qq_bias,
        key_spans=key_spans,
        q_scale=first_element(q_descale),
        k_scale=k_scale,
        v_scale=v_scale,
    )  # fmt: skip
    if alibi_slopes is None or sinks is None or len(seqused_k) == 0:
        attend(sinks=sinks, out_scale=first_element(output_scale), out=out)
        return

    # It is ours plus the slope times the query's index, which does not cancel beside a sink.
    result, lse = attend(return_lse=True)
    queries = Queries(len(q), cu_seqlens_q, seqused_k).indices
    shares = (lse.T + queries[:, None] * alibi_slopes.float() - sinks).sigmoid().nan_to_num()
    if output_scale is not None:
        shares = shares / first_element(output_scale)
    largest = torch.finfo(out.dtype).max
    out.copy_((result * shares[..., None]).clamp(-largest, largest))
