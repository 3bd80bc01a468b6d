"""Attention with dropout, a float bias or key padding, in either pass, beside PyTorch's kernels."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

import softfuse
from bench.harness.case import OURS, Case, Cycle
from bench.ops.attention import backward
from bench.ops.attention.dense import SAMPLED_QUERIES, count_work, make_inputs, sample, sdpa


def _case(
    shape: dict[str, Any], operands: tuple[Tensor, ...], bias: Tensor | None, rate: float
) -> Case:
    q, k, v = operands
    causal = shape["causal"]
    ours = partial(
        softfuse.attention,
        q,
        k,
        v,
        causal=causal,
        bias=bias,
        dropout_p=rate,
        backend=shape["backend"],
    )
    peers = {"cuDNN": SDPBackend.CUDNN_ATTENTION}
    if bias is None:
        peers["torch flash"] = SDPBackend.FLASH_ATTENTION
    forwards: dict[str, Cycle] = {OURS: [ours]} | {
        name: [partial(sdpa, peer, q, k, v, causal, attn_mask=bias, dropout_p=rate)]
        for name, peer in peers.items()
    }
    last_rows = None if bias is None else bias[-1:, :, -SAMPLED_QUERIES:]
    reference = partial(softfuse.reference.attention, causal=causal, bias=last_rows)
    work = count_work(q, k, v, causal)
    if q.requires_grad:
        return backward.case_of(shape, operands, forwards, reference, work)
    exact = reference(sample(q), k[-1:], v[-1:])
    return Case(shape, *work, forwards, sample, exact, exact)


def build(shape: dict[str, Any], is_backward: bool = False) -> Case:
    """Each contender drops other probabilities, so its result is checked without dropout."""
    operands = tuple(t.requires_grad_(is_backward) for t in make_inputs(shape))
    bias = operands[0].new_empty(shape["bias"]).normal_() if "bias" in shape else None
    if "shortest" in shape:
        lengths = torch.linspace(shape["seq"], shape["shortest"], shape["batch"], device="cuda")
        bias = torch.arange(shape["seq"], device="cuda") < lengths.view(-1, 1, 1, 1)
    case = _case(shape, operands, bias, 0.0)
    if "dropout" not in shape:
        return case
    timed = _case(shape, operands, bias, shape["dropout"]).contenders
    return replace(case, contenders=timed, checked=case.contenders)
