"""`precision="fp8"` over an FP8 cache: Hopper's kernel against the model of its rounding."""

from functools import partial

import pytest
import torch

import softfuse
from softfuse import reference
from tests.helpers import inputs, variants
from tests.helpers.checks import assert_same_bits, capture, poisoned_allocations, require_backend
from tests.helpers.losses import relative_error
from tests.helpers.paging import FP8, MIXED, paged, random_indices, tree_mask, with_token_scales

DIMS = [
    tuple(shape[:2]) for of, shape, _ in variants.rows("sm90", "attention_8bit") if of != "kTensor"
]
MLA = DIMS[-1]
each_dims = pytest.mark.parametrize("dims", DIMS, ids=str)
attend = partial(softfuse.paged_attention, precision="fp8", backend="sm90")


@pytest.fixture
def hopper(gpu):
    require_backend("sm90")


def narrow(sequences, dims=(128, 128), heads=(8, 2), **options):
    """Past 256 columns, the values are the keys' first."""
    q, k, v, *rest = paged(sequences, dims=dims, heads=heads, cache_dtype=FP8[0], **options)
    return [q.to(FP8[0]), k, k[..., : dims[1]] if dims[0] > 256 else v, *rest]


def explain(*tensors, **options):
    return softfuse.explain(softfuse.paged_attention, *tensors, **attend.keywords, **options)


def check(*tensors, **options):
    assert explain(*tensors, **options).kernel.startswith("paged_8bit")
    with poisoned_allocations():
        out, lse = attend(*tensors, **options, return_lse=True)
    options.pop("out", None)
    expected, expected_lse = reference.paged_attention(
        *tensors, **options, return_lse=True, rounds_to_8_bits=True
    )
    assert relative_error(out, expected) <= 0.015
    assert not out[expected.abs().amax(-1) == 0].any()
    torch.testing.assert_close(lse.double(), expected_lse, rtol=0.01, atol=0.01)


def test_the_model_rounds_listed_keys_wherever_they_lie():
    """Three keys that are far apart share a block, as they would if they were neighbours."""
    q, k, v, table, offsets, lengths = narrow([(1, 700)], page=1)
    named = torch.tensor([[650, 3, 300]])
    modelled = partial(reference.paged_attention, q, k, v, rounds_to_8_bits=True)
    together = modelled(table[:, named[0]], offsets, torch.tensor([3]))
    apart = modelled(table, offsets, lengths, key_indices=torch.tensor([[650, -1, 3, 999, 300]]))
    torch.testing.assert_close(apart, together)


@each_dims
@pytest.mark.parametrize("page", [1, 16, 24, 256])
def test_page_sizes(hopper, dims, page):
    check(*narrow(MIXED, dims, page=page, padding=2))


@pytest.mark.parametrize("dims", [(80, 80), (21, 13), (136, 200), (320, 256), (301, 77)], ids=str)
def test_head_dims_that_are_padded(hopper, dims):
    check(*narrow(MIXED, dims))


@pytest.mark.parametrize("dims", [DIMS[1], MLA], ids=str)
@pytest.mark.parametrize("heads", [(1, 1), (14, 2), (128, 1)], ids=str)
def test_groups(hopper, dims, heads):
    check(*narrow([(1, 700), (2, 130), (9, 9), (1, 0), (30, 333)], dims, heads))


@each_dims
@pytest.mark.parametrize("name", [*inputs.features(1), "all"])
def test_score_options(hopper, dims, name):
    features = inputs.features(8) | {"causal": False}
    check(*narrow(MIXED, dims), **(features if name == "all" else {name: features[name]}))


@each_dims
def test_spans_and_a_tree(hopper, dims):
    tensors = narrow([(5, 400), (150, 600)], dims)
    check(*tensors, key_spans=torch.tensor([[3, 9], [100, 390]]).expand(155, 2, 2))
    check(*tensors, qq_bias=tree_mask([-1, 0, 0, 1, 2]))


@pytest.mark.parametrize("dims", [DIMS[1], MLA], ids=str)
def test_key_indices(hopper, dims):
    """Its blocks count along each query's list, so the model does not apply."""
    sequences = [(3, 500), (1, 90)]
    tensors, options = narrow(sequences, dims), {"key_indices": random_indices(sequences, 200)}
    assert explain(*tensors, **options).kernel.startswith("paged_8bit")
    exact = reference.paged_attention(*tensors, **options)
    assert relative_error(attend(*tensors, **options), exact) <= 0.03


