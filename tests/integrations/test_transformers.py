import copy
import inspect

import peft
import pytest
import torch
import torch.distributed as dist
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from softfuse.integrations.transformers import patch
from tests.helpers.losses import relative_error
from tests.helpers.models import LENGTH, Seen, assert_same_step, build, every_model, tokens, twins


@every_model
def test_loss_gradients_and_logits(device, kind):
    ids = tokens()
    ours, eager = assert_same_step(*twins(kind), input_ids=ids, labels=ids)
    assert ours.logits.shape == eager.logits.shape
    assert relative_error(ours.logits, eager.logits) < 1e-4


@every_model
def test_neither_logits_nor_a_mask_are_built(kind):
    ids, model = tokens(), patch(build(kind))
    with Seen() as seen:
        model(ids, labels=ids, attention_mask=(ids > 30).long())
    assert (seen.calls("attention"), seen.calls("linear_cross_entropy")) == (2, 1)
    assert not seen.has_logits
    assert not seen.has_dense_mask


@every_model
@pytest.mark.parametrize("side", ["left", "right", "holes"])
def test_padding(device, kind, side):
    ids = tokens()
    mask = torch.arange(LENGTH) < torch.tensor([[LENGTH], [29], [5]])
    mask = {
        "left": mask.flip(1),
        "right": mask,
        "holes": torch.arange(LENGTH).expand(3, -1) % 3 < 2,
    }[side]
    # A pad that sees no key has no defined result, so it must predict nothing.
    labels = ids.masked_fill(~(mask & mask.roll(1, 1)), -100)
    assert_same_step(*twins(kind), input_ids=ids, labels=labels, attention_mask=mask.long())


@every_model
@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generate(device, kind, cache):
    ids = tokens()[:, :12]
    mask = torch.arange(12) >= torch.tensor([[0], [3], [10]])
    ours, eager = (
        model.eval().generate(
            ids, attention_mask=mask.long(), max_new_tokens=10, do_sample=False,
            cache_implementation=cache, disable_compile=True, output_logits=True,
            return_dict_in_generate=True,
        )
        for model in twins(kind)
    )  # fmt: skip
    assert ours.sequences.equal(eager.sequences)
    assert relative_error(torch.stack(ours.logits), torch.stack(eager.logits)) < 1e-4


@pytest.mark.parametrize("cache", [transformers.DynamicCache, transformers.StaticCache])
def test_a_prompt_in_chunks(device, cache):
    ids, logits = tokens(), []
    for model in twins("gemma2"):
        past = cache(
            config=model.config,
            **({"max_cache_len": 64} if cache is transformers.StaticCache else {}),
        )
        with torch.no_grad():
            chunks = [
                model(chunk, past_key_values=past).logits
                for chunk in ids.split([4, 2, 20, 1, 13], 1)
            ]
        logits.append(torch.cat(chunks, 1))
    assert relative_error(*logits) < 1e-4


@pytest.mark.parametrize("count", [500, "tensor"])
def test_num_items_in_batch_and_shift_labels(device, count):
    count = torch.tensor(500) if count == "tensor" else count
    ids = tokens()
    assert_same_step(*twins("gemma2"), input_ids=ids, labels=ids, num_items_in_batch=count)
    assert_same_step(*twins("qwen3"), input_ids=ids, labels=ids, shift_labels=tokens())


@pytest.mark.parametrize("patches_first", [False, True])
@pytest.mark.parametrize(
    "adapter",
    [
        {"target_modules": ["q_proj", "v_proj"]},
        {"target_modules": ["q_proj", "lm_head"], "lora_alpha": 24},
        {"target_modules": ["q_proj"], "modules_to_save": ["lm_head"]},
        {"target_modules": ["q_proj", "lm_head"], "use_dora": True},
    ],
    ids=["attention", "head", "whole_head", "dora"],
)
def test_lora(device, adapter, patches_first):
    def adapt(model):
        torch.manual_seed(1)
        config = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False, **adapter)
        return peft.get_peft_model(model, config)

    eager = build("gemma2", tie_word_embeddings=False)
    ours = copy.deepcopy(eager)
    ours = adapt(patch(ours)) if patches_first else patch(adapt(ours))
    ids = tokens()
    outputs = assert_same_step(ours, adapt(eager), input_ids=ids, labels=ids)
    assert outputs[0].logits.formula is not None


