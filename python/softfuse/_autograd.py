"""Gives operators their gradients, in a way that tracers and `torch.func` can see.

Whether a call needs a gradient is decided each time it runs, in the operator's autograd kernel. So
a model that was exported or traced under `no_grad` still trains.
"""

from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any, NoReturn

import torch
from torch._C import _are_functorch_transforms_active as _is_transformed
from torch._C import _AutoDispatchBelowAutograd, _is_tracing
from torch._C._functorch import unwrap_if_dead
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd import Function, forward_ad
from torch.autograd.function import _SingleLevelFunction
from torch.compiler import is_compiling

from softfuse._library import Arguments, Operator

_kernels = torch.library.Library("softfuse", "IMPL", "Autograd")


def refuse_forward_mode() -> None:
    if forward_ad._current_level >= 0:
        raise NotImplementedError("softfuse: there are no forward-mode derivatives")


class Differentiable(Operator):
    """An operator, and the methods of a `Function` for calls in which a tensor needs a gradient."""

    def __init__(
        self, name: str, forward: Callable[..., Any], backward: Callable[..., Any]
    ) -> None:
        super().__init__(name)
        methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
        title = name.title().replace("_", "")
        function: Any = type(title, (Function,), methods)
        self._apply = super(Function, function).apply  # type: ignore[misc]
        self._function_of_one_level: Any = type(title, (_SingleLevelFunction,), methods)
        # For each number of values.
        self._tensor_places = [
            [place for place, name in enumerate(self.names[:count]) if name in self.tensor_names]
            for count in range(len(self.names) + 1)
        ]
        for overload in self.overloads:
            _kernels.impl(overload, lambda *values: self._run([*values]))

    def call(self, arguments: Arguments) -> Any:
        values = self.in_places(arguments)
        if is_compiling() or _is_transformed() or _is_tracing():
            return self.dispatch(values)
        # Nothing waits to see the operator, and the way back to Python would cost a launch's time.
        return self._run(values)

    def run_forward(self, values: Sequence[Any]) -> Any:
        """For the `forward` method."""
        with _AutoDispatchBelowAutograd():
            if not _is_transformed():
                return self.dispatch(values)
            # The transforms further out have to record the call too.
            with torch.enable_grad():
                return self.dispatch(values)

    def in_order(self, gradients: Arguments, is_wanted: Sequence[bool]) -> tuple[Any, ...]:
        """What the `backward` method returns."""
        results = [None] * len(is_wanted)
        for place in compress(range(len(results)), is_wanted):
            results[place] = gradients[self.names[place]]
        return tuple(results)

    def _needs_gradient(self, values: list[Any]) -> bool:
        for place in self._tensor_places[len(values)]:
            if (tensor := values[place]) is not None and getattr(tensor, "requires_grad", False):
                return True
        return False

    def _record(self, values: list[Any]) -> Any:
        """As `Function.apply`, which takes microseconds to find the tensors that we know."""
        for place in self._tensor_places[len(values)]:
            if (tensor := values[place]) is not None and isinstance(tensor, torch.Tensor):
                values[place] = unwrap_if_dead(tensor)
        return self._apply(*values)

    def _run(self, values: list[Any]) -> Any:
        refuse_forward_mode()
        if not (torch.is_grad_enabled() and self._needs_gradient(values)):
            with _AutoDispatchBelowAutograd():
                return self.dispatch(values)
        if not _is_transformed():
            return self._record(values)
        # The dispatcher has already picked the transform whose turn it is.
        with enable_single_level_autograd_function():
            return self._function_of_one_level.apply(*values)


def backward_of(name: str) -> Differentiable:
    """It runs under `create_graph` too, and only a backward pass through its results raises."""

    def forward(_: Any, *values: Any) -> Any:
        return operator.run_forward(values)

    def refuse(*_: Any) -> NoReturn:
        raise NotImplementedError(f"softfuse: {name} has no second derivatives")

    operator = Differentiable(f"{name}_backward", forward, refuse)
    return operator


def without_gradient(name: str) -> Operator:
    """Autograd passes it by, and its results need no gradient."""
    operator = Operator(name)
    for overload in operator.overloads:
        _kernels.impl(overload, torch.library.fallthrough_kernel)
    return operator
