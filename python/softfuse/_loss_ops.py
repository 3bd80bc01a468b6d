"""The loss's operators, as autograd and the compiler see them.

There are two pairs. One writes to no argument, so it can be traced. The other is lent memory, in
which the forward pass leaves logits for the backward pass.
"""

from operator import or_
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from softfuse import _arguments, _autograd, _kept_logits, _results
from softfuse._library import call, ops
from softfuse._running_sum import branch_off
from softfuse._vmap import register_vmap

# In the order of the C++ enum.
REDUCTIONS = ("mean", "sum", "none")


class Arguments(NamedTuple):
    """What every one of the operators takes first. The tensors lead."""

    hidden: Tensor
    weight: Tensor
    targets: Tensor
    bias: Tensor | None
    class_weight: Tensor | None
    divisor_tensor: Tensor | None
    ignore_index: int
    reduction: int
    shift: int
    softcap: float | None
    logit_scale: float
    label_smoothing: float
    z_loss: float
    divisor: float | None
    filter_eps: float | None
    max_scratch_bytes: int | None
    backend: int | None
    return_stats: bool
    # Autograd sets these each time the call runs, so a traced call holds no grad mode.
    wants_hidden: bool = False
    wants_weight: bool = False
    wants_bias: bool = False


_COUNT = len(Arguments._fields)
_TENSORS = 6
_DIFFERENTIABLE = 4  # Of the results: the loss, log_prob, lse and entropy


def run(arguments: Arguments) -> Any:
    """Returns the loss, four statistics, two more for shards, and what the backward pass reads."""
    return _loss(*arguments)


def refuse_gradient(name: str) -> NoReturn:
    raise ValueError(f"softfuse: {name} needs a gradient, and has none; detach it")


def _forward(ctx: Any, *inputs: Any) -> Any:
    hidden, weight, _, bias, class_weight, divisor = ctx.needs_input_grad[:_TENSORS]
    if class_weight or divisor:
        refuse_gradient("class_weight" if class_weight else "divisor")
    # Under nested transforms, the one further in has had its wishes already.
    arguments = Arguments(*inputs[:-3], *map(or_, inputs[-3:], (hidden, weight, bias)))
    ctx.kept = None
    if _arguments.runs_for_real(arguments.hidden):
        workspace_bytes, borrows = call(ops.linear_cross_entropy_loans, *arguments)
        _kept_logits.release(arguments.weight.device)
        if workspace_bytes > 0:
            ctx.kept = _kept_logits.KeptLogits(arguments.weight, workspace_bytes, borrows)
    if ctx.kept:
        memory = ctx.kept.allocate(arguments.weight)
        output = call(ops.linear_cross_entropy_keeping, *arguments, *memory)
        ctx.kept.hold(memory)
    else:
        output = _autograd.call_below_autograd(ops.linear_cross_entropy, *arguments)
    ctx.save_for_backward(*arguments[:_TENSORS], output[-1])
    ctx.options = arguments[_TENSORS:]
    ctx.mark_non_differentiable(*output[_DIFFERENTIABLE:])
    ctx.set_materialize_grads(False)
    return output


def _backward(ctx: Any, *upstream: Tensor | None) -> tuple[Tensor | None, ...]:
    *tensors, saved = ctx.saved_tensors
    arguments = Arguments(*tensors, *ctx.options)
    of_loss, *of_stats = upstream[:_DIFFERENTIABLE]
    inputs = (
        *arguments,
        saved,
        of_loss,
        *(of if arguments.return_stats else None for of in of_stats),
    )
    weight = arguments.weight
    is_real = _arguments.runs_for_real(weight)
    # Only the other operator refuses a second derivative, and takes a batch of upstream gradients.
    is_plain = not torch.is_grad_enabled() and not any(
        of is not None and torch._C._functorch.is_legacy_batchedtensor(of) for of in upstream
    )
    if is_real and ctx.kept and ctx.kept.fits(weight) and is_plain:
        workspace, borrowed = ctx.kept.take(weight)
        operator = ops.linear_cross_entropy_keeping_backward
        of_hidden, of_weight, of_bias = call(operator, *inputs, workspace, borrowed)
        of_weight = borrowed if borrowed.numel() else of_weight
    else:
        if is_real:
            _kept_logits.release(weight.device)
        of_hidden, of_weight, of_bias = _loss_backward(*inputs)
    gradients = {0: of_hidden, 1: of_weight, 3: of_bias}
    return tuple(gradients[i] if wanted else None for i, wanted in enumerate(ctx.needs_input_grad))


class _Loss(_autograd.Differentiable):
    def _record(self, *arguments: Any) -> Any:
        hidden, weight, *rest = arguments
        return super()._record(hidden, branch_off(weight), *rest)


_loss = _Loss("linear_cross_entropy", _forward, _backward)
_loss_backward = _autograd.backward_of("linear_cross_entropy")


def _saved_bytes(arguments: Arguments, positions: int) -> int:
    """As `Saved::bytes_for` in src/ops/vocab/records.h."""
    words = arguments.weight.shape[0]
    squares = (positions + 255) // 256 * ((words + 255) // 256)
    is_filtered = arguments.filter_eps and any(arguments[-3:])
    return 32 + 40 * positions + ((4 * words + squares + 7) // 8 * 8 if is_filtered else 0)


def _fake_forward(*inputs: Any) -> tuple[Tensor, ...]:
    _results.check_devices(*inputs)
    arguments = Arguments(*inputs[:_COUNT])
    tokens = arguments.targets[..., arguments.shift :] if arguments.shift else arguments.targets

    def empty(shape: Any, dtype: torch.dtype = torch.float32) -> Tensor:
        return arguments.hidden.new_empty(shape, dtype=dtype)

    stat = tokens.shape if arguments.return_stats else 0
    return (
        empty(tokens.shape if REDUCTIONS[arguments.reduction] == "none" else ()),
        *(empty(stat) for _ in range(3)),
        empty(stat, torch.int64),
        *(empty(stat) for _ in range(2)),
        empty(_saved_bytes(arguments, tokens.numel()), torch.uint8),
    )


def _fake_backward(*inputs: Any) -> tuple[Tensor, ...]:
    hidden, weight, _, bias, *_, wants_hidden, wants_weight, wants_bias = inputs[:_COUNT]
    is_borrowed = len(inputs) > _COUNT + 1 + _DIFFERENTIABLE and inputs[-1].numel() > 0
    return tuple(
        like.new_empty(like.shape if is_wanted else 0)
        for like, is_wanted in (
            (hidden, wants_hidden),
            (weight, wants_weight and not is_borrowed),
            (weight if bias is None else bias, wants_bias),
        )
    )


for _name in ("softfuse::linear_cross_entropy", "softfuse::linear_cross_entropy_keeping"):
    torch.library.register_fake(_name, _fake_forward)
    torch.library.register_fake(f"{_name}_backward", _fake_backward)
# Without values there are no logits to keep.
torch.library.register_fake("softfuse::linear_cross_entropy_loans", lambda *_: (0, False))
register_vmap("linear_cross_entropy")
register_vmap("linear_cross_entropy_backward")
_autograd.has_no_gradient("linear_cross_entropy_keeping", "linear_cross_entropy_keeping_backward")