@every_model
def test_under_autocast_it_is_as_near_float32_as_the_eager_model(device, kind):
    ours, eager = twins(kind)
    exact, ids, errors = copy.deepcopy(eager), tokens(), []
    exact(ids, labels=ids).loss.backward()
    for model in (ours, eager):
        with torch.autocast(device, torch.bfloat16):
            model(ids, labels=ids).loss.backward()
        pairs = zip(model.parameters(), exact.parameters(), strict=True)
        errors.append(sum(relative_error(a.grad, b.grad) for a, b in pairs))
    assert errors[0] < 1.5 * errors[1]


def test_checkpointing_copies_and_a_second_patch(device):
    ours, eager = twins("gemma2")
    ours = copy.deepcopy(patch(ours))
    ours.gradient_checkpointing_enable()
    ids = tokens()
    assert_same_step(ours.train(), eager, input_ids=ids, labels=ids, use_cache=False)
    assert inspect.signature(ours.forward) == inspect.signature(eager.forward)
    assert type(ours(ids).logits) is torch.Tensor


def test_the_name_alone_selects_the_attention(device):
    eager, ours = build("gpt_oss"), build("gpt_oss", "softfuse")
    ours.load_state_dict(eager.state_dict())
    ids = tokens()
    assert_same_step(ours, eager, input_ids=ids, labels=ids)


@pytest.mark.slow
def test_compiled():
    ours, eager = twins("gemma2")
    ids = tokens()
    outputs = assert_same_step(
        torch.compile(ours, backend="aot_eager"), eager, input_ids=ids, labels=ids
    )
    assert outputs[0].logits.formula is not None
    assert relative_error(outputs[0].logits, outputs[1].logits) < 1e-4


@pytest.mark.slow
def test_the_layers_compile_as_one_graph_with_and_without_padding():
    torch.compiler.reset()
    counts = []

    def backend(graph, _):
        counts.append(
            sum(
                "attention" in str(node.target)
                for node in graph.graph.nodes
                if node.op == "call_function"
            )
        )
        return graph

    model, ids = torch.compile(patch(build("llama")), backend=backend), tokens()
    with torch.no_grad():
        for inputs in ({}, {"attention_mask": ids > 30}):
            model(ids, labels=ids, use_cache=False, **inputs)
    assert {*counts} == {0, 2}


@pytest.mark.slow
def test_a_step_with_finished_masks_compiles_as_one_graph():
    torch.compiler.reset()
    ours, eager = twins("llama")
    ids, mask = tokens(), torch.full((3, 1, LENGTH, LENGTH), -torch.inf).triu(1)
    compiled = torch.compile(ours, backend="eager", fullgraph=True)
    logits = (
        model(ids, attention_mask=mask, use_cache=False).logits for model in (compiled, eager)
    )
    assert relative_error(*logits) < 1e-4


@pytest.mark.slow
def test_exported():
    ours, eager = twins("mistral", num_hidden_layers=1)
    ids, positions = tokens(), torch.arange(LENGTH).repeat(3, 1)
    inputs = {"attention_mask": torch.ones_like(ids), "use_cache": False}
    exported = torch.export.export(ours, (ids,), inputs | {"position_ids": positions}).module()
    logits = exported(ids, **inputs, position_ids=positions % 20).logits
    assert relative_error(logits[:, 20:], eager(ids[:, 20:]).logits) < 1e-4


