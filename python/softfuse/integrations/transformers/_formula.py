"""What a model does between its head and its loss, as options of our loss.

It may scale the logits, as a whole or by column, cap them or add an adapter's. Following those
steps means that no model needs code of its own.
"""

from dataclasses import dataclass, replace
from numbers import Real
from typing import Any, NamedTuple

import torch
from torch import Tensor

CONVERSIONS = {"to", "float", "contiguous", "type_as", "clone"}


# With these the logits may be either operand.
COMMUTATIVE = {"mul", "__mul__", "add", "__add__"}


class Gemm(NamedTuple):
    """scale x columns x (hidden weight^T + bias)."""

    hidden: Tensor
    weight: Tensor
    bias: Tensor | None
    scale: float = 1.0
    columns: Tensor | None = None

    # What `_replace` makes cannot leave a compiled graph under PyTorch 2.11.
    def times(self, factor: float) -> "Gemm":
        return Gemm(self.hidden, self.weight, self.bias, self.scale * factor, self.columns)

    def times_columns(self, factors: Tensor) -> "Gemm":
        columns = factors if self.columns is None else self.columns * factors
        return Gemm(self.hidden, self.weight, self.bias, self.scale, columns)

    def plus_columns(self, values: Tensor) -> "Gemm":
        hidden, weight, bias, scale, _ = self.without_columns()
        return Gemm(hidden, weight, values / scale + (0 if bias is None else bias), scale)

    def plus(self, other: "Gemm") -> "Gemm":
        """For one with the same operands, as in DoRA."""
        own, others = (1 if term.columns is None else term.columns for term in (self, other))
        ratio = other.scale / self.scale
        biases = [
            term.bias * factor
            for term, factor in ((self, own), (other, others * ratio))
            if term.bias is not None
        ]
        return Gemm(
            self.hidden, _rows_times(self.weight, own + others * ratio), _total(biases), self.scale
        )

    def without_columns(self) -> "Gemm":
        if self.columns is None:
            return self
        bias = None if self.bias is None else self.bias * self.columns
        return Gemm(self.hidden, _rows_times(self.weight, self.columns), bias, self.scale)


def _rows_times(weight: Tensor, factors: Any) -> Tensor:
    scaled: Tensor = weight * (factors[:, None] if isinstance(factors, Tensor) else factors)
    return scaled.to(weight.dtype)


def _total(terms: list[Tensor]) -> Tensor | None:
    return sum(terms[1:], terms[0]) if terms else None


@dataclass(frozen=True)
class Formula:
    """The sum of the GEMMs; or with a cap, cap x tanh(that sum)."""

    gemms: tuple[Gemm, ...]
    cap: float | None = None
    # Autograd functions that passed the logits on, to learn when the backward pass reaches them.
    marks: tuple[Any, ...] = ()

    def times(self, factor: float) -> "Formula | None":
        if self.cap is not None:
            return replace(self, cap=self.cap * factor) if factor > 0 else None
        return replace(self, gemms=tuple(term.times(factor) for term in self.gemms))

    def after(self, operation: str, operand: Any) -> "Formula | None":
        """The formula of an operation's result, if there is one."""
        is_number = isinstance(operand, Real) and operand != 0
        if operation in CONVERSIONS:
            return self
        if operation in ("mul", "__mul__", "__rmul__") and is_number:
            return self.times(operand)
        if operation in ("div", "true_divide", "__truediv__") and is_number:
            return self.times(1 / operand)
        if operation == "tanh" and self.cap is None:
            return replace(self, cap=1.0)
        is_sum = operation in ("add", "__add__") and isinstance(operand, Formula)
        if is_sum and self.cap is None and operand.cap is None:
            return Formula(self.gemms + operand.gemms, marks=self.marks + operand.marks)
        if self.cap is None and self._has_a_value_for_each_column(operand):
            return self._with_columns(operation, operand.flatten())
        return None

    def _has_a_value_for_each_column(self, operand: Any) -> bool:
        hidden, weight = self.gemms[0][:2]
        if (
            type(operand) not in (Tensor, torch.nn.Parameter)
            or not 0 < operand.dim() <= hidden.dim()
        ):
            return False
        return bool(
            operand.is_floating_point() and operand.shape[-1] == operand.numel() == len(weight)
        )

    def _with_columns(self, operation: str, values: Tensor) -> "Formula | None":
        if operation in ("mul", "__mul__"):
            return replace(self, gemms=tuple(term.times_columns(values) for term in self.gemms))
        first, *rest = self.gemms
        sign = {"add": 1, "__add__": 1, "sub": -1, "__sub__": -1}.get(operation)
        if sign is None:
            return None
        return replace(self, gemms=(first.plus_columns(sign * values), *rest))

    def as_options(self) -> dict[str, Any]:
        """The arguments of `linear_cross_entropy`. A sum of GEMMs is one GEMM of a larger K."""
        first, *rest = self.gemms
        if rest and rest[0].hidden is first.hidden and rest[0].weight is first.weight:
            first, rest = first.plus(rest[0]), rest[1:]
        first, *rest = (term.without_columns() for term in (first, *rest))
        hidden, weight, bias, scale, _ = first
        if rest:
            hidden = torch.cat(
                [hidden, *((t.hidden * (t.scale / scale)).to(hidden) for t in rest)], -1
            )
            weight = torch.cat([weight, *(t.weight.to(weight) for t in rest)], -1)
            bias = _total(
                [t.bias * (t.scale / scale) for t in (first, *rest) if t.bias is not None]
            )
        return {
            "hidden": hidden,
            "weight": weight,
            "bias": bias,
            "logit_scale": scale * (self.cap or 1),
            "softcap": self.cap,
        }
