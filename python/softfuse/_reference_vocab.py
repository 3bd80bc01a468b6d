"""The part of `softfuse.reference` that is about the vocabulary."""

from math import log, log1p
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, linear

from softfuse._log_probs import LogitStats, LogProbs
from softfuse._loss import LossStats


def _logits(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    scale: float,
    softcap: float | None,
    dtype: torch.dtype,
) -> Tensor:
    logits = (
        linear(hidden.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype)) * scale
    )
    if softcap is not None:
        logits = softcap * torch.tanh(logits / softcap)
    return logits.to(torch.promote_types(dtype, torch.float32))


def _by_position(values: Tensor, kept: Tensor, ignored: int = 0) -> Tensor:
    everything = values.new_full((*kept.shape, *values.shape[1:]), ignored)
    return everything.masked_scatter(kept[..., None] if values.dim() > 1 else kept, values)


def _entropy(log_probs: Tensor) -> Tensor:
    return -(log_probs.exp() * log_probs.where(~log_probs.isneginf(), 0)).sum(dim=-1)


def _kl(log_p: Tensor, log_q: Tensor) -> Tensor:
    return (log_p.exp() * (log_p - log_q).where(~log_p.isneginf(), 0)).sum(dim=-1)


def _refuse_shards(process_group: Any, vocab_start: int) -> None:
    if process_group is not None or vocab_start != 0:
        raise NotImplementedError("softfuse: the reference takes the whole vocabulary")


def linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    *,
    bias: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    shift: int = 0,
    softcap: float | None = None,
    logit_scale: float = 1.0,
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    class_weight: Tensor | None = None,
    divisor: float | Tensor | None = None,
    filter_eps: float | str | None = None,
    max_scratch_bytes: int | None = None,
    return_stats: bool = False,
    process_group: Any = None,
    vocab_start: int = 0,
    backend: str | None = None,
    compute_dtype: torch.dtype = torch.float64,
) -> Any:
    """See `softfuse.linear_cross_entropy`. Nothing is filtered."""
    _refuse_shards(process_group, vocab_start)
    if shift:
        hidden, targets = hidden[..., :-shift, :], targets[..., shift:]
    kept = targets != ignore_index
    ids = targets[kept].long()
    logits = _logits(hidden[kept], weight, bias, logit_scale, softcap, compute_dtype)

    class_weight = None if class_weight is None else class_weight.to(logits.dtype)
    losses = cross_entropy(
        logits, ids, class_weight, reduction="none", label_smoothing=label_smoothing
    )
    lse = logits.logsumexp(dim=-1)
    z_losses = z_loss * lse**2
    if reduction == "mean":
        total_weight = len(ids) if class_weight is None else class_weight[ids].sum()
        losses = losses / (total_weight if divisor is None else divisor)
        z_losses = z_losses / (len(ids) if divisor is None else divisor)

    loss = (
        _by_position(losses + z_losses, kept) if reduction == "none" else (losses + z_losses).sum()
    )
    if not return_stats:
        return loss
    log_probs = logits.log_softmax(dim=-1)
    return loss, LossStats(
        _by_position(log_probs.gather(-1, ids[:, None])[:, 0], kept),
        _by_position(lse, kept),
        _by_position(_entropy(log_probs), kept),
        _by_position(logits.argmax(dim=-1), kept, -1),
    )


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
    backend: str | None = None,
    compute_dtype: torch.dtype = torch.float64,
) -> Any:
    """See `softfuse.linear_log_probs`."""
    _refuse_shards(process_group, vocab_start)
    kept = (ids >= 0).any(dim=-1)
    ids = ids[kept].long()
    logits = _logits(hidden[kept], weight, bias, logit_scale, softcap, compute_dtype)
    log_probs = logits.log_softmax(dim=-1)
    chosen = log_probs.gather(-1, ids.clamp(min=0)).where(ids >= 0, 0)
    results = LogProbs(
        *(_by_position(t, kept) for t in (chosen, logits.logsumexp(dim=-1), _entropy(log_probs)))
    )
    if not return_stats:
        return results
    return results, LogitStats(
        _by_position(logits.argmax(dim=-1), kept, -1),
        _by_position(logits.detach().amax(dim=-1), kept),
        _by_position(logits.detach().mean(dim=-1), kept),
    )


def linear_kl_divergence(
    hidden: Tensor,
    weight: Tensor,
    teacher_hidden: Tensor,
    teacher_weight: Tensor,
    *,
    beta: float = 0.0,
    temperature: float = 1.0,
    bias: Tensor | None = None,
    softcap: float | None = None,
    logit_scale: float = 1.0,
    teacher_bias: Tensor | None = None,
    teacher_softcap: float | None = None,
    teacher_logit_scale: float = 1.0,
    keep: Tensor | None = None,
    reduction: str = "mean",
    divisor: float | Tensor | None = None,
    max_scratch_bytes: int | None = None,
    return_entropy: bool = False,
    backend: str | None = None,
    compute_dtype: torch.dtype = torch.float64,
) -> Any:
    """See `softfuse.linear_kl_divergence`."""
    kept = hidden.new_ones(hidden.shape[:-1], dtype=torch.bool) if keep is None else keep
    student = _logits(hidden[kept], weight, bias, logit_scale, softcap, compute_dtype)
    teacher = _logits(
        teacher_hidden[kept],
        teacher_weight,
        teacher_bias,
        teacher_logit_scale,
        teacher_softcap,
        compute_dtype,
    )
    log_s, log_t = (
        (logits / temperature).log_softmax(dim=-1) for logits in (student, teacher.detach())
    )
    if beta in (0, 1):
        losses = _kl(log_s, log_t) if beta else _kl(log_t, log_s)
    else:
        # Where both are masked, logaddexp's gradient would be NaN.
        floor = torch.finfo(log_s.dtype).min
        log_m = torch.logaddexp(log_t + log(beta), (log_s + log1p(-beta)).clamp(min=floor))
        losses = beta * _kl(log_t, log_m) + (1 - beta) * _kl(log_s, log_m)
    if reduction == "mean":
        losses = losses / (len(losses) if divisor is None else divisor)
    loss = _by_position(losses, kept) if reduction == "none" else losses.sum()
    return (loss, _by_position(_entropy(log_s), kept)) if return_entropy else loss
