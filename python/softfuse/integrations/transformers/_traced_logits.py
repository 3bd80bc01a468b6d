"""Logits within a graph that may not break, where `DeferredLogits` cannot be made."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from softfuse.integrations.transformers._calls import Call
from softfuse.integrations.transformers._checksum import Checksum, check_unchanged
from softfuse.integrations.transformers._formula import COMMUTATIVE, CONVERSIONS, Formula, Gemm


class TracedLogits:
    """It is no tensor, so the graph does not compute it. Afterwards, any use of it does."""

    def __init__(
        self, formula: Formula, checksums: list[Checksum], call: Call, dtype: torch.dtype
    ) -> None:
        self.formula, self.checksums, self.call, self.dtype = formula, checksums, call, dtype
        hidden, weight = formula.gemms[0][:2]
        self.shape, self.device = torch.Size((*hidden.shape[:-1], len(weight))), hidden.device
        self.loss: Any = None  # The `Loss` that has read them

    @staticmethod
    def of_linear(
        hidden: Tensor, weight: Tensor, bias: Tensor | None, call: Call
    ) -> "TracedLogits":
        checksums = [Checksum(tensor) for tensor in (weight, bias) if tensor is not None]
        device = hidden.device.type
        dtype = (
            torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else hidden.dtype
        )
        return TracedLogits(Formula((Gemm(hidden, weight, bias),)), checksums, call, dtype)

    def check_inputs(self) -> None:
        if not torch.compiler.is_compiling():
            check_unchanged(self.checksums)

    def computed(self) -> Tensor:
        self.check_inputs()
        options = self.formula.as_options()
        hidden, weight, bias = options["hidden"], options["weight"], options["bias"]
        # Within the head, `linear` would be deferred again.
        logits: Tensor = hidden.to(self.dtype) @ weight.to(self.dtype).T
        logits = logits if bias is None else logits + bias.to(self.dtype)
        logits = logits.mul(options["logit_scale"])
        if (cap := options["softcap"]) is not None:
            logits = torch.tanh(logits / cap).mul(cap)
        if self.loss is not None and self.loss.terms:
            self.loss.guard(logits)
        return logits

    def _follow(self, name: str, *args: Any, **kwargs: Any) -> Any:
        operand = args[0] if args else None
        checksums = self.checksums
        if isinstance(operand, TracedLogits):
            checksums, operand = checksums + operand.checksums, operand.formula
        formula = None if self.call.is_over else self.formula.after(name, operand)
        if formula is None or (kwargs and name not in CONVERSIONS):
            return getattr(self.computed(), name)(*args, **kwargs)
        dtype = torch.float32 if name == "float" else self.dtype
        return TracedLogits(formula, checksums, self.call, dtype)

    @classmethod
    def __torch_function__(cls, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = "sub" if func.__name__ == "__rsub__" else func.__name__
        is_swapped = name in COMMUTATIVE or name != func.__name__
        if is_swapped and len(args) == 2 and not (kwargs or isinstance(args[0], cls)):
            return args[1]._follow(name, args[0])
        if args and isinstance(args[0], cls) and func.__name__ in ("tanh", "mul", "div", "add"):
            return args[0]._follow(func.__name__, *args[1:], **kwargs or {})
        args, kwargs = tree_map_only(cls, cls.computed, (args, kwargs or {}))
        return func(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(name)
        if name in CONVERSIONS or name == "tanh":
            return lambda *args, **kwargs: self._follow(name, *args, **kwargs)
        return getattr(self.computed(), name)

    def __getitem__(self, index: Any) -> Tensor:
        return self.computed()[index]

    def __mul__(self, other: Any) -> Any:
        return self._follow("mul", other)

    def __truediv__(self, other: Any) -> Any:
        return self._follow("div", other)

    def __add__(self, other: Any) -> Any:
        return self._follow("add", other)

    def __sub__(self, other: Any) -> Any:
        return self._follow("sub", other)

    __rmul__, __radd__ = __mul__, __add__
