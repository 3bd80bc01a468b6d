"""Loads the compiled operators, and calls them with arguments by name."""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

torch.ops.load_library(Path(__file__).parent / "lib" / "libsoftfuse_torch.so")
_WRONG_ARGUMENT = "invalid argument: "
_NO_MEMORY = ("softfuse: CUDA out of memory", "softfuse: DefaultCPUAllocator")

Arguments = dict[str, Any]


class Operator:
    """One of `torch.ops.softfuse`. Its schema alone says in which order its arguments go."""

    def __init__(self, name: str) -> None:
        self.overload = getattr(torch.ops.softfuse, name).default
        schema = self.overload._schema
        self.defaults: Arguments = {
            a.name: False if str(a.type) == "bool" else None for a in schema.arguments
        }
        self.names = tuple(self.defaults)
        self.tensor_names = tuple(a.name for a in schema.arguments if "Tensor" in str(a.type))
        self.result_names = tuple(result.name for result in schema.returns)

    def call(self, arguments: Arguments) -> Any:
        """An argument that is left out is None, or False. PyTorch refuses an unknown one."""
        # A dict keeps its first order. PyTorch's own keywords would cost microseconds.
        return self.dispatch({**self.defaults, **arguments}.values())

    def dispatch(self, values: Iterable[Any]) -> Any:
        """Runs it, and gives its errors back the types that PyTorch's stable ABI drops."""
        try:
            # Only the compiler needs the overload's own frame, which takes 0.4 microseconds.
            return (self.overload if is_compiling() else self.overload._op)(*values)
        except RuntimeError as error:
            message = str(error)
            if message.startswith(_WRONG_ARGUMENT):
                raise ValueError(message.removeprefix(_WRONG_ARGUMENT)) from None
            if message.startswith(_NO_MEMORY):
                raise torch.OutOfMemoryError(message) from None
            raise

    def named(self, values: Sequence[Any]) -> Arguments:
        """For the values that PyTorch passes to a kernel or a rule."""
        return dict(zip(self.names, values, strict=True))

    def register_fake(self, fake: Callable[[Any], Any]) -> Callable[[Any], Any]:
        """`fake` gets the arguments as the attributes of one object."""

        def kernel(*values: Any) -> Any:
            check_devices(*values)
            return fake(SimpleNamespace(**self.named(values)))

        torch.library.register_fake(self.overload, kernel)
        return fake


def check_devices(*values: Any) -> None:
    """For fake kernels. They also get the real calls in which one tensor is on the meta device."""
    devices = {value.device for value in values if isinstance(value, Tensor)}
    if len(devices) > 1:
        names = " and ".join(sorted(map(str, devices)))
        raise ValueError(f"softfuse: the tensors are on {names}; they must be on one device")


def built_with_cuda() -> bool:
    """Whether this installation has the GPU kernels."""
    return bool(torch.ops.softfuse.built_with_cuda())
