"""Wide heads and float32, beside PyTorch's memory-efficient kernel and two cuBLAS GEMMs."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

import softfuse
from bench.harness.case import OURS, PEAK_FLOP_PER_US, Case, Cycle
from bench.ops.attention.dense import count_work, make_inputs, sample, sdpa

PEAK_TF32_FLOP_PER_US = 423e6


def _unfused(q: Tensor, k: Tensor, v: Tensor, hidden: Tensor | None) -> Tensor:
    """It stores every score, and may use TF32."""
    q, k, v = (t.transpose(1, 2) for t in (q, k, v))
    torch.set_float32_matmul_precision("high")
    queries, keys = q.flatten(0, 1), k.flatten(0, 1).mT
    scores = torch.baddbmm(q.new_empty(()), queries, keys, beta=0, alpha=q.shape[-1] ** -0.5)
    if hidden is not None:
        scores.masked_fill_(hidden, -torch.inf)
    out: Tensor = scores.softmax(-1).unflatten(0, q.shape[:2]) @ v
    torch.set_float32_matmul_precision("highest")
    return out.transpose(1, 2)


def build(shape: dict[str, Any]) -> Case:
    q, k, v = make_inputs(shape | {"head_major": True})
    causal, precision = shape["causal"], shape.get("precision")
    ours = partial(
        softfuse.attention,
        q,
        k,
        v,
        causal=causal,
        precision=precision,
        backend=shape.get("backend"),
    )
    contenders: dict[str, Cycle] = {OURS: [ours]}

    # Neither peer takes grouped heads. Their copies are made ahead, and not timed.
    group = shape["heads"] // shape["kv_heads"]
    keys, values = (t.transpose(1, 2).repeat_interleave(group, 1).transpose(1, 2) for t in (k, v))
    contenders["SDPA"] = [partial(sdpa, SDPBackend.EFFICIENT_ATTENTION, q, keys, values, causal)]
    if precision != "fp32":
        later = q.new_ones(shape["seq"], shape["seq"], dtype=torch.bool).triu(1) if causal else None
        contenders["unfused"] = [partial(_unfused, q, keys, values, later)]

    exact = softfuse.reference.attention(sample(q), k[-1:], v[-1:], causal=causal)
    # Full float32 takes three TF32 GEMMs.
    peaks = {
        None: PEAK_FLOP_PER_US,
        "tf32": PEAK_TF32_FLOP_PER_US,
        "fp32": PEAK_TF32_FLOP_PER_US / 3,
    }
    return Case(
        shape, *count_work(q, k, v, causal), contenders, sample, exact, exact, peaks[precision]
    )