@pytest.mark.parametrize("dims", [DIMS[1], MLA], ids=str)
@pytest.mark.parametrize(
    "options",
    [{"num_splits": 1}, {"num_splits": 5}, {"batch_invariant": True}, {"max_sms": 3}],
    ids=str,
)
def test_more_tiles_than_sms_and_a_sequence_that_is_flushed(hopper, dims, options):
    sequences = [(1, 40_000), *((1 + i % 5 * (i % 50), 200 + 3 * i) for i in range(150))]
    check(*narrow(sequences, dims, (2, 1)), **options)


@pytest.mark.parametrize("dims", [DIMS[1], MLA], ids=str)
def test_scales_of_either_sign_and_each_type_of_result(hopper, dims):
    tensors = narrow(MIXED, dims, (4, 2))
    scales = {"q_scale": [0.5, -1, 0, 1.5], "k_scale": [-0.7, 1.1], "v_scale": [3.0, -0.01]}
    scales = {name: torch.tensor(values) for name, values in scales.items()}
    out = torch.empty(len(tensors[0]), 4, dims[1], dtype=torch.float16)
    check(*tensors, **scales, out=out)
    stored = attend(*tensors, **scales, out=torch.empty_like(out, dtype=FP8[0]), out_scale=0.05)
    assert relative_error(stored.float() * 0.05, out.double()) <= 0.03


@pytest.mark.parametrize("dims", [DIMS[1], MLA], ids=str)
def test_a_needle_and_values_of_one_sign_among_128k_keys(hopper, dims):
    q, k, v, table, *rest = narrow([(2, 131072)], dims, (2, 1), page=64)
    v.view(torch.uint8).bitwise_and_(0x7F)
    q[..., -1], k[..., -1] = 16, 0
    # All the other keys together weigh about as much.
    k[table[0, 1000], 7, 0, -1] = 0.75 * dims[0] ** 0.5
    tensors = q, k, v, table, *rest
    assert relative_error(attend(*tensors), reference.paged_attention(*tensors)) <= 0.045


@each_dims
def test_a_bad_page_spoils_only_its_sequence(hopper, dims):
    tensors = narrow([(1, 300), (2, 300), (100, 300)], dims)
    expected = attend(*tensors)
    tensors[3][1, 4] = 1 << 20
    expected[1:3] = torch.nan
    assert_same_bits(attend(*tensors), expected)


@each_dims
@pytest.mark.parametrize("how", ["window", "spans"])
def test_dead_keys_may_hold_anything(hopper, dims, how):
    tensors = narrow([(3, 700)], dims)
    spans = torch.tensor([397, 700]).expand(3, 1, 2)
    options = {"window": (300, 0)} if how == "window" else {"key_spans": spans}
    expected, dead = attend(*tensors, **options), torch.arange(397)
    for cache in tensors[1:3]:
        cache.view(torch.uint8)[tensors[3][0, dead // 16], dead % 16] = 0x7F
    assert_same_bits(attend(*tensors, **options), expected)


@pytest.mark.parametrize("layout", inputs.LAYOUTS)
def test_any_layout_gives_the_same_bits(hopper, layout):
    tensors = narrow(MIXED, (80, 80))
    relaid = [inputs.relaid(tensor, layout) for tensor in tensors[:3]]
    assert_same_bits(attend(*relaid, *tensors[3:]), attend(*tensors))


@pytest.mark.parametrize("dims", [DIMS[1], MLA], ids=str)
def test_batch_invariance(hopper, dims):
    q, k, v, table, offsets, lengths = tensors = narrow([(1, 5000), *MIXED], dims)
    alone = attend(q[:1], k, v, table[:1], offsets[:2], lengths[:1], batch_invariant=True)
    assert_same_bits(alone, attend(*tensors, batch_invariant=True)[:1])


def test_a_graph_follows_lengths(hopper):
    tensors = narrow([(1, 3000), (40, 300)])
    call = partial(attend, *tensors)
    graph, out = capture(call)
    tensors[5][0] = 131
    graph.replay()
    assert_same_bits(out, call())


@pytest.mark.skipif(not softfuse.built_with_cuda(), reason="needs the GPU kernels")
def test_explain_says_why_nothing_is_rounded():
    wide = paged(MIXED, dims=(128, 128), cache_dtype=FP8[0])
    (q, *rest), scales = with_token_scales(paged(MIXED, dims=(128, 128)))

    def reason(tensors, **options):
        options = {name: scale.to("meta") for name, scale in options.items()}
        return explain(*(tensor.to("meta") for tensor in tensors), **options).reason

    assert "only under an FP8 q" in reason(wide)
    assert "only under an FP8 q" in reason(paged(MIXED))
    # The move to the meta device parts the values from the keys.
    assert "but for MLA's pages" in reason(narrow(MIXED, (512, 256)))
    assert "no scales for each token" in reason([q.to(FP8[0]), *rest], **scales)
    assert "P is rounded to FP8" in reason(narrow(MIXED))
