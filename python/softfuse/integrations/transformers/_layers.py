"""Gives our attention to every part of a model, or says which part cannot take it."""

import inspect
from typing import Any, NoReturn

import torch
from transformers import PreTrainedConfig, PreTrainedModel

from softfuse.integrations.transformers._attention import NAME, PRECISION_ATTRIBUTE
from softfuse.integrations.transformers._inputs import note_inputs


def mentions(cls: type, name: str) -> bool:
    """Whether a method of the class uses the name. transformers declares such things nowhere."""
    bases = (base for base in cls.__mro__ if base not in PreTrainedModel.__mro__)
    methods = (item for base in bases for item in vars(base).values() if inspect.isfunction(item))
    codes = (getattr(inspect.unwrap(method), "__code__", None) for method in methods)
    return any(code is not None and name in code.co_names for code in codes)


def _refuse(model: torch.nn.Module, part: torch.nn.Module) -> NoReturn:
    name = (
        type(part).__name__ if part is model else f"{type(model).__name__}'s {type(part).__name__}"
    )
    raise NotImplementedError(
        f"softfuse: {name} has its own attention code; call patch(model, attention=False) for the "
        "loss alone, and patch any other part by itself"
    )


def attention_layers(model: PreTrainedModel) -> list[torch.nn.Module]:
    """Those that call a registered attention function. Raises if a part has only others."""
    kinds = {type(module) for module in model.modules()}
    served = {kind for kind in kinds if mentions(kind, "ALL_ATTENTION_FUNCTIONS")}
    for part in model.modules():
        if isinstance(part, PreTrainedModel):
            within = {type(module) for module in part.modules()}
            if not within & served and any("Attention" in kind.__name__ for kind in within):
                _refuse(model, part)
            if part.config.output_attentions:
                raise NotImplementedError("softfuse: output_attentions needs the eager attention")
    return [module for module in model.modules() if type(module) in served]


def replace_attention(
    model: PreTrainedModel, layers: list[torch.nn.Module], precision: str | None
) -> None:
    parts = [module for module in model.modules() if isinstance(module, PreTrainedModel)]
    configs: list[Any] = [getattr(module, "config", None) for module in model.modules()]
    before = [(c, c._attn_implementation) for c in configs if isinstance(c, PreTrainedConfig)]
    # Parts and layers may hold copies of the configuration, which a model does not pass it on to.
    for part in parts:
        if part.config._attn_implementation != NAME:
            part.set_attn_implementation(NAME)
        if part.config._attn_implementation != NAME:
            for config, implementation in before:
                config._attn_implementation = implementation
            _refuse(model, part)
    for layer in layers:
        setattr(layer, PRECISION_ATTRIBUTE, precision)
        if isinstance(own := getattr(layer, "config", None), PreTrainedConfig):
            own._attn_implementation = NAME
    for part in parts:
        note_inputs(part)
