"""A compatibility wrapper for `torch.nn.functional.linear_cross_entropy`."""

from math import prod
from typing import Any

import torch
from torch import Tensor

from softfuse import _loss
from softfuse.compat import _conventions


def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    weight: Tensor | None = None,
    reduction: Any = "mean",
    ignore_index: int | None = None,
    label_smoothing: float = 0.0,
    options: Any = None,
) -> Tensor:
    """`linear_weight` is `[C, ..., D]`. Chunks are our own, so `options` is not needed."""
    if target.is_floating_point():
        _conventions.refuse("target of class probabilities")
    shared: dict[str, Any] = {
        "class_weight": weight,
        "ignore_index": -100 if ignore_index is None else ignore_index,
        "label_smoothing": label_smoothing,
    }
    target = target.long() if target.dtype == torch.uint8 else target
    if linear_weight.dim() > 2:
        loss = _over_several_heads(input, linear_weight, target, linear_bias, reduction, shared)
    else:
        loss = _loss.linear_cross_entropy(
            input, linear_weight, target, bias=linear_bias, reduction=reduction, **shared
        )
    # As in PyTorch, the loss has the input's type unless autocast is on.
    return loss if torch.is_autocast_enabled(input.device.type) else loss.to(input.dtype)


def _over_several_heads(
    hidden: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None,
    reduction: Any,
    shared: dict[str, Any],
) -> Tensor:
    """Each index of the weight's middle axes has a softmax of its own."""
    classes, *axes, width = weight.shape
    for name, tensor, shape in (
        ("target", target, [*hidden.shape[:-1], *axes]),
        ("linear_bias", bias, [classes, *axes]),
    ):
        if tensor is not None and [*tensor.shape] != shape:
            raise ValueError(f"softfuse: {name} has shape {[*tensor.shape]}; it must be {shape}")
    heads = prod(axes)
    biases = [None] * heads if bias is None else bias.reshape(classes, heads).unbind(1)
    targets = target.reshape(*hidden.shape[:-1], heads).unbind(-1)
    if reduction == "mean":
        is_counted, weights = target != shared["ignore_index"], shared["class_weight"]
        shares = (
            is_counted
            if weights is None
            else is_counted * weights[target.clamp(0, classes - 1)].double()
        )
        shared = shared | {"divisor": shares.sum()}
    losses = torch.stack(
        [
            _loss.linear_cross_entropy(
                hidden, own, ids, bias=own_bias, reduction=reduction, **shared
            )
            for own, ids, own_bias in zip(
                weight.reshape(classes, heads, width).unbind(1), targets, biases, strict=True
            )
        ],
        -1,
    )
    return losses.view(target.shape) if reduction == "none" else losses.sum()
