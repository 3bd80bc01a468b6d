"""Decode context parallelism: ranks that share a KV head each hold a part of its keys.

Every rank attends with all the ranks' query heads to its own keys, and the results are merged by
their lse. A rank's keys keep their order, so a span of positions is a span of its keys too.
"""

from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.nn.functional import pad
from vllm.distributed import get_dcp_group

from softfuse._paged import paged_attention


@dataclass(frozen=True)
class Shard:
    """The ranks take a sequence's tokens in turns, `interleave` at a time."""

    group: Any
    interleave: int

    def count_before(self, positions: Tensor) -> Tensor:
        """How many of this rank's keys lie before each position."""
        turn = self.interleave * self.group.world_size
        positions = positions.clamp(min=0)
        begun = positions % turn - self.interleave * self.group.rank_in_group
        own: Tensor = positions // turn * self.interleave + begun.clamp(0, self.interleave)
        return own

    def attend(self, q: Tensor, out: Tensor, sinks: Tensor | None, **arguments: Any) -> None:
        ranks, rank, heads = self.group.world_size, self.group.rank_in_group, q.shape[1]
        if sinks is not None:  # Each counts once, on the rank that has its head.
            sinks = pad(sinks, (rank * heads, (ranks - 1 - rank) * heads), value=-float("inf"))
        queries = self.group.all_gather(q.contiguous(), dim=1)
        partial, lse = paged_attention(queries, sinks=sinks, **arguments, return_lse=True)
        # A row of padding has no keys on any rank.
        shares = self.group.all_gather(lse[None], dim=0).softmax(0)[rank].nan_to_num()
        out.copy_(self.group.reduce_scatter(partial * shares.T[..., None], dim=1))


def is_sharded(vllm_config: Any, kv_cache_spec: Any) -> bool:
    """Newer versions of vLLM keep some caches whole on every rank."""
    is_parallel = vllm_config.parallel_config.decode_context_parallel_size > 1
    return is_parallel and getattr(kv_cache_spec, "dcp_sharded", True)


def shard_of(vllm_config: Any, kv_cache_spec: Any) -> Shard | None:
    if not is_sharded(vllm_config, kv_cache_spec):
        return None
    return Shard(get_dcp_group(), vllm_config.parallel_config.cp_kv_cache_interleave_size)
