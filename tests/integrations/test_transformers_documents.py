"""Packed documents. The reference is the eager model on each document alone."""

import copy
import gc
import inspect
import weakref
from itertools import pairwise

import pytest
import torch
import transformers
from transformers import AutoConfig, AutoModel, masking_utils

from softfuse.integrations.transformers import patch
from tests.helpers.losses import relative_error
from tests.helpers.models import (
    LENGTH,
    SIZES,
    Seen,
    assert_same_step,
    build,
    every_model,
    tokens,
    twins,
)

PAD = -1
CHUNKED = {
    "attention_chunk_size": 8,
    "num_local_experts": 2,
    "intermediate_size_mlp": 96,
    "attn_temperature_tuning": False,
}
by_patch_or_name = pytest.mark.parametrize("route", ["patch", "name"])


def models(kind, route="patch", **changes):
    ours, eager = twins(kind, **changes)
    if route == "name":
        ours = build(kind, "softfuse", **changes)
        ours.load_state_dict(eager.state_dict())
    return ours, eager


def row(*lengths, first=0, left=0):
    """Positions of documents, and padding up to `LENGTH`."""
    real = [first + i for length in lengths for i in range(length)]
    return [PAD] * left + real + [PAD] * (LENGTH - left - len(real))


def batch(*rows):
    positions = torch.tensor(rows)
    return tokens(len(rows)), positions.clamp(min=0), positions != PAD


def each_alone(eager, ids, positions, is_real, output="logits"):
    """Of the real tokens."""
    results = []
    for row, places, keeps in zip(ids, positions, is_real, strict=True):
        row, places = row[keeps], places[keeps]
        starts = ((places.diff() < 0).nonzero()[:, 0] + 1).tolist()
        for text, at in zip(row.tensor_split(starts), places.tensor_split(starts), strict=True):
            mask = torch.ones_like(text[None])
            results.append(eager(text[None], position_ids=at[None], attention_mask=mask)[output][0])
    return torch.cat(results)


def new_cache(kind, model):
    size = {"max_cache_len": 64} if kind == "Static" else {}
    return getattr(transformers, f"{kind}Cache")(config=model.config, **size)


def step(model, cache, ids, positions, is_real=None):
    parameters = inspect.signature(transformers.LlamaModel.forward).parameters
    name = "cache" if "cache" in parameters else "past_key_values"
    return model(ids, position_ids=positions, attention_mask=is_real, **{name: cache}).logits


@pytest.mark.parametrize("first", [0, 1, 2, 100])
@pytest.mark.parametrize("mask", ["none", "ones", "left", "right"])
@pytest.mark.parametrize("use_cache", [False, True])
@by_patch_or_name
def test_documents_are_kept_apart(device, route, use_cache, mask, first):
    ours, eager = models("gemma2", route)
    last = 10 if mask in ("left", "right") else 16
    left = 6 * (mask == "left")
    rows = row(11, 13, last, first=first, left=left), row(24 + last, first=first, left=left)
    ids, positions, is_real = batch(*rows, row(2, 38, first=first))
    with torch.no_grad():
        for some in (slice(0, 1), slice(None)):
            inputs = ids[some], positions[some], is_real[some]
            given = None if mask == "none" else inputs[2].long()
            with Seen() as seen:
                logits = ours(inputs[0], given, inputs[1], use_cache=use_cache).logits
            assert relative_error(logits[inputs[2]], each_alone(eager, *inputs)) < 1e-4
            assert not seen.has_dense_mask


