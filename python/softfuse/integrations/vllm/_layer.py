"""One attention layer: the write to its cache, and attention over it."""

from typing import Any

import torch
from torch import Tensor
from vllm.v1.attention.backend import AttentionImpl, AttentionType

from softfuse._attention import attention
from softfuse._paged import paged_attention, write_kv_cache
from softfuse.integrations.vllm._metadata import Metadata
from softfuse.integrations.vllm._support import method, query_arguments, wants_fp8_queries

# vLLM stores an FP8 cache as bytes. None stands for the model's own type.
CACHE_TYPES = {
    "auto": None,
    "float16": torch.float16,
    "bfloat16": torch.bfloat16,
    "fp8": torch.float8_e4m3fn,
    "fp8_e4m3": torch.float8_e4m3fn,
    "fp8_e5m2": torch.float8_e5m2,
    "fp8_per_token_head": torch.float8_e4m3fn,
}


def row_width(head_size: int, cache_type: str) -> int:
    """Of a key or a value, which its scale may follow."""
    return head_size + (torch.float32.itemsize if cache_type == "fp8_per_token_head" else 0)


def cache_arguments(kv_cache: Tensor, head_size: int, cache_type: str) -> dict[str, Any]:
    """It is `[pages, Hkv, page_size, key and value]`, in any order of strides."""
    cache = kv_cache.view(CACHE_TYPES[cache_type] or kv_cache.dtype).transpose(1, 2)
    width = row_width(head_size, cache_type)
    keys, values = cache[..., :width], cache[..., width:]
    if width == head_size:
        return {"k_cache": keys, "v_cache": values}
    return {
        "k_cache": keys[..., :head_size],
        "v_cache": values[..., :head_size],
        "k_scale": keys[..., head_size:].view(torch.float32),
        "v_scale": values[..., head_size:].view(torch.float32),
    }


class Attention(AttentionImpl[Metadata]):
    can_return_lse_for_decode = supports_dcp = True
    supports_mtp_with_cp_non_trivial_interleave_size = True

    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int,
        alibi_slopes: list[float] | None,
        sliding_window: int | None,
        kv_cache_dtype: str,
        logits_soft_cap: float | None = None,
        attn_type: str = AttentionType.DECODER,
        kv_sharing_target_layer_name: str | None = None,
        sinks: Tensor | None = None,
    ) -> None:
        self.num_heads, self.head_size, self.num_kv_heads = num_heads, head_size, num_kv_heads
        self.scale, self.logits_soft_cap, self.sinks = float(scale), logits_soft_cap, sinks
        self.alibi_slopes = (
            None if alibi_slopes is None else torch.tensor(alibi_slopes, dtype=torch.float32)
        )
        self.kv_cache_dtype, self.attn_type = kv_cache_dtype, attn_type
        self.kv_sharing_target_layer_name = kv_sharing_target_layer_name
        self._has_cache = attn_type not in (AttentionType.ENCODER, AttentionType.ENCODER_ONLY)
        self._reach = -1 if sliding_window is None else sliding_window - 1
        self.sliding_window = (
            self._reach,
            0 if self._has_cache and self._reach >= 0 else self._reach,
        )
        self._method = method()
        self.supports_quant_query_input = (
            wants_fp8_queries(kv_cache_dtype) and self._has_cache and self.dcp_world_size == 1
        )
        if self.dcp_world_size > 1 and self._has_cache:
            for what, is_asked in {
                "ALiBi": alibi_slopes is not None,
                "batch invariance": bool(self._method),
                "cross-attention": attn_type == AttentionType.ENCODER_DECODER,
            }.items():
                if is_asked:
                    raise ValueError(f"softfuse: decode context parallelism cannot go with {what}")

    def do_kv_cache_update(
        self, layer: Any, key: Tensor, value: Tensor, kv_cache: Tensor, slot_mapping: Tensor
    ) -> None:
        if self._has_cache:
            tokens = len(slot_mapping)
            caches = self._caches(layer, kv_cache)
            write_kv_cache(key[:tokens], value[:tokens], slots=slot_mapping, **caches)

    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        attn_metadata: Metadata | None,
        output: Tensor,
        output_scale: Tensor | None = None,
        output_block_scale: Tensor | None = None,
    ) -> Tensor:
        if output_scale is not None or output_block_scale is not None:
            raise NotImplementedError("softfuse: the vLLM back end does not quantise its output")
        step = attn_metadata
        if step is None:  # The engine is only measuring its memory.
            return output.zero_()
        tokens = step.num_actual_tokens
        options: dict[str, Any] = {
            "scale": self.scale,
            "softcap": self.logits_soft_cap or None,
            "alibi_slopes": self.alibi_slopes,
            "sinks": self.sinks,
            "out": output[:tokens],
        }
        options |= step.mask(
            self._reach,
            self._has_cache and layer.use_mm_prefix,
            getattr(layer, "mm_prefix_clamp_sliding_window", False),
            self._has_cache,
        )
        if self._has_cache:
            options |= step.sequences(bool(self._method) and options["causal"])
            options |= query_arguments(layer, query)
            attend = paged_attention if step.shard is None else step.shard.attend
            attend(query[:tokens], **self._caches(layer, kv_cache), **options, **self._method)
        else:
            offsets = step.query_start_loc
            attention(
                query[:tokens],
                key[:tokens],
                value[:tokens],
                cu_seqlens_q=offsets,
                cu_seqlens_k=offsets,
                **options,
            )
        return output

    def _caches(self, layer: Any, kv_cache: Tensor) -> dict[str, Any]:
        caches = cache_arguments(kv_cache, self.head_size, self.kv_cache_dtype)
        if self.kv_cache_dtype.startswith("fp8") and "k_scale" not in caches:
            caches.update(k_scale=layer._k_scale.view(-1), v_scale=layer._v_scale.view(-1))
        return caches
