"""Stand-ins for the two autograd functions that apply a head in TRL, with their arguments."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from trl.trainer.utils import maybe_gather_lm_head_ctx

from softfuse import _arguments
from softfuse._divergence import linear_kl_divergence
from softfuse._log_probs import linear_log_probs

_MAX_IDS = 4096


def _operands(hidden: Tensor, weight: Any, bias: Any, vocab_size: int | None) -> tuple[Any, Any]:
    """The head's weight and bias, as they must stay until the backward pass."""
    dtype = weight.dtype if _arguments.autocast_type(hidden) else hidden.dtype
    with maybe_gather_lm_head_ctx(weight, bias):
        # ZeRO-3 empties a parameter after its use.
        is_freed = hasattr(weight, "ds_id")
        weight = weight.to(dtype, copy=is_freed)
        bias = bias.clone() if is_freed and bias is not None else bias
    if vocab_size is None:
        return weight, bias
    return weight[:vocab_size], None if bias is None else bias[:vocab_size]


def _divided(scale: float, softcap: float | None, temperature: float) -> dict[str, Any]:
    return {"logit_scale": scale / temperature, "softcap": softcap and softcap / temperature}


def _others_in(support: Tensor, targets: Tensor) -> Tensor:
    """Each id of the support once, but for the target."""
    support = support.sort().values
    is_repeat = support.diff(prepend=targets) == 0
    return support.masked_fill(is_repeat | (support == targets), -1)


@dataclass(frozen=True)
class LogProbs:
    """For `trl.kernels.ChunkedLogProbFunction`."""

    OUTPUTS = ("log_probs", "entropy", "log_sum_sq_probs", "mean_logits", "is_top1")
    options: dict[str, Any]

    def apply(
        self,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        temperature: float,
        chunk_size: int,
        final_logit_softcapping: float | None,
        logit_scale: float,
        outputs: tuple[str, ...],
        support_ids: Tensor | None,
        score_ids: Tensor | None,
        vocab_size: int | None = None,
    ) -> tuple[Tensor | None, ...]:
        if unknown := {*outputs} - {*self.OUTPUTS}:
            raise NotImplementedError(
                f"softfuse: TRL asks its head for {min(unknown)}, which is unknown"
            )
        weight, bias = _operands(hidden, weight, bias, vocab_size)

        def run(ids: Tensor, temperature: float, **more: Any) -> Any:
            formula = _divided(logit_scale, final_logit_softcapping, temperature)
            return linear_log_probs(
                hidden, weight, ids, bias=bias, **formula, **more, **self.options
            )

        targets = targets[:, None]
        support = (
            targets
            if support_ids is None
            else torch.cat([targets, _others_in(support_ids, targets)], 1)
        )
        ids = support if score_ids is None else torch.cat([support, score_ids], 1)
        first, *rest = ids.split(_MAX_IDS, 1)
        wants_stats = "mean_logits" in outputs or "is_top1" in outputs
        result = run(first, temperature, return_stats=wants_stats)
        (log_probs, lse, entropy), stats = result if wants_stats else (result, None)
        log_probs = torch.cat([log_probs, *(run(part, temperature).log_probs for part in rest)], 1)
        if support_ids is not None:
            within = log_probs[:, : support.shape[1]].masked_fill(support < 0, -torch.inf)
            log_probs = (log_probs - within.logsumexp(1, keepdim=True)).masked_fill(ids < 0, 0)

        log_sum_of_squares = None
        if "log_sum_sq_probs" in outputs:
            with torch.no_grad():
                log_sum_of_squares = run(targets, temperature / 2).lse - 2 * lse
        return (
            log_probs[:, 0],
            entropy if "entropy" in outputs else None,
            log_sum_of_squares,
            stats.mean if stats and "mean_logits" in outputs else None,
            stats.argmax == targets[:, 0] if stats and "is_top1" in outputs else None,
            None if score_ids is None else log_probs[:, support.shape[1] :],
        )


@dataclass(frozen=True)
class Divergence:
    """For `trl.kernels.chunked_divergence.ChunkedDivergenceFunction`."""

    options: dict[str, Any]

    def apply(
        self,
        student_hidden: Tensor,
        student_weight: Tensor,
        student_bias: Tensor | None,
        teacher_hidden: Tensor,
        teacher_weight: Tensor,
        teacher_bias: Tensor | None,
        beta: float,
        temperature: float,
        student_logit_scale: float,
        student_final_logit_softcapping: float | None,
        teacher_logit_scale: float,
        teacher_final_logit_softcapping: float | None,
        vocab_size: int | None = None,
    ) -> tuple[Tensor, Tensor]:
        weight, bias = _operands(student_hidden, student_weight, student_bias, vocab_size)
        with torch.no_grad():
            teacher_weight, teacher_bias = _operands(
                teacher_hidden, teacher_weight, teacher_bias, vocab_size
            )
        losses, entropy = linear_kl_divergence(
            student_hidden, weight, teacher_hidden, teacher_weight, beta=beta,
            temperature=temperature, bias=bias, logit_scale=student_logit_scale,
            softcap=student_final_logit_softcapping, teacher_bias=teacher_bias,
            teacher_logit_scale=teacher_logit_scale,
            teacher_softcap=teacher_final_logit_softcapping, reduction="none", return_entropy=True,
            **self.options,
        )  # fmt: skip
        return losses, entropy.detach()
