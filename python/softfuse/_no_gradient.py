"""Lets an operator without a backward pass run on tensors that need gradients.

Its result joins the autograd graph, and a backward pass that reaches it raises.
"""

from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from softfuse._autograd import refuse_forward_mode


def is_wanted(*inputs: Tensor | None) -> bool:
    if torch.is_grad_enabled():
        for tensor in inputs:
            if tensor is not None and getattr(tensor, "requires_grad", False):
                return True
    return False


def is_expected(*inputs: Tensor | None) -> bool:
    """Whether a gradient may be asked for. A traced graph may be run in either grad mode."""
    refuse_forward_mode()
    if is_wanted(*inputs):
        return True
    is_exporting: bool = _is_exporting()
    return is_exporting


# Run and not traced: some versions trace it as True under torch.compile too.
@torch.compiler.assume_constant_result
def _is_exporting() -> bool:
    return torch.compiler.is_exporting() or get_proxy_mode() is not None


def guard(result: Tensor, function: str, *inputs: Tensor | None) -> Tensor:
    """A copy of what `function` made of `inputs`."""
    given = [t for t in inputs if t is not None and (t.requires_grad or _is_exporting())]
    guarded: Tensor = _guard(result.detach(), function, given)
    return guarded


def guard_both(out: Tensor, lse: Tensor | None, function: str, *inputs: Tensor | None) -> Any:
    return guard(out, function, *inputs), None if lse is None else guard(lse, function, *inputs)


@torch.library.custom_op("softfuse::guard_gradient", mutates_args=())
def _guard(result: Tensor, function: str, inputs: list[Tensor]) -> Tensor:
    return result.clone()


# An operator, so that it raises when a compiled backward pass runs and not when it is traced.
@torch.library.custom_op("softfuse::refuse_gradient", mutates_args=())
def _refuse(grad_output: Tensor, function: str) -> Tensor:
    raise NotImplementedError(f"softfuse: {function} has no gradient; detach its inputs")


def _save(ctx: Any, inputs: Any, output: Tensor) -> None:
    _, ctx.function, tensors = inputs
    ctx.shapes = [tensor.shape for tensor in tensors]


def _backward(ctx: Any, grad_output: Tensor) -> tuple[None, None, list[Tensor]]:
    never = _refuse(grad_output, ctx.function)
    return None, None, [never.expand(shape) for shape in ctx.shapes]


_guard.register_fake(lambda result, *_: torch.empty_like(result))
_guard.register_autograd(_backward, setup_context=_save)
_refuse.register_fake(lambda grad_output, _: grad_output.new_empty(()))
