"""One autocast copy of a weight, for all the calls that wait for a backward pass.

They then sum their gradients on that copy too, as PyTorch's own operators do.
"""

import weakref
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from softfuse import _arguments

# For each weight, what its copy depends on, and the copy for as long as a graph has saved it.
_copies = WeakIdKeyDictionary()


def _conditions(weight: Tensor, dtype: torch.dtype) -> tuple[Any, ...]:
    own = dtype, weight._version, weight.requires_grad, weight.dtype, weight.shape, weight.device
    if not weight.is_cuda:
        return own
    return *own, torch.cuda.current_stream(weight.device), torch.cuda.is_current_stream_capturing()


def shared_cast(weight: Tensor, dtype: torch.dtype) -> Tensor:
    if (
        _arguments.type_of(weight, _arguments.OPERAND_TYPES) in (None, dtype)
        or not torch.is_grad_enabled()
        or not _arguments.runs_for_real(weight)
        or weight.is_inference()
        # Selective checkpointing needs the same operators when it runs the call again.
        or torch._C._len_torch_dispatch_stack()
    ):
        return _arguments.autocast(weight, dtype)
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
