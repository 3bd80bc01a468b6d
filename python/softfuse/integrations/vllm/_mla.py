"""Multi-head latent attention. We attend to the latent cache, and vLLM does the rest.

That rest is the projections, the write to the cache, and long prefills, for which it expands the
latents into keys and values.
"""

from typing import Any, ClassVar

import torch
from torch import Tensor
from vllm.model_executor.layers.attention.mla_attention import (
    MLACommonBackend,
    MLACommonImpl,
    MLACommonMetadataBuilder,
    QueryLenSupport,
)
from vllm.v1.attention.backend import AttentionCGSupport

from softfuse._paged import paged_attention
from softfuse.compat._mla import DEEPSEEK_ROW_BYTES, latent_cache
from softfuse.integrations.vllm._layer import CACHE_TYPES
from softfuse.integrations.vllm._support import (
    PagedBackend,
    method,
    query_arguments,
    wants_fp8_queries,
)

Queries = Tensor | tuple[Tensor, Tensor]
DEEPSEEK_FP8 = "fp8_ds_mla"


def attend_to_latents(impl: Any, layer: Any, q: Queries, kv_cache: Tensor, **arguments: Any) -> Any:
    """q may come as its latent and its rotary columns. The cache is `[pages, page_size, row]`."""
    caches = latent_cache(kv_cache.unsqueeze(2), impl.kv_lora_rank)
    if kv_cache.itemsize == 1 and "k_scale" not in caches:
        caches["k_scale"] = caches["v_scale"] = layer._k_scale.view(-1)
    q = q if isinstance(q, Tensor) else torch.cat(q, dim=-1)
    arguments |= query_arguments(layer, q)
    return paged_attention(q, **caches, scale=impl.scale, **arguments, **method())


class LatentAttention(MLACommonImpl[Any]):
    can_return_lse_for_decode = supports_dcp = True
    supports_pcp = False

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.supports_quant_query_input = wants_fp8_queries(self.kv_cache_dtype)

    def forward_mqa(
        self, q: Queries, kv_c_and_k_pe_cache: Tensor, attn_metadata: Any, layer: Any
    ) -> tuple[Tensor, Tensor]:
        decodes = attn_metadata.decode
        out, lse = attend_to_latents(
            self, layer, q, kv_c_and_k_pe_cache, block_table=decodes.block_table,
            cu_seqlens_q=attn_metadata.query_start_loc[: attn_metadata.num_decodes + 1],
            seqlens_k=decodes.seq_lens, return_lse=True,
        )  # fmt: skip
        return out, lse.T


class LatentMetadataBuilder(MLACommonMetadataBuilder[Any]):
    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH
    query_len_support = QueryLenSupport.VARLEN
    # Up to this many queries attend to the latents, as with vLLM's FlashMLA back end.
    reorder_batch_threshold = 128


class MLABackend(PagedBackend, MLACommonBackend):
    supported_kv_cache_dtypes: ClassVar[list[str]] = [
        "auto", "float16", "bfloat16", "fp8", "fp8_e4m3",
    ]  # fmt: skip

    @staticmethod
    def get_impl_cls() -> type[Any]:
        return LatentAttention

    @staticmethod
    def get_builder_cls() -> type[Any]:
        return LatentMetadataBuilder

    @classmethod
    def example_caches(cls, q: Tensor, page_size: int, cache_type: str) -> dict[str, Any]:
        if cache_type == DEEPSEEK_FP8:
            cache = q.new_empty(1, page_size, 1, DEEPSEEK_ROW_BYTES, dtype=torch.uint8)
        else:
            cache = q.new_empty(1, page_size, 1, q.shape[-1], dtype=CACHE_TYPES[cache_type])
        return latent_cache(cache, min(q.shape[-1], 512))
