"""The divergence between a student's and a teacher's softmax, without their logits."""

from typing import Any, Literal

from torch import Tensor

from softfuse import _arguments, _vocab_arguments, _vocab_ops
from softfuse._arguments import Backend
from softfuse._library import Arguments

_NUMBERS = (
    "beta", "temperature", "softcap", "logit_scale", "teacher_softcap", "teacher_logit_scale",
    "max_scratch_bytes",
)  # fmt: skip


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
    reduction: Literal["mean", "sum", "none"] = "mean",
    divisor: float | Tensor | None = None,
    max_scratch_bytes: int | None = None,
    return_entropy: bool = False,
    backend: Backend | None = None,
) -> Any:
    """How far the student's softmax s is from the teacher's t, which is a constant. It is float32.

    Args:
        hidden, weight: `[..., D]` and `[V, D]`.
        teacher_hidden, teacher_weight: `[..., Dt]` and `[V, Dt]`, of any type that those may have.
        beta: 0 gives KL(t, s), and 1 gives KL(s, t). Between them it is
            beta KL(t, m) + (1 - beta) KL(s, m), with m = beta t + (1 - beta) s.
        temperature: Divides both models' logits last. There is no factor of its square.
        bias, softcap, logit_scale, reduction, divisor, max_scratch_bytes, backend: As in
            `linear_cross_entropy`. The teacher has its own first three.
        keep: Boolean `[...]`. Other tokens give 0, cost no GEMM work and do not count in the mean.
        return_entropy: Also return the entropy of s, `[...]`, which has a gradient.

    Returns:
        The loss, or `(loss, entropy)`.
    """
    teacher = {
        "teacher_hidden": teacher_hidden,
        "teacher_weight": teacher_weight,
        "teacher_bias": teacher_bias,
    }
    _arguments.check_unsharded(hidden=hidden, weight=weight, bias=bias, keep=keep, **teacher)
    arguments: Arguments = {
        "hidden": hidden,
        "weight": weight,
        "bias": bias,
        **{name: t.detach() if isinstance(t, Tensor) else t for name, t in teacher.items()},
        "keep": keep,
        "beta": beta,
        "temperature": temperature,
        "softcap": softcap,
        "logit_scale": logit_scale,
        "teacher_softcap": teacher_softcap,
        "teacher_logit_scale": teacher_logit_scale,
        "max_scratch_bytes": max_scratch_bytes,
        "return_entropy": return_entropy,
    }
    _arguments.check_numbers(arguments, _NUMBERS)
    _vocab_arguments.add_reduction(arguments, reduction, divisor)
    _vocab_arguments.add_backend(arguments, backend)
    _vocab_arguments.follow_autocast(arguments)
    _vocab_arguments.follow_autocast(arguments, "teacher_hidden", "teacher_weight")
    loss, entropy, _ = _vocab_ops.divergence.call(arguments)
    return (loss, entropy) if return_entropy else loss
