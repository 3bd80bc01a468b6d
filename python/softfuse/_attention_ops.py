"""Attention's operators, as autograd and the compiler see them."""

from typing import Any

import torch
from torch import Tensor

from softfuse import _arguments
from softfuse._library import call, has_no_gradient, has_no_second_derivative, ops

# Places among the arguments. The last two are deterministic and return_lse.
_TENSORS = _Q, _K, _V, _SLOPES, _SINKS, _BIAS, *_ = 0, 1, 2, 8, 9, 10, 11, 12


def _save(ctx: Any, inputs: Any, output: Any) -> None:
    ctx.save_for_backward(*(inputs[place] for place in _TENSORS), *output)
    ctx.options = [None if place in _TENSORS else value for place, value in enumerate(inputs)]
    ctx.set_materialize_grads(False)


def _backward(ctx: Any, *upstream: Tensor | None) -> tuple[Any, ...]:
    grad_out, grad_lse = upstream
    *tensors, out, lse = ctx.saved_tensors
    *arguments, deterministic, _ = ctx.options
    for place, tensor in zip(_TENSORS, tensors, strict=True):
        arguments[place] = tensor
    is_wanted = [*ctx.needs_input_grad]
    if is_wanted[_SLOPES]:
        raise NotImplementedError("softfuse: alibi_slopes have no gradient; detach them")
    computed = call(
        ops.attention_backward,
        *arguments,
        _is_deterministic(deterministic),
        *(out, lse, torch.zeros_like(out) if grad_out is None else grad_out, grad_lse),
        *(is_wanted[_BIAS], is_wanted[_SINKS]),
    )
    gradients = dict(zip((_Q, _K, _V, _SINKS, _BIAS), computed, strict=True))
    return tuple(gradients[place] if wanted else None for place, wanted in enumerate(is_wanted))


def share_of_gradients(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    results: tuple[Tensor, Tensor, Tensor, Tensor],
    *,
    scale: float | None,
    window: tuple[int, int],
    softcap: float | None,
    sinks: Tensor | None,
    precision: str | None,
    deterministic: bool | None,
    backend: str | None,
) -> Any:
    """What some of the keys add to the gradients of q, k, v and the sinks.

    `results` are out and lse over all of the keys, and their gradients.
    """
    return call(
        ops.attention_backward, q, k, v, False, scale, *window, softcap, None, sinks, *[None] * 5,
        None if precision is None else _arguments.PRECISIONS.index(precision),
        None if backend is None else _arguments.BACKENDS.index(backend),
        _is_deterministic(deterministic), *results, False, sinks is not None,
    )[:4]  # fmt: skip


def _is_deterministic(option: bool | None) -> bool:
    return torch.are_deterministic_algorithms_enabled() if option is None else option


class _Eager(torch.autograd.Function):
    """The registered rule, at a fraction of what it costs the host."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Any:
        with torch._C._AutoDispatchBelowAutograd():
            output = call(ops.attention, *inputs)
        _save(ctx, inputs, output)
        return output

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor | None) -> tuple[Any, ...]:
        # Only the operator's own rule refuses a second derivative.
        if torch.is_grad_enabled():
            return _backward(ctx, *upstream)
        with torch._C._AutoDispatchBelowAutograd():
            return _backward(ctx, *upstream)


def run_with_gradients(*arguments: Any) -> Any:
    if _arguments.runs_for_real(arguments[_Q]):
        return _Eager.apply(*arguments)
    return call(ops.attention, *arguments)


@torch.library.register_fake("softfuse::attention")
def _fake(q: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    out, lse = _arguments.fake_attention(q, *rest)
    return out, q.new_empty(0, dtype=torch.float32) if lse is None else lse


@torch.library.register_fake("softfuse::attention_backward")
def _fake_backward(*arguments: Any) -> tuple[Tensor, ...]:
    *_, wants_bias, wants_sinks = arguments
    wanted = {_Q: True, _K: True, _V: True, _SINKS: wants_sinks, _BIAS: wants_bias}
    return tuple(
        arguments[place].new_empty(arguments[place].shape)
        if is_wanted
        else arguments[_Q].new_empty(0)
        for place, is_wanted in wanted.items()
    )


torch.library.register_fake("softfuse::attention_no_grad", _arguments.fake_attention)
torch.library.register_fake("softfuse::attention_into", _arguments.fake_into)
torch.library.register_autograd("softfuse::attention", _backward, setup_context=_save)
has_no_gradient("attention_no_grad", "attention_heads_first", "attention_into")
has_no_second_derivative("attention")
