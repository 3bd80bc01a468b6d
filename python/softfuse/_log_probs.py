"""Log-probabilities of a linear layer, without its logits."""

from typing import Any, NamedTuple

from torch import Tensor

from softfuse import _arguments, _split_log_probs, _vocab_arguments, _vocab_ops
from softfuse._arguments import Backend
from softfuse._library import Arguments


class LogProbs(NamedTuple):
    """All are float32 and have gradients. A token whose ids are all negative has 0 in each."""

    log_probs: Tensor
    lse: Tensor
    entropy: Tensor


class LogitStats(NamedTuple):
    """Of each token's logits, with no gradient; 0 for a token without ids, and an argmax of -1."""

    argmax: Tensor
    largest: Tensor
    mean: Tensor


def linear_log_probs(
    hidden: Tensor,
    weight: Tensor,
    ids: Tensor,
    *,
    bias: Tensor | None = None,
    softcap: float | None = None,
    logit_scale: float = 1.0,
    max_scratch_bytes: int | None = None,
    return_stats: bool = False,
    process_group: Any = None,
    vocab_start: int = 0,
    backend: Backend | None = None,
) -> Any:
    """log_softmax(hidden weight^T + bias) at some ids, with the lse and the entropy.

    A token's results have the same bits whatever else is in the call.

    Args:
        hidden: `[..., D]`.
        weight: `[V, D]`.
        ids: `[..., K]`, int32 or int64, for K up to 4,096. They may repeat. Negative ones give 0.
        bias, softcap, logit_scale, max_scratch_bytes, process_group, vocab_start, backend: As in
            `linear_cross_entropy`.
        return_stats: Also return a `LogitStats`.

    Returns:
        `LogProbs(log_probs [..., K], lse [...], entropy [...])`, or that and the statistics.
    """
    _vocab_arguments.check_split(process_group, vocab_start)
    _arguments.check_unsharded(hidden=hidden, weight=weight, ids=ids, bias=bias)
    arguments: Arguments = {
        "hidden": hidden,
        "weight": weight,
        "ids": ids,
        "bias": bias,
        "softcap": softcap,
        "logit_scale": logit_scale,
        "max_scratch_bytes": max_scratch_bytes,
        "return_stats": return_stats,
    }
    _arguments.check_numbers(arguments, ("softcap", "logit_scale", "max_scratch_bytes"))
    _vocab_arguments.add_backend(arguments, backend)
    _vocab_arguments.follow_autocast(arguments)
    if process_group is None:
        results = _vocab_ops.log_probs.call(arguments)
    else:
        results = _split_log_probs.run(arguments, process_group, vocab_start)
    return (
        (LogProbs(*results[:3]), LogitStats(*results[3:6]))
        if return_stats
        else LogProbs(*results[:3])
    )
