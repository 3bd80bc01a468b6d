"""Joins the results of attention over two disjoint sets of keys."""

from typing import Any

import torch
from torch import Tensor

from softfuse import _autograd, _results
from softfuse._library import ops
from softfuse._vmap import register_vmap


def merge_attention(
    out_a: Tensor, lse_a: Tensor, out_b: Tensor, lse_b: Tensor
) -> tuple[Tensor, Tensor]:
    """The `(out, lse)` that one call over both sets of keys would give, dense or packed.

    Give sinks to one side only. The sides' shares are as exact as the difference of their lse.
    """
    out, lse = _merge(out_a, lse_a, out_b, lse_b)
    return out, lse


@torch.library.register_fake("softfuse::merge_attention")
def _fake(out_a: Tensor, *rest: Tensor) -> tuple[Tensor, Tensor]:
    _results.check_devices(out_a, *rest)
    return _results.empty_out(out_a, out_a), _results.empty_lse(out_a)


@torch.library.register_fake("softfuse::merge_attention_backward")
def _fake_backward(*tensors: Tensor) -> tuple[Tensor, ...]:
    return tuple(tensor.new_empty(tensor.shape) for tensor in tensors[:4])


def _forward(ctx: Any, *inputs: Tensor) -> Any:
    ctx.save_for_backward(*inputs)
    return _autograd.call_below_autograd(ops.merge_attention, *inputs)


def _backward(ctx: Any, *upstream: Tensor) -> Any:
    return _merge_backward(*ctx.saved_tensors, *upstream)


_merge = _autograd.Differentiable("merge_attention", _forward, _backward)
_merge_backward = _autograd.backward_of("merge_attention")
register_vmap("merge_attention")
register_vmap("merge_attention_backward")
