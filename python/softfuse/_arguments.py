"""What the operators' Python fronts share. The C++ library checks everything else."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, NoReturn

import torch
from torch import Tensor

Backend = Literal["cpu", "sm80", "sm90"]
Precision = Literal["fp32", "tf32"]

# In the order of the C++ enums.
BACKENDS = ("cpu", "sm80", "sm90")
PRECISIONS = ("fp32", "tf32")


def choice(name: str, value: str | None, allowed: tuple[str, ...]) -> int | None:
    if value is None:
        return None
    if value not in allowed:
        raise ValueError(f"softfuse: {name} is {value!r}; it must be None or one of {allowed}")
    return allowed.index(value)


def window_sides(window: Sequence[int] | None) -> Sequence[int]:
    if window is None:
        return -1, -1
    if not isinstance(window, (tuple, list)) or len(window) != 2:
        raise ValueError(f"softfuse: window is {window!r}; it must be None or (left, right)")
    return window


def autocast_type(q: Tensor) -> torch.dtype | None:
    """The type that autocast wants for a matrix product on q's device, if it is on."""
    device = "cuda" if getattr(q, "is_cuda", False) else "cpu"
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None


def autocast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """As in PyTorch's own rule, float64 and integers are left alone."""
    castable = (torch.float32, torch.bfloat16, torch.float16)
    return tensor.to(dtype) if getattr(tensor, "dtype", None) in castable else tensor


def needs_gradient(*tensors: Tensor | None) -> bool:
    if torch.is_grad_enabled():
        for tensor in tensors:
            if getattr(tensor, "requires_grad", False):
                return True
    return False


def mark_written(tensor: Tensor) -> None:
    """Lets autograd notice that a tensor it saved was overwritten. The compiler sees to its own."""
    if not torch.compiler.is_compiling():
        torch.autograd.graph.increment_version(tensor)


def unbuilt_backward(function: str) -> Callable[..., NoReturn]:
    def backward(*_: Any) -> NoReturn:
        raise NotImplementedError(f"softfuse: the backward pass of {function} is not built yet")

    return backward


def empty_out(q: Tensor, v: Tensor) -> Tensor:
    return q.new_empty((*q.shape[:-1], v.shape[-1]))


def empty_lse(q: Tensor, is_wanted: bool) -> Tensor:
    shape = (*q.shape[:-3], q.shape[-2], q.shape[-3]) if is_wanted else (0,)
    return q.new_empty(shape, dtype=torch.float32)


def fake_into(q: Tensor, *rest: Any) -> Tensor:
    """The fake kernel of an operator whose last arguments are return_lse and out."""
    return empty_lse(q, is_wanted=rest[-2])
