"""Makes a compiled graph add each loss's weight gradient to a running sum as soon as it exists.

The compiler would fuse autograd's additions into one, and hold all of the gradients until then.
"""

import weakref
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.utils.weak import WeakIdKeyDictionary

# For each traced weight, its version and the alias that its next use branches from.
_tails = WeakIdKeyDictionary()


@torch.library.custom_op("softfuse::add_unfused", mutates_args=["total"])
def _add_unfused(total: Tensor, term: Tensor) -> None:
    total.add_(term)


class _Branch(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor) -> tuple[Tensor, Tensor]:
        ctx.set_materialize_grads(False)
        return weight.view_as(weight), weight.view_as(weight)

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        own, later = gradients
        if own is None or later is None:
            return later if own is None else own
        _add_unfused(later, own)
        return later


def branch_off(weight: Tensor) -> Tensor:
    """What one call should use in the weight's place."""
    if not isinstance(weight, FunctionalTensor) or not weight.requires_grad:
        return weight
    version, reference = _tails.get(weight, (None, None))
    tail = reference() if version == weight._version else None
    own: Any
    own, tail = _Branch.apply(weight if tail is None else tail)
    # The call saves its alias, which then keeps the next one alive.
    own.tail = tail
    _tails[weight] = weight._version, weakref.ref(tail)
    return own  # type: ignore[no-any-return]
