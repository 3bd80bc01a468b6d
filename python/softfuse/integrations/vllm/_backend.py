"""What vLLM may ask of the back end before it builds a model."""

from typing import Any, ClassVar

import torch
from vllm.v1.attention.backend import AttentionBackend, MultipleOf

from softfuse._explain import explain
from softfuse._paged import paged_attention
from softfuse.integrations.vllm._layer import CACHE_TYPES, Attention
from softfuse.integrations.vllm._metadata import MetadataBuilder


def _yes(*_: Any) -> bool:
    return True


class Backend(AttentionBackend):
    supported_kv_cache_dtypes: ClassVar[list[str]] = [*CACHE_TYPES]
    forward_includes_kv_cache_update = False

    supports_attn_type = supports_batch_invariance = supports_mm_prefix = staticmethod(_yes)
    supports_non_causal = supports_per_head_quant_scales = staticmethod(_yes)
    supports_sink = supports_sliding_window = staticmethod(_yes)

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"

    @staticmethod
    def get_impl_cls() -> type[Attention]:
        return Attention

    @staticmethod
    def get_builder_cls() -> type[MetadataBuilder]:
        return MetadataBuilder

    @staticmethod
    def get_supported_kernel_block_sizes(*_: Any, **__: Any) -> list[Any]:
        """Any size is right, and these are the fastest."""
        return [MultipleOf(16)]

    @classmethod
    def supports_compute_capability(cls, capability: Any) -> bool:
        return bool(capability.major >= 8)

    @classmethod
    def supports_combination(
        cls,
        head_size: int,
        dtype: torch.dtype,
        kv_cache_dtype: str | None,
        block_size: int | None,
        use_mla: bool,
        has_sink: bool,
        use_sparse: bool,
        use_mm_prefix: bool,
        device_capability: Any,
    ) -> str | None:
        """Why a call of these shapes and types would be refused, if it would."""
        with torch.device("meta"):
            q = torch.empty(1, 1, head_size, dtype=dtype)
            cache_dtype = CACHE_TYPES.get(kv_cache_dtype or "auto") or dtype
            caches = torch.empty(1, block_size or 16, 1, 2 * head_size, dtype=cache_dtype).chunk(
                2, -1
            )
            indices = [torch.empty(shape, dtype=torch.int32) for shape in ((1, 1), 2, 1)]
        try:
            explain(
                paged_attention,
                q,
                *caches,
                *indices,
                backend="sm90" if device_capability.major == 9 else "sm80",
            )
        except (ValueError, RuntimeError) as refusal:
            return str(refusal)
        return None

    # Newer versions of vLLM lay out the cache by themselves, in the same way.
    @staticmethod
    def get_kv_cache_shape(
        num_blocks: int,
        block_size: int,
        num_kv_heads: int,
        head_size: int,
        cache_dtype_str: str = "auto",
    ) -> tuple[int, ...]:
        return num_blocks, num_kv_heads, block_size, 2 * head_size

    @staticmethod
    def get_kv_cache_stride_order(include_num_layers_dimension: bool = False) -> tuple[int, ...]:
        from vllm.v1.attention.backends.triton_attn import TritonAttentionBackend

        return tuple(TritonAttentionBackend.get_kv_cache_stride_order(include_num_layers_dimension))
