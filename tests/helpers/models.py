"""Tiny transformers models, and ways to compare a patched one with the eager one."""

import copy
from collections import Counter

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoConfig, AutoModelForCausalLM

from softfuse.integrations.transformers import patch
from tests.helpers.losses import relative_error

VOCAB_SIZE, LENGTH = 311, 40
SIZES = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
    # Large enough that caps and windows matter.
    "initializer_range": 0.2,
}
MODELS = {
    "llama": {"tie_word_embeddings": True},
    "qwen3": {},
    "mistral": {"sliding_window": 7},
    "gemma2": {"sliding_window": 7, "attn_logit_softcapping": 0.5, "final_logit_softcapping": 3.0},
    "cohere": {"logit_scale": 0.3},
    "granite": {"logits_scaling": 3.0, "attention_multiplier": 0.4},
    "gpt_oss": {"sliding_window": 7, "num_local_experts": 2, "num_experts_per_tok": 2},
}
every_model = pytest.mark.parametrize("kind", MODELS)


def build(kind, implementation="eager", **changes):
    config = AutoConfig.for_model(kind, **SIZES | MODELS.get(kind, {}) | changes)
    return AutoModelForCausalLM.from_config(
        config, attn_implementation=implementation, experts_implementation="eager"
    )


def twins(kind, **changes):
    eager = build(kind, **changes)
    return patch(copy.deepcopy(eager)), eager


def tokens(batch=3):
    return torch.randint(2, VOCAB_SIZE, (batch, LENGTH))


def assert_same_step(ours, eager, tolerance=1e-4, expected_inputs=None, **inputs):
    outputs = ours(**inputs), eager(**expected_inputs or inputs)
    assert relative_error(outputs[0].loss, outputs[1].loss) < tolerance / 10
    for output in outputs:
        output.loss.backward()
    for (name, a), b in zip(ours.named_parameters(), eager.parameters(), strict=True):
        if b.grad is not None:
            assert (a.grad - b.grad).norm() <= tolerance * b.grad.norm() + 1e-7, name
    return outputs


class Seen(TorchDispatchMode):
    """Counts the operators that run, and notes the shapes of their contiguous results."""

    def __init__(self):
        super().__init__()
        self.operators, self.shapes = Counter(), set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.operators[func.name()] += 1
        result = func(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and result.is_contiguous():
            self.shapes.add(tuple(result.shape))
        return result

    def calls(self, operator):
        """Of the forward passes of `attention` or of `linear_cross_entropy`."""
        names = (name for name in self.operators if name.startswith(f"softfuse::{operator}"))
        return sum(self.operators[n] for n in names if not n.endswith(("backward", "loans")))

    @property
    def has_logits(self):
        return any(s[-1:] == (VOCAB_SIZE,) and len(s) > 1 and s[0] != 64 for s in self.shapes)

    @property
    def has_dense_mask(self):
        return any(shape[-2:] == (LENGTH, LENGTH) for shape in self.shapes)
