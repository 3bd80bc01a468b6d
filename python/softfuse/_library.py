"""Loads the compiled operators."""

from pathlib import Path
from typing import Any

import torch

torch.ops.load_library(Path(__file__).parent / "lib" / "libsoftfuse_torch.so")
ops = torch.ops.softfuse
_WRONG_ARGUMENT = "invalid argument: "
_NO_MEMORY = ("softfuse: CUDA out of memory", "softfuse: DefaultCPUAllocator")


def call(operator: Any, *arguments: Any) -> Any:
    """Runs an operator, and gives its errors back the types that PyTorch's stable ABI drops."""
    try:
        return operator.default(*arguments)
    except RuntimeError as error:
        message = str(error)
        if message.startswith(_WRONG_ARGUMENT):
            raise ValueError(message.removeprefix(_WRONG_ARGUMENT)) from None
        if message.startswith(_NO_MEMORY):
            raise torch.OutOfMemoryError(message) from None
        raise


def built_with_cuda() -> bool:
    """Whether this installation has the GPU kernels."""
    return bool(ops.built_with_cuda())
