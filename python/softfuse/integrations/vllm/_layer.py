"""One attention layer: the write to its cache, and attention over it."""

from typing import Any

import torch
from torch import Tensor
from vllm import envs
from vllm.v1.attention.backend import AttentionImpl, AttentionType

from softfuse._attention import attention
from softfuse._paged import paged_attention, write_kv_cache
from softfuse.integrations.vllm._metadata import Metadata

# vLLM stores an FP8 cache as bytes. None stands for the model's own type.
CACHE_TYPES = {
    "auto": None,
    "float16": torch.float16,
    "bfloat16": torch.bfloat16,
    "fp8": torch.float8_e4m3fn,
    "fp8_e4m3": torch.float8_e4m3fn,
    "fp8_e5m2": torch.float8_e5m2,
}


class Attention(AttentionImpl[Metadata]):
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
        # Without KV splits, a token's bits do not depend on how its prompt was cut either.
        self._method: dict[str, Any] = (
            {"batch_invariant": True, "num_splits": 1} if envs.VLLM_BATCH_INVARIANT else {}
        )

    def do_kv_cache_update(
        self, layer: Any, key: Tensor, value: Tensor, kv_cache: Tensor, slot_mapping: Tensor
    ) -> None:
        if self._has_cache:
            tokens = len(slot_mapping)
            write_kv_cache(
                key[:tokens],
                value[:tokens],
                *self._halves(kv_cache),
                slot_mapping,
                **self._scales(layer),
            )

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

        spans = step.key_spans(
            self._reach,
            self._has_cache and layer.use_mm_prefix,
            getattr(layer, "mm_prefix_clamp_sliding_window", False),
        )
        if spans is None:
            options |= {"causal": bool(step.causal), "window": (self._reach, self._reach)}
        else:
            options |= {"causal": False, "key_spans": spans}
        if self._has_cache:
            keys, values = self._halves(kv_cache)
            paged_attention(
                query[:tokens], keys, values, step.block_table, step.query_start_loc,
                step.seq_lens, **options, **self._scales(layer), **self._method,
            )  # fmt: skip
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

    def _halves(self, kv_cache: Tensor) -> tuple[Tensor, Tensor]:
        """It is `[pages, Hkv, page_size, D + D]`, in any order of strides."""
        cache = kv_cache.view(CACHE_TYPES[self.kv_cache_dtype] or kv_cache.dtype).transpose(1, 2)
        return cache[..., : self.head_size], cache[..., self.head_size :]

    def _scales(self, layer: Any) -> dict[str, Any]:
        if not self.kv_cache_dtype.startswith("fp8"):
            return {}
        return {"k_scale": layer._k_scale.view(-1), "v_scale": layer._v_scale.view(-1)}
