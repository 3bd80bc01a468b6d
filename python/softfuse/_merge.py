"""Combines the results of attention over two disjoint sets of keys."""

from typing import Any

from torch import Tensor

from softfuse import _autograd, _results
from softfuse._vmap import register_vmap


def merge_attention(
    out_a: Tensor, lse_a: Tensor, out_b: Tensor, lse_b: Tensor
) -> tuple[Tensor, Tensor]:
    """The `(out, lse)` that one call over both sets of keys would give, dense or packed.

    Give sinks to one side only. The sides' shares are as exact as the difference of their lse.
    """
    out, lse = _merge.call({"out_a": out_a, "lse_a": lse_a, "out_b": out_b, "lse_b": lse_b})
    return out, lse


def _forward(ctx: Any, *inputs: Tensor) -> Any:
    ctx.save_for_backward(*inputs)
    return _merge.run_forward(inputs)


def _backward(ctx: Any, grad_out: Tensor, grad_lse: Tensor) -> Any:
    arguments = _merge.named(ctx.saved_tensors)
    return _merge_backward.call(arguments | {"grad_out": grad_out, "grad_lse": grad_lse})


_merge = _autograd.Differentiable("merge_attention", _forward, _backward)
_merge_backward = _autograd.backward_of("merge_attention")


@_merge.register_fake
def _fake(call: Any) -> tuple[Tensor, Tensor]:
    return _results.empty_out(call.out_a, call.out_a), _results.empty_lse(call.out_a)


@_merge_backward.register_fake
def _fake_backward(call: Any) -> tuple[Tensor, ...]:
    inputs = (getattr(call, name) for name in _merge.names)
    return tuple(tensor.new_empty(tensor.shape) for tensor in inputs)


register_vmap(_merge)
register_vmap(_merge_backward)
