"""Heads that are more than a plain linear layer, or less."""

import copy

import peft
import pytest
import torch

from softfuse.integrations.transformers import patch
from tests.helpers.losses import relative_error
from tests.helpers.models import VOCAB_SIZE, Seen, assert_same_step, build, tokens, twins


def with_dora(has_bias, dropout=0.0):
    model = build("gemma2", tie_word_embeddings=False)
    model.lm_head = torch.nn.Linear(64, VOCAB_SIZE, bias=has_bias)
    config = peft.LoraConfig(
        target_modules=["lm_head"], use_dora=True, init_lora_weights=False, lora_dropout=dropout
    )
    model = peft.get_peft_model(model, config).train()
    # Or each column's factor would be 1.
    model.lm_head.lora_magnitude_vector.default.weight.data *= torch.rand(VOCAB_SIZE) + 0.5
    return model


@pytest.mark.parametrize("has_bias", [False, True])
@pytest.mark.parametrize("dropout", [0.0, 0.3])
def test_dora_trains_without_logits(device, has_bias, dropout):
    eager = with_dora(has_bias, dropout)
    ours, ids = patch(copy.deepcopy(eager)), tokens()
    for model in ours, eager:
        model.register_forward_pre_hook(lambda *_: torch.manual_seed(2) and None)
    with Seen() as seen:
        ours(ids, labels=ids).loss.backward()
    assert seen.calls("linear_cross_entropy") == 1
    assert (*ids.shape, VOCAB_SIZE) not in seen.shapes
    ours.zero_grad()
    outputs = assert_same_step(ours, eager, input_ids=ids, labels=ids)
    assert relative_error(outputs[0].logits, outputs[1].logits) < 1e-4


def test_a_scale_and_a_bias_for_each_column(device):
    ours, eager = twins("qwen3")
    scales, biases, ids = torch.rand(VOCAB_SIZE), torch.randn(VOCAB_SIZE), tokens()
    for model in ours, eager:
        model.lm_head.register_forward_hook(lambda *call: (call[-1] * scales + biases) * scales)
    assert_same_step(ours, eager, input_ids=ids, labels=ids)


def test_dora_in_one_graph(device):
    eager = with_dora(True)
    ours, ids = patch(copy.deepcopy(eager)), tokens()
    torch.compiler.reset()
    ours.compile(fullgraph=True, backend="aot_eager")
    assert_same_step(ours, eager, input_ids=ids, labels=ids)


def test_a_frozen_head_costs_no_weight_gradient(device):
    ours, eager = twins("qwen3")
    for model in ours, eager:
        model.lm_head.requires_grad_(False)
    ids = tokens()
    assert_same_step(ours, eager, input_ids=ids, labels=ids)

    class Backward(Seen):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **kwargs or {})
            if (
                func.namespace == "softfuse"
                and "cross_entropy" in func.name()
                and "backward" in func.name()
            ):
                self.shapes.update(tuple(tensor.shape) for tensor in (*result, args[-1]))
            return result

    with Backward() as seen:
        ours(ids, labels=ids).loss.backward()
    assert seen.shapes == {(*ids.shape, 64), (0,)}


class Int8Head(torch.nn.Module):
    def __init__(self, weight):
        super().__init__()
        self.register_buffer("packed", (100 * weight.detach()).to(torch.int8))

    def forward(self, hidden):
        return torch.nn.functional.linear(hidden, self.packed / 100)


def test_a_quantised_head_keeps_its_own_loss_only_if_told_to(device):
    eager, ids = build("qwen3"), tokens()
    eager.lm_head = Int8Head(eager.lm_head.weight)
    refusing = patch(copy.deepcopy(eager))
    with pytest.raises(NotImplementedError, match=r"the head is quantised.*loss=False"):
        refusing(ids, labels=ids)
    assert relative_error(refusing(ids).logits, eager(ids).logits) < 1e-4
    with Seen() as seen:
        assert_same_step(patch(copy.deepcopy(eager), loss=False), eager, input_ids=ids, labels=ids)
    assert (seen.calls("attention"), seen.calls("linear_cross_entropy")) == (2, 0)


def test_a_function_that_changes_the_gradient_is_not_passed_over(device):
    class Reverse(torch.autograd.Function):
        forward = staticmethod(lambda _, logits: logits.detach())
        backward = staticmethod(lambda _, gradient: -gradient)

    model, ids = patch(build("llama")), tokens()
    model.lm_head.register_forward_hook(lambda *call: Reverse.apply(call[-1]))
    with pytest.raises(NotImplementedError, match="between its head and its loss"):
        model(ids, labels=ids)