@every_model
@pytest.mark.parametrize("by", ["position_ids", "cu_seq_lens"])
@pytest.mark.parametrize("is_padded", [False, True])
def test_gradients(device, kind, by, is_padded):
    ours, eager = twins(kind)
    rows = (row(11, 2, 20), row(30, left=10)) if is_padded else (row(11, 2, 27), row(40))
    ids, positions, is_real = batch(*rows)
    inputs = {"position_ids": positions}
    if by == "cu_seq_lens":
        offsets = torch.tensor([0, 11, 13, 40, 80], dtype=torch.int32)
        inputs |= {"cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets}
    logits = ours(ids, attention_mask=is_real, **inputs).logits[is_real]
    expected, upstream = each_alone(eager, ids, positions, is_real), torch.randn_like(logits)
    assert relative_error(logits, expected) < 1e-4
    gradients = (
        torch.autograd.grad(value, model.get_input_embeddings().weight, upstream)[0]
        for value, model in ((logits, ours), (expected, eager))
    )
    assert relative_error(*gradients) < 1e-4


@by_patch_or_name
@pytest.mark.parametrize("is_padded", [False, True])
def test_cu_seq_lens_decide_without_positions(device, route, is_padded):
    ours, eager = models("llama", route)
    ids, offsets = tokens(1), torch.tensor([0, 11, 12, LENGTH], dtype=torch.int32)
    real = LENGTH - 5 * is_padded
    mask = torch.arange(LENGTH)[None] < real
    logits = ours(ids, mask, cu_seq_lens_q=offsets).logits[:, :real]
    expected = [eager(text).logits for text in ids[:, :real].tensor_split([11, 12], 1)]
    assert relative_error(logits, torch.cat(expected, 1)) < 1e-4


def test_cu_seq_lens_that_cannot_be_served_raise():
    model, ids, offsets = patch(build("llama")), tokens(1), torch.tensor([0, 11, 35])
    with pytest.raises(ValueError, match="the pads too"):
        model(ids, torch.arange(LENGTH)[None] < 35, cu_seq_lens_q=offsets)
    with pytest.raises(NotImplementedError, match="dense mask"):
        model(ids, torch.zeros(1, 1, LENGTH, LENGTH), cu_seq_lens_q=offsets)


def test_where_the_eager_model_looks_the_same_documents_are_found(device):
    ids = tokens(3)
    count = torch.arange(LENGTH)
    positions = torch.stack([count % 9, (count - 5).clamp(min=0), count + 7 * (count > 20)])
    assert_same_step(
        *twins("mistral"), input_ids=ids, labels=ids, position_ids=positions, use_cache=False
    )


@by_patch_or_name
@pytest.mark.parametrize("looks_past", ["cache", "mask"])
def test_positions_that_stay_or_jump_start_nothing(device, route, looks_past):
    ids, count = tokens(2), torch.arange(LENGTH)
    positions = torch.stack([(count - 5).clamp(min=0), count + 7 * (count > 20)])
    inputs = {"use_cache": True}
    if looks_past == "mask":
        inputs = {"use_cache": False, "attention_mask": torch.ones_like(ids)}
    ours, eager = models("llama", route)
    assert_same_step(ours, eager, input_ids=ids, labels=ids, position_ids=positions, **inputs)


@pytest.mark.parametrize("kind", ["llama", "mistral"])
@pytest.mark.parametrize("has_holes", [False, True])
def test_no_row_depends_on_another_even_at_its_pads(device, kind, has_holes):
    ids, positions, is_real = batch(row(11, 20), row(25), row(30, left=10), row(9, 31), row())
    is_real[3, 20:23] = not has_holes
    model = patch(build(kind))
    alone = [model(ids[i, None], is_real[i, None], positions[i, None]).logits for i in range(5)]
    assert relative_error(model(ids, is_real, positions).logits, torch.cat(alone)) < 1e-5


@by_patch_or_name
@pytest.mark.parametrize("cache", ["Dynamic", "Static"])
@pytest.mark.parametrize("first", [0, 100])
@pytest.mark.parametrize("is_padded", [False, True])
def test_cached_steps_equal_the_full_pass(device, route, cache, first, is_padded):
    ours, eager = models("gemma2", route)
    left = 4 * is_padded
    rows = row(5, 9, 12, 14, first=first), row(LENGTH - left, first=first, left=left)
    ids, positions, is_real = batch(*rows, row(15 - left, 25, first=first, left=left))
    past, logits = new_cache(cache, ours), []
    edges = [0, 10, 11, 14, 15, 16, 30, 31, LENGTH]
    with torch.no_grad():
        for start, end in pairwise(edges):
            mask = is_real[:, :end] if is_padded else None
            logits.append(step(ours, past, ids[:, start:end], positions[:, start:end], mask))
        expected = each_alone(eager, ids, positions, is_real)
    assert relative_error(torch.cat(logits, 1)[is_real], expected) < 1e-4


@by_patch_or_name
@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generate_continues_the_last_document(device, route, cache):
    ours, eager = models("gemma2", route)
    ids, positions, _ = batch(row(36, 4, first=1))
    options = {"max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
    options |= {"cache_implementation": cache, "disable_compile": True, "do_sample": False}
    packed = ours.generate(ids, position_ids=positions, **options)
    alone = eager.generate(ids[:, 36:], position_ids=positions[:, 36:], **options)
    assert relative_error(torch.stack(packed.logits), torch.stack(alone.logits)) < 1e-4


@pytest.mark.parametrize("change", ["copy", "crop", "reorder", "select", "repeat"])
def test_documents_follow_their_cache(device, change):
    ours, eager = twins("llama")
    ids, positions, is_real = batch(row(20, 20), row(33, 7), row(40))
    with torch.no_grad():
        output = ours(ids[:, :35], position_ids=positions[:, :35])
    cache, rows, start = copy.deepcopy(output[1]), torch.arange(3), 35
    if change == "crop":
        cache.crop(-5)
        start = 30
    elif change == "reorder":
        cache.reorder_cache(rows := torch.tensor([2, 0, 1]))
    elif change == "select":
        cache.batch_select_indices(rows := torch.tensor([2, 1]))
    elif change == "repeat":
        cache.batch_repeat_interleave(2)
        rows = rows.repeat_interleave(2)
    logits = step(ours, cache, ids[rows, start:], positions[rows, start:])
    expected = each_alone(eager, ids, positions, is_real).unflatten(0, (3, LENGTH))
    assert relative_error(logits, expected[rows, start:]) < 1e-4


def test_a_cache_of_another_model_is_one_document(device):
    ours, eager = twins("llama")
    ids, positions, _ = batch(row(40))
    logits = (
        step(model, eager(ids[:, :30])[1], ids[:, 30:], positions[:, :10])
        for model in (ours, eager)
    )
    assert relative_error(*logits) < 1e-4


def test_a_cache_is_freed_with_its_last_reference():
    model, (ids, positions, _) = patch(build("llama")), batch(row(20, 20), row(40))
    gc.disable()
    try:
        cache = weakref.ref(model(ids, position_ids=positions)[1])
        assert cache() is None
    finally:
        gc.enable()


@by_patch_or_name
def test_documents_under_a_dense_mask(device, route):
    ours, eager = models("llama4_text", route, **CHUNKED)
    ids, positions, is_real = batch(row(11, 24), row(13, 22, left=5))
    logits = ours(ids, is_real, positions).logits[is_real]
    assert relative_error(logits, each_alone(eager, ids, positions, is_real)) < 1e-4


@by_patch_or_name
def test_checkpointed_layers_find_the_same_documents(device, route):
    ours, eager = models("mistral", route)
    ours.gradient_checkpointing_enable()
    ids, positions, is_real = batch(row(11, 20, first=1), row(25))
    ours(ids, is_real, positions, use_cache=False).logits[is_real].square().sum().backward()
    each_alone(eager, ids, positions, is_real).square().sum().backward()
    assert relative_error(*(m.get_input_embeddings().weight.grad for m in (ours, eager))) < 1e-4


@pytest.mark.skipif(
    "position_ids" not in inspect.signature(masking_utils.create_bidirectional_mask).parameters,
    reason="this version's encoders never look for documents",
)
@by_patch_or_name
@pytest.mark.parametrize("is_padded", [False, True])
def test_an_encoder_keeps_documents_apart(device, route, is_padded):
    config = AutoConfig.for_model("bert", **SIZES)
    eager = AutoModel.from_config(config, attn_implementation="eager").eval()
    ids, positions, is_real = batch(row(11, 29), row(30 if is_padded else 40))
    mask = is_real if is_padded else None
    model = copy.deepcopy(eager)
    if route == "patch":
        patch(model)
    else:
        model.set_attn_implementation("softfuse")
    ours = model(ids, mask, position_ids=positions)[0][is_real]
    assert relative_error(ours, each_alone(eager, ids, positions, is_real, 0)) < 1e-4


@pytest.mark.slow
def test_a_static_cache_decodes_packed_documents_in_one_graph():
    torch.compiler.reset()
    ours, eager = twins("llama", num_hidden_layers=1)
    ids, positions, _ = batch(row(36, 4))
    compiling = transformers.CompileConfig(fullgraph=True, backend="eager", mode=None)
    compiling._compile_all_devices = True
    options = {"max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
    packed = ours.generate(
        ids, position_ids=positions, cache_implementation="static", compile_config=compiling,
        **options,
    )  # fmt: skip
    alone = eager.generate(ids[:, 36:], **options)
    assert relative_error(torch.stack(packed.logits), torch.stack(alone.logits)) < 1e-4


@pytest.mark.slow
@by_patch_or_name
def test_compiled(route):
    torch.compiler.reset()
    ours, eager = models("mistral", route, num_hidden_layers=1)
    compiled = torch.compile(ours, backend="eager")
    ids, positions, is_real = batch(row(11, 29, first=1), row(40))
    expected = each_alone(eager, ids, positions, is_real).unflatten(0, (2, LENGTH))
    logits = compiled(ids, position_ids=positions, use_cache=False).logits
    assert relative_error(logits, expected) < 1e-4
    output = compiled(ids[:, :13], position_ids=positions[:, :13])
    rest = step(compiled, output[1], ids[:, 13:], positions[:, 13:])
    assert relative_error(torch.cat([output.logits, rest], 1), expected) < 1e-4

    is_real[1, 30:] = False
    logits = compiled(ids, is_real, positions, use_cache=False).logits
    assert relative_error(logits[is_real], expected[is_real]) < 1e-4
