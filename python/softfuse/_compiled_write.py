"""The cache write of a compiled graph. Importing this loads the compiler.

An operator that writes to a view is miscompiled if the view's offset is symbolic, or if its base
has an offset too. So the operator gets the base, and makes the view when it runs.
"""

from typing import Any

import torch
from torch import Tensor
from torch._higher_order_ops.auto_functionalize import get_base
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing

from softfuse._library import Arguments
from softfuse._paged import WRITERS


# Only the compiler's second trace, which runs this function as it is, knows the bases.
@torch.compiler.allow_in_graph
def write(count: int, **arguments: Any) -> None:
    """Of the tensors that `WRITERS` names, it writes the first `count`.

    One at a time: Inductor copies, and can garble, two that one operator writes.
    """
    for name in [*WRITERS][:count]:
        own = arguments[name]
        base = _base_of(name, own) if isinstance(own, FunctionalTensor) else None
        if base is None:
            _write_one(name, arguments)
        else:
            offset = own.storage_offset() - base.storage_offset()
            _write_view(base, own.shape, own.stride(), offset, name, **{**arguments, name: None})


def _base_of(name: str, tensor: FunctionalTensor) -> Tensor | None:
    base: FunctionalTensor | None = get_base(tensor)
    # PyTorch forgets the base at `view(dtype)`, and then copies the part as if it were the whole.
    known = tensor if base is None else base
    if not known.is_base_tensor() and _is_part(known):
        raise ValueError(
            f"softfuse: {name} is a part of a tensor, viewed as another type, which the compiler"
            " cannot write; view the whole tensor as that type, and then take the part"
        )
    return base


def _is_part(tensor: Tensor) -> bool:
    # The graph has no node for the size of a storage.
    with disable_proxy_modes_tracing():
        return bool(tensor.numel() * tensor.itemsize != tensor.untyped_storage().nbytes())


def _write_one(name: str, arguments: Arguments) -> None:
    operator = WRITERS[name]
    operator.call({taken: arguments[taken] for taken in operator.names})


@torch.library.custom_op("softfuse::write_cache_view", mutates_args=["base"])
def _write_view(
    base: Tensor,
    shape: list[int],
    strides: list[int],
    offset: int,
    name: str,
    k: Tensor,
    v: Tensor,
    k_cache: Tensor | None,
    v_cache: Tensor | None,
    slots: Tensor,
    k_scale: Tensor | None,
    k_scale_number: float | None,
    v_scale: Tensor | None,
    v_scale_number: float | None,
) -> None:
    arguments = {
        "k": k, "v": v, "k_cache": k_cache, "v_cache": v_cache, "slots": slots, "k_scale": k_scale,
        "k_scale_number": k_scale_number, "v_scale": v_scale, "v_scale_number": v_scale_number,
    }  # fmt: skip
    arguments[name] = base.as_strided(shape, strides, base.storage_offset() + offset)
    _write_one(name, arguments)
