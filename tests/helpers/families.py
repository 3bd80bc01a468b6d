"""Builds any family of transformers small, and compares a changed copy with it."""

import copy
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from itertools import product

import torch
import transformers
from transformers.models.auto import modeling_auto

from tests.helpers.family_inputs import guesses, padded
from tests.helpers.small_configs import shrink

MAX_PARAMETERS, TOLERANCE = 30e6, 1e-4
_TASKS = {
    "causal": modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    "seq2seq": modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    "masked": modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    "multimodal": modeling_auto.MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES,
    "speech": modeling_auto.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES,
}
_TASKS["base"] = {
    kind: name
    for kind, name in modeling_auto.MODEL_MAPPING_NAMES.items()
    if not any(kind in names for names in _TASKS.values())
}
# The name of each family's class. A class that serves two tasks counts for the last.
FAMILIES = {
    family: name
    for name, family in {
        name if isinstance(name, str) else name[0]: f"{task}-{kind}"
        for task, names in _TASKS.items()
        for kind, name in reversed(names.items())
    }.items()
}
# Widths and heads. Some models fix the sections of their rotary embedding for a head of 128.
_SIZES = (64, 4), (128, 2), (256, 2), (512, 2), (None, None)
# Where transformers' eager attention and its sdpa disagree, we follow sdpa.
_COMPARED_WITH_SDPA = {
    "speech-seamless_m4t_v2",  # Eager adds a boolean mask to the scores, and so sees the pads.
}


class CannotRun(Exception):
    """The family does not work even unpatched, at least with the sizes and inputs that we guess."""


def _build(family, width, heads):
    cls = getattr(transformers, FAMILIES[family])
    config = cls.config_class()
    if family.startswith("causal") and hasattr(config, "is_decoder"):
        config.is_decoder = True
    if getattr(config, "vision_config", True) is None:
        with suppress(Exception):
            config = cls.config_class(vision_config={})
    config = shrink(config, width, heads)
    options = {"attn_implementation": "eager", "experts_implementation": "eager"}
    with torch.device("meta"):
        size = cls._from_config(copy.deepcopy(config), **options).num_parameters()
    if size > MAX_PARAMETERS:
        raise CannotRun(f"it has {size} parameters")
    model = cls._from_config(config, dtype=torch.float32, **options).eval()
    if family in _COMPARED_WITH_SDPA:
        model.config._attn_implementation = "sdpa"
    # Initial weights are so small, or even zero, that attention would hardly matter.
    for weight in model.parameters():
        if weight.is_floating_point() and weight.numel():
            inputs = weight[0].numel() if weight.dim() in (2, 4, 5) else weight.numel() ** 0.5
            weight.data += torch.randn_like(weight) * (inputs**-0.5 if weight.dim() > 1 else 0.1)
    return model


def _tensors(output, name="output"):
    if isinstance(output, torch.Tensor):
        return {name: output} if output.is_floating_point() else {}
    if not isinstance(output, Mapping | list | tuple):
        return {}
    items = output.items() if isinstance(output, Mapping) else enumerate(output)
    # A few models return the probabilities unasked, which no fused attention has.
    items = [(key, item) for key, item in items if key != "attentions"]
    return {n: t for key, item in items for n, t in _tensors(item, f"{name}.{key}").items()}


@torch.no_grad()
def _outputs(inputs, model):
    tensors = _tensors(model(**inputs))
    if (mask := inputs.get("attention_mask")) is None:
        return tensors
    return {n: t[mask.bool()] if t.shape[:2] == mask.shape else t for n, t in tensors.items()}


def _training(inputs, model):
    if model.config.is_encoder_decoder:
        labels = inputs["decoder_input_ids"].roll(-1, 1)
        is_real = torch.ones_like(labels, dtype=torch.bool)
    else:
        is_real = inputs["attention_mask"].bool()
        # No pad is predicted, and none predicts.
        labels = inputs["input_ids"].where(is_real & is_real.roll(1, 1), -100)
    has_routers = hasattr(model.config.get_text_config(), "output_router_logits")
    options = {"output_router_logits": True} if has_routers else {}
    model.zero_grad()
    output = model(**inputs, **options, labels=labels)
    output.loss.backward()
    gradients = [
        (torch.zeros_like(p) if p.grad is None else p.grad).flatten() for p in model.parameters()
    ]
    logits = {"logits": output.logits[is_real]} if output.logits.shape[:2] == labels.shape else {}
    return {"loss": output.loss.detach(), "gradients": torch.cat(gradients)} | logits


def _decoding(inputs, model, **options):
    inputs = {name: value for name, value in inputs.items() if name != "decoder_input_ids"}
    output = model.generate(
        **inputs, **options, max_new_tokens=3, min_new_tokens=3, do_sample=False, num_beams=1,
        output_logits=True, return_dict_in_generate=True,
    )  # fmt: skip
    return {"logits": torch.stack(output.logits)}


def _run(step, model):
    # Some models draw random numbers even in evaluation.
    torch.manual_seed(1)
    return step(model)


def _expect(step, model):
    results = _run(step, model)
    if not results or any(tensor.isnan().any() for tensor in results.values()):
        raise CannotRun("it gives no numbers")
    return step, results


def _first_that_runs(family):
    errors = []
    for is_text_only, sizes in product((False, True), _SIZES):
        torch.manual_seed(0)
        try:
            model = _build(family, *sizes)
            candidates = [*guesses(model, is_text_only)]
        except Exception as error:
            errors.append(repr(error))
            continue
        for inputs in candidates:
            try:
                return model, inputs, _expect(partial(_outputs, inputs), model)
            except Exception as error:
                errors.append(repr(error))
    raise CannotRun(errors[0] if errors else "its inputs are unknown")


class Family:
    """The unpatched model, with its results for each step that it can take."""

    def __init__(self, name):
        self.model, self.inputs, plain = _first_that_runs(name)
        self.steps = {"plain": plain}
        model, inputs = self.model, self.inputs
        steps = {"padded": partial(_outputs, padded(inputs, left=False))}
        if "input_ids" in inputs:
            is_decoder = model.can_generate() and not model.config.is_encoder_decoder
            inputs = padded(inputs, left=is_decoder)
            if is_decoder:
                steps["left-padded"] = partial(_outputs, inputs)
        steps["training"] = partial(_training, inputs)
        if model.can_generate():
            steps["decoding"] = partial(_decoding, inputs)
            steps["static cache"] = partial(_decoding, inputs, cache_implementation="static")
        for step_name, step in steps.items():
            with suppress(Exception):
                self.steps[step_name] = _expect(step, model)

    def differences(self, ours):
        """The relative error of each result of a changed copy that is not the model's own."""
        errors = {}
        for step_name, (step, expected) in self.steps.items():
            results = _run(step, ours)
            for name, exact in expected.items():
                actual, exact = results[name].double(), exact.double()
                # Some models mark the logits of forbidden tokens with a huge negative number.
                difference = (actual - exact).where(actual != exact, 0).norm()
                size = exact.where(exact.abs() < 1e30, 0).norm().clamp(min=1e-30)
                errors[f"{step_name}: {name}"] = (difference / size).item()
        return {name: error for name, error in errors.items() if not error < TOLERANCE}
