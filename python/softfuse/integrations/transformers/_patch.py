"""Gives one model our attention and our loss."""

from collections.abc import Iterator
from typing import Any, Literal, TypeVar

import torch
from transformers import PreTrainedModel
from transformers.loss.loss_utils import ForCausalLMLoss

from softfuse._arguments import choice
from softfuse._vocab_arguments import check_option_names
from softfuse.integrations.transformers._head import replace_loss
from softfuse.integrations.transformers._layers import (
    attention_layers,
    mentions,
    replace_attention,
)
from softfuse.integrations.transformers._loss import Loss

Model = TypeVar("Model", bound=torch.nn.Module)

# The other options are the model's to decide.
_LOSS_OPTIONS = {"filter_eps", "max_scratch_bytes", "label_smoothing", "z_loss", "backend"}


def patch(
    model: Model,
    *,
    attention: bool = True,
    loss: bool = True,
    precision: Literal["fp8"] | None = None,
    **loss_options: Any,
) -> Model:
    """Changes a model in place, and returns it. It may be wrapped, as by PEFT.

    A causal language model gets our attention and our loss, and any other model our attention.

    Args:
        attention, loss: False leaves that part alone.
        precision: "fp8" lets attention round to 8 bits, in a 16-bit model that needs no gradient.
        loss_options: `filter_eps`, `max_scratch_bytes`, `label_smoothing`, `z_loss` or `backend`,
            as in `softfuse.linear_cross_entropy`.
    """
    check_option_names("patch", loss_options, _LOSS_OPTIONS)
    if loss_options and not loss:
        raise ValueError(f"softfuse: {min(loss_options)} needs our loss, but loss is False")
    if precision is not None:
        choice("precision", precision, ("fp8",))
    if not isinstance(model, torch.nn.Module) or not (models := [*outermost_models(model)]):
        raise TypeError(f"softfuse: model is a {type(model).__name__}, and none of transformers'")
    name = type(models[0]).__name__
    with_loss = [inner for inner in models if loss and _has_causal_loss(inner)]
    if loss_options and not with_loss:
        raise NotImplementedError(
            f"softfuse: {min(loss_options)} needs a head with the causal loss, and {name} has none"
        )
    layers = {inner: attention_layers(inner) for inner in models if attention}
    if precision is not None and not any(layers.values()):
        cause = f"{name} has no attention layer" if attention else "attention is False"
        raise ValueError(f"softfuse: precision needs our attention, but {cause}")
    if (attention or loss) and not with_loss and not any(layers.values()):
        missing = {"no attention layer": attention, "no head with the causal loss": loss}
        reasons = " and ".join(reason for reason, is_asked in missing.items() if is_asked)
        raise NotImplementedError(f"softfuse: there is nothing to patch, as {name} has {reasons}")

    for inner, its_layers in layers.items():
        if its_layers:
            replace_attention(inner, its_layers, precision)
    for inner in with_loss:
        replace_loss(inner, loss_options)
    return model


def outermost_models(module: torch.nn.Module) -> Iterator[PreTrainedModel]:
    if isinstance(module, PreTrainedModel):
        yield module
    else:
        for child in module.children():
            yield from outermost_models(child)


def _has_causal_loss(model: PreTrainedModel) -> bool:
    if model.get_output_embeddings() is None:
        return False
    # A decoder with a loss of its own counts, so that it raises when it is given labels.
    is_decoder = model.can_generate() and not model.config.is_encoder_decoder
    if not is_decoder and not mentions(type(model), "loss_function"):
        return False
    if model.loss_function is ForCausalLMLoss or isinstance(model.loss_function, Loss):
        return True
    if is_decoder:
        raise NotImplementedError(
            f"softfuse: {type(model).__name__} has another loss_function than the causal one; "
            "call patch(model, loss=False)"
        )
    return False
