"""Symbols that stand for the indices in a mask function, and record what it does with them.

What depends on the query alone, or on the key alone, is computed as a tensor along that side. Only
comparisons between the two sides stay symbolic, so nothing here has an element for each score.
"""

import operator
from collections.abc import Callable
from math import inf
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

MAX_TERMS = 4


class Term(NamedTuple):
    """All of these hold. A pair is a value for each query and one for each key."""

    least: float = -inf  # Of the query's index less the key's
    most: float = inf
    equal: tuple[tuple[Tensor, Tensor], ...] = ()
    key_at_most: tuple[tuple[Tensor, Tensor], ...] = ()
    key_at_least: tuple[tuple[Tensor, Tensor], ...] = ()
    of_queries: tuple[Tensor, ...] = ()

    def meet(self, other: "Term") -> "Term":
        return Term(
            max(self.least, other.least),
            min(self.most, other.most),
            self.equal + other.equal,
            self.key_at_most + other.key_at_most,
            self.key_at_least + other.key_at_least,
            self.of_queries + other.of_queries,
        )


def give_up(*_: Any) -> NoReturn:
    raise NotImplementedError


class Symbol:
    """Answers nothing, not even what Python would answer for any object."""

    __bool__ = __eq__ = __ne__ = __hash__ = give_up
    device = None

    @classmethod
    def __torch_function__(cls, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        first, *rest = args
        # A tensor has methods of the same names, which would come back here.
        if not isinstance(first, Symbol):
            give_up()
        return getattr(first, func.__name__)(*rest, **kwargs or {})

    def to(self, device: None) -> "Symbol":
        return self if device is None else give_up()

    def condition(self) -> "Condition":
        give_up()

    def __and__(self, other: "Symbol") -> "Condition":
        ours, theirs = self.condition().terms, other.condition().terms
        return Condition([term.meet(each) for term in ours for each in theirs])

    def __or__(self, other: "Symbol") -> "Condition":
        return Condition(self.condition().terms + other.condition().terms)

    logical_and = bitwise_and = __and__
    logical_or = bitwise_or = __or__


class IndexingBySymbols(TorchFunctionMode):
    """A mode, since the compiler does not look for overrides inside a tuple of indices."""

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__getitem__:
            table, indices = args[0], args[1] if isinstance(args[1], tuple) else args[1:]
            if any(isinstance(index, Symbol) for index in indices):
                return _apply(lambda *values: table[values], *indices)
        return func(*args, **kwargs or {})


class Condition(Symbol):
    """True where any of its terms is."""

    def __init__(self, terms: list[Term]) -> None:
        self.terms = terms if len(terms) <= MAX_TERMS else give_up()

    def condition(self) -> "Condition":
        return self


class Sum(Symbol):
    """of_queries + key_sign x of_keys. Each is `[B or 1, tokens or 1]`, or None if it is absent."""

    def __init__(
        self,
        of_queries: Tensor | None,
        of_keys: Tensor | None,
        key_sign: int = 1,
        affine: tuple[int, int, int] | None = None,
    ) -> None:
        self.of_queries, self.of_keys, self.key_sign = of_queries, of_keys, key_sign
        # If it is known to be so many times the query's index, so many the key's, and a constant.
        self.affine = affine

    def new_ones(self, size: tuple[()], dtype: torch.dtype) -> Condition:
        return Condition([Term()]) if size == () and dtype == torch.bool else give_up()

    def new_zeros(self, size: tuple[()], dtype: torch.dtype) -> Condition:
        return Condition([]) if size == () and dtype == torch.bool else give_up()

    def condition(self) -> Condition:
        values = self.values()
        if values.dtype != torch.bool:
            give_up()
        if self.of_keys is None:
            return Condition([Term(of_queries=(values,))])
        return Condition([Term(equal=((values.new_ones(1, 1), values),))])

    def values(self) -> Tensor:
        """Of a symbol that depends on one side at most."""
        if self.of_keys is None:
            assert self.of_queries is not None
            return self.of_queries
        if self.of_queries is not None:
            give_up()
        return self.of_keys if self.key_sign > 0 else -self.of_keys

    def __neg__(self) -> "Sum":
        affine = (
            None if self.affine is None else (-self.affine[0], -self.affine[1], -self.affine[2])
        )
        of_queries = None if self.of_queries is None else -self.of_queries
        return type(self)(
            of_queries, self.of_keys, 1 if self.of_keys is None else -self.key_sign, affine
        )

    def __add__(self, other: Any) -> "Sum":
        ours = self.affine
        theirs = (0, 0, other) if isinstance(other, int) else getattr(other, "affine", None)
        affine = None
        if ours is not None and theirs is not None:
            affine = ours[0] + theirs[0], ours[1] + theirs[1], ours[2] + theirs[2]
        if not _spans_both_sides(self, other):
            total = _apply(
                operator.add,
                self if self.key_sign > 0 else -self,
                other if self.key_sign > 0 else -other,
            )
            total = total if self.key_sign > 0 else -total
            return type(total)(total.of_queries, total.of_keys, total.key_sign, affine)
        if not isinstance(other, Sum):
            return Sum(self.of_queries + _number(other), self.of_keys, self.key_sign, affine)
        if self.of_keys is not None and other.of_keys is not None:
            give_up()
        keyed, rest = (other, self) if self.of_keys is None else (self, other)
        of_queries = rest.values() + (0 if keyed.of_queries is None else keyed.of_queries)
        return Sum(of_queries, keyed.of_keys, keyed.key_sign, affine)

    def __sub__(self, other: Any) -> "Sum":
        return self.__add__(-other)

    def __rsub__(self, other: Any) -> "Sum":
        return (-self).__add__(other)

    def __floordiv__(self, other: Any) -> "Sum":
        return _apply(operator.floordiv, self, other)

    def __mod__(self, other: Any) -> "Sum":
        return _apply(operator.mod, self, other)

    def __mul__(self, other: Any) -> "Sum":
        return _apply(operator.mul, self, other)

    def __invert__(self) -> "Sum":
        return _apply(operator.invert, self)

    def __abs__(self) -> "Symbol":
        return _Magnitude(self)

    def __ge__(self, other: Any) -> Symbol:
        if (
            self.affine is not None
            and isinstance(other, int)
            and min(*self.affine[:2], self.affine[2] - other) >= 0
        ):
            return Condition([Term()])
        if not _spans_both_sides(self, other):
            return _apply(operator.ge, self, other)
        return self.__sub__(other)._is_not_negative()

    def __gt__(self, other: Any) -> Symbol:
        return (
            self - other >= 1
            if _spans_both_sides(self, other)
            else _apply(operator.gt, self, other)
        )

    def __le__(self, other: Any) -> Symbol:
        return (
            -(self - other) >= 0
            if _spans_both_sides(self, other)
            else _apply(operator.le, self, other)
        )

    def __lt__(self, other: Any) -> Symbol:
        return (
            -(self - other) >= 1
            if _spans_both_sides(self, other)
            else _apply(operator.lt, self, other)
        )

    def __eq__(self, other: Any) -> Any:
        if not _spans_both_sides(self, other):
            return _apply(operator.eq, self, other)
        difference = self - other
        if difference.affine is not None:
            return (difference >= 0) & (difference <= 0)
        return Condition([Term(equal=(difference._sides(),))])

    __radd__ = add = __add__
    __rmul__ = __mul__
    sub, abs, ge, gt, le, lt, eq = __sub__, __abs__, __ge__, __gt__, __le__, __lt__, __eq__

    def _sides(self) -> tuple[Tensor, Tensor]:
        """What the keys' values must be for a sum of 0, by query; and what they are, by key."""
        assert self.of_queries is not None
        assert self.of_keys is not None
        if self.of_queries.is_floating_point() or self.of_keys.is_floating_point():
            give_up()
        return self.of_queries * -self.key_sign, self.of_keys

    def _is_not_negative(self) -> Condition:
        if self.affine is not None and self.affine[:2] == (1, -1):
            return Condition([Term(least=-self.affine[2])])
        if self.affine is not None and self.affine[:2] == (-1, 1):
            return Condition([Term(most=self.affine[2])])
        sides = (self._sides(),)
        return Condition(
            [Term(key_at_least=sides) if self.key_sign > 0 else Term(key_at_most=sides)]
        )


class Row(Sum):
    """The sequence's index, and what follows from it alone. It counts as either side."""


class _Magnitude(Symbol):
    def __init__(self, of: Sum) -> None:
        self.of = of

    def __le__(self, limit: int) -> Condition:
        return (self.of <= limit) & (self.of >= -limit)

    def __lt__(self, limit: int) -> Condition:
        return (self.of < limit) & (self.of > -limit)

    le, lt = __le__, __lt__


def _number(value: Any) -> Any:
    is_number = isinstance(value, (int, float, torch.SymInt)) or (
        isinstance(value, Tensor) and value.dim() == 0
    )
    return value if is_number else give_up()


def _sides_of(operands: Any) -> tuple[bool, bool]:
    sums = [each for each in operands if isinstance(each, Sum) and not isinstance(each, Row)]
    return any(each.of_queries is not None for each in sums), any(
        each.of_keys is not None for each in sums
    )


def _spans_both_sides(*operands: Any) -> bool:
    return all(_sides_of(operands))


def _apply(function: Callable[..., Any], *operands: Any) -> Sum:
    """For operands that depend on one side at most."""
    has_queries, has_keys = _sides_of(operands)
    if has_queries and has_keys:
        give_up()
    values = function(
        *(each.values() if isinstance(each, Sum) else _number(each) for each in operands)
    )
    if values.dim() != 2:
        give_up()
    return (
        Sum(None, values) if has_keys else Sum(values, None) if has_queries else Row(values, None)
    )
