"""Loads the compiled operators."""

from pathlib import Path

import torch

torch.ops.load_library(Path(__file__).parent / "lib" / "libsoftfuse_torch.so")
ops = torch.ops.softfuse
_autograd_rules = torch.library.Library("softfuse", "IMPL", "Autograd")


def has_no_gradient(*operators: str) -> None:
    """Autograd then passes them by, and their results need no gradient."""
    for operator in operators:
        _autograd_rules.impl(operator, torch.library.fallthrough_kernel)


def built_with_cuda() -> bool:
    """Whether this installation has the GPU kernels."""
    return bool(ops.built_with_cuda())
