"""Loads the compiled operators, and calls them with arguments by name."""

from collections.abc import Callable, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch._C import _len_torch_dispatch_stack
from torch.compiler import is_compiling

torch.ops.load_library(Path(__file__).parent / "lib" / "libsoftfuse_torch.so")
_WRONG_ARGUMENT = "invalid argument: "
_NO_MEMORY = ("softfuse: CUDA out of memory", "softfuse: DefaultCPUAllocator")

Arguments = dict[str, Any]


class Operator:
    """One of `torch.ops.softfuse`. Its schema alone says in which order its arguments go."""

    def __init__(self, name: str) -> None:
        packet = getattr(torch.ops.softfuse, name)
        self.overload = packet.default
        # It lacks the arguments that have defaults, which PyTorch would take time over.
        self._short = getattr(packet, "short", self.overload)
        self.overloads = {self.overload, self._short}
        schema = self.overload._schema
        self.defaults: Arguments = {
            a.name: False if str(a.type) == "bool" else a.default_value for a in schema.arguments
        }
        self.names = tuple(self.defaults)
        self._places = {name: place for place, name in enumerate(self.names)}
        self._default_values = [*self.defaults.values()]
        self._least_values = sum(not a.has_default_value() for a in schema.arguments)
        self.tensor_names = tuple(a.name for a in schema.arguments if "Tensor" in str(a.type))
        self.result_names = tuple(result.name for result in schema.returns)

    def call(self, arguments: Arguments) -> Any:
        return self.dispatch(self.in_places(arguments))

    def in_places(self, arguments: Arguments) -> list[Any]:
        """Their values, up to the last that is given. For None, an argument has its default."""
        # PyTorch's own keywords would cost microseconds.
        values, count, places = [*self._default_values], self._least_values, self._places
        for name, value in arguments.items():
            if value is not None:
                place = places[name]
                values[place] = value
                if place >= count:
                    count = place + 1
        return values[:count]

    def dispatch(self, values: Sequence[Any]) -> Any:
        """Runs it, and gives its errors back the types that PyTorch's stable ABI drops."""
        try:
            # Tracers and checkpointing policies must see one operator, whatever the options.
            if is_compiling() or _len_torch_dispatch_stack():
                return self.overload(*values)
            overload = self._short if len(values) == self._least_values else self.overload
            return overload._op(*values)  # Its own frame would take 0.4 microseconds.
        except RuntimeError as error:
            message = str(error)
            if message.startswith(_WRONG_ARGUMENT):
                raise ValueError(message.removeprefix(_WRONG_ARGUMENT)) from None
            if message.startswith(_NO_MEMORY):
                raise torch.OutOfMemoryError(message) from None
            raise

    def named(self, values: Sequence[Any]) -> Arguments:
        """For the values that PyTorch passes to a kernel or a rule. The last may be left out."""
        return self.defaults | dict(zip(self.names, values, strict=False))

    def register_fake(self, fake: Callable[[Any], Any]) -> Callable[[Any], Any]:
        """`fake` gets the arguments as the attributes of one object."""

        def kernel(*values: Any) -> Any:
            check_devices(*values)
            return fake(SimpleNamespace(**self.named(values)))

        for overload in self.overloads:
            torch.library.register_fake(overload, kernel)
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
