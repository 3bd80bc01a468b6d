"""One autocast copy of a weight, for all the calls of one autocast region.

They then sum their gradients on that copy too, as PyTorch's own operators do.
"""

import weakref
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils.weak import WeakIdKeyDictionary

from softfuse import _arguments

# For each weight, what its copy depends on, and the copy for as long as a graph has saved it.
_copies = WeakIdKeyDictionary()


@cache
def _empty_leaf(device: torch.device) -> Tensor:
    return torch.empty(0, 0, dtype=torch.float32, device=device, requires_grad=True)


def _region(device: torch.device) -> object:
    """PyTorch keeps a leaf's cast until the outermost region ends, so its node stands for that."""
    leaf = _empty_leaf(device)
    product: Any = leaf @ leaf
    return product.grad_fn.next_functions[0][0]


def _conditions(weight: Tensor, dtype: torch.dtype) -> tuple[Any, ...]:
    own = dtype, weight._version, weight.requires_grad, weight.data_ptr(), weight.shape
    stream = torch.cuda.current_stream(weight.device) if weight.is_cuda else None
    is_capturing = weight.is_cuda and torch.cuda.is_current_stream_capturing()
    return *own, stream, is_capturing, _region(weight.device)


def _cast(weight: Tensor, dtype: torch.dtype) -> Tensor:
    conditions = _conditions(weight, dtype)
    known, reference = _copies.get(weight, (None, None))
    copy: Tensor | None = reference() if known == conditions else None
    if copy is None:
        copy = weight.to(dtype)
        _copies[weight] = conditions, weakref.ref(copy)
    else:
        # A write through `.data`, or by a fused optimiser, leaves the weight's version as it was.
        copy.data.copy_(weight.detach())
    return copy


def shared_cast(weight: Tensor, dtype: torch.dtype) -> Tensor:
    if (
        _arguments.type_of(weight, _arguments.OPERAND_TYPES) in (None, dtype)
        or not torch.is_grad_enabled()
        or not _arguments.runs_for_real(weight)
        or weight.is_inference()
        or torch.is_inference_mode_enabled()
    ):
        return _arguments.autocast(weight, dtype)
    # Selective checkpointing must see the same operators when it runs the call again.
    with _disable_current_modes():
        return _cast(weight, dtype)
