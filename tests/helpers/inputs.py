"""Tensors for the tests: shapes, hard values and awkward layouts."""

from itertools import accumulate

import torch

from tests.helpers.variants import fused_head_dims

HALVES = (torch.bfloat16, torch.float16)
# One pair for each fused sm90 kernel, and for each that reads pages of every type.
TUNED_HEADS = fused_head_dims("kTensor")
PAGED_HEADS = tuple(d for d in fused_head_dims("kPages") if d in fused_head_dims("kFp8Pages"))
# Each arithmetic of the wide kernel, with values one and two blocks wide; and the fused TF32 ones.
WIDE_HEADS = (
    ((512, 512), "bfloat16"),
    ((264, 520), "float16"),
    ((64, 64), "fp32"),
    ((72, 200), "fp32"),
    ((64, 64), "tf32"),
    ((128, 120), "tf32"),
    ((136, 64), "tf32"),
    ((136, 1000), "tf32"),
)
VALUE_KINDS = ("normal", "sharp", "shifted", "late_maximum", "early_maximum", "same_sign")
LAYOUTS = ("head_major", "sliced", "offset", "odd_pitch", "strided_columns")


def dense(queries, keys, *, batch=1, heads=(1, 1), dims=(64, 64), dtype=torch.bfloat16):
    return (
        torch.randn(batch, queries, heads[0], dims[0]).to(dtype),
        torch.randn(batch, keys, heads[1], dims[0]).to(dtype),
        torch.randn(batch, keys, heads[1], dims[1]).to(dtype),
    )


def offsets(lengths, dtype=torch.int32):
    return torch.tensor([0, *accumulate(lengths)], dtype=dtype)


def packed(queries, keys, *, padding=0, **shape):
    """q, k and v, and the arguments that cut them into sequences of these lengths."""
    tensors = dense(sum(queries) + padding, sum(keys) + padding, **shape)
    return [t[0] for t in tensors], {
        "cu_seqlens_q": offsets(queries),
        "cu_seqlens_k": offsets(keys),
    }


def harden(kind, q, k, v):
    """Turns unit-normal tensors into one of VALUE_KINDS, in place."""
    if kind == "sharp":
        q *= 8
    elif kind == "shifted":
        # Float32 is judged more finely than it could add to a larger product.
        size = 16 if q.dtype == torch.float32 else 32
        q[..., 0], k[..., 0] = size, -size
    elif kind in ("late_maximum", "early_maximum"):
        q[..., 0], k[..., 0] = 32, 0
        k[..., -3 if kind == "late_maximum" else 2, :, 0] = 32
    elif kind == "same_sign":
        v.abs_()
    return q, k, v


def relaid(tensor, layout):
    """The same values in one of LAYOUTS, with NaN in the gaps."""
    *outer, heads, dim = tensor.shape
    gap = torch.nan if tensor.is_floating_point() else 1
    if layout == "head_major":
        return tensor.transpose(-2, -3).contiguous().transpose(-2, -3)
    if layout == "sliced":
        view = tensor.new_full((*outer, 3 * heads, dim + 8), gap)[..., heads : 2 * heads, :dim]
    elif layout == "offset":
        view = tensor.new_full((tensor.numel() + 3,), gap)[3:].view(tensor.shape)
    elif layout == "odd_pitch":
        view = tensor.new_full((*outer, heads, dim + 1), gap)[..., :dim]
    else:
        view = tensor.new_full((*outer, heads, 2 * dim), gap)[..., ::2]
    return view.copy_(tensor)


def features(heads):
    """Each option of the score formula that dense, packed and paged calls share."""
    return {
        "causal": True,
        "scale": 0.3,
        "window": (70, 20),
        "softcap": 2.0,
        "alibi_slopes": 0.5 ** torch.linspace(1, 8, heads),
        "sinks": torch.linspace(2, 6, heads),
    }
