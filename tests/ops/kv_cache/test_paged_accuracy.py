"""Paged attention against float64, over batches, caches and options."""

from itertools import combinations

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import softfuse
from tests.helpers import inputs, masks
from tests.helpers.checks import assert_same_bits, automatic_backend
from tests.helpers.paging import FP8, FP8_CACHES, MIXED, attend, check_paged, paged, tree_mask

each_kernel_shape = pytest.mark.parametrize("dims", inputs.PAGED_HEADS, ids=str)
each_half = pytest.mark.parametrize("dtype", inputs.HALVES, ids=str)
each_cache = pytest.mark.parametrize("cache_dtype", [None, FP8[0]], ids=str)


@pytest.mark.tiny
@each_half
@each_kernel_shape
@each_cache
@pytest.mark.parametrize("scores", ["plain", "modified", "general"])
def test_every_kernel(device, dtype, dims, cache_dtype, scores):
    shape = {"heads": (4, 2), "dims": dims, "dtype": dtype, "cache_dtype": cache_dtype}
    tensors = paged([(1, 600), (110, 140), (3, 20)], **shape)
    options = {
        "plain": {},
        "modified": {"softcap": 3.0},
        "general": {"qq_bias": torch.randn(90, 99)},
    }
    check_paged(*tensors, **options[scores])
    if automatic_backend(device) == "sm90":
        kernel = softfuse.explain(softfuse.paged_attention, *tensors, **options[scores]).kernel
        source = "paged_fp8" if cache_dtype else "paged"
        assert kernel == f"{source}_{str(dtype)[6:]}_d{dims[0]}v{dims[1]}_{scores}"


@each_cache
@pytest.mark.parametrize("page", [1, 5, 8, 16, 24, 32, 48, 64, 256, 1072])
def test_page_sizes(device, page, cache_dtype):
    check_paged(
        *paged([*MIXED, (2, 2200)], page=page, padding=3, heads=(4, 1), cache_dtype=cache_dtype)
    )


@pytest.mark.parametrize("dim", [64, 80, 128, 256])
@pytest.mark.parametrize("page", [1, 8, 40])
def test_small_pages_under_a_window_with_any_table(device, page, dim):
    *tensors, table, offsets, lengths = paged([(150, 1300), (1, 77)], page=page, dims=(dim, dim))
    tables = table.int(), table.long(), torch.stack([table, table], -1).int()[..., 0]
    for own in tables:
        check_paged(*tensors, own, offsets, lengths, window=(1000, 0))


@pytest.mark.parametrize("group", [*range(1, 18), 48, 71])
def test_query_heads_per_kv_head(device, group):
    tensors = paged([(1, 17), (1, 600), (3, 140), (9, 9), (40, 50)], heads=(2 * group, 2))
    check_paged(*tensors, **inputs.features(2 * group) | {"window": None})


@pytest.mark.parametrize("heads", [(14, 2), (71, 1)], ids=str)
@pytest.mark.parametrize("sequences", [[(20, 2000)], [(8, 700), (33, 40), (1, 9), (50, 1500)]])
@pytest.mark.parametrize("option", ["none", "splits", "spans"])
def test_drafts_that_take_several_tiles_of_their_whole_group(backend, heads, sequences, option):
    spans = masks.packed_spans("first_tokens", *zip(*sequences, strict=True), padding=19)
    options = {"none": {}, "splits": {"num_splits": 3}, "spans": {"key_spans": spans}}[option]
    check_paged(*paged(sequences, padding=19, heads=heads), **options, **backend)


@each_cache
@pytest.mark.parametrize(
    "dims",
    [(1, 1), (7, 9), (40, 24), (80, 80), (96, 96), (160, 128), (64, 200), (512, 512), (300, 260)],
    ids=str,
)
def test_head_dims(device, dims, cache_dtype):
    check_paged(*paged(MIXED, heads=(4, 2), dims=dims, cache_dtype=cache_dtype))


@each_half
@pytest.mark.parametrize("kind", inputs.VALUE_KINDS)
@pytest.mark.parametrize("num_splits", [1, 3, 40])
def test_hard_values(device, dtype, kind, num_splits):
    check_paged(*paged([(4, 2500)], heads=(4, 1), dtype=dtype, kind=kind), num_splits=num_splits)


