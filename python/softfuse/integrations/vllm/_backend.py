"""The back end for every model without latent attention."""

from typing import Any, ClassVar

from torch import Tensor

from softfuse.integrations.vllm._layer import CACHE_TYPES, Attention, cache_arguments, row_width
from softfuse.integrations.vllm._metadata import MetadataBuilder
from softfuse.integrations.vllm._support import PagedBackend, yes


def _triton_backend() -> Any:
    """Our cache has the same layout."""
    from vllm.v1.attention.backends.triton_attn import TritonAttentionBackend

    return TritonAttentionBackend


class Backend(PagedBackend):
    supported_kv_cache_dtypes: ClassVar[list[str]] = [*CACHE_TYPES]
    forward_includes_kv_cache_update = False

    supports_attn_type = supports_mm_prefix = supports_non_causal = staticmethod(yes)
    supports_per_head_quant_scales = supports_sink = supports_sliding_window = staticmethod(yes)
    supports_batch_invariance = staticmethod(yes)

    @staticmethod
    def get_impl_cls() -> type[Attention]:
        return Attention

    @staticmethod
    def get_builder_cls() -> type[MetadataBuilder]:
        return MetadataBuilder

    @classmethod
    def example_caches(cls, q: Tensor, page_size: int, cache_type: str) -> dict[str, Any]:
        shape = cls.get_kv_cache_shape(1, page_size, 1, q.shape[-1], cache_type)
        cache = q.new_empty(shape, dtype=CACHE_TYPES[cache_type])
        return cache_arguments(cache, q.shape[-1], cache_type)

    # Newer versions of vLLM lay out the cache from the first, and older ones from the other two.
    @classmethod
    def customize_spec(cls, spec: Any) -> Any:
        return _triton_backend().customize_spec(spec)

    @staticmethod
    def get_kv_cache_shape(
        num_blocks: int,
        block_size: int,
        num_kv_heads: int,
        head_size: int,
        cache_dtype_str: str = "auto",
    ) -> tuple[int, ...]:
        return num_blocks, num_kv_heads, block_size, 2 * row_width(head_size, cache_dtype_str)

    @staticmethod
    def get_kv_cache_stride_order(include_num_layers_dimension: bool = False) -> tuple[int, ...]:
        return tuple(_triton_backend().get_kv_cache_stride_order(include_num_layers_dimension))
