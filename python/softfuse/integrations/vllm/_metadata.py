"""One step of the engine, as all the layers of a group see it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import wraps
from typing import Any

import torch
from torch import Tensor
from vllm.v1.attention.backend import AttentionCGSupport, AttentionMetadataBuilder

from softfuse._library import Arguments
from softfuse.compat._vllm_masks import Queries
from softfuse.integrations.vllm._context_parallel import Shard, is_sharded, shard_of


def _once_for_each_step(method: Callable[..., Arguments]) -> Callable[..., Arguments]:
    @wraps(method)
    def cached(step: "Metadata", *arguments: Any) -> Arguments:
        # A graph must make its own, even if a warm-up has had this step before it.
        is_capturing = step.seq_lens.is_cuda and torch.cuda.is_current_stream_capturing()
        key = method, is_capturing, *arguments
        if key not in step._made:
            step._made[key] = method(step, *arguments)
        return step._made[key]

    return cached


@dataclass
class Metadata:
    """The names are vLLM's. It holds no longest length, since a graph would freeze that."""

    num_actual_tokens: int
    query_start_loc: Tensor
    seq_lens: Tensor
    block_table: Tensor
    slot_mapping: Tensor
    causal: bool | Tensor
    images: Tensor | None  # The span of each token's own image
    shard: Shard | None
    has_only_decodes: bool  # Known only with a shard, whose graphs hold uniform batches
    _made: dict[tuple[Any, ...], Arguments] = field(default_factory=dict, init=False)

    @_once_for_each_step
    def mask(
        self, reach: int, sees_images: bool, clamps_images: bool, has_cache: bool
    ) -> Arguments:
        """A layer's, as `causal` and a window where those can say it."""
        images = self.images if sees_images else None
        shard = self.shard if has_cache else None
        if images is None and shard is None and not isinstance(self.causal, Tensor):
            return {"causal": bool(self.causal), "window": (reach, reach)}
        if shard is not None and self.has_only_decodes and reach < 0:
            return {"causal": False}
        queries = Queries(self.num_actual_tokens, self.query_start_loc, self.seq_lens)
        spans = queries.window(self.causal, reach)
        if images is None:
            spans = spans[:, None]
        else:
            spans = queries.with_images(spans, images, reach if clamps_images else -1)
        return {"causal": False, "key_spans": shard.count_before(spans) if shard else spans}

    @_once_for_each_step
    def sequences(self, as_decodes: bool) -> Arguments:
        """As decodes, a token's bits do not depend on where its prompt was cut."""
        table, offsets, lengths = self.block_table, self.query_start_loc, self.seq_lens
        if as_decodes:
            ends = offsets[1:]
            offsets = torch.arange(self.num_actual_tokens + 1, dtype=ends.dtype, device=ends.device)
            requests = torch.searchsorted(ends, offsets[1:]).clamp_(max=len(ends) - 1)
            later_tokens = ends[requests] - offsets[1:]
            lengths = (lengths[requests] - later_tokens) * (later_tokens >= 0)
            table = table[requests]
        if self.shard is not None:
            lengths = self.shard.count_before(lengths)
        return {"block_table": table, "cu_seqlens_q": offsets, "seqlens_k": lengths}


class MetadataBuilder(AttentionMetadataBuilder[Metadata]):
    """Calls plan on the device, so any batch can replay a graph."""

    @classmethod
    def get_cudagraph_support(cls, vllm_config: Any, kv_cache_spec: Any) -> AttentionCGSupport:
        """Over a shard, a batch of decodes needs no mask, so it has graphs of its own."""
        is_uniform = is_sharded(vllm_config, kv_cache_spec)
        return AttentionCGSupport.UNIFORM_BATCH if is_uniform else AttentionCGSupport.ALWAYS

    def __init__(
        self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        self._shard = shard_of(vllm_config, kv_cache_spec)
        # A graph that was captured without images must find them at the same address later.
        self._images: Tensor | None = None
        if vllm_config.model_config.is_mm_prefix_lm:
            most_captured = vllm_config.compilation_config.max_cudagraph_capture_size or 0
            tokens = max(vllm_config.scheduler_config.max_num_batched_tokens, most_captured)
            self._images = torch.zeros(tokens, 2, dtype=torch.int32, device=device)

    def build(
        self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False
    ) -> Metadata:
        step = common_attn_metadata
        return Metadata(
            step.num_actual_tokens, step.query_start_loc, step.seq_lens, step.block_table_tensor,
            step.slot_mapping, step.causal, self._find_images(step), self._shard,
            self._shard is not None and step.max_query_len == 1,
        )  # fmt: skip

    def _find_images(self, step: Any) -> Tensor | None:
        if self._images is None:
            return None
        images = self._images[: step.num_actual_tokens]
        given = [(step.mm_req_doc_ranges or {}).get(row, []) for row in range(len(step.seq_lens))]
        if not any(given):
            return images.zero_()
        most = max(map(len, given))
        padded = [[*ranges, *[(0, 0)] * (most - len(ranges))] for ranges in given]
        ranges = torch.tensor(padded, dtype=torch.int32, device="cpu", pin_memory=images.is_cuda)
        queries = Queries(len(images), step.query_start_loc, step.seq_lens)
        return images.copy_(queries.images(ranges.to(images.device, non_blocking=True)))
