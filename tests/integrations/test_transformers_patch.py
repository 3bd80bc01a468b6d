"""What `patch` is asked for is applied, or it raises."""

import copy
import inspect
import os
import pickle
from unittest.mock import Mock

import accelerate
import peft
import pytest
import torch
import torch.nn.functional as F
import transformers
from accelerate.hooks import ModelHook, add_hook_to_module
from accelerate.state import AcceleratorState
from transformers import AutoConfig

from softfuse.integrations.transformers import _attention, patch
from tests.helpers.losses import relative_error
from tests.helpers.models import LENGTH, VOCAB_SIZE, Seen, assert_same_step, build, tokens, twins

every_term = pytest.mark.parametrize("term", [{"z_loss": 0.1}, {"label_smoothing": 0.3}], ids=min)


def raises_as_bypassed():
    return pytest.raises(NotImplementedError, match="only the model's own loss")


def loss_of(logits, ids, z_loss=0.0, label_smoothing=0.0):
    logits, targets = logits[:, :-1].flatten(0, 1), ids[:, 1:].flatten()
    loss = F.cross_entropy(logits, targets, label_smoothing=label_smoothing)
    return loss + z_loss * logits.logsumexp(1).square().mean()


def prepared_and_unwrapped(model):
    # Accelerate's settings are the process's, and a Trainer may have made them.
    AcceleratorState._reset_state(reset_partial_state=True)
    accelerator = accelerate.Accelerator(cpu=True, mixed_precision="bf16")
    try:
        prepared = accelerator.prepare(model)
        assert "labels" in inspect.signature(prepared.forward).parameters
        return accelerator.unwrap_model(prepared, keep_fp32_wrapper=False)
    finally:
        AcceleratorState._reset_state(reset_partial_state=True)


def with_a_new_head(model):
    model.lm_head = copy.deepcopy(model.lm_head)
    del model.lm_head.forward
    return model


COPIES = {
    "itself": lambda model: model,
    "deepcopy": copy.deepcopy,
    "pickle": lambda model: pickle.loads(pickle.dumps(model)),
    "accelerate": prepared_and_unwrapped,
    "device_hook": lambda model: add_hook_to_module(model, ModelHook()),
    "new_head": with_a_new_head,
    "lora": lambda m: peft.get_peft_model(m, peft.LoraConfig(target_modules=["q_proj", "lm_head"])),
}


@every_term
@pytest.mark.parametrize("how", COPIES)
def test_a_term_goes_wherever_the_model_goes(term, how):
    model, ids = build("qwen3"), tokens()
    expected = loss_of(model(ids).logits, ids, **term)
    model = COPIES[how](patch(model, **term))
    with Seen() as seen:
        output = model(ids, labels=ids)
    assert seen.calls("linear_cross_entropy") == 1
    assert relative_error(output.loss, expected) < 1e-5
    (output.loss + output.logits.mean()).backward()
    with raises_as_bypassed():
        model(ids).logits.sum().backward()

    plain = patch(model)(ids, labels=ids)
    assert relative_error(plain.loss, loss_of(plain.logits, ids)) < 1e-5
    model(ids).logits.sum().backward()


OUTSIDE = {
    "no_labels": lambda model, ids: model(ids).logits,
    "unused_loss": lambda model, ids: model(ids, labels=ids).logits,
    "decoder": lambda model, ids: model.model(ids)[0] @ model.lm_head.weight.T,
    "decoder_tuple": lambda model, ids: model.model.forward(ids, return_dict=False)[0],
    "head": lambda model, ids: model.lm_head(torch.randn(*ids.shape, 64)),
    "frozen_decoder": lambda m, ids: (m.model.requires_grad_(False), m(ids).logits)[1],
    "hidden_states": lambda m, ids: m(ids, output_hidden_states=True).hidden_states[-1],
}


@every_term
@pytest.mark.parametrize("route", OUTSIDE)
def test_training_on_a_loss_without_the_term_raises(device, term, route):
    ids = tokens()
    OUTSIDE[route](patch(build("qwen3")), ids).square().mean().backward()
    with raises_as_bypassed():
        OUTSIDE[route](patch(build("qwen3"), **term), ids).square().mean().backward()


@every_term
def test_other_loss_functions_raise(term):
    model, ids = patch(build("llama"), **term), tokens()
    with raises_as_bypassed():
        model.loss_function(model(ids).logits, ids, VOCAB_SIZE)
    model.loss_function = lambda logits, **_: logits.sum()
    with raises_as_bypassed():
        model(ids, labels=ids)


@every_term
def test_a_term_leaves_inference_alone(term):
    eager, ids = build("llama"), tokens()
    ours = patch(copy.deepcopy(eager), **term)
    assert relative_error(ours(ids).logits, eager(ids).logits) < 1e-4
    assert ours.generate(ids, max_new_tokens=2).equal(eager.generate(ids, max_new_tokens=2))


