"""Loads the compiled operators."""

from pathlib import Path
from typing import Any

import torch

torch.ops.load_library(Path(__file__).parent / "lib" / "libsoftfuse_torch.so")
ops = torch.ops.softfuse
_WRONG_ARGUMENT = "invalid argument: "
_autograd_rules = torch.library.Library("softfuse", "IMPL", "Autograd")


def call(operator: Any, *arguments: Any) -> Any:
    """Runs an operator, and gives a wrong argument the same ValueError in every PyTorch version."""
    try:
        return operator.default(*arguments)
    except RuntimeError as error:
        if not str(error).startswith(_WRONG_ARGUMENT):
            raise
        raise ValueError(str(error).removeprefix(_WRONG_ARGUMENT)) from None


def has_no_gradient(*operators: str) -> None:
    """Autograd then passes them by, and their results need no gradient."""
    for operator in operators:
        _autograd_rules.impl(operator, torch.library.fallthrough_kernel)


def has_no_second_derivative(function: str) -> None:
    def refuse(*_: Any) -> None:
        raise NotImplementedError(f"softfuse: {function} has no second derivatives")

    torch.library.register_autograd(f"softfuse::{function}_backward", refuse)


def built_with_cuda() -> bool:
    """Whether this installation has the GPU kernels."""
    return bool(ops.built_with_cuda())
