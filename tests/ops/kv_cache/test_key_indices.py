"""Top-k sparse attention."""

import math
from functools import partial

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import softfuse
from tests.helpers import inputs, masks
from tests.helpers.checks import assert_same_bits, capture
from tests.helpers.paging import FP8, attend, check_paged, paged, random_indices

SEQUENCES = [(1, 700), (4, 130), (0, 40), (30, 30), (1, 0), (9, 257)]
HEADS = (4, 2)


@pytest.mark.parametrize("dims", [(64, 64), (192, 128), (576, 512), (21, 13)], ids=str)
@pytest.mark.parametrize("cache_dtype", [None, FP8[0]], ids=str)
@pytest.mark.parametrize("width", [0, 1, 70, 300])
def test_against_float64(backend, dims, cache_dtype, width):
    tensors = paged(SEQUENCES, page=5, padding=2, heads=HEADS, dims=dims, cache_dtype=cache_dtype)
    check_paged(*tensors, key_indices=random_indices(SEQUENCES, width, 2), **backend)


def options():
    return inputs.features(4) | {
        "causal": False,
        "qq_bias": 3 * torch.randn(len(SEQUENCES), 20, 25),
        "key_spans": masks.packed_spans(masks.SPAN_KINDS[0], *zip(*SEQUENCES, strict=True), 2),
    }


@pytest.mark.parametrize("name", [*inputs.features(1), "qq_bias", "key_spans"])
def test_each_option_applies_to_the_keys_named(backend, name):
    tensors = paged(SEQUENCES, padding=2, heads=HEADS)
    indices = {"key_indices": random_indices(SEQUENCES, 150, 2), **backend}
    out, _ = check_paged(*tensors, **indices, **{name: options()[name]})
    assert (out - attend(*tensors, **indices)[0]).abs().max() > 0.05


@pytest.mark.parametrize("method", [{}, {"num_splits": 3}, {"batch_invariant": True}], ids=str)
def test_all_options_at_once(backend, method):
    given = options() | {"alibi_slopes": torch.rand(len(SEQUENCES), 4) / 8}
    indices = random_indices(SEQUENCES, 900, 2).int()
    check_paged(
        *paged(SEQUENCES, padding=2, heads=HEADS), key_indices=indices, **given, **method, **backend
    )


def test_a_key_counts_as_often_as_it_is_named(backend):
    q, k_cache, v_cache, table, *rest = paged([(2, 40)])
    v_cache.zero_()[table[0, 1], 3] = 1
    wrong = [-1, 40, 2**32 + 19, -(2**63), 2**63 - 1]
    indices = torch.tensor([[19, 5, 19, 19, *wrong], [-1, -1, -1, -1, *wrong]])
    out, lse = attend(q * 0, k_cache, v_cache, table, *rest, key_indices=indices, **backend)
    assert out[:, 0, 0].tolist() == [0.75, 0]
    assert lse[0].tolist() == [pytest.approx(math.log(4)), -math.inf]


def test_a_long_list_is_shared_out_in_longer_runs(backend):
    sequences = [(2, 3000)]
    check_paged(*paged(sequences), key_indices=random_indices(sequences, 20_001), **backend)


def test_keys_and_pages_that_are_not_named_are_not_read(backend):
    _, k_cache, v_cache, table, *_ = tensors = paged([(3, 200)])
    indices = {"key_indices": torch.arange(32, 96, 2).expand(3, -1), **backend}
    expected = attend(*tensors, **indices)
    k_cache[:, 1::2] = v_cache[:, 1::2] = torch.nan
    table[0, :2], table[0, 6:] = -1, 2**31 - 1
    assert_same_bits(attend(*tensors, **indices), expected)


