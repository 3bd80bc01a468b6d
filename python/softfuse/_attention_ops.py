"""Attention's operators, as autograd and the compiler see them."""

from collections.abc import Iterable
from itertools import compress
from typing import Any, NoReturn

import torch
from torch import Tensor

from softfuse import _arguments, _autograd, _results
from softfuse._library import Arguments
from softfuse._vmap import register_vmap


def _forward(ctx: Any, *inputs: Any) -> Any:
    options = dict(zip(attention.names, inputs, strict=False))
    _arguments.refuse_8_bit_gradients(options["q"], options.get("precision"))
    values = [*inputs]
    values[_FOR_BACKWARD] = True
    output = attention.run_forward(values)
    del options["for_backward"], options["return_lse"]
    tensors = [options.pop(name) for name in attention.tensor_names if name in options]
    ctx.save_for_backward(*output, *tensors)
    ctx.options = options
    ctx.mark_non_differentiable(output[-1])
    ctx.set_materialize_grads(False)
    return output


def _backward(ctx: Any, grad_out: Tensor | None, grad_lse: Tensor | None, _: Any) -> Any:
    arguments = dict(zip(_SAVED, ctx.saved_tensors, strict=False), **ctx.options)
    arguments["grad_out"] = torch.zeros_like(arguments["out"]) if grad_out is None else grad_out
    arguments["grad_lse"] = grad_lse
    gradients = differentiate(arguments, compress(attention.names, ctx.needs_input_grad))
    if arguments["v"] is None:
        stacked = ("q", "k", "v") if arguments["k"] is None else ("k", "v")
        gradients[stacked[0]] = torch.stack([gradients[name] for name in stacked], -3)
    return attention.in_order(gradients, ctx.needs_input_grad)


def differentiate(arguments: Arguments, wanted: Iterable[str]) -> dict[str, Tensor]:
    """Completes the backward operator's arguments, and runs it. q, k and v are always wanted."""
    for name in wanted:
        if name not in _DIFFERENTIABLE:
            raise NotImplementedError(
                f"softfuse: the elements of {name} have no gradient; detach them"
            )
        if name not in _OPERANDS:
            arguments[f"wants_{name}"] = True
    if arguments.get("deterministic") is None and torch.are_deterministic_algorithms_enabled():
        arguments["deterministic"] = True
    return dict(zip(_DIFFERENTIABLE, attention_backward.call(arguments), strict=True))


def _refuse_out(*_: Any) -> NoReturn:
    raise ValueError("softfuse: out is given, but a tensor needs a gradient; leave out unset")


attention = _autograd.Differentiable("attention", _forward, _backward)
attention_into = _autograd.Differentiable("attention_into", _refuse_out, _refuse_out)
attention_backward = _autograd.backward_of("attention")

_OPERANDS = ("q", "k", "v")
_DIFFERENTIABLE = [name.removeprefix("grad_") for name in attention_backward.result_names]
_SAVED = ("out", "lse", "lse_residual", *attention.tensor_names)
_FOR_BACKWARD = attention.names.index("for_backward")


@attention.register_fake
def _fake(call: Any) -> tuple[Tensor, Tensor | None, Tensor | None]:
    q, _, v = _results.operands(call.q, call.k, call.v)

    def like_lse(is_wanted: bool) -> Tensor | None:
        if not is_wanted:
            return None
        return _results.empty_lse(q.transpose(1, 2) if call.heads_first else q)

    out = _results.empty_like(q, v.shape[-1], call.heads_first)
    return out, like_lse(call.return_lse or call.for_backward), like_lse(call.for_backward)


@attention_backward.register_fake
def _fake_backward(call: Any) -> tuple[Tensor | None, ...]:
    operands = dict(zip(_OPERANDS, _results.operands(call.q, call.k, call.v), strict=True))

    def gradient(name: str) -> Any:
        if name in operands:
            return _results.empty_like(operands[name], operands[name].shape[-1], call.heads_first)
        like = getattr(call, name)
        return like.new_empty(like.shape) if getattr(call, f"wants_{name}") else None

    return tuple(map(gradient, _DIFFERENTIABLE))


attention_into.register_fake(_results.fake_into)
_BATCHED = (*_OPERANDS, "out", "lse", "lse_residual", "grad_out", "grad_lse")
register_vmap(attention, _BATCHED)
register_vmap(attention_backward, _BATCHED)
