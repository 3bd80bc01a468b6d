"""One step of the engine, as all the layers of a group see it."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from vllm.v1.attention.backend import AttentionCGSupport, AttentionMetadataBuilder

from softfuse.compat._vllm_masks import Queries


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
    _spans: dict[tuple[Any, ...], Tensor] = field(default_factory=dict, init=False)

    def key_spans(self, reach: int, sees_images: bool, clamps_images: bool) -> Tensor | None:
        """The whole mask of a layer, unless `causal` and a window can say it."""
        images = self.images if sees_images else None
        if images is None and not isinstance(self.causal, Tensor):
            return None
        # A graph must make its own, even if a warm-up has had this step before it.
        is_capturing = self.seq_lens.is_cuda and torch.cuda.is_current_stream_capturing()
        key = reach, sees_images, clamps_images, is_capturing
        if key not in self._spans:
            queries = Queries(self.num_actual_tokens, self.query_start_loc, self.seq_lens)
            spans = queries.window(self.causal, reach)
            self._spans[key] = (
                spans[:, None]
                if images is None
                else queries.with_images(spans, images, reach if clamps_images else -1)
            )
        return self._spans[key]


class MetadataBuilder(AttentionMetadataBuilder[Metadata]):
    """Calls plan on the device, so any batch can replay a graph."""

    _cudagraph_support = AttentionCGSupport.ALWAYS

    def __init__(
        self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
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
            step.slot_mapping, step.causal, self._find_images(step),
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
