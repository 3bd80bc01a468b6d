"""What the operators' Python fronts share. The C++ library checks everything else."""

import os
from collections.abc import Sequence
from numbers import Integral
from typing import Any, Literal

import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from softfuse._library import Arguments

Backend = Literal["cpu", "sm80", "sm90", "cdna"]
Precision = Literal["fp32", "tf32", "fp8"]
Scale = float | Tensor | None

# In the order of the C++ enums.
BACKENDS = ("cpu", "sm80", "sm90", "cdna")
PRECISIONS = ("fp32", "tf32", "fp8")
REDUCTIONS = ("mean", "sum", "none")

HALF_TYPES = (torch.bfloat16, torch.float16)
OPERAND_TYPES = (*HALF_TYPES, torch.float32)

# `isinstance` is slow for tensors and for abstract types, so plain numbers are ruled out first.
_PLAIN = (int, float)
INTEGERS = (int, Integral, torch.SymInt)


def choice(name: str, value: str, allowed: tuple[str, ...], lead: str = "None or one of") -> int:
    if value not in allowed:
        raise ValueError(f"softfuse: {name} is {value!r}; it must be {lead} {allowed}")
    return allowed.index(value)


def add_window(arguments: Arguments, window: Sequence[int]) -> None:
    is_pair = isinstance(window, (tuple, list)) and len(window) == 2
    if not (is_pair and isinstance(window[0], INTEGERS) and isinstance(window[1], INTEGERS)):
        raise ValueError(f"softfuse: window is {window!r}; it must be None or (left, right)")
    arguments["window_left"], arguments["window_right"] = window


def check_numbers(arguments: Arguments, names: Sequence[str]) -> None:
    """PyTorch would read a tensor given for one of these, and wait for the GPU to do so."""
    for name in names:
        value = arguments.get(name)
        if value is not None and not isinstance(value, _PLAIN) and isinstance(value, Tensor):
            raise ValueError(f"softfuse: {name} is a tensor; it must be a number or None")


def tensor_or_number(name: str, value: float | Tensor | None) -> Arguments:
    """A schema has no unions, so an operator takes such an option as two arguments."""
    return {name: value} if isinstance(value, Tensor) else {f"{name}_number": value}


def add_scale(arguments: Arguments, name: str, scale: Scale) -> None:
    if scale is not None:
        arguments.update(tensor_or_number(name, scale))


def refuse_8_bit_gradients(q: Tensor, precision: int | None) -> None:
    """For a call in which a tensor needs a gradient."""
    is_fp8 = getattr(q, "dtype", None) is torch.float8_e4m3fn
    if is_fp8 or precision == PRECISIONS.index("fp8"):
        raise ValueError(
            f"softfuse: {'q is FP8' if is_fp8 else 'precision is fp8'}, but a tensor needs a "
            "gradient; 8-bit attention has none"
        )


def check_unsharded(**tensors: Any) -> None:
    for name, tensor in tensors.items():
        if hasattr(tensor, "device_mesh"):
            raise ValueError(
                f"softfuse: {name} is a DTensor; it must be a whole tensor. Call full_tensor(), or "
                "let FSDP wrap softfuse.LinearCrossEntropy"
            )


def autocast_type(q: Tensor) -> torch.dtype | None:
    """The type that autocast wants for a GEMM on q's device, if it is on."""
    if not torch._C._is_any_autocast_enabled():
        return None
    device = "cuda" if getattr(q, "is_cuda", False) else "cpu"
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None


def type_of(tensor: Tensor | None, allowed: tuple[torch.dtype, ...]) -> torch.dtype | None:
    return tensor.dtype if isinstance(tensor, Tensor) and tensor.dtype in allowed else None


def autocast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """As in PyTorch's own rule, float64 and integers are left alone."""
    return tensor.to(dtype) if type_of(tensor, OPERAND_TYPES) else tensor


def has_values(tensor: Tensor) -> bool:
    return type(tensor) in (Tensor, torch.nn.Parameter) and not tensor.is_meta


def runs_for_real(tensor: Tensor) -> bool:
    """Whether a call on it is eager, and neither traced nor transformed."""
    return (
        not torch.compiler.is_compiling()
        and not torch._C._are_functorch_transforms_active()
        and not torch._C._is_tracing()
        and has_values(tensor)
        and get_proxy_mode() is None
    )


def may_read(tensor: Tensor) -> bool:
    """Whether a check may look at its values, as `HostReader` decides in C++."""
    if not runs_for_real(tensor):
        return False
    return not tensor.is_cuda or (
        os.environ.get("SOFTFUSE_CHECK") == "1" and not torch.cuda.is_current_stream_capturing()
    )


def mark_written(*tensors: Tensor) -> None:
    """Lets autograd notice that a tensor it saved was overwritten. The compiler sees to its own."""
    if not torch.compiler.is_compiling():
        torch.autograd.graph.increment_version(tensors)
