"""The operators on the vocabulary, as autograd and the compiler see them.

Each has two pairs of passes. One writes to no argument, so it can be traced. The other is lent
memory, in which the forward pass leaves logits for the backward pass, and may start the gradients.
"""

from collections.abc import Callable, Sequence
from itertools import compress
from math import prod
from typing import Any, NoReturn

import torch
from torch import Tensor

from softfuse import _arguments, _autograd, _kept_logits
from softfuse._library import Operator
from softfuse._running_sum import branch_off
from softfuse._vmap import register_vmap

_DIFFERENTIABLE = ("hidden", "weight", "bias")
# The operator refuses these if they are floats.
_INDICES = ("targets", "ids", "keep")


def refuse_gradient(name: str) -> NoReturn:
    raise ValueError(f"softfuse: {name} needs a gradient, and has none; detach it")


class VocabOperator(_autograd.Differentiable):
    """Its results that have a gradient come first, and what the backward pass reads comes last."""

    def __init__(
        self, name: str, fake_results: Callable[[Any], Sequence[Tensor]], stats_option: str | None
    ) -> None:
        """`stats_option` is the argument, if any, without which only the first result is made."""
        super().__init__(name, self._forward, self._backward)
        self.backward = _autograd.backward_of(name)
        self.keeping = _autograd.without_gradient(f"{name}_keeping")
        self.keeping_backward = _autograd.without_gradient(f"{name}_keeping_backward")
        self._loans = Operator(f"{name}_loans")
        self._stats_option = stats_option
        upstream = (f"grad_{result}" for result in self.result_names)
        self._upstream = tuple(name for name in upstream if name in self.backward.names)

        for forward in self, self.keeping:
            forward.register_fake(lambda call: tuple(fake_results(call)))
        for backward in self.backward, self.keeping_backward:
            backward.register_fake(_fake_gradients)
        # Without values there are no logits to keep.
        self._loans.register_fake(lambda _: (0, False, False))
        register_vmap(self)
        register_vmap(self.backward)

    def _record(self, values: list[Any]) -> Any:
        place = self.names.index("weight")
        values[place] = branch_off(values[place])
        return super()._record(values)

    def _forward(self, ctx: Any, *inputs: Any) -> Any:
        arguments = self.named(inputs)
        # These are set each time the call runs, so a traced call holds no grad mode. Under nested
        # transforms, the one further in has set its own already.
        for name in compress(self.names, ctx.needs_input_grad):
            if name in _DIFFERENTIABLE:
                arguments[f"wants_{name}"] = True
            elif name not in _INDICES:
                refuse_gradient(name)
        ctx.kept = None
        output = self._run_keeping(ctx, arguments) or self.run_forward([*arguments.values()])

        saved = {name: arguments.pop(name) for name in self.tensor_names} | {"saved": output[-1]}
        if "ids" in saved and saved["ids"].shape[-1] > 1:
            saved["log_probs"] = output[0]
        ctx.save_for_backward(*saved.values())
        ctx.saved_names, ctx.options = tuple(saved), arguments
        ctx.mark_non_differentiable(*output[len(self._upstream) :])
        ctx.set_materialize_grads(False)
        return output

    def _run_keeping(self, ctx: Any, arguments: dict[str, Any]) -> Any:
        """None for a call that keeps nothing."""
        if not _arguments.runs_for_real(arguments["hidden"]):
            return None
        loans = _kept_logits.Loans(*self._loans.call(arguments))
        device = arguments["weight"].device
        _kept_logits.release(device)
        is_promising = _kept_logits.forecasts[device].note_forward()
        if loans.workspace_bytes == 0:
            return None
        ctx.kept = _kept_logits.KeptLogits(arguments, loans)
        holds = is_promising or not loans.starts_gradients
        memory = ctx.kept.allocate(arguments, with_gradients=holds)
        output = self.keeping.call(arguments | memory)
        if holds:
            ctx.kept.hold(memory)
        return output

    def _backward(self, ctx: Any, *grad_outputs: Tensor | None) -> tuple[Tensor | None, ...]:
        arguments = {**ctx.options}
        arguments.update(zip(ctx.saved_names, ctx.saved_tensors, strict=True))
        has_stats = self._stats_option is None or arguments[self._stats_option]
        arguments.update(
            zip(self._upstream[: None if has_stats else 1], grad_outputs, strict=False)
        )
        weight = arguments["weight"]
        is_real = _arguments.runs_for_real(weight)
        # Only the other operator refuses a second derivative, and takes batched gradients.
        is_plain = not torch.is_grad_enabled() and not any(
            g is not None and torch._C._functorch.is_legacy_batchedtensor(g) for g in grad_outputs
        )
        is_of_loss = all(arguments.get(name) is None for name in self._upstream[1:])
        uses_kept = is_real and is_plain and ctx.kept is not None and ctx.kept.fits(arguments)
        if is_real:
            _kept_logits.forecasts[weight.device].note_backward(is_plain and is_of_loss)
        if uses_kept and (is_of_loss or not ctx.kept.loans.starts_gradients):
            computed = self._run_keeping_backward(ctx.kept, arguments)
        else:
            if is_real:
                _kept_logits.release(weight.device)
            computed = self.backward.call(arguments)
        return self.in_order(
            dict(zip(_DIFFERENTIABLE, computed, strict=True)), ctx.needs_input_grad
        )

    def _run_keeping_backward(
        self, kept: _kept_logits.KeptLogits, arguments: dict[str, Any]
    ) -> tuple[Tensor, ...]:
        memory = kept.take()
        if memory is None and kept.loans.starts_gradients:
            memory = kept.allocate(arguments)
            self.keeping.call({name: arguments[name] for name in self.names} | memory)
        memory = memory or kept.allocate_without_logits(arguments)
        grad_hidden, grad_weight, grad_bias = self.keeping_backward.call(arguments | memory)
        return (
            memory["grad_hidden"] if memory["grad_hidden"].numel() else grad_hidden,
            memory["grad_weight"] if memory["grad_weight"].numel() else grad_weight,
            grad_bias,
        )


