"""Reports what a call would run."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from softfuse._library import Arguments, Operator, check_devices


@dataclass(frozen=True)
class Explanation:
    """The host's choice for a call."""

    backend: str
    kernel: str
    workspace_bytes: int
    reason: str


class _Explained(Exception):
    """Ends the call in place of its operator, with the explanation as its argument."""


_operator = cache(Operator)


def _with_addresses(arguments: Arguments) -> Arguments:
    """Every meta tensor's memory starts at 0. Checks must see which of them share any."""
    check_devices(*arguments.values())
    starts: dict[int, int] = {}

    def placed(tensor: Tensor) -> Tensor:
        start = starts.setdefault(tensor.untyped_storage()._cdata, (len(starts) + 1) << 48)
        memory = torch.empty(2**58 // tensor.itemsize, dtype=tensor.dtype, device="meta")
        return memory.as_strided(
            tensor.shape, tensor.stride(), start // tensor.itemsize + tensor.storage_offset()
        )

    return {
        name: placed(value) if getattr(value, "is_meta", False) else value
        for name, value in arguments.items()
    }


class _Interception(TorchFunctionMode):
    """Lets the function prepare its arguments as always, so that no signature is written twice."""

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "namespace", None) != "softfuse" or func.__name__.startswith("explain_"):
            return func(*args, **(kwargs or {}))
        name = func.overloadpacket.__name__
        arguments = _operator(name).named(args)
        arguments.pop("out", None)
        explainer = _operator("explain_" + re.sub("_(into|and_scales|loans)", "", name))
        raise _Explained(Explanation(*explainer.call(_with_addresses(arguments))))


def explain(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Explanation:
    """What `function(*args, **kwargs)` would run. It checks the inputs, and runs no kernel.

    With `backend` named, the tensors may be on the meta device.
    """
    if getattr(function, "__module__", "").startswith("softfuse._"):
        try:
            with _Interception():
                function(*args, **kwargs)
        except _Explained as explained:
            explanation: Explanation = explained.args[0]
            return explanation
    raise ValueError(f"softfuse: function is {function!r}; it must be an operator of softfuse")
