"""Attention forward, beside cuDNN, PyTorch's flash kernel and FlashAttention-3."""

from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

import softfuse
from bench.harness.case import OURS, Case, Cycle
from bench.harness.timing import Call

SAMPLED_QUERIES = 256


def sdpa(
    backend: SDPBackend, q: Tensor, k: Tensor, v: Tensor, causal: bool, **options: Any
) -> Tensor:
    q, k, v = (t.transpose(1, 2) for t in (q, k, v))
    with sdpa_kernel(backend):
        out = scaled_dot_product_attention(
            q, k, v, is_causal=causal, enable_gqa=q.shape[1] > k.shape[1], **options
        )
    return out.transpose(1, 2)


def peers(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> dict[str, Cycle]:
    found: dict[str, Cycle] = {
        "cuDNN": [partial(sdpa, SDPBackend.CUDNN_ATTENTION, q, k, v, causal)],
        "torch flash": [partial(sdpa, SDPBackend.FLASH_ATTENTION, q, k, v, causal)],
    }
    if find_spec("flash_attn_interface"):
        flash = import_module("flash_attn_interface").flash_attn_func
        found["FA3"] = [partial(flash, q, k, v, causal=causal)]
    return found


def _packed(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Cycle:
    batch, length = q.shape[:2]
    offsets = torch.arange(batch + 1, dtype=torch.int32, device="cuda") * length
    options |= {"cu_seqlens_q": offsets, "cu_seqlens_k": offsets}
    flat = [t.flatten(0, 1) for t in (q, k, v)]
    return [lambda: softfuse.attention(*flat, **options).unflatten(0, (batch, length))]


def make_inputs(shape: dict[str, Any]) -> tuple[Tensor, Tensor, Tensor]:
    batch, length, heads, kv_heads = (shape[key] for key in ("batch", "seq", "heads", "kv_heads"))
    dim, dim_v = shape["dim"], shape.get("dim_v", shape["dim"])
    dtype = getattr(torch, shape.get("dtype", "bfloat16"))
    keys = shape.get("keys", length)
    q, k, v = (
        torch.randn(batch, *sizes, dtype=dtype, device=shape.get("device", "cuda"))
        for sizes in ((length, heads, dim), (keys, kv_heads, dim), (keys, kv_heads, dim_v))
    )
    if shape.get("head_major"):
        q, k, v = (t.transpose(1, 2).contiguous().transpose(1, 2) for t in (q, k, v))
    return q, k, v


def sample(out: Tensor) -> Tensor:
    return out[-1:, -SAMPLED_QUERIES:]


def count_work(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> tuple[float, float]:
    """Operations, and bytes moved."""
    batch, length, heads, dim = q.shape
    flop = 2 * batch * heads * length * k.shape[1] * (dim + v.shape[-1]) / (2 if causal else 1)
    return flop, q.nbytes * (1 + v.shape[-1] / dim) + k.nbytes + v.nbytes


def build(shape: dict[str, Any]) -> Case:
    q, k, v = make_inputs(shape)
    heads = shape["heads"]
    options: dict[str, Any] = {key: shape.get(key) for key in ("causal", "softcap", "backend")}
    if shape.get("alibi"):
        options["alibi_slopes"] = 0.5 ** (torch.arange(1, heads + 1, device="cuda") * 8 / heads)

    ours = [partial(softfuse.attention, q, k, v, **options)]
    contenders = {OURS: _packed(q, k, v, **options) if shape.get("packed") else ours}
    if not (shape.get("alibi") or shape.get("softcap")):
        contenders |= peers(q, k, v, shape["causal"])

    exact = softfuse.reference.attention(sample(q), k[-1:], v[-1:], **options)
    return Case(shape, *count_work(q, k, v, shape["causal"]), contenders, sample, exact, exact)


def small_calls() -> dict[str, Call]:
    """Calls whose cost is all on the host."""
    q, k, v = torch.randn(3, 1, 128, 8, 128, dtype=torch.bfloat16, device="cuda")
    offsets = torch.tensor([0, 128], device="cuda")
    leaves = [tensor.detach().requires_grad_() for tensor in (q, k, v)]

    def of_pytorch(*tensors: Tensor) -> Call:
        q, k, v = (tensor.transpose(1, 2) for tensor in tensors)
        return partial(scaled_dot_product_attention, q, k, v, is_causal=True)

    return {
        "attention": partial(softfuse.attention, q, k, v, causal=True),
        "attention, SDPA": of_pytorch(q, k, v),
        "attention for gradients": partial(softfuse.attention, *leaves, causal=True),
        "attention for gradients, SDPA": of_pytorch(*leaves),
        "attention, packed": partial(
            softfuse.attention, q[0], k[0], v[0], cu_seqlens_q=offsets, cu_seqlens_k=offsets
        ),
    }
