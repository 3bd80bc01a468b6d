"""Wraps a method of one object, without making the object refer to itself."""

import inspect
import weakref
from collections.abc import Callable
from functools import partial, wraps
from typing import Any, TypeVar

import torch
from torch._dynamo.eval_frame import skip_code
from torch._dynamo.symbolic_convert import InstructionTranslator

# Takes the object, the method that it wraps, and then the call's own arguments.
Wrapper = Callable[..., Any]
Function = TypeVar("Function", bound=Callable[..., Any])


def only_inlined(function: Function) -> Function:
    """The compiler may trace through the function, but starts no graph at it.

    All modules share its code, and would soon use up the recompilations that one function gets.
    """
    skip_code(function.__code__)
    return function


@torch.compiler.assume_constant_result
def _forbids_graph_breaks() -> bool:
    return bool(InstructionTranslator.current_tx().one_graph)


@only_inlined
def is_in_one_graph() -> bool:
    """Whether the compiler is tracing this with `fullgraph=True`."""
    return torch.compiler.is_dynamo_compiling() and _forbids_graph_breaks()


def eager_unless_one_graph(function: Function) -> Function:
    """Where it may, the compiler breaks its graph here, so that the function can look at values."""
    eager = torch.compiler.disable(function)

    @wraps(function)
    @only_inlined
    def call(*args: Any, **kwargs: Any) -> Any:
        return (function if is_in_one_graph() else eager)(*args, **kwargs)

    return call  # type: ignore[return-value]


class WrappedMethod:
    """Like a bound method, but its object is freed when the last other reference goes."""

    def __init__(
        self, owner: Any, name: str, wrapper: Wrapper, inner: Callable[..., Any] | None
    ) -> None:
        self.owner, self.__name__, self.wrapper = weakref.ref(owner), name, wrapper
        self.inner = inner  # None stands for the class's own method.

    @only_inlined
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        owner = self.__self__
        return self.wrapper(owner, self._inner_of(owner), *args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the object gets a method that is bound to the copy."""
        return type(self), (self.__self__, self.__name__, self.wrapper, self.inner)

    @property
    @only_inlined
    def __self__(self) -> Any:
        owner = self.owner()
        if owner is None:
            raise ReferenceError(
                f"softfuse: this {self.__name__} has outlived its object; keep a reference to that"
            )
        return owner

    @property
    def __func__(self) -> Callable[..., Any]:
        """Accelerate takes a model's `forward` apart, and binds it again."""

        def function(owner: Any, /, *args: Any, **kwargs: Any) -> Any:
            return self.wrapper(owner, self._inner_of(owner), *args, **kwargs)

        # With `__wrapped__`, Accelerate would later unwrap this too.
        signature = inspect.signature(getattr(type(self.__self__), self.__name__))
        function.__dict__["__signature__"] = signature
        return function

    @property
    def __code__(self) -> Any:
        """`torch.export` asks for this."""
        return getattr(type(self.__self__), self.__name__).__code__

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self._inner_of(self.__self__))

    def bound_to(self, owner: Any) -> "WrappedMethod":
        inner = self.inner.bound_to(owner) if isinstance(self.inner, WrappedMethod) else self.inner
        return WrappedMethod(owner, self.__name__, self.wrapper, inner)

    @only_inlined
    def _inner_of(self, owner: Any) -> Callable[..., Any]:
        if self.inner is not None:
            return self.inner
        return partial(getattr(type(owner), self.__name__), owner)


def wrap_method(owner: Any, name: str, wrapper: Wrapper, default: Any = None) -> None:
    """Does nothing if an equal wrapper is in place. `default` stands in for a missing method."""
    method = layer = getattr(owner, name, default)
    while isinstance(layer, WrappedMethod):
        if layer.wrapper == wrapper:
            return
        layer = layer.inner
    # A static method does not take the object, so it is kept as it is.
    is_static = isinstance(inspect.getattr_static(type(owner), name, None), staticmethod)
    is_of_class = name not in vars(owner) and hasattr(type(owner), name) and not is_static
    setattr(owner, name, WrappedMethod(owner, name, wrapper, None if is_of_class else method))


def rebound_copy(_: Any, make_copy: Callable[[], Any]) -> Any:
    """Wraps a method that makes a shallow copy, whose methods would still be the original's."""
    copy = make_copy()
    wrapped = {name: item for name, item in vars(copy).items() if isinstance(item, WrappedMethod)}
    vars(copy).update({name: method.bound_to(copy) for name, method in wrapped.items()})
    return copy


@only_inlined
def argument(module: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """What a call of the module's `forward` gives for a parameter, by keyword or by place."""
    if name in kwargs or len(args) < 2:
        return kwargs.get(name)
    _, *parameters = inspect.signature(type(module).forward).parameters
    return dict(zip(parameters, args, strict=False)).get(name)
