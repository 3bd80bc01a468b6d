"""A compatibility wrapper for Liger's fused linear cross-entropy and JSD."""

from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from softfuse._divergence import linear_kl_divergence
from softfuse._loss import linear_cross_entropy


@dataclass
class CrossEntropyOutput:
    loss: Tensor
    z_loss: Tensor | None = None
    token_accuracy: Tensor | None = None
    predicted_tokens: Tensor | None = None


def liger_fused_linear_cross_entropy(
    input: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    ce_weight: Tensor | None = None,
    ignore_index: int = -100,
    lse_square_scale: float = 0.0,
    label_smoothing: float = 0.0,
    reduction: Literal["mean", "sum", "none"] = "mean",
    softcap: float | None = None,
    return_z_loss: bool = False,
    accum_dtype: torch.dtype | None = None,
    use_token_scaling: bool = False,
    return_token_accuracy: bool = False,
    return_predicted_tokens: bool = False,
    chunk_mem_const: int = 1,
) -> Any:
    """Gradients are always summed in float32, and chunks are our own."""
    returns_more = return_z_loss or return_token_accuracy or return_predicted_tokens
    is_reweighted = use_token_scaling and reduction in ("mean", "sum")
    result = linear_cross_entropy(
        input, weight, target, bias=bias, class_weight=ce_weight, ignore_index=ignore_index,
        z_loss=lse_square_scale, label_smoothing=label_smoothing, softcap=softcap,
        reduction="none" if is_reweighted else reduction,
        return_stats=returns_more or use_token_scaling,
    )  # fmt: skip
    if not returns_more and not use_token_scaling:
        return result

    loss, stats = result
    is_kept = target != ignore_index

    def reduced(values: Tensor, is_mean: bool = reduction == "mean") -> Tensor:
        if reduction == "none":
            return values
        return values.sum() / is_kept.sum().clamp(min=1) if is_mean else values.sum()

    z_losses = lse_square_scale * stats.lse**2 if return_z_loss or use_token_scaling else 0
    if use_token_scaling:
        probability = stats.log_prob.detach().exp()
        loss, z_losses = loss * probability, z_losses * probability
        if reduction == "mean" and ce_weight is not None:
            total_weight = (ce_weight[target * is_kept] * is_kept).sum()
            loss = (loss - z_losses).sum() / total_weight.clamp(min=1e-30) + reduced(z_losses)
        else:
            loss = reduced(loss)
    if not returns_more:
        return loss
    return CrossEntropyOutput(
        loss,
        reduced(z_losses) if return_z_loss else None,  # type: ignore[arg-type]
        reduced((is_kept & (stats.argmax == target)).float(), True)
        if return_token_accuracy
        else None,
        stats.argmax if return_predicted_tokens else None,
    )


class LigerFusedLinearCrossEntropyFunction:
    """Has the `apply` of Liger's autograd function."""

    @staticmethod
    def apply(
        _input: Tensor,
        weight: Tensor,
        target: Tensor,
        bias: Tensor | None = None,
        ce_weight: Tensor | None = None,
        ignore_index: int = -100,
        lse_square_scale: float = 0.0,
        label_smoothing: float = 0.0,
        reduction: Literal["mean", "sum", "none"] = "mean",
        softcap: float | None = None,
        return_z_loss: bool = False,
        accum_dtype: torch.dtype | None = None,
        use_token_scaling: bool = False,
        return_token_accuracy: bool = False,
        return_predicted_tokens: bool = False,
        ce_impl: Any = None,
        ce_mode: Any = None,
        chunk_mem_const: int = 1,
    ) -> tuple[Tensor, Tensor | None, Tensor | None, Tensor | None]:
        """(loss, z_loss, token_accuracy, predicted_tokens), with None for those not asked for."""
        result = liger_fused_linear_cross_entropy(
            _input, weight, target, bias, ce_weight, ignore_index, lse_square_scale,
            label_smoothing, reduction, softcap, return_z_loss, accum_dtype, use_token_scaling,
            return_token_accuracy, return_predicted_tokens,
        )  # fmt: skip
        if isinstance(result, Tensor):
            return result, None, None, None
        return result.loss, result.z_loss, result.token_accuracy, result.predicted_tokens


