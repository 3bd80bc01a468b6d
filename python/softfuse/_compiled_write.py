"""The cache write of a compiled graph. Importing this loads the compiler.

An operator that writes to a view is miscompiled if the view's offset is symbolic, or if its base
has an offset too. So the operator gets the base, and makes the view when it runs.
"""

from typing import Any

import torch
from torch import Tensor
from torch._higher_order_ops.auto_functionalize import get_base
from torch._subclasses.functional_tensor import FunctionalTensor

from softfuse._paged import write_k_cache, write_v_cache


# Only the compiler's second trace, which runs this function as it is, knows the bases.
@torch.compiler.allow_in_graph
def write(k_cache: Tensor, v_cache: Tensor, **rest: Any) -> None:
    """One cache at a time: Inductor copies, and can garble, two that one operator writes."""
    for is_keys, cache, other in ((True, k_cache, v_cache), (False, v_cache, k_cache)):
        base = get_base(cache) if isinstance(cache, FunctionalTensor) else None
        if base is None or base.dtype != cache.dtype:
            _write_one(cache, is_keys, other, **rest)
        else:
            offset = cache.storage_offset() - base.storage_offset()
            _write_view(base, cache.shape, cache.stride(), offset, is_keys, other, **rest)


def _write_one(cache: Tensor, is_keys: bool, other: Tensor, **rest: Any) -> None:
    if is_keys:
        write_k_cache.call({"k_cache": cache, "v_cache": other, **rest})
    else:
        write_v_cache.call({"k_cache": other, "v_cache": cache, **rest})


@torch.library.custom_op("softfuse::write_cache_view", mutates_args=["base"])
def _write_view(
    base: Tensor,
    shape: list[int],
    strides: list[int],
    offset: int,
    is_keys: bool,
    other_cache: Tensor,
    k: Tensor,
    v: Tensor,
    slots: Tensor,
    k_scale: Tensor | None,
    k_scale_number: float | None,
    v_scale: Tensor | None,
    v_scale_number: float | None,
) -> None:
    cache = base.as_strided(shape, strides, base.storage_offset() + offset)
    _write_one(
        cache, is_keys, other_cache, k=k, v=v, slots=slots, k_scale=k_scale,
        k_scale_number=k_scale_number, v_scale=v_scale, v_scale_number=v_scale_number,
    )  # fmt: skip
