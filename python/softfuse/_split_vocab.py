"""A vocabulary whose rows are spread over ranks.

Each rank takes the softmax over its own shard, and the ranks exchange a few numbers for each
token. Combining those is plain float64 arithmetic, so autograd differentiates it.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from softfuse import _arguments, _autograd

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


def shared_by_ranks(hidden: Tensor, group: Any) -> Any:
    return _sum_gradient.call({"hidden": hidden, "group": group.group_name})


def check_start(start: int) -> None:
    if isinstance(start, bool) or not isinstance(start, (int, torch.SymInt)) or start < 0:
        raise ValueError(f"softfuse: vocab_start is {start!r}; it must be an int, 0 or more")


class Layout(NamedTuple):
    """Of the shards, as float64 `[ranks]`."""

    starts: Tensor
    sizes: Tensor

    def is_tiled(self) -> Tensor:
        starts, sizes = self
        follows = ((sizes * (starts < starts[:, None])).sum(1) == starts).all()
        return follows & ((starts == starts[:, None]).sum() == len(starts))

    def check(self) -> None:
        if not self.is_tiled():
            raise ValueError(
                f"softfuse: vocab_start is {self.starts.long().tolist()} on the ranks, for "
                f"shards of {self.sizes.long().tolist()} rows; they must cover the vocabulary "
                "once, from 0"
            )


def exchange(
    start: int, size: int, fields: Sequence[Tensor], group: Any
) -> tuple[Layout, list[Tensor]]:
    """Gives each field a first axis of ranks, in float64, with one collective.

    Every rank computes the same loss, so each needs the gradient of its own row alone.
    """
    facts = [fields[0].new_full((), fact, dtype=torch.float64) for fact in (start, size)]
    parts = [*facts, *fields]
    own = torch.cat([part.double().flatten() for part in parts])
    everyone = own.new_empty(dist.get_world_size(group) * len(own))
    dist.all_gather_into_tensor(everyone, own.detach(), group=group)
    rows = everyone.view(-1, len(own)).select_scatter(own, 0, dist.get_rank(group))
    columns = rows.split([part.numel() for part in parts], 1)
    starts, sizes, *gathered = (
        c.reshape(len(rows), *part.shape) for c, part in zip(columns, parts, strict=True)
    )
    return Layout(starts.detach(), sizes.detach()), gathered


def join_lses(lses: Tensor, residuals: Tensor, is_sound: Tensor) -> tuple[Tensor, Tensor]:
    """The whole lse, and the log of each shard's share. Both are NaN where not `is_sound`.

    At large logits, a float32 lse without its residual would lose the shard's share.
    """
    lses = lses * torch.where(is_sound, 1, torch.nan)
    top = lses.detach().amax(0).nan_to_num(neginf=0)
    lses = (lses - top) + residuals
    return top + lses.logsumexp(0), lses.log_softmax(0)


def join_entropies(entropies: Tensor, log_shares: Tensor) -> Tensor:
    # A shard that is masked whole has no entropy, and must not send NaN back either.
    surprises = (entropies - log_shares).where(~log_shares.isneginf(), 0)
    return (log_shares.exp() * surprises).sum(0)


def join_argmaxes(argmaxes: Tensor, largest: Tensor, layout: Layout, is_counted: Tensor) -> Tensor:
    """`argmaxes` count from the start of the whole vocabulary."""
    is_largest = largest == largest.amax(0)
    argmax = argmaxes.where(is_largest, layout.sizes.sum()).amin(0).long()
    return argmax.where(is_counted & is_largest.any(0), -1)
