"""A cache of multi-head latent attention, as the arguments of `paged_attention`."""

from typing import Any

import torch
from torch import Tensor

# A token of DeepSeek-V3.2's FP8 cache: the latent's values, their scales, and the rotary columns.
_DEEPSEEK_BYTES = (512, 16, 128)
DEEPSEEK_ROW_BYTES = sum(_DEEPSEEK_BYTES)


def latent_cache(cache: Tensor, latent_dim: int) -> dict[str, Any]:
    """`cache` is `[pages, page_size, Hkv, row]`. All the results are views of it."""
    if cache.itemsize > 1 or cache.shape[-1] != DEEPSEEK_ROW_BYTES:
        return {"k_cache": cache, "v_cache": cache[..., :latent_dim]}
    latent, scales, rope = cache.split(_DEEPSEEK_BYTES, dim=-1)
    latent, scales = latent.view(torch.float8_e4m3fn), scales.view(torch.float32)
    if latent_dim != latent.shape[-1]:
        raise ValueError(
            f"softfuse: head_dim_v is {latent_dim}; with DeepSeek's FP8 cache it must be "
            f"{latent.shape[-1]}"
        )
    return {
        "k_cache": latent,
        "v_cache": latent,
        "k_scale": scales,
        "v_scale": scales,
        "k_rope_cache": rope.view(torch.bfloat16),
    }
