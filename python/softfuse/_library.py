"""Loads the compiled operators."""

from pathlib import Path

import torch

torch.ops.load_library(Path(__file__).parent / "lib" / "libsoftfuse_torch.so")
ops = torch.ops.softfuse


def built_with_cuda() -> bool:
    """Whether this installation has the GPU kernels."""
    return bool(ops.built_with_cuda())
