"""Keeps the documents of cached tokens with their cache, since later steps are not told them."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import Cache

from softfuse.integrations.transformers._documents import Documents
from softfuse.integrations.transformers._methods import wrap_method

_ATTRIBUTE = "softfuse_documents"


def cache_among(values: Any) -> Cache | None:
    """Its argument's name differs between models and versions, so it goes by type."""
    cache = next((value for value in values if isinstance(value, Cache)), None)
    return getattr(cache, "self_attention_cache", cache)


def remembered(cache: Cache | None) -> Documents | None:
    return getattr(cache, _ATTRIBUTE, None)


def recall(cache: Cache | None, rows: int, length: int, device: torch.device) -> Documents:
    """Of the cache's first `length` tokens. Those that another model wrote are one document."""
    documents = remembered(cache) if length else None
    if documents is not None and len(documents.positions) not in (1, rows):
        if documents.numbers is not None:
            raise ValueError(
                f"softfuse: the cache's documents are of {len(documents.positions)} rows, and the "
                f"batch has {rows}; change a cache's rows with its own methods"
            )
        documents = None
    if documents is None:
        return Documents.of_no_tokens(device).resized(length)
    positions, numbers = documents.resized(length)
    return Documents(positions.to(device), None if numbers is None else numbers.to(device))


def remember(cache: Cache, documents: Documents) -> None:
    positions, numbers = documents
    if numbers is not None:
        positions, numbers = torch.broadcast_tensors(positions, numbers)
    setattr(cache, _ATTRIBUTE, Documents(positions, numbers))
    # A single row stands for all rows, however they are moved.
    if len(positions) > 1:
        wrap_method(cache, "reorder_cache", _FollowRows(repeats=False))
        wrap_method(cache, "batch_select_indices", _FollowRows(repeats=False))
        wrap_method(cache, "batch_repeat_interleave", _FollowRows(repeats=True))


@dataclass(frozen=True)
class _FollowRows:
    """Wraps a method that selects or repeats a cache's rows, and does the same to the documents."""

    repeats: bool

    def __call__(self, cache: Cache, method: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = method(*args, **kwargs)
        how = [*args, *kwargs.values()][0]

        def move(rows: Tensor) -> Tensor:
            if self.repeats:
                return rows.repeat_interleave(how, 0)
            return rows[how.to(rows.device) if isinstance(how, Tensor) else how]

        positions, numbers = getattr(cache, _ATTRIBUTE)
        if len(positions) > 1:
            remember(cache, Documents(move(positions), None if numbers is None else move(numbers)))
        return result
