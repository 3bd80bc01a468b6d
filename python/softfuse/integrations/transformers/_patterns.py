"""Finds the window or the spans that a mask function computes, in one call of it with symbols.

The result holds for every query and key, and no mask is built to get it.
"""

from collections.abc import Callable
from math import inf
from typing import Any, NamedTuple

import torch
from torch import Tensor

from softfuse.integrations.transformers._symbols import IndexingBySymbols, Row, Sum, Symbol, Term

# Their ranks are combined in one int64.
_MAX_EQUALITIES = 3


class Pattern(NamedTuple):
    window: tuple[int, int] = (-1, -1)  # Around a query's own index
    spans: Tensor | None = None  # `[B, Sq, n, 2]`
    # False if some table of the function's turns out to keep keys that are not neighbours.
    is_exact: Tensor | None = None


def recognise(
    mask_function: Callable[..., Any], rows: Tensor, queries: Tensor, keys: Tensor
) -> Pattern | None:
    """It takes the indices along each axis, which rise by one."""
    query, key = Sum(queries[None], None, 1, (1, 0, 0)), Sum(None, keys[None], 1, (0, 1, 0))
    try:
        with IndexingBySymbols():
            terms = mask_function(Row(rows[:, None], None), Symbol(), query, key).condition().terms
    except Exception:  # An error of the function's own comes again when the mask is built.
        return None
    if len(terms) == 1 and not any(map(len, terms[0][2:])) and terms[0].least <= 0 <= terms[0].most:
        left, right = terms[0].most, -terms[0].least
        return Pattern((-1 if left == inf else left, -1 if right == inf else right))
    if not terms or len(keys) == 0 or any(len(term.equal) > _MAX_EQUALITIES for term in terms):
        return None
    found = [_Span(term, queries.expand(len(rows), -1) - keys[0], len(keys)) for term in terms]
    spans = torch.stack([torch.stack([span.start, span.end], -1) for span in found], -2)
    return Pattern(spans=spans, is_exact=torch.stack([span.is_exact.all() for span in found]).all())


class _Span:
    """The keys that a term keeps for each query, `[B, Sq]`, narrowed by one relation at a time."""

    def __init__(self, term: Term, own_keys: Tensor, keys: int) -> None:
        self.keys = keys
        self.start = (
            torch.zeros_like(own_keys)
            if term.most == inf
            else (own_keys - term.most).clamp(0, keys)
        )
        self.end = (
            torch.full_like(own_keys, keys)
            if term.least == -inf
            else (own_keys - term.least + 1).clamp(0, keys)
        )
        self.is_exact = torch.ones_like(own_keys, dtype=torch.bool)
        for sees in term.of_queries:
            self.end = self.end * sees
        if term.equal:
            self._keep_equal(term.equal)
        for pair in term.key_at_most:
            self.end = torch.minimum(self.end, self._search(pair, is_after=True))
        for pair in term.key_at_least:
            self.start = torch.maximum(self.start, self._search(pair, is_after=False))

    def _expanded(self, pair: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        of_queries, of_keys = pair[0].long(), pair[1].long()
        return of_queries.expand_as(self.start).contiguous(), of_keys.expand(
            len(self.start), self.keys
        ).contiguous()

    def _at(self, of_keys: Tensor, places: Tensor) -> Tensor:
        return of_keys.gather(1, places.clamp(0, self.keys - 1))

    def _keep_equal(self, pairs: tuple[tuple[Tensor, Tensor], ...]) -> None:
        """The keys that agree with a query in every pair must be neighbours."""
        query_codes: Any = 0
        key_codes: Any = 0
        for of_queries, of_keys in map(self._expanded, pairs):
            values = of_keys.sort()[0]
            ranks = torch.searchsorted(values, of_queries)
            query_codes = query_codes * (self.keys + 1) + ranks.where(
                self._at(values, ranks) == of_queries, self.keys
            )
            key_codes = key_codes * (self.keys + 1) + torch.searchsorted(values, of_keys)
        codes, order = key_codes.sort(stable=True)
        low, high = (
            torch.searchsorted(codes, query_codes),
            torch.searchsorted(codes, query_codes, right=True),
        )
        start, end = self._at(order, low), (self._at(order, high - 1) + 1) * (low < high)
        self.start, self.end = torch.maximum(self.start, start), torch.minimum(self.end, end)
        self.is_exact = self.is_exact & ((end - start == high - low) | (self.end <= self.start))

    def _search(self, pair: tuple[Tensor, Tensor], is_after: bool) -> Tensor:
        """The keys' values may fall, as positions do, but not within a span."""
        of_queries, of_keys = self._expanded(pair)
        least = of_keys.amin(1, keepdim=True)
        runs = (of_keys.diff(prepend=of_keys[:, :1]) < 0).cumsum(1)
        own = self._at(runs, self.start)
        is_rising = (own == self._at(runs, self.end - 1)) | (self.end <= self.start)
        self.is_exact = self.is_exact & is_rising & (of_keys.amax(1, keepdim=True) - least < 2**31)
        wanted = own * 2**32 + (of_queries - least).clamp(-1, 2**31)
        return torch.searchsorted(runs * 2**32 + (of_keys - least), wanted, right=is_after)
