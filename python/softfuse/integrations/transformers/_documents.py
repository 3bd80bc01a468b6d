"""Decides where the documents of a packed row start."""

from typing import NamedTuple

import torch
from torch import Tensor
from transformers.utils.import_utils import is_tracing

# No position is lower than this one, which stands for those that we were not given.
UNKNOWN = -torch.inf


class Documents(NamedTuple):
    """Both are `[B or 1, tokens]`, with the cached tokens first."""

    positions: Tensor  # float64. A pad has that of the last real token before it.
    numbers: Tensor | None  # Each token's document. None while every row is one document.

    @staticmethod
    def of_no_tokens(device: torch.device | str) -> "Documents":
        return Documents(torch.empty(1, 0, dtype=torch.float64, device=device), None)

    def resized(self, length: int) -> "Documents":
        """Drops the later tokens, or continues the last document with unknown positions."""
        missing = length - self.positions.shape[1]
        if length == 0:
            return self.of_no_tokens(self.positions.device)
        positions, numbers = self.positions[:, :length], self.numbers
        if missing > 0:
            positions = _join(positions, positions.new_full((1, missing), UNKNOWN))
        if numbers is not None:
            numbers = _join(numbers[:, :length], numbers[:, -1:].expand(-1, max(missing, 0)))
        return Documents(positions, numbers)


def _join(first: Tensor, second: Tensor) -> Tensor:
    rows = len(second) if len(first) == 1 else len(first)
    return torch.cat([first.expand(rows, -1), second.expand(rows, -1)], 1)


def find_documents(
    cached: Documents,
    length: int,
    positions: Tensor | None,
    is_real: Tensor | None,
    marked: Tensor | None = None,
) -> Documents:
    """Adds `length` tokens. A real one starts a document if its position is below the last's.

    Where the eager model looks for documents, its mask function keeps those apart itself. It finds
    all that this does.

    Args:
        positions: `[B or 1, length]`. None leaves them to the model, whose own never fall.
        is_real: `[B, cached + length]`, False for padding.
        marked: `[B, length]`, True where the caller says that a document starts. It then decides.
    """
    past, device = cached.positions.shape[1], cached.positions.device
    may_fall = positions is not None
    if positions is None:
        # Some models count the pads and some do not, so this is the least that any of them uses.
        count = torch.arange(past + length, device=device)[None]
        positions = (count if is_real is None else is_real.cumsum(1) - 1)[:, past:]
    before = cached.positions[:, -1:] if past else cached.positions.new_full((1, 1), UNKNOWN)
    positions = _join(before, positions.to(before))
    if is_real is not None:
        last_real = (torch.arange(1, length + 1, device=device) * is_real[:, past:]).cummax(1)[0]
        positions = _join(before, positions.expand(len(is_real), -1).gather(1, last_real))

    starts = marked
    if starts is None and may_fall:
        starts = positions[:, 1:] < positions[:, :-1]
    numbers = cached.numbers
    if starts is not None and (numbers is not None or is_tracing(starts) or starts.any()):
        if numbers is None:
            numbers = torch.zeros(1, past, dtype=torch.int64, device=device)
        numbers = _join(numbers, starts.cumsum(1) + (numbers[:, -1:] if past else 0))
    elif numbers is not None:
        numbers = _join(numbers, numbers[:, -1:].expand(-1, length))
    return Documents(_join(cached.positions, positions[:, 1:]), numbers)


def starts_of_offsets(offsets: Tensor, rows: int, length: int) -> Tensor:
    """From `cu_seq_lens_q`, which counts through the rows. A row's first token is not marked."""
    starts = torch.isin(torch.arange(rows * length, device=offsets.device), offsets)
    return starts.view(rows, length) & (torch.arange(length, device=offsets.device) > 0)
