"""Finds what a mask function computes, by calling it once with symbols in the place of indices.

The result holds for every query and key, and no mask is built to get it. A function that does
anything the symbols cannot follow is not recognised.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from math import inf
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor
from transformers.utils.import_utils import is_tracing


class Pattern(NamedTuple):
    """A query sees the keys that are within the window, and in its own document."""

    window: tuple[int, int]
    numbers: Tensor | None = None  # Each token's document, `[B, S]`, if the function has such


class _Bound(NamedTuple):
    """low <= table[query] - table[key] <= high. Without a table, of the indices themselves."""

    table: Tensor | None
    low: float = -inf
    high: float = inf


def _give_up(*_: Any) -> NoReturn:
    raise NotImplementedError


class _Symbol:
    """Answers nothing, not even what Python would answer for any object."""

    __bool__ = __eq__ = __ne__ = __hash__ = _give_up

    @classmethod
    def __torch_function__(cls, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        first, *rest = args
        if func.__name__ == "__getitem__":
            row, index = rest[0]
            return index.look_up(first, row)
        # A tensor has methods of the same names, which would come back here.
        if not isinstance(first, _Symbol):
            _give_up()
        return getattr(first, func.__name__)(*rest, **kwargs or {})


_ROW, _HEAD = _Symbol(), _Symbol()


@dataclass(frozen=True, eq=False)
class _Condition(_Symbol):
    """True where every bound holds."""

    bounds: tuple[_Bound, ...] = ()
    device = None

    def __and__(self, other: "_Condition") -> "_Condition":
        return _Condition(self.bounds + other.bounds)

    logical_and = bitwise_and = __and__

    def to(self, device: None) -> "_Condition":
        return self if device is None else _give_up()


@dataclass(frozen=True, eq=False)
class _Sum(_Symbol):
    """queries x table[query] + keys x table[key] + constant."""

    queries: int
    keys: int
    constant: int = 0
    table: Tensor | None = None

    def look_up(self, table: Tensor, row: Any) -> "_Sum":
        is_index = (self.queries, self.keys, self.constant) in ((1, 0, 0), (0, 1, 0))
        is_table = table.dim() == 2 and table.dtype in (torch.int32, torch.int64)
        if row is not _ROW or not is_index or self.table is not None or not is_table:
            _give_up()
        return replace(self, table=table)

    def new_ones(self, size: tuple[()], dtype: torch.dtype) -> _Condition:
        return _Condition() if size == () and dtype == torch.bool else _give_up()

    def __add__(self, other: "_Sum | int") -> "_Sum":
        if isinstance(other, int):
            return replace(self, constant=self.constant + other)
        if other.table is not self.table:
            _give_up()
        queries, keys = self.queries + other.queries, self.keys + other.keys
        return _Sum(queries, keys, self.constant + other.constant, self.table)

    def __neg__(self) -> "_Sum":
        return _Sum(-self.queries, -self.keys, -self.constant, self.table)

    def __sub__(self, other: "_Sum | int") -> "_Sum":
        return self + -other

    def __rsub__(self, other: int) -> "_Sum":
        return -self + other

    def __abs__(self) -> "_Magnitude":
        return _Magnitude(self)

    def __ge__(self, other: "_Sum | int") -> _Condition:
        return (self - other)._is_not_negative()

    def __gt__(self, other: "_Sum | int") -> _Condition:
        return self - other >= 1

    def __le__(self, other: "_Sum | int") -> _Condition:
        return -(self - other) >= 0

    def __lt__(self, other: "_Sum | int") -> _Condition:
        return -(self - other) >= 1

    def __eq__(self, other: Any) -> Any:
        return (self >= other) & (self <= other)

    __radd__ = add = __add__
    sub, abs, ge, gt, le, lt, eq = __sub__, __abs__, __ge__, __gt__, __le__, __lt__, __eq__

    def _is_not_negative(self) -> _Condition:
        factors, table = (self.queries, self.keys), self.table
        if factors == (1, -1):
            return _Condition((_Bound(table, low=-self.constant),))
        if factors == (-1, 1):
            return _Condition((_Bound(table, high=self.constant),))
        if factors not in ((1, 0), (0, 1)) or (table is not None and is_tracing(table)):
            _give_up()
        least = 0 if table is None else int(table.min())
        return _Condition() if least + self.constant >= 0 else _give_up()


@dataclass(frozen=True, eq=False)
class _Magnitude(_Symbol):
    of: _Sum

    def __le__(self, limit: int) -> _Condition:
        return (self.of <= limit) & (self.of >= -limit)

    def __lt__(self, limit: int) -> _Condition:
        return (self.of < limit) & (self.of > -limit)

    le, lt = __le__, __lt__


def recognise(mask_function: Callable[..., Any], shape: tuple[int, int] | None) -> Pattern | None:
    """`shape` is `(B, S)` if queries and keys are the same tokens, as documents need."""
    try:
        condition = mask_function(_ROW, _HEAD, _Sum(1, 0), _Sum(0, 1))
    except Exception:  # An error of the function's own comes again when the mask is built.
        return None
    if not isinstance(condition, _Condition):
        return None

    merged: dict[int, _Bound] = {}
    for table, low, high in condition.bounds:
        other = merged.get(id(table), _Bound(table))
        merged[id(table)] = _Bound(table, max(low, other.low), min(high, other.high))
    groups = [b.table for b in merged.values() if b.table is not None and b.low == b.high == 0]
    distances = [b for b in merged.values() if b.table is None or not b.low == b.high == 0]
    positions = [bound.table for bound in distances if bound.table is not None]
    left = min((bound.high for bound in distances), default=inf)
    right = min((-bound.low for bound in distances), default=inf)
    if left < 0 or right < 0:
        return None
    window = -1 if left == inf else int(left), -1 if right == inf else int(right)
    if not groups and not positions:
        return Pattern(window)
    if not groups or any(table.shape != shape or is_tracing(table) for table in groups + positions):
        return None

    # Equal entries must be neighbours, and within a document positions must differ as indices do.
    steps = torch.stack([table.diff(prepend=table[:, :1]) for table in groups])
    starts = (steps != 0).any(0)
    is_exact = (steps >= 0).all()
    for table in positions:
        is_exact &= ((table.diff() == 1) | starts[:, 1:]).all()
    return Pattern(window, starts.cumsum(1)) if is_exact else None
