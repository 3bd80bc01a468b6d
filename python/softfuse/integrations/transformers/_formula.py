"""What a model does between its head and its loss, as options of our loss.

It may scale the logits, cap them or add an adapter's. Following those steps means that no model
needs code of its own.
"""

from dataclasses import dataclass, replace
from numbers import Real
from typing import Any, NamedTuple

import torch
from torch import Tensor

CONVERSIONS = {"to", "float", "contiguous", "type_as", "clone"}


class Gemm(NamedTuple):
    hidden: Tensor
    weight: Tensor
    bias: Tensor | None
    scale: float = 1.0


@dataclass(frozen=True)
class Formula:
    """The sum of the GEMMs; or with a cap, cap x tanh(that sum)."""

    gemms: tuple[Gemm, ...]
    cap: float | None = None

    def times(self, factor: float) -> "Formula | None":
        if self.cap is not None:
            return replace(self, cap=self.cap * factor) if factor > 0 else None
        return Formula(tuple(term._replace(scale=term.scale * factor) for term in self.gemms))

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
            return Formula(self.gemms + operand.gemms)
        return None

    def as_options(self) -> dict[str, Any]:
        """The arguments of `linear_cross_entropy`. A sum of GEMMs is one GEMM of a larger K."""
        first, *rest = self.gemms
        hidden, weight, bias, scale = first
        if rest:
            hidden = torch.cat(
                [hidden, *((t.hidden * (t.scale / scale)).to(hidden) for t in rest)], -1
            )
            weight = torch.cat([weight, *(t.weight.to(weight) for t in rest)], -1)
            biases = [t.bias * (t.scale / scale) for t in self.gemms if t.bias is not None]
            bias = sum(biases[1:], biases[0]) if biases else None
        return {
            "hidden": hidden,
            "weight": weight,
            "bias": bias,
            "logit_scale": scale * (self.cap or 1),
            "softcap": self.cap,
        }
