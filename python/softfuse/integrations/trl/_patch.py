"""Gives one trainer's models our attention, and its head our operators."""

from types import MethodType
from typing import Any, TypeVar

import trl
from transformers import Trainer

from softfuse._vocab_arguments import check_option_names
from softfuse.integrations.transformers import _patch
from softfuse.integrations.transformers._head import check_not_quantised
from softfuse.integrations.trl import _kernels, _rebind

AnyTrainer = TypeVar("AnyTrainer", bound=Trainer)

_TRAINERS = (
    "SFTTrainer",
    "DPOTrainer",
    "KTOTrainer",
    "GRPOTrainer",
    "RLOOTrainer",
    "DistillationTrainer",
)


def patch(
    trainer: AnyTrainer, *, attention: bool = True, loss: bool = True, **options: Any
) -> AnyTrainer:
    """Changes a TRL trainer in place, with its reference model or its teachers, and returns it.

    Args:
        attention, loss: False leaves that part alone.
        options: `max_scratch_bytes` or `backend`, as in `softfuse.linear_log_probs`.
    """
    check_option_names("patch", options, ("max_scratch_bytes", "backend"))
    if options and not loss:
        raise ValueError(f"softfuse: {min(options)} needs our loss, but loss is False")
    kinds = {
        kind.__name__
        for kind in type(trainer).__mro__
        if kind.__module__.startswith("trl.trainer.")
    }
    if not kinds & {*_TRAINERS}:
        raise TypeError(
            f"softfuse: trainer is a {type(trainer).__name__}; it must be one of TRL's "
            f"{', '.join(_TRAINERS)}"
        )
    parallelism = trainer.accelerator.parallelism_config
    if attention and parallelism and (parallelism.cp_enabled or parallelism.sp_enabled):
        raise NotImplementedError(
            "softfuse: a split sequence needs the trainer's own attention; patch it with "
            "attention=False"
        )

    distils = "DistillationTrainer" in kinds
    others = trainer.teacher_models.values() if distils else [getattr(trainer, "ref_model", None)]  # type: ignore[attr-defined]
    wrapped = [model for model in (trainer.model, *others) if model is not None]
    models = [model for outer in wrapped for model in _patch.outermost_models(outer)]
    if loss:
        for model in models:
            check_not_quantised(model.get_output_embeddings(), "patch the trainer with loss=False")
        if distils:
            _replace_divergence(trainer, options)
        for model in () if distils else models:
            _rebind.replace_head(model, _kernels.LogProbs(options), trainer.accelerator)
    for model in models if attention else ():
        _patch.patch(model, loss=False)
    return trainer


def _replace_divergence(trainer: Any, options: dict[str, Any]) -> None:
    theirs = getattr(trl.trainer.distillation_trainer, "_chunked_divergence_loss", None)
    ours = _rebind.with_kernel(theirs, "ChunkedDivergenceFunction", _kernels.Divergence(options))
    compute = _rebind.with_globals(
        getattr(type(trainer), "_compute_loss", None), _chunked_divergence_loss=ours
    )
    trainer._compute_loss = MethodType(compute, trainer)
