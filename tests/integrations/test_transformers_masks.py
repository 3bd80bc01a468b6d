import copy
import pickle

import pytest
import torch
from transformers import BridgeTowerTextConfig, masking_utils
from transformers.models.bridgetower.modeling_bridgetower import BridgeTowerSelfAttention

from softfuse.integrations.transformers import patch
from softfuse.integrations.transformers._attention import attend
from softfuse.integrations.transformers._calls import running
from softfuse.integrations.transformers._inputs import Inputs
from softfuse.integrations.transformers._masks import describe_mask
from tests.helpers.losses import relative_error
from tests.helpers.models import LENGTH, Seen, assert_same_step, build, tokens, twins


def mask_functions():
    """Each with its window, or else with the option of attention that gives its mask."""
    count = torch.arange(LENGTH).expand(2, -1)
    groups, places, turns, doubled = count // 9, count % 9, count % 2, 2 * count

    prefixes, images = torch.tensor([3, 11]), groups.where(places < 5, -1)

    def with_images(ids):
        return masking_utils.or_masks(
            masking_utils.causal_mask_function, masking_utils.blockwise_overlay(ids)
        )

    def packed(table, positions):
        return lambda b, h, q, k: (
            (table[b, q] == table[b, k]) & (positions[b, k] > positions[b, q] - 4) & (k <= q)
        )

    return {
        "causal": (masking_utils.causal_mask_function, (-1, 0)),
        "full": (masking_utils.bidirectional_mask_function, (-1, -1)),
        "sliding": (masking_utils.sliding_window_causal_mask_function(7), (6, 0)),
        "two_sided": (masking_utils.sliding_window_bidirectional_mask_function(7), (7, 7)),
        "rewritten": (lambda b, h, q, k: torch.logical_and(q - k < 5, 2 + q >= k), (4, 2)),
        "magnitude": (lambda b, h, q, k: torch.abs(k - q + 1) < 4, (4, 2)),
        "diagonal": (lambda b, h, q, k: q == k, (0, 0)),
        "packed": (packed(groups, places), "key_spans"),
        "interleaved": (packed(turns, count), "mask"),
        "stretched": (packed(groups, doubled), "key_spans"),
        "one_hole": (lambda b, h, q, k: (k <= q) & ~((q == 31) & (k == 17)), "mask"),
        "one_more": (lambda b, h, q, k: (k <= q) | ((q == 3) & (k == 33)), "key_spans"),
        "by_row": (lambda b, h, q, k: (k <= q) & ((b == 0) | (k > 2) | (k == q)), "key_spans"),
        "late_keys": (lambda b, h, q, k: (k <= q + 3) & (k >= 3), "key_spans"),
        "two_tables": (lambda b, h, q, k: groups[b, q] >= turns[b, k], "mask"),
        "dilated": (lambda b, h, q, k: (q - k) % 3 == 0, "mask"),
        "prefix": (lambda b, h, q, k: (k <= q) | (k < prefixes[b]), "key_spans"),
        "chunked": (masking_utils.chunked_causal_mask_function(7, prefixes), "key_spans"),
        "images": (with_images(images), "key_spans"),
        "torn_image": (with_images(images.clamp(max=0)), "mask"),
        "ahead": (lambda b, h, q, k: (k > q) | (q == LENGTH - 1), "key_spans"),
    }


@pytest.mark.parametrize("name", mask_functions())
def test_a_mask_is_recognised_by_what_it_computes(device, name):
    function, form = mask_functions()[name]
    request = {"batch_size": 2, "q_length": LENGTH, "kv_length": LENGTH, "device": device}
    q, k, v = torch.randn(3, 2, 2, LENGTH, 16)
    with Seen() as seen:
        mask = describe_mask(mask_function=function, **request)
        out, _ = attend(torch.nn.Module(), q, k, v, mask)
    dense = masking_utils.eager_mask(mask_function=function, **request)
    assert relative_error(out.transpose(1, 2), (q @ k.mT / 4 + dense).softmax(-1) @ v) < 1e-5
    options = mask.options(LENGTH, q.device)
    assert [*options][1:] == [form] if isinstance(form, str) else options == {"window": form}
    assert seen.has_dense_mask == (form == "mask")


@pytest.mark.parametrize("name", ["causal", "full", "two_sided", "prefix", "dilated"])
@pytest.mark.parametrize("has_holes", [False, True])
@pytest.mark.parametrize("past", [0, 25])
def test_padding_and_cached_keys(device, name, has_holes, past):
    is_real = torch.ones(2, LENGTH, dtype=torch.bool)
    is_real[0, :3] = is_real[1, -2:] = False
    is_real[1, 7] = not has_holes
    request = {"batch_size": 2, "q_length": 10, "kv_length": LENGTH, "q_offset": past}
    request |= {
        "device": device,
        "mask_function": mask_functions()[name][0],
        "attention_mask": is_real,
    }
    q, (k, v) = torch.randn(2, 2, 10, 16), torch.randn(2, 2, 2, LENGTH, 16)
    mask = describe_mask(**request)
    out, _ = attend(torch.nn.Module(), q, k, v, mask)
    is_kept = masking_utils.eager_mask(**request) == 0
    expected = (q @ k.mT / 4).where(is_kept, -torch.inf).softmax(-1).nan_to_num() @ v
    assert relative_error(out.transpose(1, 2), expected) < 1e-5
    assert (mask.blocks is not None) == (has_holes or name == "dilated")


