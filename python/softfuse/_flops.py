"""What `FlopCounterMode` counts for each operator: its GEMMs, and as for SDPA, masked parts too."""

from collections.abc import Callable
from math import prod
from types import SimpleNamespace
from typing import Any

from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from softfuse import _arguments, _results
from softfuse._library import Operator

Formula = Callable[[Any], int]


def _counts(*names: str) -> Callable[[Formula], Formula]:
    """The formula gets the call's arguments by name."""

    def register(formula: Formula) -> Formula:
        for operator in map(Operator, names):

            def count(*values: Any, operator: Operator = operator, **_: Any) -> int:
                return formula(SimpleNamespace(**operator.named(values)))

            register_flop_formula(operator.overload.overloadpacket, get_raw=True)(count)
        return formula

    return register


def _pairs(cu_seqlens_q: Tensor, seqlens_k: Tensor, max_pairs: int) -> int:
    """Of a query and a key. Tensors without values give the most that there could be."""
    if not _arguments.has_values(cu_seqlens_q):
        return max_pairs
    return int((cu_seqlens_q.diff().long() * seqlens_k).sum())


def _attention_gemms(call: Any, qk_gemms: int, pv_gemms: int) -> int:
    q, k, v = _results.operands(call.q, call.k, call.v)
    if call.cu_seqlens_q is None:
        scores = prod(q.shape[:-1]) * k.shape[2 if call.heads_first else 1]
    else:
        max_pairs = len(q) * (len(k) if call.max_seqlen_k is None else call.max_seqlen_k)
        scores = q.shape[1] * _pairs(call.cu_seqlens_q, call.cu_seqlens_k.diff(), max_pairs)
    return 2 * scores * (qk_gemms * q.shape[-1] + pv_gemms * v.shape[-1])


@_counts("attention", "attention_into")
def _attention(call: Any) -> int:
    return _attention_gemms(call, 1, 1)


@_counts("attention_backward")
def _attention_backward(call: Any) -> int:
    return _attention_gemms(call, 3, 2)


def _over_cache(call: Any, pairs: int) -> int:
    return int(2 * pairs * call.q.shape[1] * (call.q.shape[2] + call.v_cache.shape[3]))


def _capacity(call: Any) -> int:
    is_paged = call.block_table is not None and call.block_table.dim() == 2
    return int(call.k_cache.shape[1] * (call.block_table.shape[1] if is_paged else 1))


@_counts("paged_attention", "paged_attention_into", "paged_attention_by_offsets")
def _paged_attention(call: Any) -> int:
    if call.key_indices is not None:
        return _over_cache(call, call.key_indices.numel())
    are_offsets = len(call.seqlens_k) == len(call.cu_seqlens_q)
    lengths = call.seqlens_k.diff() if are_offsets else call.seqlens_k
    return _over_cache(call, _pairs(call.cu_seqlens_q, lengths, len(call.q) * _capacity(call)))


@_counts("append_and_attend")
def _append_and_attend(call: Any) -> int:
    lengths = call.cache_seqlens
    cached = call.cache_seqlen * call.sequences if lengths is None else int(lengths.sum())
    keys = cached + (0 if call.k is None else len(call.k))
    return _over_cache(call, len(call.q) // max(call.sequences, 1) * keys)


def _head_gemm(call: Any) -> int:
    tokens = (
        call.targets[..., call.shift :].shape
        if getattr(call, "shift", 0)
        else call.hidden.shape[:-1]
    )
    return int(2 * prod(tokens) * call.weight.numel())


_ON_VOCABULARY = ("linear_cross_entropy", "linear_log_probs", "linear_kl_divergence")


@_counts(*(name + form for name in _ON_VOCABULARY for form in ("", "_keeping")))
def _logits(call: Any) -> int:
    teacher = getattr(call, "teacher_weight", None)
    return _head_gemm(call) + (
        0 if teacher is None else 2 * call.teacher_hidden.numel() * len(teacher)
    )


@_counts(*(name + form for name in _ON_VOCABULARY for form in ("_backward", "_keeping_backward")))
def _logits_backward(call: Any) -> int:
    """As for a linear layer. Logits that are computed again do not count."""
    return int(_head_gemm(call) * (call.wants_hidden + call.wants_weight))
