"""Every family that can be built small equals the eager model when patched, or says why not.

SOFTFUSE_FAMILIES is a pattern for the families to try, such as `*` or `causal-*`. In the summary,
those that raise are expected failures, and those that do not even run unpatched are skipped.
"""

import copy
import fnmatch
import os
from unittest.mock import patch as replaced

import pytest
from transformers import PreTrainedModel

from softfuse.integrations.transformers import _attention, patch
from tests.helpers.families import FAMILIES, CannotRun, Family

DECODER_STEPS = {"plain", "padded", "left-padded", "training", "decoding", "static cache"}
# Each does something that the others do not.
SERVED = {
    "causal-gemma4_text": DECODER_STEPS,  # Slices its masks for the layers that reuse keys
    "causal-deepseek_v32": DECODER_STEPS,  # Selects keys by indices
    "causal-deepseek_v4": DECODER_STEPS,  # Adds keys to its mask
    "causal-qwen3_next": DECODER_STEPS,  # Has linear attention too
    "multimodal-paligemma": DECODER_STEPS,  # Makes the masks for `generate` in a static method
    "multimodal-qwen2_5_vl": DECODER_STEPS,  # Has three positions for each token
    "seq2seq-t5gemma": DECODER_STEPS - {"left-padded"},
    "masked-modernbert": {"plain", "padded", "training"},
}
ASKED_FOR = sorted(fnmatch.filter(FAMILIES, os.environ.get("SOFTFUSE_FAMILIES", "")))


def refusal(family, change):
    """None if the changed model gives the same results. Any other outcome fails the test."""
    ours = copy.deepcopy(family.model)
    with replaced.object(_attention, "attention", wraps=_attention.attention) as spy:
        try:
            change(ours)
            assert family.differences(ours) == {}
        except NotImplementedError as error:
            if not str(error).startswith("softfuse: "):
                raise
            return str(error)
    assert spy.called or ours.config._attn_implementation != "softfuse"
    return None


@pytest.mark.parametrize("name", SERVED)
def test_a_family_is_served(name):
    family = Family(name)
    assert family.steps.keys() == SERVED[name]
    assert ("pixel_values" in family.inputs) == name.startswith("multimodal")
    assert refusal(family, patch) is None


def test_the_comparison_sees_a_window_that_is_one_key_too_wide():
    family = Family("causal-mistral")
    ours = copy.deepcopy(family.model)
    ours.config.sliding_window += 1
    assert {name.split(":")[0] for name in family.differences(patch(ours))} == DECODER_STEPS


@pytest.mark.parametrize("name", ASKED_FOR or ["causal-bloom", "causal-bart"])
def test_a_family_equals_the_eager_model_or_says_why_not(name):
    try:
        family = Family(name)
    except CannotRun as error:
        pytest.skip(f"{name} does not run unpatched: {error}")
    if (reason := refusal(family, patch)) is None:
        return
    # What the messages advise must be right too.
    remedies = [
        refusal(family, lambda model: patch(model, loss=False)),
        refusal(family, lambda model: patch(model, attention=False)),
    ]
    if isinstance(family.model.get_decoder(), PreTrainedModel):
        remedies.append(refusal(family, lambda model: patch(model.get_decoder(), loss=False)))
    if ASKED_FOR:
        pytest.xfail(reason)
    assert None in remedies
