"""Dropout, and a whole step in one compiled graph."""

import copy

import pytest
import torch
from transformers import AutoConfig, AutoModel

from softfuse.integrations.transformers import patch
from tests.helpers.losses import relative_error
from tests.helpers.models import LENGTH, SIZES, Seen, assert_same_step, build, tokens, twins


def test_dropout_acts_in_training_only(device):
    model, ids = patch(build("llama", attention_dropout=0.3)), tokens()

    def loss(seed):
        torch.manual_seed(seed)
        return model(ids, labels=ids).loss

    assert loss(1) == loss(1) != loss(2)
    model.eval()
    assert loss(1) == loss(2)


def test_checkpointed_layers_drop_the_same(device):
    plain, ids = patch(build("llama", attention_dropout=0.3)), tokens()
    checkpointed = copy.deepcopy(plain)
    checkpointed.gradient_checkpointing_enable()
    for model in (plain, checkpointed):
        torch.manual_seed(1)
        model(ids, labels=ids, use_cache=False).loss.backward()
    assert relative_error(*(m.lm_head.weight.grad for m in (plain, checkpointed))) < 1e-5


def test_a_position_bias_with_padding_is_not_expanded_over_the_batch(device):
    config = AutoConfig.for_model(
        "t5", vocab_size=311, d_model=32, d_kv=16, d_ff=32, num_layers=1, num_heads=2
    )
    eager, ids = AutoModel.from_config(config, attn_implementation="eager").eval(), tokens()
    ours, is_real = (
        patch(copy.deepcopy(eager)),
        torch.arange(LENGTH) < torch.tensor([[40], [9], [25]]),
    )
    with Seen() as seen:
        states = ours.encoder(ids, is_real)[0]
    assert relative_error(states, eager.encoder(ids, is_real)[0]) < 1e-4
    assert not any(shape[:1] == (3,) and shape[-2:] == (LENGTH, LENGTH) for shape in seen.shapes)


def inputs_of(kind):
    ids, count = tokens(), torch.arange(LENGTH).repeat(3, 1)
    is_real = count < torch.tensor([[40], [31], [17]])
    extras = {
        "plain": {},
        "padded": {"attention_mask": is_real, "labels": ids.where(is_real, -100)},
        "packed": {"position_ids": count % 13, "use_cache": False},
        "both": {"position_ids": count % 13, "attention_mask": is_real},
    }
    return {"input_ids": ids, "labels": ids} | extras[kind]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "kind"),
    [("llama", "plain"), ("llama", "padded"), ("gemma2", "packed"), ("granite", "both")],
)
def test_a_step_with_its_loss_is_one_graph(model, kind):
    torch.compiler.reset()
    ours, _ = twins(model)
    uncompiled, shapes = copy.deepcopy(ours), set()

    def backend(graph, inputs):
        values = (node.meta.get("example_value") for node in graph.graph.nodes)
        shapes.update(
            tuple(value.shape[-2:]) for value in values if isinstance(value, torch.Tensor)
        )
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    compiled = torch.compile(ours, backend=backend, fullgraph=True)
    actual, expected = assert_same_step(compiled, uncompiled, **inputs_of(kind))
    assert not shapes & {(LENGTH, LENGTH), (LENGTH, SIZES["vocab_size"])}
    assert relative_error(actual.logits[:], expected.logits.computed()) < 1e-5
    with torch.no_grad():
        ours.lm_head.weight += 1
    with pytest.raises(RuntimeError, match="has been changed"):
        actual.logits.computed()


@pytest.mark.slow
def test_one_graph_does_not_drop_a_term_of_the_loss():
    torch.compiler.reset()
    compiled = torch.compile(patch(build("llama"), z_loss=0.1), backend="aot_eager", fullgraph=True)
    inputs = inputs_of("packed")
    compiled(**inputs).loss.backward()
    with pytest.raises(NotImplementedError, match="z_loss"):
        compiled(**inputs).logits.sum().backward()