def test_a_model_that_allowed_no_skip_may_compute_with_its_mask():
    request = {"batch_size": 2, "q_length": LENGTH, "kv_length": LENGTH, "device": "cpu"}
    request |= {"mask_function": mask_functions()["images"][0], "allow_is_causal_skip": False}
    mask, expected = describe_mask(**request), masking_utils.eager_mask(**request)
    assert mask.shape == expected.shape
    assert torch.equal(torch.zeros(1) + mask, expected)
    assert torch.equal(mask[:, :, :5], expected[:, :, :5])


def padded_request(name, has_holes, past, device):
    """Of 10 queries. Unless they follow 30 tokens, the last keys are a static cache's free room."""
    is_real = torch.ones(2, LENGTH, dtype=torch.bool)
    is_real[0, :3] = False
    is_real[1, 7] = not has_holes
    request = {"batch_size": 2, "q_length": 10, "kv_length": LENGTH, "q_offset": past}
    function = mask_functions()[name][0]
    return request | {"device": device, "mask_function": function, "attention_mask": is_real}


@pytest.mark.parametrize("name", ["causal", "sliding", "two_sided", "prefix", "dilated"])
@pytest.mark.parametrize("has_holes", [False, True])
@pytest.mark.parametrize("past", [5, 30])
def test_a_patched_model_may_slice_its_mask_and_compute_with_it(
    device, monkeypatch, name, has_holes, past
):
    monkeypatch.setattr(running, "inputs", Inputs(None, None, None), raising=False)
    request = padded_request(name, has_holes, past, device)
    mask, expected = describe_mask(**request), masking_utils.eager_mask(**request)
    assert torch.equal(mask + 0, expected)
    assert torch.equal(mask == 0, expected == 0)
    assert torch.equal(1 - mask, 1 - expected)

    last, expected = mask[:, :, -4:, :][:, :, 1:], expected[:, :, -3:]
    assert isinstance(last, torch.Tensor) == (name == "dilated")
    assert torch.equal(last + 0, expected)
    q, (k, v) = torch.randn(2, 2, 3, 16), torch.randn(2, 2, 2, LENGTH, 16)
    out, _ = attend(torch.nn.Module(), q, k, v, last)
    assert relative_error(out.transpose(1, 2), (q @ k.mT / 4 + expected).softmax(-1) @ v) < 1e-5


@pytest.mark.parametrize("form", ["described", "float", "bool"])
def test_indices_select_among_the_keys_that_the_mask_keeps(device, form):
    request = padded_request("causal", False, 30, device)
    dense = masking_utils.eager_mask(**request)
    mask = {"described": describe_mask(**request), "float": dense, "bool": dense == 0}[form]
    indices = torch.randint(-1, LENGTH, (2, 10, 12), dtype=torch.int32)
    q, (k, v) = torch.randn(2, 2, 10, 16), torch.randn(2, 2, 2, LENGTH, 16)
    out, _ = attend(torch.nn.Module(), q, k, v, mask, indices=indices)
    is_named = (indices[..., None] == torch.arange(LENGTH)).any(2)[:, None]
    expected = (q @ k.mT / 4 + dense).where(is_named, -torch.inf).softmax(-1) @ v
    assert relative_error(out.transpose(1, 2), expected) < 1e-5
    with pytest.raises(NotImplementedError, match="indices takes no packed documents"):
        attend(
            torch.nn.Module(), q, k, v, mask, indices=indices, cu_seq_lens_q=torch.arange(3) * 10
        )


def reusing_keys():
    kinds = ["sliding_attention", "full_attention"] * 2
    sizes = {"sliding_window": 7, "global_head_dim": 16, "vocab_size_per_layer_input": 311}
    return twins(
        "gemma4_text", num_hidden_layers=4, layer_types=kinds, num_kv_shared_layers=2, **sizes
    )