@pytest.mark.parametrize("layout", inputs.LAYOUTS)
def test_the_caches_need_not_share_a_layout(backend, layout):
    q, k_cache, *rest = tensors = paged(SEQUENCES, heads=HEADS)
    indices = random_indices(SEQUENCES, 70)
    strided = indices.int().T.contiguous().T
    assert_same_bits(
        attend(q, inputs.relaid(k_cache, layout), *rest, key_indices=strided, **backend),
        attend(*tensors, key_indices=indices, **backend),
    )


def test_a_query_alone_gives_the_same_bits(backend):
    q, k_cache, v_cache, table, _, lengths = tensors = paged([(1, 5000), (50, 900)], heads=HEADS)
    indices = random_indices([(1, 5000), (50, 900)], 2000)
    call = partial(attend, batch_invariant=True, **backend)
    alone = q[:1], k_cache, v_cache, table[:1], inputs.offsets([1]), lengths[:1]
    assert_same_bits(
        call(*alone, key_indices=indices[:1])[0], call(*tensors, key_indices=indices)[0][:1]
    )


def test_workspace_and_flops_do_not_grow_with_the_context(device):
    def cost(keys):
        tensors, indices = paged([(8, keys)], dims=(8, 8)), torch.zeros(8, 64, dtype=torch.int32)
        with FlopCounterMode(display=False) as counter:
            softfuse.paged_attention(*tensors, key_indices=indices)
        choice = softfuse.explain(softfuse.paged_attention, *tensors, key_indices=indices)
        return choice.workspace_bytes, counter.get_total_flops()

    assert cost(100) == cost(100_000)
    assert cost(100)[1] == 2 * 8 * 64 * (8 + 8)


@pytest.mark.parametrize(
    ("words", "indices"),
    [("is float32", (3, 4.0)), (r"has shape \[2, 4\]", (2, 4)), (r"has shape \[3\]", (3,))],
)
def test_wrong_indices_are_named(words, indices):
    tensor = torch.full([*map(int, indices)], indices[-1])
    with pytest.raises(ValueError, match=f"key_indices {words}"):
        softfuse.paged_attention(*paged([(3, 9)]), key_indices=tensor)


def spoiled(fault):
    sequences = [(2, 40), (3, 40), (2, 40)]
    tensors, indices = paged(sequences), torch.arange(0, 40, 3).expand(7, -1)
    expected = softfuse.paged_attention(*tensors, key_indices=indices)
    if fault == "page":
        tensors[3][1, 0] = 99
    else:
        tensors[5][1] = -1
    return partial(softfuse.paged_attention, *tensors, key_indices=indices), expected


@pytest.mark.parametrize(("fault", "words"), [("page", r"key_indices\[2\]"), ("length", "-1 keys")])
def test_a_bad_index_raises_on_the_cpu(fault, words):
    with pytest.raises(ValueError, match=words):
        spoiled(fault)[0]()


@pytest.mark.parametrize("fault", ["page", "length"])
def test_a_bad_index_spoils_only_its_sequence(gpu, fault):
    call, expected = spoiled(fault)
    expected[2:5] = torch.nan
    assert_same_bits(call(), expected)


def test_a_graph_follows_its_indices(gpu):
    tensors, indices = paged(SEQUENCES, heads=HEADS), random_indices(SEQUENCES, 200)
    call = partial(softfuse.paged_attention, *tensors, key_indices=indices)
    graph, out = capture(call)
    indices.copy_(random_indices(SEQUENCES, 200))
    graph.replay()
    assert_same_bits(out, call())


@pytest.mark.slow
def test_one_compiled_graph_serves_every_width(device):
    torch.compiler.reset()
    compiled = torch.compile(
        softfuse.paged_attention, fullgraph=True, dynamic=True, backend="aot_eager"
    )
    tensors = paged(SEQUENCES, heads=HEADS)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for width in (20, 150):
            given = {"key_indices": random_indices(SEQUENCES, width), "max_sms": 50}
            assert_same_bits(
                compiled(*tensors, **given), softfuse.paged_attention(*tensors, **given)
            )
