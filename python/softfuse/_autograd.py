"""Gives operators their gradients, in a way that tracers and `torch.func` can see.

Whether a call needs a gradient is decided each time it runs, in the operator's autograd kernel. So
a model that was exported or traced under `no_grad` still trains.
"""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd import Function, forward_ad
from torch.autograd.function import _SingleLevelFunction

from softfuse._library import call, ops

_kernels = torch.library.Library("softfuse", "IMPL", "Autograd")
_is_transformed = torch._C._are_functorch_transforms_active


def refuse_forward_mode() -> None:
    if forward_ad._current_level >= 0:
        raise NotImplementedError("softfuse: there are no forward-mode derivatives")


def call_below_autograd(operator: Any, *arguments: Any) -> Any:
    with torch._C._AutoDispatchBelowAutograd():
        if not _is_transformed():
            return call(operator, *arguments)
        # The transforms further out have to record the call too.
        with torch.enable_grad():
            return call(operator, *arguments)


class Differentiable:
    """An operator, and the methods of a `Function` for calls in which a tensor needs a gradient."""

    def __init__(
        self, name: str, forward: Callable[..., Any], backward: Callable[..., Any]
    ) -> None:
        methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
        title = name.title().replace("_", "")
        self._function: Any = type(title, (Function,), methods)
        self._function_of_one_level: Any = type(title, (_SingleLevelFunction,), methods)
        self._operator = getattr(ops, name)
        _kernels.impl(name, self._run)

    def __call__(self, *arguments: Any) -> Any:
        if torch.compiler.is_compiling() or _is_transformed() or torch._C._is_tracing():
            return call(self._operator, *arguments)
        # Nothing waits to see the operator, and the way back to Python would cost a launch's time.
        return self._run(*arguments)

    def _record(self, *arguments: Any) -> Any:
        return self._function.apply(*arguments)

    def _run(self, *arguments: Any) -> Any:
        refuse_forward_mode()
        if not (torch.is_grad_enabled() and torch._C._any_requires_grad(*arguments)):
            with torch._C._AutoDispatchBelowAutograd():
                return call(self._operator, *arguments)
        if not _is_transformed():
            return self._record(*arguments)
        # The dispatcher has already picked the transform whose turn it is.
        with enable_single_level_autograd_function():
            return self._function_of_one_level.apply(*arguments)


def backward_of(name: str) -> Differentiable:
    """It runs under `create_graph` too, and only a backward pass through its results raises."""

    def forward(_: Any, *arguments: Any) -> Any:
        return call_below_autograd(getattr(ops, f"{name}_backward"), *arguments)

    def refuse(*_: Any) -> NoReturn:
        raise NotImplementedError(f"softfuse: {name} has no second derivatives")

    return Differentiable(f"{name}_backward", forward, refuse)


def has_no_gradient(*operators: str) -> None:
    """Autograd then passes them by, and their results need no gradient."""
    for operator in operators:
        _kernels.impl(operator, torch.library.fallthrough_kernel)