@every_term
@pytest.mark.parametrize("loss", ["own", "compute_loss_func", "label_smoothing_factor"])
def test_under_a_trainer(tmp_path, term, loss):
    model, ids = build("qwen3"), tokens(2)
    expected = loss_of(model(ids).logits, ids, **term).item()
    arguments = transformers.TrainingArguments(
        tmp_path, use_cpu=True, max_steps=1, save_strategy="no", report_to=[], disable_tqdm=True,
        label_smoothing_factor=0.1 * (loss == "label_smoothing_factor"),
    )  # fmt: skip
    rows = [{"input_ids": row, "labels": row} for row in ids]
    trainer = transformers.Trainer(patch(model, **term), arguments, train_dataset=rows)
    if loss == "compute_loss_func":
        trainer.compute_loss_func = lambda output, labels, **_: loss_of(output.logits, labels)
    if loss == "own":
        assert trainer.train().training_loss == pytest.approx(expected, rel=1e-5)
        return
    for run in (trainer.train, lambda: trainer.evaluate(rows)):
        with raises_as_bypassed():
            run()


LAYERS = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
ENCODER = LAYERS | {"intermediate_size": 48, "initializer_range": 0.2}
TEXT = ENCODER | {"vocab_size": VOCAB_SIZE, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
IMAGE = ENCODER | {"image_size": 16, "patch_size": 4}
T5 = {
    "vocab_size": VOCAB_SIZE,
    "d_model": 32,
    "d_kv": 16,
    "d_ff": 48,
    "num_layers": 2,
    "num_heads": 2,
}
T5 |= {"decoder_start_token_id": 0}
BART = {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in {"layers": 2, "attention_heads": 2, "ffn_dim": 48}.items()
} | {"vocab_size": VOCAB_SIZE, "d_model": 32, "pad_token_id": 0, "decoder_start_token_id": 1}
WHISPER = BART | {"num_mel_bins": 8, "max_source_positions": 10}
WAV = {"conv_dim": [8], "conv_kernel": [4], "conv_stride": [2], "num_conv_pos_embeddings": 16}


def text():
    lengths = torch.tensor([[LENGTH], [38], [37]])
    return {"input_ids": tokens(), "attention_mask": (torch.arange(LENGTH) < lengths).long()}


def translation():
    return text() | {"labels": tokens()[:, :9].contiguous()}


def image():
    return {"pixel_values": torch.randn(3, 3, 16, 16)}


def speech():
    return {"input_features": torch.randn(3, 8, 20), "labels": tokens()}


# The class, its configuration, its inputs, and how many times it attends.
OTHERS = {
    "bert": ("AutoModelForMaskedLM", TEXT, lambda: text() | {"labels": tokens()}, 2),
    "roberta": ("AutoModel", TEXT, text, 2),
    "distilbert": ("AutoModel", TEXT, text, 2),
    "modernbert": ("AutoModel", TEXT | {"local_attention": 8}, text, 2),
    "llama": ("AutoModelForSequenceClassification", TEXT, text, 2),
    "t5": ("AutoModelForSeq2SeqLM", T5, translation, 6),
    "mt5": ("AutoModelForSeq2SeqLM", T5, translation, 6),
    "umt5": ("AutoModelForSeq2SeqLM", T5, translation, 6),
    "bart": ("AutoModelForSeq2SeqLM", BART, translation, 6),
    "vit": ("AutoModelForImageClassification", IMAGE, image, 2),
    "dinov2": ("AutoModel", IMAGE, image, 2),
    "clip": (
        "AutoModel",
        {"text_config": TEXT, "vision_config": IMAGE},
        lambda: text() | image(),
        4,
    ),
    "whisper": ("AutoModelForSpeechSeq2Seq", WHISPER, speech, 6),
    "wav2vec2": ("AutoModel", ENCODER | WAV, lambda: {"input_values": torch.randn(3, 64)}, 2),
}


def build_other(kind, auto, sizes):
    config = AutoConfig.for_model(kind, **copy.deepcopy(sizes))
    return getattr(transformers, auto).from_config(config, attn_implementation="eager").eval()


@pytest.mark.parametrize("kind", OTHERS)
def test_a_model_without_a_causal_head_gets_our_attention(device, kind):
    auto, sizes, make_inputs, calls = OTHERS[kind]
    eager, inputs = build_other(kind, auto, sizes), make_inputs()
    with pytest.raises(NotImplementedError, match="z_loss needs a head with the causal loss"):
        patch(eager, z_loss=0.1)
    with pytest.raises(NotImplementedError, match="nothing to patch"):
        patch(eager, attention=False)
    assert eager.config._attn_implementation == "eager"
    ours = patch(copy.deepcopy(eager))
    with Seen() as seen:
        output = ours(**inputs)
    assert (seen.calls("attention"), seen.calls("linear_cross_entropy")) == (calls, 0)
    expected = eager(**inputs)
    assert (
        relative_error(output.get("logits", output[0]), expected.get("logits", expected[0])) < 1e-4
    )
    assert relative_error(output[0], expected[0]) < 1e-4


@pytest.mark.parametrize("kind", ["t5", "bart"])
def test_an_encoder_and_a_decoder_generate(device, kind):
    eager, inputs = build_other(kind, *OTHERS[kind][:2]), text()
    options = {"max_new_tokens": 4, "num_beams": 2, "output_logits": True}
    ours, expected = (
        torch.stack(model.generate(**inputs, **options, return_dict_in_generate=True).logits)
        for model in (patch(copy.deepcopy(eager)), eager)
    )
    assert relative_error(ours, expected) < 1e-4


@pytest.mark.parametrize(
    ("kind", "sizes", "message"),
    [
        ("longt5", T5, "own attention code"),
        ("deberta-v2", TEXT, "own attention code"),
        ("bloom", LAYERS, "own attention code"),
        ("resnet", {"hidden_sizes": [8], "depths": [1]}, "no attention layer"),
    ],
)
def test_a_model_that_we_cannot_reach_raises(kind, sizes, message):
    with pytest.raises(NotImplementedError, match=message):
        patch(build_other(kind, "AutoModel", sizes))


def test_a_part_that_we_cannot_reach_raises_and_nothing_changes():
    model = build("llama")
    model.tower = build_other("deberta-v2", "AutoModel", TEXT)
    with pytest.raises(NotImplementedError, match="LlamaForCausalLM's DebertaV2Model"):
        patch(model)
    assert model.config._attn_implementation == "eager"
    assert "forward" not in vars(model)


def test_every_model_in_a_module_is_patched():
    towers, inputs = torch.nn.ModuleList([build("llama").model, build("llama").model]), text()
    with Seen() as seen:
        for tower in patch(towers):
            tower(**inputs)
    assert seen.calls("attention") == 4


def test_a_model_without_attention_gets_our_loss():
    ours, eager = twins("mamba", state_size=4, num_hidden_layers=1)
    ids = tokens()
    with Seen() as seen:
        loss = ours(ids, labels=ids).loss
    assert seen.calls("linear_cross_entropy") == 1
    assert relative_error(loss, eager(ids, labels=ids).loss) < 1e-5


def test_a_forward_that_outlives_its_model_says_so():
    with pytest.raises(ReferenceError, match="outlived its object"):
        patch(build("llama")).forward(tokens())


def test_a_replica_for_data_parallel_runs_its_own_modules():
    model, other, ids = patch(build("llama").model), build("llama").model, tokens()
    replica = model._replicate_for_data_parallel()
    replica._modules = other._modules
    other.set_attn_implementation("softfuse")
    assert relative_error(replica(ids, torch.ones_like(ids))[0], other(ids)[0]) < 1e-4


def test_a_head_that_is_mapped_from_any_byte_of_a_file():
    ours, eager = (model.eval() for model in twins("gpt2"))
    weight, ids = ours.lm_head.weight, tokens()
    file = bytearray(b"\0" + weight.detach().numpy().tobytes())
    weight.data = torch.frombuffer(file, dtype=weight.dtype, offset=1).view(weight.shape)
    assert_same_step(ours, eager, input_ids=ids, labels=ids)


def test_gpt2(device):
    ours, eager = (model.eval() for model in twins("gpt2"))
    ids = tokens()
    assert_same_step(ours, eager, input_ids=ids, labels=ids)


@pytest.mark.slow
@pytest.mark.skipif(os.environ.get("HF_HUB_OFFLINE") == "1", reason="downloads a model")
def test_pretrained_distilgpt2():
    """Its weights stay where the checkpoint's file has them, at an odd address."""
    load = transformers.AutoModelForCausalLM.from_pretrained
    ours, eager = (load("distilbert/distilgpt2", attn_implementation="eager") for _ in range(2))
    ids = tokens(1)
    assert_same_step(patch(ours), eager, tolerance=1e-3, input_ids=ids, labels=ids)


@pytest.mark.parametrize("how", ["itself", "pickle"])
def test_precision_reaches_every_layer_until_the_next_patch(how, monkeypatch):
    model, ids = COPIES[how](patch(build("gemma2").bfloat16(), precision="fp8")), tokens()
    with pytest.raises(ValueError, match="precision is fp8, but a tensor needs a gradient"):
        model(ids)

    spy = Mock(wraps=_attention.attention)
    monkeypatch.setattr(_attention, "attention", spy)
    with torch.no_grad():
        model(ids)
    patch(model)(ids)
    assert [call.kwargs["precision"] for call in spy.call_args_list] == ["fp8", "fp8", None, None]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"precision": "tf32"}, "precision is 'tf32'"),
        ({"precision": "fp8", "attention": False}, "attention is False"),
    ],
)
def test_a_precision_that_would_have_no_effect_raises(options, words):
    with pytest.raises(ValueError, match=words):
        patch(build("llama"), **options)
