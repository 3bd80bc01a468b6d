"""Points one model's or one trainer's copy of a TRL function at our kernels.

TRL has no hook for its head. Its code around the head stays in use, and other trainers in the
process are not affected.
"""

import inspect
from types import FunctionType, MethodType
from typing import Any, NoReturn

import trl
from accelerate import Accelerator
from accelerate.utils import convert_outputs_to_fp32, get_mixed_precision_context_manager

from softfuse.integrations.transformers._methods import WrappedMethod

TESTED_VERSIONS = ("1.20", "1.21")


def refuse_head(reason: str) -> NoReturn:
    raise NotImplementedError(
        f"softfuse: this trainer's head is not recognised, as {reason}. TRL is {trl.__version__}, "
        f"and the tested versions are {' and '.join(TESTED_VERSIONS)}; patch it with loss=False"
    )


def _uses(function: Any, name: str) -> bool:
    return isinstance(function, FunctionType) and name in function.__code__.co_names


def with_globals(function: Any, **replacements: Any) -> Any:
    """A copy of the function that finds these in place of its module's own."""
    for name in replacements:
        if not _uses(function, name):
            refuse_head(f"{getattr(function, '__qualname__', 'it')} does not use {name}")
    copy = FunctionType(
        function.__code__, function.__globals__ | replacements, function.__name__,
        function.__defaults__, function.__closure__,
    )  # fmt: skip
    copy.__kwdefaults__ = function.__kwdefaults__
    vars(copy).update(vars(function))
    return copy


def with_kernel(function: Any, name: str, kernel: Any) -> Any:
    """Where it may use Triton, TRL leaves the ignored tokens out, which suits every device."""
    copy = with_globals(function, **{name: kernel}, _use_triton=lambda _: True)
    theirs = getattr(inspect.getmodule(function.__code__), name)
    _, *given = inspect.signature(theirs.forward).parameters
    if given != [*inspect.signature(kernel.apply).parameters][: len(given)]:
        refuse_head(f"{theirs.__name__} takes {', '.join(given)}")
    return copy


def replace_head(model: Any, kernel: Any, accelerator: Accelerator) -> None:
    """TRL's head lies under our own wrappers of `forward`, and may lie under Accelerate's."""

    def rebound(method: Any, may_be_cast: bool) -> Any:
        if isinstance(method, WrappedMethod):
            method.inner = rebound(method.inner, may_be_cast)
            return method
        if not may_be_cast:
            function = getattr(method, "__func__", None)
            return MethodType(with_kernel(function, "_ChunkedLogProbFunction", kernel), model)
        model._original_forward = original = rebound(model._original_forward, False)
        autocast = get_mixed_precision_context_manager(True, accelerator.autocast_handler)
        return MethodType(convert_outputs_to_fp32(autocast(original.__func__)), model)

    model.forward = rebound(model.forward, "_original_forward" in vars(model))
