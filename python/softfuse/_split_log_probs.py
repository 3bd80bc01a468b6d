"""`linear_log_probs` over a split vocabulary."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from softfuse import _arguments, _split_vocab, _vocab_ops
from softfuse._library import Arguments, Operator

_explain = Operator("explain_linear_log_probs")


def _ids_in_shard(ids: Tensor, is_own: Tensor, start: int) -> Tensor:
    """A token whose ids are all elsewhere borrows the shard's first, so that it has an lse."""
    own = torch.where(is_own, ids - start, -1)
    borrows = (ids >= 0).any(-1, keepdim=True) & ~is_own.any(-1, keepdim=True)
    return torch.cat([own[..., :1].masked_fill(borrows, 0), own[..., 1:]], -1)


def _owners(ids: Tensor, layout: _split_vocab.Layout) -> Tensor:
    starts, ranks = layout.starts.long().sort()
    places = torch.bucketize(ids.contiguous(), starts, right=True) - 1
    return ranks[places.clamp(min=0)]


def run(arguments: Arguments, group: Any, start: int) -> tuple[Tensor, ...]:
    """Returns what the operator would for the whole vocabulary."""
    _split_vocab.check_start(start)
    if not torch.compiler.is_compiling():
        _explain.call(arguments)
    ids, size = arguments["ids"].long(), len(arguments["weight"])
    is_own = (start <= ids) & (ids < start + size)
    hidden = _split_vocab.shared_by_ranks(arguments["hidden"], group)
    own = arguments | {"hidden": hidden, "ids": _ids_in_shard(ids, is_own, start)}
    log_probs, lse, entropy, argmax, largest, mean, residual, _ = _vocab_ops.log_probs.call(own)

    stats = (argmax + start, largest, mean.double() * size) if arguments["return_stats"] else ()
    fields = (lse, residual, entropy, *stats)
    layout, (lses, residuals, entropies, *all_stats) = _split_vocab.exchange(
        start, size, fields, group
    )
    vocab_size = layout.sizes.sum()
    is_stray = ids >= vocab_size
    if _arguments.may_read(ids):
        layout.check()
        if is_stray.any():
            raise ValueError(
                f"softfuse: ids holds {int(ids[is_stray][0])}; an id must be under the "
                f"vocabulary's {int(vocab_size)}, or negative"
            )
    lse, log_shares = _split_vocab.join_lses(lses, residuals, layout.is_tiled() & ~is_stray.any(-1))

    everyones = log_probs.detach().where(is_own, 0).contiguous()
    dist.all_reduce(everyones, group=group)
    log_share = log_shares.movedim(0, -1).gather(-1, _owners(ids, layout))
    # A shard that is masked whole has no softmax of its own.
    in_shard = log_probs.where(is_own, everyones).where(~log_share.isneginf(), 0)
    log_probs = (in_shard + log_share).where(ids >= 0, 0)
    is_counted = (ids >= 0).any(-1)
    entropy = _split_vocab.join_entropies(entropies, log_shares)
    results = log_probs.float(), *(t.where(is_counted, 0).float() for t in (lse, entropy))
    if not all_stats:
        return results
    argmaxes, largest, sums = (stat.detach() for stat in all_stats)
    argmax = _split_vocab.join_argmaxes(argmaxes, largest, layout, is_counted)
    return *results, argmax, largest.amax(0).float(), (sums.sum(0) / vocab_size).float()
