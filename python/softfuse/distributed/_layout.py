"""Which tokens a rank holds, and which of another rank's keys its queries see.

A sequence is cut into two chunks for each rank. Rank r holds the rth from the start and the rth
from the end, so under a causal mask every rank has the same work.
"""

from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor


def _chunks_of(rank: int, ranks: int) -> tuple[int, int]:
    return rank, 2 * ranks - 1 - rank


def split_sequence(whole: Tensor, process_group: Any = None, dim: int = 1) -> Tensor:
    """This rank's slice of tokens, positions or anything else that lies along the sequence."""
    ranks = dist.get_world_size(process_group)
    length, rest = divmod(whole.shape[dim], 2 * ranks)
    if rest:
        raise ValueError(
            f"softfuse: the sequence has {whole.shape[dim]} tokens; pad it to a multiple of "
            f"{2 * ranks}, twice the ranks"
        )
    chunks = _chunks_of(dist.get_rank(process_group), ranks)
    return torch.cat([whole.narrow(dim, chunk * length, length) for chunk in chunks], dim)


def join_sequence(part: Tensor, process_group: Any = None, dim: int = 1) -> Tensor:
    """All ranks' slices, in the sequence's order. The result has no gradient."""
    part = part.detach().contiguous()
    parts = [torch.empty_like(part) for _ in range(dist.get_world_size(process_group))]
    dist.all_gather(parts, part, group=process_group)
    early, late = zip(*(slice_.tensor_split(2, dim) for slice_ in parts), strict=True)
    return torch.cat([*early, *reversed(late)], dim)


class Block(NamedTuple):
    """One call of attention: as many queries as keys, and the window between them."""

    queries: slice
    keys: slice
    window: tuple[int, int]
    first_key: int  # Within the whole sequence


class Layout(NamedTuple):
    ranks: int
    length: int  # Of a chunk
    left: int  # Neither side is -1 here.
    right: int

    def blocks(self, rank: int, owner: int) -> list[Block]:
        """What one rank's queries compute with another's keys."""
        found = []
        for query_half, query_chunk in enumerate(_chunks_of(rank, self.ranks)):
            for key_half, key_chunk in enumerate(_chunks_of(owner, self.ranks)):
                ahead = (query_chunk - key_chunk) * self.length
                # Where the window misses the block's diagonal, move to the nearest that it holds.
                shift = min(max(ahead, -self.right), self.left) - ahead
                size = self.length - abs(shift)
                if size > 0:
                    first_query = query_half * self.length + max(shift, 0)
                    first_key = key_half * self.length + max(-shift, 0)
                    sides = self.left - ahead - shift, self.right + ahead + shift
                    left, right = (-1 if side >= size else side for side in sides)
                    queries = slice(first_query, first_query + size)
                    keys = slice(first_key, first_key + size)
                    found.append(
                        Block(
                            queries, keys, (left, right), key_chunk * self.length + max(-shift, 0)
                        )
                    )
        return found

    def keys_seen(self, rank: int, owner: int) -> slice:
        spans = [block.keys for block in self.blocks(rank, owner)] or [slice(0, 0)]
        return slice(min(span.start for span in spans), max(span.stop for span in spans))