def _empty(call: Any, shape: Any, dtype: torch.dtype = torch.float32) -> Any:
    return call.hidden.new_empty(shape, dtype=dtype)


def _fake_saved(call: Any, tokens: torch.Size) -> Any:
    """As `Saved::bytes_for` in src/ops/vocab/records.h."""
    positions, vocab_size = prod(tokens), call.weight.shape[0]
    size = 32 + (72 if hasattr(call, "teacher_weight") else 40) * positions
    if getattr(call, "filter_eps", 0) and (
        call.wants_hidden or call.wants_weight or call.wants_bias
    ):
        tiles = (positions + 255) // 256 * ((vocab_size + 255) // 256)
        size += (4 * vocab_size + tiles + 7) // 8 * 8
    return _empty(call, size, torch.uint8)


def _fake_loss(call: Any, tokens: torch.Size) -> Any:
    return _empty(call, tokens if _arguments.REDUCTIONS[call.reduction] == "none" else ())


def _fake_cross_entropy(call: Any) -> Sequence[Tensor]:
    tokens = (call.targets[..., call.shift :] if call.shift else call.targets).shape
    stat = tokens if call.return_stats else 0
    return (
        _fake_loss(call, tokens),
        *(_empty(call, stat) for _ in range(3)),
        _empty(call, stat, torch.int64),
        *(_empty(call, stat) for _ in range(2)),
        _fake_saved(call, tokens),
    )


def _fake_log_probs(call: Any) -> Sequence[Tensor]:
    tokens = call.hidden.shape[:-1]
    stat = tokens if call.return_stats else 0
    return (
        *(_empty(call, shape) for shape in (call.ids.shape, tokens, tokens)),
        _empty(call, stat, torch.int64),
        *(_empty(call, shape) for shape in (stat, stat, tokens)),
        _fake_saved(call, tokens),
    )


def _fake_divergence(call: Any) -> Sequence[Tensor]:
    tokens = call.hidden.shape[:-1]
    entropy = _empty(call, tokens if call.return_entropy else 0)
    return _fake_loss(call, tokens), entropy, _fake_saved(call, tokens)


def _fake_gradients(call: Any) -> tuple[Tensor, ...]:
    def is_lent(name: str) -> bool:
        return hasattr(call, name) and getattr(call, name).numel() > 0

    return tuple(
        like.new_empty(like.shape if is_wanted else 0)
        for like, is_wanted in (
            (call.hidden, call.wants_hidden and not is_lent("grad_hidden")),
            (call.weight, call.wants_weight and not is_lent("grad_weight")),
            (call.weight if call.bias is None else call.bias, call.wants_bias),
        )
    )


# src/torch/vocab.cpp names their results.
cross_entropy = VocabOperator("linear_cross_entropy", _fake_cross_entropy, "return_stats")
log_probs = VocabOperator("linear_log_probs", _fake_log_probs, None)
divergence = VocabOperator("linear_kl_divergence", _fake_divergence, "return_entropy")
