"""Attention over dense or packed sequences."""

from numbers import Real
from typing import Any

import torch
from torch import Tensor

from softfuse import _arguments, _attention_ops
from softfuse._arguments import BACKENDS, OPERAND_TYPES, PRECISIONS, Backend, Precision, Scale
from softfuse._library import Arguments
from softfuse._mask import Mask, add_mask

_NUMBERS = ("scale", "softcap", "max_seqlen_q", "max_seqlen_k")


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = False,
    scale: float | None = None,
    window: tuple[int, int] | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    bias: Tensor | None = None,
    key_spans: Tensor | None = None,
    mask: Mask | None = None,
    dropout_p: float = 0.0,
    dropout_seed: int | Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    q_scale: Scale = None,
    k_scale: Scale = None,
    v_scale: Scale = None,
    precision: Precision | None = None,
    deterministic: bool | None = None,
    return_lse: bool = False,
    out: Tensor | None = None,
    max_sms: int | None = None,
    backend: Backend | None = None,
) -> Any:
    """softmax(scale * q k^T) v, without storing the scores.

    Args:
        q: `[B, Sq, Hq, D]`, or packed `[Tq, Hq, D]`.
        k: `[B, Sk, Hkv, D]`, or packed `[Tk, Hkv, D]`. Hkv divides Hq.
        v: Like k, with its own head dim Dv.
        causal: Drop the keys after a query's position. The last query sits at the last key.
        scale: D^-0.5 by default.
        window: `(left, right)` keeps the keys that far from a query's position; -1 is unbounded.
        softcap: Turns each scaled score s into `softcap * tanh(s / softcap)`.
        alibi_slopes: `[Hq]` or `[B, Hq]`. Subtracts the slope times the distance to the key.
        sinks: `[Hq]`. One more score for every row, which has no value.
        bias: Broadcasts to `[B, Hq, Sq, Sk]`. A float is added; False drops the key. Dense only.
        key_spans: Integers `[B or 1, Sq, n, 2]`, or packed `[Tq, n, 2]`, with n up to 4. A query
            keeps only the keys in one of its ranges `[start, end)`.
        mask: Any other pattern. Dense only.
        dropout_p: The rate at which probabilities are dropped.
        dropout_seed: A number, or one int64 on the device. By default PyTorch's generator draws it.
        cu_seqlens_q, cu_seqlens_k: `[B + 1]` offsets, which select the packed form.
        max_seqlen_q, max_seqlen_k: Optional upper bounds on the packed lengths.
        q_scale, k_scale, v_scale: For float8_e4m3fn inputs: real = stored * scale. A number, or
            float32 `[1]` or one for each of that tensor's heads.
        precision: The least precision that the GEMMs may have. For float32 inputs it is "fp32" or
            "tf32", by default as for PyTorch's `matmul`. "fp8" is for all others.
        deterministic: Gives the gradients the same bits on every run, as the results always have.
            By default it follows PyTorch's switch.
        return_lse: Also return each row's log-sum-exp, float32 `[B, Hq, Sq]` or `[Hq, Tq]`.
        out: Where to write the result, with any strides.
        max_sms: The most SMs that the kernels of either pass may hold at once, which leaves the
            rest to another stream.
        backend: Forces one; by default, the fastest that fits.

    Returns:
        out, in q's shape with Dv in place of D, and q's type or bfloat16 for FP8; or `(out, lse)`.
    """
    if k is None or v is None:
        raise ValueError(f"softfuse: {'k' if k is None else 'v'} is None; it must be a tensor")
    arguments = {"q": q, "k": k, "v": v, "causal": causal, "scale": scale, "return_lse": return_lse}
    # An entry takes time even if it is None.
    if cu_seqlens_q is not None or cu_seqlens_k is not None:
        arguments["cu_seqlens_q"], arguments["cu_seqlens_k"] = cu_seqlens_q, cu_seqlens_k
    if max_seqlen_q is not None or max_seqlen_k is not None:
        arguments["max_seqlen_q"], arguments["max_seqlen_k"] = max_seqlen_q, max_seqlen_k
    if softcap is not None or alibi_slopes is not None or sinks is not None or bias is not None:
        arguments.update(softcap=softcap, alibi_slopes=alibi_slopes, sinks=sinks, bias=bias)
    if key_spans is not None:
        arguments["key_spans"] = key_spans
    if max_sms is not None:
        arguments["max_sms"] = max_sms
        _arguments.check_numbers(arguments, ("max_sms",))
    if q_scale is not None or k_scale is not None or v_scale is not None:
        for name, own in (("q_scale", q_scale), ("k_scale", k_scale), ("v_scale", v_scale)):
            _arguments.add_scale(arguments, name, own)
    if mask is not None:
        add_mask(arguments, mask)
    if not isinstance(dropout_p, float) or dropout_p:
        add_dropout(arguments, dropout_p, dropout_seed)
    prepare(arguments, window, precision, deterministic, backend, out)
    return _run(arguments, out)


