"""Continuous batching, as in `generate_batch`, with attention that reads the cache in place.

A layer hands its new keys and values to the cache, which would gather a copy of all the others.
Ours keeps them as they are, and leaves the rest to attention.
"""

import copy
from dataclasses import dataclass, field
from importlib.util import find_spec
from typing import Any

import torch
import transformers
from torch import Tensor

from softfuse._arguments import HALF_TYPES
from softfuse._attention import attention
from softfuse._merge import merge_attention
from softfuse._paged import paged_attention, write_kv_cache

# The keyword under which a layer's attention finds its `Layer`.
KEYWORD = "softfuse_layer"
_ALLOCATORS = ("FullAttentionCacheAllocator", "SlidingAttentionCacheAllocator")


def start_batching(model: Any, method: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Wraps `init_continuous_batching`, which admits an attention function only by its name."""
    name = model.config._attn_implementation
    if name != "softfuse":
        return method(*args, **kwargs)
    if not find_spec("transformers.generation.continuous_batching.cache_allocators"):
        raise NotImplementedError(
            "softfuse: continuous batching is tested with transformers 5.27, and the cache of "
            f"{transformers.__version__} is laid out otherwise; upgrade it"
        )
    if model.dtype not in HALF_TYPES:
        raise ValueError(
            f"softfuse: the model is {model.dtype}; continuous batching needs bfloat16 or float16"
        )
    # Such a name needs no mask, and so gets CUDA graphs and asynchronous batches by default.
    model.config._attn_implementation = "flash_softfuse"
    try:
        return method(*args, **kwargs)
    finally:
        model.config._attn_implementation = name


def read_in_place(cache: Any) -> Any:
    """For one call of the model. Any other kind of cache is returned as it is."""
    if not hasattr(cache, "layer_to_allocator") or "update" in vars(cache):
        return cache
    own = copy.copy(cache)
    own.update = _Update(cache)
    return own


@dataclass
class _Update:
    cache: Any
    # For each group of layers that the cache allocates for.
    groups: dict[int, "_Group"] = field(default_factory=dict)

    @torch.compiler.disable
    def __call__(
        self, key_states: Tensor, value_states: Tensor, layer_idx: int, kwargs: dict[str, Any]
    ) -> Any:
        allocator = self.cache.layer_to_allocator[layer_idx]
        # A model with latent attention expands what it reads, so it needs the copy.
        if type(allocator).__name__ not in _ALLOCATORS:
            return self.cache.update(key_states, value_states, layer_idx, kwargs)
        if allocator.index not in self.groups:
            self.groups[allocator.index] = _Group(allocator, kwargs)
        caches = allocator._kv_page_views[layer_idx]
        kwargs[KEYWORD] = Layer(self.groups[allocator.index], caches, key_states, value_states)
        return key_states, value_states


class _Group:
    """Where a batch's keys lie, which is the same for all the layers of a group."""

    def __init__(self, allocator: Any, batch: dict[str, Any]) -> None:
        self.offsets, self.max_queries = batch["cu_seq_lens_q"], batch["max_length_q"]
        writes = batch["write_index"][allocator.index]
        self.window: int | None = getattr(allocator, "sliding_window", None)
        self.table: Tensor | None = None
        key_offsets, reads = (
            batch["cu_seq_lens_k"][allocator.layer_type],
            batch["read_index"][allocator.index],
        )
        self.lengths: Tensor = key_offsets.diff()
        # Pages of keys and of values alternate, and a slot counts only its own kind. Padding, and
        # tokens that leave a window at once, would all be written to one place.
        page = allocator.tokens_per_page
        slots = writes // (2 * page) * page + writes % page
        self.slots: Tensor = slots.masked_fill(writes == allocator.write_trash_index, -1)
        if len(reads) == 0:
            return

        # A window's keys lie in a ring, so each is a page of its own.
        self.page_size = 1 if self.window else page
        most = batch["max_length_k"][allocator.layer_type]
        firsts = torch.arange(
            0, min(most, self.window or most), self.page_size, device=reads.device
        )
        self.table = reads[(key_offsets[:-1, None] + firsts).clamp(max=len(reads) - 1)]
        if self.window is None:
            self.table = self.table // self.page_size
        elif self.max_queries == 1:
            new = writes[self.offsets[:-1].clamp(max=len(writes) - 1)]
            self.table = self.table.where(self.table != allocator.sentinel_index, new[:, None])
        else:
            self.lengths = self.lengths - self.offsets.diff()
            self.spans = self._spans_of_cached_keys(self.window)

    def _spans_of_cached_keys(self, window: int) -> Tensor:
        queries = torch.arange(len(self.slots), device=self.slots.device, dtype=self.offsets.dtype)
        sequences = torch.bucketize(queries, self.offsets[1:-1], right=True)
        ends = self.lengths[sequences]
        starts = ends + (queries - self.offsets[sequences]) - (window - 1)
        return torch.stack([starts, ends], -1)[:, None]


@dataclass(frozen=True)
class Layer:
    group: _Group
    caches: tuple[Tensor, Tensor]
    key: Tensor
    value: Tensor

    @torch.compiler.disable
    def attend(self, query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
        """From `[1, heads, T, D]` to `[1, T, heads, D]`. It writes the new keys and values too."""
        if key is not self.key or value is not self.value:
            raise NotImplementedError(
                "softfuse: this model changes its keys after it has cached them, so they "
                "cannot be read in place"
            )
        q, k, v = (tensor[0].transpose(0, 1) for tensor in (query, key, value))
        group = self.group
        reads_ring_first = group.window is not None and group.max_queries > 1
        if group.table is None:
            out = self._over_new_keys(q, k, v, **options)
        elif reads_ring_first:
            cached = self._over_cache(
                q, causal=False, key_spans=group.spans, return_lse=True, **options | {"sinks": None}
            )
            out, _ = merge_attention(
                *cached, *self._over_new_keys(q, k, v, return_lse=True, **options)
            )
        write_kv_cache(k, v, self.caches[0][::2], self.caches[1][::2], group.slots)
        if group.table is not None and not reads_ring_first:
            out = self._over_cache(q, **options)
        return out[None]  # type: ignore[no-any-return]

    def _over_new_keys(self, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Any:
        group = self.group
        return attention(
            q, k, v, cu_seqlens_q=group.offsets, cu_seqlens_k=group.offsets,
            max_seqlen_q=group.max_queries, max_seqlen_k=group.max_queries,
            window=(-1 if group.window is None else group.window - 1, 0), **options,
        )  # fmt: skip

    def _over_cache(self, q: Tensor, **options: Any) -> Any:
        group = self.group
        assert group.table is not None
        k_cache, v_cache = (
            cache.view(-1, group.page_size, *cache.shape[2:]) for cache in self.caches
        )
        return paged_attention(
            q,
            k_cache,
            v_cache,
            group.table,
            group.offsets,
            group.lengths,
            max_seqlen_q=group.max_queries,
            **options,
        )
