"""The loss over a vocabulary whose rows are spread over ranks.

Each rank takes the softmax over its own shard, and the ranks exchange a few numbers for each
token. Combining those is plain float64 arithmetic, so autograd differentiates it.
"""

from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from softfuse import _arguments, _autograd, _loss_ops
from softfuse._library import Arguments, Operator

_IGNORED = -1
_explain = Operator("explain_linear_cross_entropy")


class _Shards(NamedTuple):
    """What the ranks tell each other. Once gathered, each field is `[ranks, *tokens]`."""

    has_target: Tensor
    log_prob: Tensor  # Within the shard; 0 without the target
    lse: Tensor
    lse_residual: Tensor  # At large logits, a float32 lse would lose the shard's share.
    smoothed: Tensor  # The sum of class weight x (lse - logit)
    entropy: Tensor
    largest_logit: Tensor
    argmax: Tensor


# An operator, so that an exported graph keeps it. It returns its input, and sums its gradient.
torch.library.define("softfuse::sum_gradient", "(Tensor hidden, str group) -> Tensor")
torch.library.impl("softfuse::sum_gradient", "default", lambda hidden, _: hidden.clone())


def _pass_on(ctx: Any, hidden: Tensor, group: str) -> Any:
    ctx.group = group
    if _arguments.runs_for_real(hidden):
        return hidden.view_as(hidden)
    return _sum_gradient.run_forward((hidden, group))


def _sum_over_ranks(ctx: Any, part: Tensor) -> tuple[Tensor, None]:
    collectives = torch.ops._c10d_functional
    total = collectives.all_reduce(part.float().contiguous(), "sum", ctx.group)
    return collectives.wait_tensor(total).to(part.dtype), None


_sum_gradient = _autograd.Differentiable("sum_gradient", _pass_on, _sum_over_ranks)


def _gather(own: Tensor, group: Any) -> Tensor:
    """Every rank computes the same loss, so each needs the gradient of its own row alone."""
    everyone = own.new_empty(dist.get_world_size(group) * len(own))
    dist.all_gather_into_tensor(everyone, own.detach(), group=group)
    return everyone.view(-1, len(own)).select_scatter(own, 0, dist.get_rank(group))


def _check(arguments: Arguments, start: int) -> None:
    if isinstance(start, bool) or not isinstance(start, (int, torch.SymInt)) or start < 0:
        raise ValueError(f"softfuse: vocab_start is {start!r}; it must be an int, 0 or more")
    if not torch.compiler.is_compiling():
        _explain.call({**arguments, "class_weight": None})
    weights = arguments["class_weight"]
    if weights is not None and (weights.dim() != 1 or len(weights) == 0):
        raise ValueError(
            f"softfuse: class_weight has shape {[*weights.shape]}; it must be [V], for the whole "
            "vocabulary"
        )


def _raise_for_faults(
    starts: Tensor, sizes: Tensor, is_tiled: Tensor, strays: Tensor, class_weight: Tensor | None
) -> None:
    vocab_size = int(sizes.sum())
    if not is_tiled:
        raise ValueError(
            f"softfuse: vocab_start is {starts.long().tolist()} on the ranks, for shards of "
            f"{sizes.long().tolist()} rows; they must cover the vocabulary once, from 0"
        )
    if class_weight is not None and len(class_weight) != vocab_size:
        raise ValueError(
            f"softfuse: class_weight has {len(class_weight)} entries, not all {vocab_size}"
        )
    if len(strays):
        raise ValueError(
            f"softfuse: targets holds {int(strays[0])}; a target must be from 0 to "
            f"{vocab_size - 1} or ignore_index, and the same on every rank"
        )


def _softmax_over_shard(
    arguments: Arguments, targets: Tensor, start: int, group: Any
) -> tuple[_Shards, Tensor]:
    """The second result is the shard's start, its size, and the sum of its class weights."""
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
        "hidden": _sum_gradient.call({"hidden": arguments["hidden"], "group": group.group_name}),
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
    loss, log_prob, lse, entropy, argmax, largest_logit, lse_residual, _ = _loss_ops.loss.call(own)
    has_target = has_target[..., arguments["shift"] :] if arguments["shift"] else has_target
    smoothed = loss.double() * shard_size if arguments["label_smoothing"] else torch.zeros_like(lse)
    shard = _Shards(
        has_target, log_prob.where(has_target, 0), lse, lse_residual, smoothed, entropy,
        largest_logit, argmax + start,
    )  # fmt: skip
    facts = [lse.new_full((), fact, dtype=torch.float64) for fact in (start, shard_size)]
    total_weight = facts[1] if weights is None else weights.double().sum()
    return shard, torch.stack([*facts, total_weight])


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
    own, facts = _softmax_over_shard(arguments, targets, start, group)
    targets = targets[..., arguments["shift"] :] if arguments["shift"] else targets
    fields = len(own) if arguments["return_stats"] else own._fields.index("entropy")
    record = torch.stack([field.double() for field in own[:fields]])
    gathered = _gather(torch.cat([facts, record.flatten()]), group)
    starts, sizes, total_weights = gathered[:, : len(facts)].detach().T
    records = gathered[:, len(facts) :].reshape(len(gathered), *record.shape)
    shards = _Shards(*records.unbind(1), *own[fields:])

    is_counted = targets != arguments["ignore_index"]
    is_owner = shards.has_target > 0
    is_tiled = ((sizes * (starts < starts[:, None])).sum(1) == starts).all()
    is_tiled &= (starts == starts[:, None]).sum() == len(starts)
    is_found = is_owner.sum(0) == is_counted
    if _arguments.may_read(targets):
        _raise_for_faults(starts, sizes, is_tiled, targets[~is_found], class_weight)
    weights = is_counted.double()
    if class_weight is not None:
        is_tiled &= sizes.sum() == len(class_weight)
        weights = weights * class_weight[targets.clamp(0, len(class_weight) - 1)]

    lses = shards.lse * torch.where(is_found & is_tiled, 1, torch.nan)
    top = lses.detach().amax(0).nan_to_num(neginf=0)
    lses = (lses - top) + shards.lse_residual
    log_shares = lses.log_softmax(0)
    lse = (top + lses.logsumexp(0)).where(is_counted, 0)
    log_prob = (shards.log_prob + log_shares).where(is_owner, 0).sum(0)
    log_prob = log_prob.where(~lse.isnan(), lse)
    losses = -(1 - smoothing) * weights * log_prob
    if smoothing:
        smoothed = shards.smoothed.sum(0) - torch.tensordot(total_weights, log_shares, 1)
        losses = losses + smoothing / sizes.sum() * smoothed
    loss = _reduce(arguments, losses, arguments["z_loss"] * lse**2, weights, is_counted).float()
    if not arguments["return_stats"]:
        return (loss,)

    # A shard that is masked whole has no entropy, and must not send NaN back either.
    has_share = ~log_shares.isneginf()
    surprises = (shards.entropy - log_shares).where(has_share, 0)
    entropy = (log_shares.exp() * surprises).sum(0).where(is_counted, 0)
    is_largest = shards.largest_logit == shards.largest_logit.amax(0)
    argmax = shards.argmax.where(is_largest, sizes.sum()).amin(0).long()
    argmax = argmax.where(is_counted & is_largest.any(0), -1)
    return loss, log_prob.float(), lse.float(), entropy.float(), argmax
