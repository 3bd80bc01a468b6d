"""Cross-entropy of a linear layer, without its logits."""

from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from softfuse import _arguments, _split_loss, _vocab_arguments, _vocab_ops
from softfuse._arguments import OPERAND_TYPES, Backend
from softfuse._library import Arguments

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
    _vocab_arguments.check_split(process_group, vocab_start)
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
    _vocab_arguments.check_constant("class_weight", class_weight)
    _vocab_arguments.add_reduction(arguments, reduction, divisor)
    _vocab_arguments.add_backend(arguments, backend)
    _vocab_arguments.follow_autocast(arguments)
    if isinstance(filter_eps, str):
        _arguments.choice("filter_eps", filter_eps, ("auto",), "None, a number or")
        dtype = _arguments.type_of(arguments["hidden"], OPERAND_TYPES) or torch.float32
        arguments["filter_eps"] = torch.finfo(dtype).eps / 32

    if process_group is None:
        loss, *stats = _vocab_ops.cross_entropy.call(arguments)
    else:
        loss, *stats = _split_loss.run(arguments, process_group, vocab_start)
    return (loss, LossStats(*stats[:4])) if return_stats else loss
