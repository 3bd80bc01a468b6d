"""Keeps the documents of a batch apart, in memory that grows with its tokens."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.utils.import_utils import is_tracing

from softfuse._attention import attention


class _Gather(NamedTuple):
    """The row and the column of each token that takes part."""

    queries: Tensor
    keys: Tensor
    # These have one document, and get what they would in a batch of their like.
    other_rows: Tensor


class Packing:
    """The queries are the last keys. In a row with several documents, a pad sees no key."""

    def __init__(
        self, numbers: Tensor, is_real: Tensor | None, queries: int, window: tuple[int, int]
    ) -> None:
        """`numbers` and `is_real` are `[B, keys]`."""
        self.numbers, self.is_real, self.queries = numbers, is_real, queries
        self.offsets: tuple[Tensor, Tensor] | None = None
        self.gather: _Gather | None = None
        # One query's mask is no larger than the padding's, and an export cannot count documents.
        if queries > 1 and not is_tracing(numbers):
            self._lay_out(has_window=max(window) > 0)
        self.bias = self.as_mask() if self.offsets is None else None

    def as_mask(self) -> Tensor:
        """`[B, 1, queries, keys]`, without the window."""
        is_seen = self.numbers[:, -self.queries :, None] == self.numbers[:, None]
        if self.is_real is not None:
            sees = self.is_real[:, -self.queries :] | (self.numbers[:, -1:] == 0)
            is_seen &= self.is_real[:, None] & sees[:, :, None]
        return is_seen[:, None]

    def _lay_out(self, has_window: bool) -> None:
        numbers, queries = self.numbers, self.queries
        starts = numbers.diff(prepend=numbers[:, :1] - 1).flatten() != 0
        if self.is_real is None and queries == numbers.shape[1]:
            offsets = torch.cat([starts, starts.new_ones(1)]).nonzero()[:, 0]
            self.offsets = offsets, offsets
            return

        sequences = starts.cumsum(0).view_as(numbers) - 1
        takes_part = numbers >= numbers[:, -queries, None]
        is_packed = torch.ones_like(numbers[:, 0], dtype=torch.bool)
        if self.is_real is not None:
            is_packed = numbers[:, -1] > 0
            takes_part &= self.is_real & is_packed[:, None]
        of_q, of_k = takes_part[:, -queries:].nonzero().T, takes_part.nonzero().T
        sequence_q = sequences[:, -queries:][of_q[0], of_q[1]]
        sequence_k = sequences[of_k[0], of_k[1]]
        # A window counts the pads inside a document, which gathering would take out.
        if has_window and ((sequence_k.diff() == 0) & (of_k[1].diff() != 1)).any():
            return
        edges = torch.arange(int(sequences[-1, -1]) + 2, device=numbers.device)
        self.offsets = torch.searchsorted(sequence_q, edges), torch.searchsorted(sequence_k, edges)
        self.gather = _Gather(of_q, of_k, (~is_packed).nonzero()[:, 0])

    def attend(self, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
        if self.offsets is None:
            assert self.bias is not None
            out: Tensor = attention(q, k, v, bias=self.bias.to(q.device), **options)
            return out
        if self.gather is None:
            return attend_packed(q, k, v, *self.offsets, **options)

        of_q, of_k, other_rows = (indices.to(q.device) for indices in self.gather)
        queries, keys = (of_q[0], of_q[1]), (of_k[0], of_k[1])
        tokens = q[queries][None], k[keys][None], v[keys][None]
        packed = attend_packed(*tokens, *self.offsets, **options)[0]
        out = packed.new_zeros(*q.shape[:-1], v.shape[-1]).index_put_(queries, packed)
        if self.is_real is not None and len(other_rows):
            bias = self.is_real.to(q.device)[other_rows, None, None]
            rows = q[other_rows], k[other_rows], v[other_rows]
            out.index_put_((other_rows,), attention(*rows, bias=bias, **options))
        return out


def attend_packed(
    q: Tensor, k: Tensor, v: Tensor, offsets_q: Tensor, offsets_k: Tensor, **options: Any
) -> Tensor:
    """The offsets count through the rows of `[B, S, heads, D]`."""
    out: Tensor = attention(
        q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1),
        cu_seqlens_q=offsets_q.to(q.device), cu_seqlens_k=offsets_k.to(q.device), **options,
    )  # fmt: skip
    return out.view(*q.shape[:2], *out.shape[1:])
