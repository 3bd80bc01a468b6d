"""Calls of softfuse.compat whose cost is all on the host, each beside the calls it replaces."""

from functools import partial

import torch

import softfuse
from bench.harness.timing import Call
from softfuse.compat import aiter, cut_cross_entropy, flash_attn, liger, vllm
from softfuse.compat.torch import scaled_dot_product_attention

TRAINABLE = (
    *("flash_attn_func", "flash_attn_qkvpacked_func", "flash_attn_kvpacked_func"),
    *("flash_attn_varlen_func", "flash_attn_varlen_qkvpacked_func"),
    *("flash_attn_varlen_kvpacked_func", "scaled_dot_product_attention"),
    *("cut_cross_entropy", "liger"),
)


def _pairs(with_gradients: bool) -> dict[str, tuple[Call, Call]]:
    with torch.device("cuda"):
        qkv = torch.randn(2, 128, 3, 8, 128, dtype=torch.bfloat16)
        k_cache, v_cache = torch.randn(2, 2, 1024, 8, 128, dtype=torch.bfloat16)
        offsets, table = torch.arange(3, dtype=torch.int32), torch.arange(2).view(2, 1)
        lengths, slots = torch.tensor([1000, 1000]), torch.tensor([999, 2023])
        weight, targets = torch.randn(256, 128, dtype=torch.bfloat16), torch.arange(8)
    q, k, v = qkv.requires_grad_(with_gradients).unbind(2)
    step, token = q[:, :1].contiguous(), q[:, 0].contiguous()
    out, hidden, key_offsets = torch.empty_like(token), token[0], offsets * 1000
    cache, heads_first = (
        (k_cache, v_cache),
        (q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)),
    )

    dense = partial(softfuse.attention, q, k, v, causal=True)
    packed = partial(softfuse.attention, *[token] * 3, cu_seqlens_q=offsets, cu_seqlens_k=offsets)
    paged = partial(softfuse.paged_attention, token, *cache, table, offsets, lengths)
    write = partial(softfuse.write_kv_cache, token, token, *cache, slots)
    loss = partial(softfuse.linear_cross_entropy, hidden, weight, targets)
    unified = (token, *cache, out, offsets, 1, lengths, 1000, 0.1, True, (-1, -1), table, 0)
    no_scales, cuts = (None, None, None), (offsets, offsets, 1, 1)
    varlen = flash_attn.flash_attn_varlen_func
    with_cache = partial(flash_attn.flash_attn_with_kvcache, step, *cache, cache_seqlens=lengths)
    return {
        "vllm": (partial(vllm.unified_attention, *unified, *no_scales), partial(paged, out=out)),
        "aiter": (partial(aiter.unified_attention, *unified, *no_scales), partial(paged, out=out)),
        "flash_attn_func": (partial(flash_attn.flash_attn_func, q, k, v, causal=True), dense),
        "flash_attn_qkvpacked_func": (
            partial(flash_attn.flash_attn_qkvpacked_func, qkv, causal=True),
            dense,
        ),
        "flash_attn_kvpacked_func": (
            partial(flash_attn.flash_attn_kvpacked_func, q, qkv[:, :, 1:], causal=True),
            dense,
        ),
        "flash_attn_varlen_func": (partial(varlen, token, token, token, *cuts), packed),
        "flash_attn_varlen_qkvpacked_func": (
            partial(flash_attn.flash_attn_varlen_qkvpacked_func, qkv[:, 0], offsets, 1),
            packed,
        ),
        "flash_attn_varlen_kvpacked_func": (
            partial(flash_attn.flash_attn_varlen_kvpacked_func, token, qkv[:, 0, 1:], *cuts),
            packed,
        ),
        "flash_attn_varlen_func, paged": (
            partial(varlen, token, *cache, offsets, key_offsets, 1, 1000, block_table=table),
            paged,
        ),
        "flash_attn_with_kvcache": (with_cache, paged),
        "flash_attn_with_kvcache, appending": (
            partial(with_cache, step, step),
            lambda: (write(), paged()),
        ),
        "scaled_dot_product_attention": (
            partial(scaled_dot_product_attention, *heads_first, is_causal=True),
            dense,
        ),
        "cut_cross_entropy": (
            partial(cut_cross_entropy.linear_cross_entropy, hidden, weight, targets),
            loss,
        ),
        "liger": (partial(liger.LigerFusedLinearCrossEntropyLoss(), weight, hidden, targets), loss),
    }


def _under_autocast(call: Call) -> Call:
    wrapped: Call = torch.autocast("cuda", torch.bfloat16)(call)
    return wrapped


def small_calls() -> dict[str, tuple[Call, Call]]:
    pairs = _pairs(with_gradients=False)
    for name, (call, baseline) in _pairs(with_gradients=True).items():
        if name in TRAINABLE:
            pairs[f"{name}, gradients"] = call, baseline
            pairs[f"{name}, gradients and autocast"] = (
                _under_autocast(call),
                _under_autocast(baseline),
            )
    return pairs
