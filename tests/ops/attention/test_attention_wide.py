"""Heads past 256, and float32. The other files run their cases on such shapes too."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import softfuse
from tests.helpers import inputs
from tests.helpers.checks import (
    assert_same_bits,
    automatic_backend,
    check_attention,
    is_tf32,
    round_to_tf32,
    run_guarded,
)
from tests.helpers.paging import FP8, MIXED, attend, check_paged, paged

each_cache = pytest.mark.parametrize("cache_dtype", [None, FP8[0]], ids=str)


@pytest.mark.tiny
@pytest.mark.parametrize("queries", [9, 150])
@pytest.mark.parametrize("scores", ["plain", "modified"])
def test_every_kernel(device, wide_shape, queries, scores):
    tensors = inputs.dense(queries, 690, heads=(2, 1), **wide_shape)
    modifiers = inputs.features(2) | {"bias": torch.randn(queries, 690), "window": (600, 0)}
    options = modifiers if scores == "modified" else {"causal": True}
    check_attention(*tensors, **options)
    if automatic_backend(device) == "sm90":
        kernel = softfuse.explain(softfuse.attention, *tensors, **options).kernel
        is_fused = is_tf32(tensors[0]) and max(wide_shape["dims"]) <= 128
        assert kernel.startswith("attention_forward_" if is_fused else "attention_wide_")
        assert kernel.endswith("plain") == (scores == "plain")


@pytest.mark.parametrize("kind", inputs.VALUE_KINDS)
def test_hard_values(device, wide_shape, kind):
    check_attention(*inputs.harden(kind, *inputs.dense(140, 1300, **wide_shape)))


@pytest.mark.parametrize("dtype", [*inputs.HALVES, torch.float32], ids=str)
@pytest.mark.parametrize(
    "dims",
    [(257, 1), (1, 257), (320, 384), (576, 512), (768, 768), (1023, 1023), (1024, 1024)],
    ids=str,
)
def test_head_dims(device, dims, dtype):
    tensors = inputs.dense(140, 300, batch=2, heads=(2, 1), dims=dims, dtype=dtype)
    check_attention(*tensors, causal=True)
    tensors[0].mul_(8)
    check_attention(*tensors)


@pytest.mark.parametrize("group", [3, 8, 48, 71, 128])
def test_query_heads_per_kv_head(device, family_shape, group):
    for queries in (1, 21):
        tensors = inputs.dense(queries, 37, heads=(2 * group, 2), **family_shape)
        check_attention(*tensors, **inputs.features(2 * group))


@pytest.mark.parametrize("place", [0, 700, 4500, 8999])
def test_one_score_hundreds_above_the_rest(device, wide_shape, place):
    q, k, v = inputs.dense(5000 if device == "cuda" else 9, 9000, **wide_shape)
    q[..., 0], k[..., 0], k[:, place, :, 0] = 64, 0, 64
    v[:, place] = round_to_tf32(v[:, place].float())
    out = softfuse.attention(q, k, v, scale=0.125)
    assert_same_bits(out, v[:, [place]].expand_as(out))


@pytest.mark.parametrize("dtype", [*inputs.HALVES, torch.float32], ids=str)
@pytest.mark.parametrize("queries", [3, 66000])
def test_error_does_not_grow_with_length(gpu, dtype, queries):
    q, k, v = inputs.harden("same_sign", *inputs.dense(queries, 131072, dims=(8, 264), dtype=dtype))
    exact = softfuse.reference.attention(q[:, -50:], k, v)
    error = (softfuse.attention(q, k, v)[:, -50:] - exact).abs() / exact
    assert error.max() <= max(torch.finfo(dtype).eps * 0.75, 2e-5)


def test_tf32_rounds(gpu):
    q, k, v = torch.rand(3, 2, 512, 4, 1024)
    out = softfuse.attention(q, k, v, precision="tf32")
    assert 2e-6 < (out - softfuse.reference.attention(q, k, v)).abs().max() <= 1e-4


@pytest.mark.parametrize("compiles", [False, True])
def test_tf32_is_used_only_on_request(gpu, compiles):
    q, k, v = inputs.dense(1, 32, dtype=torch.float32)
    tensors = q * 0, k, v.fill_(1 + 2**-12)
    torch.compiler.reset()
    attention = torch.compile(
        softfuse.attention, fullgraph=True, backend="aot_eager", disable=not compiles
    )
    assert (attention(*tensors) == 1 + 2**-12).all()
    assert (attention(*tensors, precision="tf32") == 1).all()
    torch.set_float32_matmul_precision("high")
    try:
        assert (attention(*tensors) == 1).all()
        assert (attention(*tensors, precision="fp32") == 1 + 2**-12).all()
    finally:
        torch.set_float32_matmul_precision("highest")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("dim", [256, 768, 1024])
def test_scratch_is_bounded(gpu, dtype, dim):
    for batch, queries, keys in [
        (64, 2**20, 2**20),
        (1, 2**14, 2**24),
        (4, 100, 2**20),
        (2**20, 1, 1),
    ]:
        row = torch.empty(1024, dtype=dtype)
        q, k = (row.expand(batch, length, 4, 1024) for length in (queries, keys))
        assert softfuse.explain(softfuse.attention, q, k, k[..., :dim]).workspace_bytes <= 512 << 20


def test_explain_reports_the_scratch(gpu, wide_shape):
    tensors = inputs.dense(5000, 5000, heads=(4, 4), **wide_shape)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    out = softfuse.attention(*tensors)
    scratch = torch.cuda.max_memory_allocated() - before - out.nbytes
    assert abs(scratch - softfuse.explain(softfuse.attention, *tensors).workspace_bytes) < 4 << 20


@pytest.mark.skipif(not softfuse.built_with_cuda(), reason="needs the GPU kernels")
@pytest.mark.parametrize(
    ("length", "dim", "option", "ctas"),
    [
        (3000, 320, "none", 4),
        (3000, 512, "none", 2),
        (3000, 512, "causal", 4),
        (3000, 1024, "causal", 4),
        (300, 512, "causal", 2),
        (30000, 512, "causal", 2),
        (30000, 512, "window", 4),
        (30000, 512, "packed", 4),
        (3000, 512, "spans", 4),
        (3000, 512, "table", 2),
    ],
)
def test_which_calls_take_clusters_of_four(length, dim, option, ctas):
    with torch.device("meta"):
        q = torch.empty(1, length, 16, dim, dtype=torch.bfloat16)
        offsets = torch.empty(9, dtype=torch.int32)
        options = {
            "none": {},
            "causal": {"causal": True},
            "window": {"window": (1000, 0)},
            "packed": {"cu_seqlens_q": offsets, "cu_seqlens_k": offsets},
            "spans": {"key_spans": offsets.new_empty(1, length, 1, 2)},
            "table": {"causal": True, "bias": torch.empty(length, length, dtype=torch.bool)},
        }[option]
    tensors = [q[0] if option == "packed" else q] * 3
    found = softfuse.explain(softfuse.attention, *tensors, **options, backend="sm90")
    assert f"clusters of {ctas} CTAs" in found.reason


@pytest.mark.parametrize("dims", [(512, 512), (264, 1024)], ids=str)
@pytest.mark.parametrize("mask", ["causal", "window", "spans", "packed"])
def test_many_rows_in_uneven_tiles(gpu, dims, mask):
    shape = {"heads": (24, 3), "dims": dims}
    tensors, options = inputs.dense(700, 900, batch=2, **shape), {"causal": True}
    if mask == "window":
        options = {"window": (300, 20)}
    elif mask == "spans":
        ends = torch.arange(201, 901, dtype=torch.int32)
        options = {"key_spans": torch.stack([ends // 3, ends], -1).view(1, -1, 1, 2)}
    elif mask == "packed":
        tensors, offsets = inputs.packed([900, 0, 1, 530], [900, 9, 600, 400], **shape)
        options |= offsets
    check_attention(*tensors, **options)


@settings(max_examples=25)
@given(data=st.data())
def test_random_calls(device, data):
    lengths = st.lists(st.tuples(st.integers(0, 300), st.integers(0, 700)), min_size=1, max_size=3)
    queries, keys = zip(*data.draw(lengths), strict=True)
    group = data.draw(st.integers(1, 4))
    features = inputs.features(group) | {"scale": 0.1}
    features["window"] = data.draw(st.tuples(st.integers(-1, 600), st.integers(-1, 300)))
    options = {name: features[name] for name in data.draw(st.sets(st.sampled_from([*features])))}
    torch.manual_seed(0)
    tensors, offsets = inputs.packed(
        queries,
        keys,
        heads=(group, 1),
        dims=(data.draw(st.integers(1, 1024)), data.draw(st.integers(1, 1024))),
        dtype=data.draw(st.sampled_from([*inputs.HALVES, torch.float32])),
    )
    check_attention(*tensors, **offsets, **options)


@each_cache
@pytest.mark.parametrize(
    "options", [{"num_splits": 1}, {"num_splits": 3}, {"batch_invariant": True}], ids=str
)
def test_wide_pages_with_every_option(device, cache_dtype, options):
    shape = {"heads": (6, 2), "dims": (512, 512), "cache_dtype": cache_dtype}
    check_paged(*paged(MIXED, padding=2, **shape), **inputs.features(6), **options)


@each_cache
@pytest.mark.parametrize("num_splits", [1, 2])
def test_wide_pages_flush_long_sums(gpu, cache_dtype, num_splits):
    tensors = paged(
        [(2, 40000)], kind="early_maximum", heads=(2, 1), dims=(512, 512), cache_dtype=cache_dtype
    )
    check_paged(*tensors, num_splits=num_splits)


@each_cache
def test_wide_pages_repeat_and_take_any_layout(device, cache_dtype):
    q, *caches, table, offsets, lengths = paged(
        MIXED[:3], heads=(4, 2), dims=(512, 512), cache_dtype=cache_dtype
    )
    expected = attend(q, *caches, table, offsets, lengths)
    for layout in inputs.LAYOUTS:
        views = [inputs.relaid(cache, layout) for cache in caches]
        assert_same_bits(attend(q, *views, table, offsets, lengths), expected)


def test_the_limits_are_named(device):
    with pytest.raises(ValueError, match="1024"):
        run_guarded(softfuse.attention, *inputs.dense(4, 4, dims=(64, 1025)))
    if automatic_backend(device) == "sm90":
        with pytest.raises(ValueError, match="limits are 576 and 512"):
            attend(*paged([(1, 9)], dims=(576, 576)), backend="sm90")


@each_cache
@pytest.mark.parametrize("dims", [(576, 576), (1024, 1024), (8, 1000)], ids=str)
def test_the_widest_paged_heads(device, dims, cache_dtype):
    check_paged(*paged([(1, 300), (40, 90)], heads=(4, 2), dims=dims, cache_dtype=cache_dtype))