class LigerFusedLinearCrossEntropyLoss(torch.nn.Module):
    def __init__(
        self,
        ce_weight: Tensor | None = None,
        ignore_index: int = -100,
        lse_square_scale: float = 0.0,
        label_smoothing: float = 0.0,
        reduction: Literal["mean", "sum", "none"] = "mean",
        softcap: float | None = None,
        return_z_loss: bool = False,
        accum_dtype: torch.dtype | None = None,
        use_token_scaling: bool = False,
        return_token_accuracy: bool = False,
        return_predicted_tokens: bool = False,
    ) -> None:
        super().__init__()
        self.ce_weight, self.ignore_index = ce_weight, ignore_index
        self.lse_square_scale, self.label_smoothing = lse_square_scale, label_smoothing
        self.reduction, self.softcap, self.return_z_loss = reduction, softcap, return_z_loss
        self.accum_dtype, self.use_token_scaling = accum_dtype, use_token_scaling
        self.return_token_accuracy = return_token_accuracy
        self.return_predicted_tokens = return_predicted_tokens

    def forward(
        self, lin_weight: Tensor, _input: Tensor, target: Tensor, bias: Tensor | None = None
    ) -> Any:
        """Unlike the function, it takes the weight first."""
        return liger_fused_linear_cross_entropy(
            _input, lin_weight, target, bias, self.ce_weight, self.ignore_index,
            self.lse_square_scale, self.label_smoothing, self.reduction, self.softcap,
            self.return_z_loss, self.accum_dtype, self.use_token_scaling,
            self.return_token_accuracy, self.return_predicted_tokens,
        )  # fmt: skip


def liger_fused_linear_jsd(
    student_input: Tensor,
    student_weight: Tensor,
    teacher_input: Tensor,
    teacher_weight: Tensor,
    shift_labels: Tensor | None = None,
    jsd_beta: float = 0.5,
    ignore_index: int = -100,
    temperature: float = 1.0,
    accum_dtype: torch.dtype | None = None,
) -> Any:
    """The mean over the tokens whose label is not ignored."""
    return LigerFusedLinearJSDFunction.apply(
        student_input, student_weight, teacher_input, teacher_weight, shift_labels, jsd_beta,
        ignore_index, temperature,
    )  # fmt: skip


class LigerFusedLinearJSDFunction:
    """Has the `apply` of Liger's autograd function."""

    @staticmethod
    def apply(
        student_input: Tensor,
        student_weight: Tensor,
        teacher_input: Tensor,
        teacher_weight: Tensor,
        shift_labels: Tensor | None = None,
        jsd_beta: float = 0.5,
        ignore_index: int = -100,
        temperature: float = 1.0,
        accum_dtype: torch.dtype | None = None,
        jsd_impl: Any = None,
        jsd_mode: Any = None,
    ) -> Any:
        return linear_kl_divergence(
            student_input, student_weight, teacher_input, teacher_weight, beta=jsd_beta,
            temperature=temperature,
            keep=None if shift_labels is None else shift_labels != ignore_index,
        )  # fmt: skip


class LigerFusedLinearJSD(torch.nn.Module):
    def __init__(
        self,
        jsd_beta: float = 0.5,
        ignore_index: int = -100,
        temperature: float = 1.0,
        accum_dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.jsd_beta, self.ignore_index = jsd_beta, ignore_index
        self.temperature, self.accum_dtype = temperature, accum_dtype

    def forward(
        self,
        student_input: Tensor,
        student_weight: Tensor,
        teacher_input: Tensor,
        teacher_weight: Tensor,
        shift_labels: Tensor | None = None,
    ) -> Any:
        return liger_fused_linear_jsd(
            student_input, student_weight, teacher_input, teacher_weight, shift_labels,
            self.jsd_beta, self.ignore_index, self.temperature,
        )  # fmt: skip