def test_trainer(tmp_path):
    losses, rows = [], [{"input_ids": ids, "labels": ids} for ids in tokens(8)]
    for model in twins("qwen3"):
        arguments = transformers.TrainingArguments(
            tmp_path, per_device_train_batch_size=2, gradient_accumulation_steps=2, use_cpu=True,
            num_train_epochs=1, save_strategy="no", report_to=[], disable_tqdm=True,
        )  # fmt: skip
        trainer = transformers.Trainer(model, arguments, train_dataset=rows)
        loss, predicted = trainer.train().training_loss, trainer.predict(rows)
        losses.append([loss, predicted.metrics["test_loss"], predicted.predictions.std()])
    assert losses[0] == pytest.approx(losses[1], rel=1e-4)


def under_fsdp(wraps_head):
    ours, eager = twins("gemma2", tie_word_embeddings=not wraps_head)
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for module in (*ours.model.layers, *[ours.lm_head] * wraps_head, ours):
        fully_shard(module, mesh=mesh)
    ids = tokens(dist.get_world_size())
    own = ids[dist.get_rank(), None]
    for _ in range(2):
        eager(ids, labels=ids).loss.backward()
        ours(own, labels=own).loss.backward()
    for a, b in zip(ours.parameters(), eager.parameters(), strict=True):
        assert relative_error(a.grad.full_tensor(), b.grad) < 1e-4


@pytest.mark.parametrize("wraps_head", [False, True])
@pytest.mark.parametrize("ranks", [2], indirect=True)
def test_under_fsdp(ranks, wraps_head):
    ranks.run(under_fsdp, wraps_head)


def under_fsdp_in_bfloat16():
    model, ids = patch(build("llama")), tokens()
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    fully_shard(model, mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16))

    def loss(count):
        return model(ids, labels=ids, num_items_in_batch=count).loss

    assert relative_error(loss(torch.tensor(4097)) * 4097, loss(1)) < 1e-6
    with pytest.raises(ValueError, match="give it as an integer tensor"):
        loss(torch.tensor(4097.0))


@pytest.mark.parametrize("ranks", [2], indirect=True)
def test_fsdp_never_rounds_num_items_in_batch(ranks):
    ranks.run(under_fsdp_in_bfloat16)


def under_ddp(option, uses_logits):
    def share(output):
        return output.logits.square().mean() if uses_logits else 0

    ours, eager = twins("gemma2")
    wrapped = torch.nn.parallel.DistributedDataParallel(ours, **{option: True})
    ids = tokens(dist.get_world_size())
    own = ids[dist.get_rank(), None]
    for _ in range(2):
        expected = eager(ids, labels=ids)
        (expected.loss + share(expected)).backward()
        with Seen() as seen:
            output = wrapped(own, labels=own)
        assert not seen.has_logits
        (output.loss + share(output)).backward()
    for a, b in zip(ours.parameters(), eager.parameters(), strict=True):
        assert relative_error(a.grad, b.grad) < 1e-4
    assert relative_error(output.logits, eager(own).logits) < 1e-4


@pytest.mark.parametrize("option", ["find_unused_parameters", "static_graph"])
@pytest.mark.parametrize("ranks", [2], indirect=True)
@pytest.mark.parametrize("uses_logits", [False, True])
def test_under_ddp(ranks, option, uses_logits):
    ranks.run(under_ddp, option, uses_logits)


def test_what_cannot_be_served_raises():
    ids = tokens()
    with pytest.raises(NotImplementedError, match="output_attentions"):
        patch(build("llama"))(ids, output_attentions=True)
    with pytest.raises(NotImplementedError, match="output_attentions"):
        patch(build("llama", output_attentions=True))
    with pytest.raises(NotImplementedError, match="DataParallel"):
        patch(build("llama"))._replicate_for_data_parallel()
    with pytest.raises(TypeError, match="no option 'shift'"):
        patch(build("llama"), shift=2)
    with pytest.raises(ValueError, match="z_loss needs our loss"):
        patch(build("llama"), loss=False, z_loss=0.1)
    with pytest.raises(TypeError, match="model is a Linear"):
        patch(torch.nn.Linear(1, 1))
    model = patch(build("llama"))
    model.lm_head.register_forward_hook(lambda *call: call[-1].relu())
    with pytest.raises(NotImplementedError, match="between its head and its loss"):
        model(ids, labels=ids)