def attend(
    q: Tensor,
    k: Tensor | None,
    v: Tensor | None,
    *,
    window: tuple[int, int] | None = None,
    precision: Precision | None = None,
    deterministic: bool | None = None,
    dropout_p: float = 0.0,
    **arguments: Any,
) -> Any:
    """`attention`, with the layouts of its compatibility wrappers.

    With `heads_first=True`, q, k, v and out are `[B, heads, S, D]`, and out's axes lie in memory in
    the order of q's. If v is None, k holds both, on an axis before the heads; if k is None too, q
    holds all three.
    """
    arguments["q"], arguments["k"], arguments["v"] = q, k, v
    if not isinstance(dropout_p, float) or dropout_p:
        add_dropout(arguments, dropout_p, None)
    prepare(arguments, window, precision, deterministic, None, None)
    return _run(arguments, None)


def prepare(
    arguments: Arguments,
    window: tuple[int, int] | None,
    precision: Precision | None,
    deterministic: bool | None,
    backend: Backend | None,
    out: Tensor | None,
) -> None:
    """Adds the options that the operator takes in another form, and applies autocast."""
    if deterministic is not None:
        if deterministic not in (False, True):
            raise ValueError(
                f"softfuse: deterministic is {deterministic!r}; it must be None or a bool"
            )
        arguments["deterministic"] = bool(deterministic)
    _arguments.check_numbers(arguments, _NUMBERS)
    if dtype := _arguments.autocast_type(arguments["q"]):
        is_float32 = precision is not None and precision != "fp8"
        dtype = torch.float32 if is_float32 else _arguments.type_of(out, OPERAND_TYPES) or dtype
        for name in ("q", "k", "v"):
            arguments[name] = _arguments.autocast(arguments[name], dtype)
    if window is not None:
        _arguments.add_window(arguments, window)
    if precision is None:
        precision = matmul_precision(arguments["q"])
    if precision is not None:
        arguments["precision"] = _arguments.choice("precision", precision, PRECISIONS)
    if backend is not None:
        arguments["backend"] = _arguments.choice("backend", backend, BACKENDS)


def add_dropout(arguments: Arguments, rate: float, seed: int | Tensor | None) -> None:
    if (
        isinstance(rate, Tensor)
        or not isinstance(rate, (Real, torch.SymFloat))
        or not 0 <= rate < 1
    ):
        raise ValueError(f"softfuse: dropout_p is {rate!r}; it must be a number in [0, 1)")
    if rate == 0:
        return
    if seed is None:
        seed = draw_seed(arguments["q"])
    elif not isinstance(seed, Tensor):
        if not isinstance(seed, _arguments.INTEGERS):
            raise ValueError(
                f"softfuse: dropout_seed is {seed!r}; it must be an integer or a tensor"
            )
        seed = (seed + 2**63) % 2**64 - 2**63
    arguments["dropout_p"] = float(rate)
    arguments.update(_arguments.tensor_or_number("dropout_seed", seed))


def draw_seed(q: Tensor) -> Tensor:
    """On the device, so that a graph draws a new one at each replay."""
    return torch.randint(2**62, (1,), device=getattr(q, "device", None))


def _run(arguments: Arguments, out: Tensor | None) -> Any:
    if out is None:
        out, lse, _ = _attention_ops.attention.call(arguments)
    else:
        arguments["out"] = out
        lse = _attention_ops.attention_into.call(arguments)
        _arguments.mark_written(out)
    return (out, lse) if arguments.get("return_lse") else out


def matmul_precision(q: Tensor) -> Precision | None:
    is_gpu_float32 = isinstance(q, Tensor) and q.dtype == torch.float32 and q.is_cuda
    return _gpu_precision() if is_gpu_float32 else None


# The compiler already compiles again when this setting changes.
@torch.compiler.assume_constant_result
def _gpu_precision() -> Precision:
    return "tf32" if torch.backends.cuda.matmul.fp32_precision == "tf32" else "fp32"
