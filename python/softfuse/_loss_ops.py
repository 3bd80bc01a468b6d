"""The loss's operators, as autograd and the compiler see them.

There are two pairs. One writes to no argument, so it can be traced. The other is lent memory, in
which the forward pass leaves logits for the backward pass.
"""

from itertools import compress
from typing import Any, NoReturn

import torch
from torch import Tensor

from softfuse import _arguments, _autograd, _kept_logits
from softfuse._library import Operator
from softfuse._running_sum import branch_off
from softfuse._vmap import register_vmap

_DIFFERENTIABLE = ("hidden", "weight", "bias")
# Of the results that have a gradient, which come first.
_GRAD_OUTPUTS = ("grad_loss", "grad_log_prob", "grad_lse", "grad_entropy")


def refuse_gradient(name: str) -> NoReturn:
    raise ValueError(f"softfuse: {name} needs a gradient, and has none; detach it")


def _forward(ctx: Any, *inputs: Any) -> Any:
    arguments = loss.named(inputs)
    # These are set each time the call runs, so a traced call holds no grad mode. Under nested
    # transforms, the one further in has set its own already.
    for name in compress(loss.names, ctx.needs_input_grad):
        if name in _DIFFERENTIABLE:
            arguments[f"wants_{name}"] = True
        elif name != "targets":  # The operator refuses float targets.
            refuse_gradient(name)
    weight = arguments["weight"]
    ctx.kept = None
    if _arguments.runs_for_real(arguments["hidden"]):
        workspace_bytes, borrows = _loans.call(arguments)
        _kept_logits.release(weight.device)
        if workspace_bytes > 0:
            ctx.kept = _kept_logits.KeptLogits(weight, workspace_bytes, borrows)
    if ctx.kept:
        memory = workspace, borrowed = ctx.kept.allocate(weight)
        output = _keeping.call(arguments | {"workspace": workspace, "grad_weight": borrowed})
        ctx.kept.hold(memory)
    else:
        output = loss.run_forward([*arguments.values()])
    ctx.save_for_backward(*map(arguments.pop, loss.tensor_names), output[-1])
    ctx.options = arguments
    ctx.mark_non_differentiable(*output[len(_GRAD_OUTPUTS) :])
    ctx.set_materialize_grads(False)
    return output


def _backward(ctx: Any, *grad_outputs: Tensor | None) -> tuple[Tensor | None, ...]:
    arguments = {**ctx.options}
    arguments.update(zip((*loss.tensor_names, "saved"), ctx.saved_tensors, strict=True))
    used = _GRAD_OUTPUTS if arguments["return_stats"] else _GRAD_OUTPUTS[:1]
    arguments.update(zip(used, grad_outputs, strict=False))
    weight = arguments["weight"]
    is_real = _arguments.runs_for_real(weight)
    # Only the other operator refuses a second derivative, and takes a batch of upstream gradients.
    is_plain = not torch.is_grad_enabled() and not any(
        g is not None and torch._C._functorch.is_legacy_batchedtensor(g) for g in grad_outputs
    )
    if is_real and ctx.kept and ctx.kept.fits(weight) and is_plain:
        arguments["workspace"], borrowed = ctx.kept.take(weight)
        arguments["grad_weight"] = borrowed
        grad_hidden, grad_weight, grad_bias = _keeping_backward.call(arguments)
        computed = grad_hidden, borrowed if borrowed.numel() else grad_weight, grad_bias
    else:
        if is_real:
            _kept_logits.release(weight.device)
        computed = _loss_backward.call(arguments)
    return loss.in_order(dict(zip(_DIFFERENTIABLE, computed, strict=True)), ctx.needs_input_grad)


class _Loss(_autograd.Differentiable):
    def _record(self, values: list[Any]) -> Any:
        place = self.names.index("weight")
        values[place] = branch_off(values[place])
        return super()._record(values)


# It returns the loss, four statistics, two more for shards, and what the backward pass reads.
loss = _Loss("linear_cross_entropy", _forward, _backward)
_loss_backward = _autograd.backward_of("linear_cross_entropy")
_loans = Operator("linear_cross_entropy_loans")
_keeping = _autograd.without_gradient("linear_cross_entropy_keeping")
_keeping_backward = _autograd.without_gradient("linear_cross_entropy_keeping_backward")


def _saved_bytes(call: Any, positions: int) -> int:
    """As `Saved::bytes_for` in src/ops/vocab/records.h."""
    vocab_size: int = call.weight.shape[0]
    tiles = (positions + 255) // 256 * ((vocab_size + 255) // 256)
    is_filtered = call.filter_eps and (call.wants_hidden or call.wants_weight or call.wants_bias)
    return 32 + 40 * positions + ((4 * vocab_size + tiles + 7) // 8 * 8 if is_filtered else 0)


@loss.register_fake
@_keeping.register_fake
def _fake_forward(call: Any) -> tuple[Tensor, ...]:
    tokens = call.targets[..., call.shift :] if call.shift else call.targets

    def empty(shape: Any, dtype: torch.dtype = torch.float32) -> Any:
        return call.hidden.new_empty(shape, dtype=dtype)

    stat = tokens.shape if call.return_stats else 0
    return (
        empty(tokens.shape if _arguments.REDUCTIONS[call.reduction] == "none" else ()),
        *(empty(stat) for _ in range(3)),
        empty(stat, torch.int64),
        *(empty(stat) for _ in range(2)),
        empty(_saved_bytes(call, tokens.numel()), torch.uint8),
    )


@_loss_backward.register_fake
@_keeping_backward.register_fake
def _fake_backward(call: Any) -> tuple[Tensor, ...]:
    is_borrowed = hasattr(call, "grad_weight") and call.grad_weight.numel() > 0
    return tuple(
        like.new_empty(like.shape if is_wanted else 0)
        for like, is_wanted in (
            (call.hidden, call.wants_hidden),
            (call.weight, call.wants_weight and not is_borrowed),
            (call.weight if call.bias is None else call.bias, call.wants_bias),
        )
    )


# Without values there are no logits to keep.
_loans.register_fake(lambda _: (0, False))
register_vmap(loss)
register_vmap(_loss_backward)
