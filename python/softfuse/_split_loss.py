"""`linear_cross_entropy` over a split vocabulary."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from softfuse import _arguments, _split_vocab, _vocab_ops
from softfuse._library import Arguments, Operator

_IGNORED = -1
_explain = Operator("explain_linear_cross_entropy")


class _Shards(NamedTuple):
    """What the ranks tell each other. Once gathered, each field has a first axis of ranks."""

    total_weight: Tensor  # Of the shard's classes. The others are for each token.
    has_target: Tensor
    log_prob: Tensor  # Within the shard; 0 without the target
    lse: Tensor
    lse_residual: Tensor
    smoothed: Tensor  # The sum of class weight x (lse - logit)
    entropy: Tensor
    largest_logit: Tensor
    argmax: Tensor


def _check(arguments: Arguments, start: int) -> None:
    _split_vocab.check_start(start)
    if not torch.compiler.is_compiling():
        _explain.call({**arguments, "class_weight": None})
    weights = arguments["class_weight"]
    if weights is not None and (weights.dim() != 1 or len(weights) == 0):
        raise ValueError(
            f"softfuse: class_weight has shape {[*weights.shape]}; it must be [V], for the whole "
            "vocabulary"
        )


def _raise_for_faults(vocab_size: int, strays: Tensor, class_weight: Tensor | None) -> None:
    if class_weight is not None and len(class_weight) != vocab_size:
        raise ValueError(
            f"softfuse: class_weight has {len(class_weight)} entries, not all {vocab_size}"
        )
    if len(strays):
        raise ValueError(
            f"softfuse: targets holds {int(strays[0])}; a target must be from 0 to "
            f"{vocab_size - 1} or ignore_index, and the same on every rank"
        )


def _softmax_over_shard(arguments: Arguments, targets: Tensor, start: int, group: Any) -> _Shards:
    shard_size = len(arguments["weight"])
    is_counted = targets != arguments["ignore_index"]
    has_target = is_counted & (start <= targets) & (targets < start + shard_size)
    weights = arguments["class_weight"]
    if weights is not None:
        # Too few are reported after the exchange, or the other ranks would wait for this one.
        weights = weights[start : start + shard_size]
        weights = torch.nn.functional.pad(weights, (0, shard_size - len(weights)))
    # A token whose target is elsewhere borrows the first id, and its log_prob is dropped.
    own = {
        **arguments,
        "hidden": _split_vocab.shared_by_ranks(arguments["hidden"], group),
        "targets": torch.where(is_counted, (targets - start) * has_target, _IGNORED),
        "class_weight": weights,
        "ignore_index": _IGNORED,
        "reduction": _arguments.REDUCTIONS.index("none"),
        "label_smoothing": float(arguments["label_smoothing"] > 0),
        "z_loss": 0.0,
        "divisor": None,
        "divisor_number": None,
        "return_stats": True,
    }
    loss, log_prob, lse, entropy, argmax, largest_logit, lse_residual, _ = (
        _vocab_ops.cross_entropy.call(own)
    )
    has_target = has_target[..., arguments["shift"] :] if arguments["shift"] else has_target
    smoothed = loss.double() * shard_size if arguments["label_smoothing"] else torch.zeros_like(lse)
    total = (
        lse.new_full((), shard_size, dtype=torch.float64)
        if weights is None
        else weights.double().sum()
    )
    return _Shards(
        total, has_target, log_prob.where(has_target, 0), lse, lse_residual, smoothed, entropy,
        largest_logit, argmax + start,
    )  # fmt: skip


def _reduce(
    arguments: Arguments,
    losses: Tensor,
    z_losses: Tensor,
    weights: Tensor,
    is_counted: Tensor,
) -> Tensor:
    reduction = _arguments.REDUCTIONS[arguments["reduction"]]
    if reduction == "mean":
        divisor = arguments.get("divisor")
        divisor = arguments.get("divisor_number") if divisor is None else divisor.sum()
        # Where no token counts, nothing is divided by 0.
        whole = torch.ones_like(losses)
        losses = losses / whole.where(~is_counted, weights.sum() if divisor is None else divisor)
        z_losses = z_losses / whole.where(
            ~is_counted, is_counted.sum() if divisor is None else divisor
        )
    total = (losses + z_losses).where(is_counted, 0)
    return total if reduction == "none" else total.sum()


def run(arguments: Arguments, group: Any, start: int) -> tuple[Tensor, ...]:
    """Returns the loss, and the statistics if they are wanted."""
    _check(arguments, start)
    class_weight, smoothing = arguments["class_weight"], arguments["label_smoothing"]
    targets = arguments["targets"].long()
    own = _softmax_over_shard(arguments, targets, start, group)
    targets = targets[..., arguments["shift"] :] if arguments["shift"] else targets
    fields = len(own) if arguments["return_stats"] else own._fields.index("entropy")
    layout, gathered = _split_vocab.exchange(start, len(arguments["weight"]), own[:fields], group)
    shards = _Shards(*gathered, *own[fields:])
    vocab_size = layout.sizes.sum()

    is_counted = targets != arguments["ignore_index"]
    is_owner = shards.has_target > 0
    is_found = is_owner.sum(0) == is_counted
    if _arguments.may_read(targets):
        layout.check()
        _raise_for_faults(int(vocab_size), targets[~is_found], class_weight)
    is_sound = is_found & layout.is_tiled()
    weights = is_counted.double()
    if class_weight is not None:
        is_sound &= vocab_size == len(class_weight)
        weights = weights * class_weight[targets.clamp(0, len(class_weight) - 1)]

    lse, log_shares = _split_vocab.join_lses(shards.lse, shards.lse_residual, is_sound)
    lse = lse.where(is_counted, 0)
    log_prob = (shards.log_prob + log_shares).where(is_owner, 0).sum(0)
    log_prob = log_prob.where(~lse.isnan(), lse)
    losses = -(1 - smoothing) * weights * log_prob
    if smoothing:
        smoothed = shards.smoothed.sum(0) - torch.tensordot(
            shards.total_weight.detach(), log_shares, 1
        )
        losses = losses + smoothing / vocab_size * smoothed
    loss = _reduce(arguments, losses, arguments["z_loss"] * lse**2, weights, is_counted).float()
    if not arguments["return_stats"]:
        return (loss,)

    entropy = _split_vocab.join_entropies(shards.entropy, log_shares).where(is_counted, 0)
    argmax = _split_vocab.join_argmaxes(shards.argmax, shards.largest_logit, layout, is_counted)
    return loss, log_prob.float(), lse.float(), entropy.float(), argmax
