"""Cross-entropy of a linear layer, without its logits."""

from collections.abc import Collection
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from softfuse import _arguments, _loss_ops, _vocab_parallel
from softfuse._arguments import BACKENDS, OPERAND_TYPES, REDUCTIONS, Backend
from softfuse._library import Arguments
from softfuse._shared_cast import shared_cast

_NUMBERS = (
    "ignore_index", "shift", "softcap", "logit_scale", "label_smoothing", "z_loss", "filter_eps",
    "max_scratch_bytes",
)  # fmt: skip


class LossStats(NamedTuple):
    """For each token; 0 for an ignored one, and an argmax of -1. All but that have gradients."""

    log_prob: Tensor
    lse: Tensor
    entropy: Tensor
    argmax: Tensor


def linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    *,
    bias: Tensor | None = None,
    ignore_index: int = -100,
    reduction: Literal["mean", "sum", "none"] = "mean",
    shift: int = 0,
    softcap: float | None = None,
    logit_scale: float = 1.0,
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    class_weight: Tensor | None = None,
    divisor: float | Tensor | None = None,
    filter_eps: float | Literal["auto"] | None = None,
    max_scratch_bytes: int | None = None,
    return_stats: bool = False,
    process_group: Any = None,
    vocab_start: int = 0,
    backend: Backend | None = None,
) -> Any:
    """cross_entropy(hidden weight^T + bias, targets), in float32 and within bounded scratch.

    Args:
        hidden: `[..., D]`.
        weight: `[V, D]`.
        targets: `[...]`, int32 or int64.
        bias: `[V]`.
        ignore_index, reduction, label_smoothing: As in PyTorch's `cross_entropy`.
        shift: Pairs `hidden[..., t, :]` with `targets[..., t + shift]`.
        softcap: Turns each scaled logit z into `softcap * tanh(z / softcap)`.
        logit_scale: Multiplies each logit, its bias included.
        z_loss: Adds this multiple of each token's squared log-sum-exp.
        class_weight: `[V]`. PyTorch's `cross_entropy` calls it `weight`.
        divisor: Replaces the denominator of `"mean"`. A tensor is read on the device.
        filter_eps: Leaves out the tiles of the gradient in which every probability is below it.
            `"auto"` is the inputs' epsilon over 32. By default nothing is left out.
        max_scratch_bytes: Bounds the memory beyond inputs and gradients; 1 GiB by default.
        return_stats: Also return a `LossStats`.
        process_group, vocab_start: weight and bias are this rank's rows of the vocabulary, from
            `vocab_start` on. All else is the same on every rank.
        backend: Forces one; by default, the fastest that fits.

    Returns:
        The float32 loss, or `(loss, stats)`.
    """
    if process_group is None and vocab_start != 0:
        raise ValueError(f"softfuse: vocab_start is {vocab_start}, but there is no process_group")
    _arguments.check_unsharded(hidden=hidden, weight=weight, targets=targets, bias=bias)
    arguments: Arguments = {
        "hidden": hidden,
        "weight": weight,
        "targets": targets,
        "bias": bias,
        "class_weight": class_weight,
        "ignore_index": ignore_index,
        "shift": shift,
        "softcap": softcap,
        "logit_scale": logit_scale,
        "label_smoothing": label_smoothing,
        "z_loss": z_loss,
        "filter_eps": filter_eps,
        "max_scratch_bytes": max_scratch_bytes,
        "return_stats": return_stats,
    }
    _arguments.check_numbers(arguments, _NUMBERS)
    for name, constant in (("class_weight", class_weight), ("divisor", divisor)):
        if isinstance(constant, Tensor) and constant.requires_grad and torch.is_grad_enabled():
            _loss_ops.refuse_gradient(name)
    if divisor is not None:
        if not isinstance(divisor, Tensor) and torch.compiler.is_compiling():
            # A number would be compiled in, and this one changes with every step.
            divisor = hidden.new_ones((), dtype=torch.float64) * divisor
        arguments.update(_arguments.tensor_or_number("divisor", divisor))
    if dtype := _arguments.autocast_type(hidden):
        arguments["hidden"] = _arguments.autocast(hidden, dtype)
        arguments["weight"] = shared_cast(weight, dtype)
    if isinstance(filter_eps, str):
        _arguments.choice("filter_eps", filter_eps, ("auto",), "None, a number or")
        dtype = _arguments.type_of(arguments["hidden"], OPERAND_TYPES) or torch.float32
        arguments["filter_eps"] = torch.finfo(dtype).eps / 32
    arguments["reduction"] = _arguments.choice("reduction", reduction, REDUCTIONS, "one of")
    if backend is not None:
        arguments["backend"] = _arguments.choice("backend", backend, BACKENDS)

    if process_group is None:
        loss, *stats = _loss_ops.loss.call(arguments)
    else:
        loss, *stats = _vocab_parallel.run(arguments, process_group, vocab_start)
    return (loss, LossStats(*stats[:4])) if return_stats else loss


_OPTIONS = tuple(linear_cross_entropy.__kwdefaults__ or ())


def check_option_names(function: str, given: Collection[str], allowed: Collection[str]) -> None:
    if unknown := {*given} - {*allowed}:
        raise TypeError(f"softfuse: {function} has no option {min(unknown)!r}")


class _Uncast:
    """Hides a tensor from FSDP, which rounds a module's float arguments to the parameters' type."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor


class LinearCrossEntropy(torch.nn.Linear):
    """A language model's head and its loss in one module, which FSDP can wrap.

    The parameters are those of `torch.nn.Linear`, so they can be tied or loaded from one.
    `options` are those of `linear_cross_entropy`, and a call may add to them or replace them.
    """

    class_weight: Tensor | None

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        class_weight: Tensor | None = None,
        **options: Any,
    ) -> None:
        check_option_names("linear_cross_entropy", options, _OPTIONS)
        super().__init__(in_features, out_features, bias, device, dtype)
        self.register_buffer("class_weight", class_weight, persistent=False)
        self.options = options

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        for name in ("divisor", "class_weight"):
            if isinstance(kwargs.get(name), Tensor):
                kwargs[name] = _Uncast(kwargs[name])
        return super().__call__(*args, **kwargs)

    def forward(self, input: Tensor, targets: Tensor | None = None, **options: Any) -> Any:
        """The loss; or without targets the logits, after the scale and the softcap."""
        given = {n: o.tensor if isinstance(o, _Uncast) else o for n, o in options.items()}
        options = {"class_weight": self.class_weight, **self.options, **given}
        if targets is not None:
            return linear_cross_entropy(input, self.weight, targets, bias=self.bias, **options)
        check_option_names("linear_cross_entropy", options, _OPTIONS)
        logits = super().forward(input)
        scale, softcap = options.get("logit_scale", 1), options.get("softcap")
        logits = logits if scale == 1 else logits * scale
        return logits if softcap is None else softcap * torch.tanh(logits / softcap)

    def extra_repr(self) -> str:
        options = (f"{name}={value!r}" for name, value in self.options.items())
        return ", ".join([super().extra_repr(), *options])