@pytest.mark.parametrize("pair", [*combinations([*inputs.features(1), "qq_bias"], 2)], ids="+".join)
@pytest.mark.parametrize(
    ("num_splits", "cache_dtype"), [(1, None), (3, None), (2, FP8[0])], ids=str
)
def test_each_pair_of_options_changes_the_answer(device, pair, num_splits, cache_dtype):
    tensors = paged([(1, 300), (5, 300), (90, 400)], heads=(4, 2), cache_dtype=cache_dtype)
    choices = inputs.features(4) | {"qq_bias": 3 * torch.randn(80, 70)}
    base = {"causal": False, "num_splits": num_splits}
    both, _ = check_paged(*tensors, **base | {name: choices[name] for name in pair})
    for name in pair:
        alone = softfuse.paged_attention(*tensors, **base | {name: choices[name]})
        assert (alone - both).abs().max() > 0.02


def test_a_tree_of_drafts_sees_only_its_own_branch(device):
    q, k_cache, v_cache, *rest = paged([(5, 13)], heads=(2, 1))
    v_cache[1] = torch.tensor([0] * 8 + [9, 20, 40, 11, 31] + [0] * 3)[:, None, None]
    out, _ = attend(q * 0, k_cache, v_cache, *rest, qq_bias=tree_mask([-1, 0, 0, 1, 2]))
    expected = torch.tensor([9 / 9, 29 / 10, 49 / 10, 40 / 11, 80 / 11])
    assert_same_bits(out[:, 0, 0], expected.bfloat16())


@each_half
@pytest.mark.parametrize("cache_dtype", FP8_CACHES, ids=str)
def test_every_finite_fp8_value_is_read_exactly(device, dtype, cache_dtype):
    q, k_cache, v_cache, *rest = paged(
        [(1, 1)], dims=(64, 256), dtype=dtype, cache_dtype=cache_dtype
    )
    codes = torch.arange(256).to(torch.uint8)
    codes[~codes.view(cache_dtype).float().isfinite()] = 0
    v_cache.view(torch.uint8)[1, 0, 0] = codes
    assert_same_bits(
        attend(q, k_cache, v_cache, *rest)[0].flatten(), codes.view(cache_dtype).to(dtype)
    )


def test_the_nan_of_an_fnuz_cache_is_no_zero(device):
    q, k_cache, v_cache, *rest = paged([(1, 1)], cache_dtype=torch.float8_e4m3fnuz)
    v_cache.view(torch.uint8)[1, 0, 0, 3] = 0x80
    out = softfuse.paged_attention(q, k_cache, v_cache, *rest)
    assert out[0, 0].isnan().nonzero().tolist() == [[3]]


@pytest.mark.parametrize("cache_dtype", FP8_CACHES, ids=str)
@pytest.mark.parametrize(
    "options", [{}, {"softcap": 2.0}, {"softcap": 1e20}, {"num_splits": 3}], ids=str
)
@pytest.mark.parametrize(
    "scales", [(0.25, 0.5), ([0.3], [3.0]), ([0.5, 0.0, -2.0], [2.0, 0.1, -1.0])], ids=str
)
def test_cache_scales(device, cache_dtype, options, scales):
    k_scale, v_scale = (torch.tensor(s) if isinstance(s, list) else s for s in scales)
    tensors = paged(MIXED, heads=(6, 3), cache_dtype=cache_dtype)
    check_paged(*tensors, k_scale=k_scale, v_scale=v_scale, **options)


@each_kernel_shape
@pytest.mark.parametrize("options", [{}, {"softcap": 9.0}], ids=str)
def test_an_fp8_cache_takes_queries_beyond_float16(device, dims, options):
    q, *rest = paged([(1, 600), (20, 300)], heads=(4, 1), dims=dims, cache_dtype=FP8[0])
    for power in (-40, 40):
        check_paged(q * 2.0**power, *rest, k_scale=2.0**-power, **options)
    check_paged(q * torch.tensor([0, 2**-30, 1, 4]).to(q.dtype)[:, None], *rest, **options)


