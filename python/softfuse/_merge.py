"""Joins the results of attention over two disjoint sets of keys."""

import torch
from torch import Tensor

from softfuse import _arguments
from softfuse._library import call, ops


def merge_attention(
    out_a: Tensor, lse_a: Tensor, out_b: Tensor, lse_b: Tensor
) -> tuple[Tensor, Tensor]:
    """The `(out, lse)` that one call over both sets of keys would give, dense or packed.

    Give sinks to one side only. The result holds while |lse| < 1e4.
    """
    out, lse = call(ops.merge_attention, out_a, lse_a, out_b, lse_b)
    return out, lse


@torch.library.register_fake("softfuse::merge_attention")
def _fake(out_a: Tensor, *rest: Tensor) -> tuple[Tensor, Tensor]:
    _arguments.check_devices(out_a, *rest)
    return _arguments.empty_out(out_a, out_a), _arguments.empty_lse(out_a)


torch.library.register_autograd(
    "softfuse::merge_attention", _arguments.unbuilt_backward("merge_attention")
)
