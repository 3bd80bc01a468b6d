"""Attention's operators, as autograd and the compiler see them."""

from typing import Any, NoReturn

import torch
from torch import Tensor

from softfuse import _arguments, _autograd, _results
from softfuse._library import ops
from softfuse._vmap import register_vmap

# Places among the arguments. The last four are deterministic, heads_first, for_backward and
# return_lse.
_TENSORS = _Q, _K, _V, _SLOPES, _SINKS, _BIAS, *_ = 0, 1, 2, 8, 9, 10, 11, 12


def _forward(ctx: Any, *inputs: Any) -> Any:
    output = _autograd.call_below_autograd(ops.attention, *inputs[:-2], True, True)
    ctx.save_for_backward(*(inputs[place] for place in _TENSORS), *output)
    ctx.options = [None if place in _TENSORS else value for place, value in enumerate(inputs[:-2])]
    ctx.mark_non_differentiable(output[-1])
    ctx.set_materialize_grads(False)
    return output


def _backward(ctx: Any, grad_out: Tensor | None, grad_lse: Tensor | None, _: Any) -> Any:
    *tensors, out, lse, lse_residual = ctx.saved_tensors
    *arguments, deterministic, heads_first = ctx.options
    for place, tensor in zip(_TENSORS, tensors, strict=True):
        arguments[place] = tensor
    is_wanted = [*ctx.needs_input_grad]
    if is_wanted[_SLOPES]:
        raise NotImplementedError("softfuse: alibi_slopes have no gradient; detach them")
    computed = _attention_backward(
        *arguments,
        *(_is_deterministic(deterministic), heads_first),
        *(
            out,
            lse,
            lse_residual,
            torch.zeros_like(out) if grad_out is None else grad_out,
            grad_lse,
        ),
        *(is_wanted[_BIAS], is_wanted[_SINKS]),
    )
    gradients = dict(zip((_Q, _K, _V, _SINKS, _BIAS), computed, strict=True))
    if arguments[_V] is None:
        joined = _Q if arguments[_K] is None else _K
        gradients[joined] = torch.stack(computed[joined : _V + 1], -3)
    return tuple(gradients[place] if wanted else None for place, wanted in enumerate(is_wanted))


def _refuse_out(*_: Any) -> NoReturn:
    raise ValueError("softfuse: out is given, but a tensor needs a gradient; leave out unset")


attention = _autograd.Differentiable("attention", _forward, _backward)
attention_into = _autograd.Differentiable("attention_into", _refuse_out, _refuse_out)
_attention_backward = _autograd.backward_of("attention")


def _is_deterministic(option: bool | None) -> bool:
    return torch.are_deterministic_algorithms_enabled() if option is None else option


def _options_of_part(
    *,
    scale: float | None,
    window: tuple[int, int],
    softcap: float | None,
    sinks: Tensor | None,
    precision: str | None,
    deterministic: bool | None,
    backend: str | None,
) -> tuple[Any, ...]:
    return (
        False, scale, *window, softcap, None, sinks, *[None] * 5,
        None if precision is None else _arguments.PRECISIONS.index(precision),
        None if backend is None else _arguments.BACKENDS.index(backend),
        _is_deterministic(deterministic), False,
    )  # fmt: skip


def attend_to_part(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Any:
    """out, lse and the lse's residual, over some of the keys."""
    return attention(q, k, v, *_options_of_part(**options), True, True)


def share_of_gradients(q: Tensor, k: Tensor, v: Tensor, *results: Tensor, **options: Any) -> Any:
    """What some of the keys add to the gradients of q, k, v and the sinks.

    `results` are those three over all of the keys, and the gradients of out and lse.
    """
    arguments = q, k, v, *_options_of_part(**options), *results
    return _attention_backward(*arguments, False, options["sinks"] is not None)[:4]


@torch.library.register_fake("softfuse::attention")
def _fake(*arguments: Any) -> tuple[Tensor, Tensor | None, Tensor | None]:
    *_, heads_first, for_backward, return_lse = arguments
    _results.check_devices(*arguments)
    q, _, v = _results.operands(*arguments[:3])

    def like_lse(is_wanted: bool) -> Tensor | None:
        return _results.empty_lse(q.transpose(1, 2) if heads_first else q) if is_wanted else None

    out = _results.empty_like(q, v.shape[-1], heads_first)
    return out, like_lse(return_lse or for_backward), like_lse(for_backward)


@torch.library.register_fake("softfuse::attention_backward")
def _fake_backward(*arguments: Any) -> tuple[Tensor, ...]:
    heads_first, *_, wants_bias, wants_sinks = arguments[-8:]
    q, k, v = _results.operands(*arguments[:3])
    sinks, bias = arguments[_SINKS], arguments[_BIAS]
    return (
        *(_results.empty_like(tensor, tensor.shape[-1], heads_first) for tensor in (q, k, v)),
        sinks.new_empty(sinks.shape) if wants_sinks else q.new_empty(0),
        bias.new_empty(bias.shape) if wants_bias else q.new_empty(0),
    )


torch.library.register_fake("softfuse::attention_into", _results.fake_into)
_BATCHED = ("q", "k", "v", "out", "lse", "lse_residual", "grad_out", "grad_lse")
register_vmap("attention", _BATCHED)
register_vmap("attention_backward", _BATCHED)