@pytest.mark.parametrize("marks", ["position_ids", "cu_seq_lens"])
def test_layers_that_run_for_the_last_queries_keep_documents_apart(marks):
    (ours, eager), ids = reusing_keys(), tokens(1)
    inputs = {"position_ids": torch.cat([torch.arange(31), torch.arange(9)])[None]}
    if marks == "cu_seq_lens":
        offsets = torch.tensor([0, 31, LENGTH], dtype=torch.int32)
        inputs |= {"cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets}
    with Seen() as seen:
        logits = ours(ids, logits_to_keep=12, **inputs).logits
    alone = torch.cat([eager(part).logits for part in ids.split(31, 1)], 1)
    assert relative_error(logits, alone[:, -12:]) < 1e-4
    assert not seen.has_dense_mask


def test_a_sliced_mask_stays_in_one_graph():
    (ours, eager), ids = reusing_keys(), tokens(1)
    compiled = torch.compile(ours, fullgraph=True, backend="eager")
    logits = (model(ids, logits_to_keep=3, use_cache=False).logits for model in (compiled, eager))
    assert relative_error(*logits) < 1e-4


def test_a_model_may_compare_a_mask_that_holds_documents():
    eager, ids = build("llama"), tokens(1)
    ours = patch(copy.deepcopy(eager))

    def as_booleans(_, args, kwargs):
        return args, kwargs | {"attention_mask": kwargs["attention_mask"] > -1}

    for layer in ours.model.layers:
        layer.register_forward_pre_hook(as_booleans, with_kwargs=True)
    logits = ours(ids, position_ids=torch.arange(LENGTH)[None] % 25).logits
    alone = torch.cat([eager(part).logits for part in ids.split(25, 1)], 1)
    assert relative_error(logits, alone) < 1e-4


@pytest.mark.parametrize("kind", ["doge", "bert"])
def test_a_copy_generates_with_masks_that_are_made_for_a_static_cache(kind):
    """Doge makes them in a static method, and BERT as an encoder asks for their shape."""
    (ours, eager), ids = (model.eval() for model in twins(kind)), tokens()
    options = {"max_new_tokens": 2, "cache_implementation": "static", "output_logits": True}
    logits = (
        torch.stack(model.generate(ids, **options, return_dict_in_generate=True).logits)
        for model in (pickle.loads(pickle.dumps(ours)), eager)
    )
    assert relative_error(*logits) < 1e-4


def test_own_attention_code_gets_no_mask_without_patch():
    with pytest.raises(NotImplementedError, match="computes with its attention mask"):
        build("xglm", "softfuse", ffn_dim=96)(tokens())


def test_a_mask_for_other_tokens_raises():
    mask = describe_mask(
        mask_function=masking_utils.causal_mask_function,
        batch_size=1, q_length=4, kv_length=4, device="cpu",
    )  # fmt: skip
    with pytest.raises(NotImplementedError, match="other tokens than its mask"):
        attend(torch.nn.Module(), *torch.zeros(3, 1, 2, 5, 8), mask)
    with pytest.raises(NotImplementedError, match="computes with its attention mask"):
        mask.to(torch.float32)
    assert mask.to("cpu", non_blocking=True) is mask


def test_a_mask_of_the_callers_stays_dense(device):
    ids = tokens()
    mask = torch.rand(3, 1, LENGTH, LENGTH).log().tril() - 1e9 * torch.ones(LENGTH, LENGTH).triu(1)
    assert_same_step(*twins("llama"), input_ids=ids, labels=ids, attention_mask=mask)


def test_chunked_attention(device):
    ids = tokens()
    chunked = {"attention_chunk_size": 8, "num_local_experts": 2, "intermediate_size_mlp": 96}
    ours, eager = twins("llama4_text", **chunked)
    assert_same_step(ours, eager, input_ids=ids, labels=ids)
    with Seen() as seen:
        ours(ids, ids > 30)
    assert not seen.has_dense_mask


def test_a_large_finite_bias_hides_nothing(device):
    ids, mask = tokens(), torch.full((3, 1, LENGTH, LENGTH), -torch.inf).triu(1) - 1e4
    logits = (model(ids, mask).logits for model in twins("llama"))
    # Both round each score to a multiple of 2^-10.
    assert relative_error(*logits) < 1e-2


def test_a_row_that_a_float_mask_hides_whole_is_as_in_the_eager_model(device):
    ids = tokens()
    is_seen = (torch.arange(LENGTH) >= 9) & torch.ones(3, 1, LENGTH, LENGTH).tril().bool()
    mask = ~is_seen * torch.finfo().min
    assert_same_step(*twins("llama"), input_ids=ids, labels=ids, attention_mask=mask)


def test_reading_the_inputs_waits_for_the_device_once_a_pass_at_most():
    ids, counts = tokens(), []
    for layers in (1, 3):
        model, _ = twins("llama", num_hidden_layers=layers)
        with Seen() as seen:
            model(ids, position_ids=torch.arange(LENGTH)[None], labels=ids)
        counts.append(seen.operators["aten::_local_scalar_dense"] + seen.operators["aten::nonzero"])
    assert counts == [1, 1]


@pytest.mark.parametrize("is_compiled", [False, True])
def test_a_layer_without_a_mask_is_causal_only_if_its_model_ever_reads_that_mark(is_compiled):
    q, k, v = torch.randn(3, 1, 4, 9, 16)
    config = BridgeTowerTextConfig(hidden_size=64, num_attention_heads=4)
    mismarked, decoder = (
        BridgeTowerSelfAttention(config, True),
        build("llama").model.layers[0].self_attn,
    )
    torch.compiler.reset()
    run = torch.compile(attend, backend="eager", fullgraph=True) if is_compiled else attend
    for layer, is_causal in (mismarked, False), (decoder, True):
        expected = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=is_causal)
        torch.testing.assert_close(run(layer, q, k, v, None)[0].transpose(1, 2), expected)
