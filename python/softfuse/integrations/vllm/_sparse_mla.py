"""Top-k sparse latent attention, as in DeepSeek-V3.2. One call serves decodes and prefills."""

from dataclasses import dataclass
from typing import Any, ClassVar

from torch import Tensor
from vllm.v1.attention.backend import AttentionCGSupport, AttentionMetadataBuilder, MLAAttentionImpl

from softfuse.compat._mla import DEEPSEEK_ROW_BYTES
from softfuse.integrations.vllm._mla import DEEPSEEK_FP8, MLABackend, Queries, attend_to_latents
from softfuse.integrations.vllm._support import yes


@dataclass
class SparseMetadata:
    """The names are vLLM's. Its layer takes every request for a decode."""

    num_actual_tokens: int
    num_decode_tokens: int
    num_decodes: int
    query_start_loc: Tensor
    seq_lens: Tensor
    block_table: Tensor
    slot_mapping: Tensor
    num_prefills: int = 0
    prefill: None = None
    shardq: None = None


class SparseMetadataBuilder(AttentionMetadataBuilder[SparseMetadata]):
    _cudagraph_support = AttentionCGSupport.ALWAYS

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)  # vLLM's is abstract.

    def build(
        self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False
    ) -> SparseMetadata:
        step = common_attn_metadata
        return SparseMetadata(
            step.num_actual_tokens, step.num_actual_tokens, step.num_reqs, step.query_start_loc,
            step.seq_lens, step.block_table_tensor, step.slot_mapping,
        )  # fmt: skip


class SparseLatentAttention(MLAAttentionImpl[SparseMetadata]):
    is_sparse = True
    supports_dense_mha_prefill = supports_pcp = False

    def __init__(
        self,
        *,
        num_heads: int,
        head_size: int,
        scale: float,
        kv_lora_rank: int,
        indexer: Any = None,
        topk_indices_buffer: Tensor | None = None,
        sinks: Tensor | None = None,
        **_: Any,
    ) -> None:
        if sinks is not None:
            raise NotImplementedError("softfuse: the vLLM back end has no sinks for sparse MLA")
        self.num_heads, self.head_size, self.scale = num_heads, head_size, float(scale)
        self.kv_lora_rank = kv_lora_rank
        # A layer without an indexer reads what an earlier one chose.
        self._indexer, self.topk_indices_buffer = indexer, topk_indices_buffer

    def record_logical_topk_ready(self) -> None:
        """vLLM's own back ends start to turn indices into slots here. Our call does that itself."""

    def forward_mqa(
        self, q: Queries, kv_c_and_k_pe_cache: Tensor, attn_metadata: SparseMetadata, layer: Any
    ) -> tuple[Tensor, None]:
        step = attn_metadata
        chooser: Any = self if self._indexer is None else self._indexer
        out = attend_to_latents(
            self, layer, q, kv_c_and_k_pe_cache, block_table=step.block_table,
            cu_seqlens_q=step.query_start_loc, seqlens_k=step.seq_lens, causal=False,
            key_indices=chooser.topk_indices_buffer[: step.num_actual_tokens],
        )  # fmt: skip
        return out, None


class SparseMLABackend(MLABackend):
    supported_kv_cache_dtypes: ClassVar[list[str]] = [
        *MLABackend.supported_kv_cache_dtypes,
        DEEPSEEK_FP8,
    ]
    is_sparse = supports_batch_invariance = staticmethod(yes)

    @staticmethod
    def get_impl_cls() -> type[Any]:
        return SparseLatentAttention

    @staticmethod
    def get_builder_cls() -> type[Any]:
        return SparseMetadataBuilder

    @staticmethod
    def get_kv_cache_shape(
        num_blocks: int,
        block_size: int,
        num_kv_heads: int,
        head_size: int,
        cache_dtype_str: str = "auto",
    ) -> tuple[int, ...]:
        row = DEEPSEEK_ROW_BYTES if cache_dtype_str == DEEPSEEK_FP8 else head_size
        return num_blocks, block_size, row