@pytest.mark.tiny
@pytest.mark.parametrize("out_dtype", FP8, ids=str)
@pytest.mark.parametrize("dim_v", [128, 13])
def test_fp8_output(device, out_dtype, dim_v):
    tensors = paged(MIXED, heads=(4, 2), dims=(64, dim_v), dtype=torch.float16, padding=2)
    out_scale, limits = torch.tensor([0.02, 1e-6]), torch.finfo(out_dtype)
    exact = softfuse.reference.paged_attention(*tensors) / out_scale.repeat_interleave(2)[:, None]
    out = torch.full_like(exact, torch.nan).to(out_dtype)
    softfuse.paged_attention(*tensors, out=out, out_scale=out_scale)
    # Half an FP8 step, and what float16 probabilities cost.
    allowed = limits.eps / 2 * exact.abs() + 1e-3 / out_scale.repeat_interleave(2)[:, None]
    assert ((out.double() - exact.clamp(-limits.max, limits.max)).abs() <= allowed).all()
    assert out.float().max() == limits.max


@each_half
@each_cache
@pytest.mark.parametrize("num_splits", [None, 1, 2])
def test_error_does_not_grow_with_length(device, dtype, cache_dtype, num_splits):
    tensors = paged(
        [(1, 131072)], heads=(2, 1), dtype=dtype, cache_dtype=cache_dtype, kind="same_sign"
    )
    exact = softfuse.reference.paged_attention(*tensors)
    error = (attend(*tensors, num_splits=num_splits)[0] - exact).abs() / exact
    assert error.max() <= torch.finfo(dtype).eps * 0.75


@each_kernel_shape
@each_cache
@pytest.mark.parametrize("options", [{}, {"window": (200, 0)}], ids=str)
def test_more_tiles_than_ctas(gpu, dims, cache_dtype, options):
    decodes = [(1, length) for length in torch.randint(1, 3000, (40,)).tolist()]
    sequences = [*decodes[:20], (900, 2000), (1, 20000), (300, 300), *decodes[20:]]
    check_paged(*paged(sequences, heads=(16, 4), dims=dims, cache_dtype=cache_dtype), **options)


@each_kernel_shape
def test_fp8_tiles_of_every_height_in_a_row(gpu, dims):
    sequences = [(queries, 300) for queries in torch.randint(1, 70, (400,)).tolist()]
    tensors = paged(sequences, heads=(4, 2), dims=dims, cache_dtype=FP8[0])
    check_paged(*tensors)
    first = attend(*tensors)
    for _ in range(20):
        assert_same_bits(attend(*tensors), first)


@settings(max_examples=40)
@given(data=st.data())
def test_random_calls(device, data):
    lengths = st.tuples(st.integers(0, 5) | st.integers(0, 150), st.integers(0, 900))
    kv_heads, group = data.draw(st.integers(1, 2)), data.draw(st.integers(1, 5))
    features = inputs.features(kv_heads * group) | {
        "causal": False,
        "window": data.draw(st.tuples(st.integers(-1, 300), st.integers(-1, 300))),
        "num_splits": data.draw(st.integers(1, 5)),
        "batch_invariant": True,
        "qq_bias": torch.linspace(-2, 2, 35).view(5, 7),
    }
    torch.manual_seed(0)
    tensors = paged(
        data.draw(st.lists(lengths, min_size=1, max_size=4)),
        page=data.draw(st.integers(1, 70)),
        padding=data.draw(st.integers(0, 3)),
        heads=(kv_heads * group, kv_heads),
        dims=(8 * data.draw(st.integers(1, 32)), 8 * data.draw(st.integers(1, 32))),
        cache_dtype=data.draw(st.sampled_from([None, *FP8])),
    )
    chosen = data.draw(st.sets(st.sampled_from([*features])))
    check_paged(*tensors, **{name: features[name] for name in chosen})


def test_each_sequence_has_its_own_tree(backend):
    q, k_cache, v_cache, table, *rest = paged([(3, 3), (3, 3)], padding=1)
    v_cache[table[:, 0], :3] = torch.tensor([0.0, 3, 6]).view(3, 1, 1).to(q)
    trees = torch.stack([tree_mask([-1, 0, 0]), tree_mask([-1, -1, 1])])
    out, _ = attend(q * 0, k_cache, v_cache, table, *rest, qq_bias=trees, **backend)
    assert out[:, 0, 0].tolist() == [0, 1.5, 3, 0, 3, 4.5, 0]
    check_paged(*paged(MIXED, heads=(4, 2)), qq_bias=torch.randn(len(MIXED), 80, 60), **backend)
