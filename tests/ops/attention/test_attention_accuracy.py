"""Attention against float64, over shapes, values and options."""

from itertools import combinations

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import softfuse
from tests.helpers import inputs, variants
from tests.helpers.checks import assert_same_bits, automatic_backend, check_attention, judge

each_kernel_shape = pytest.mark.parametrize("dims", inputs.TUNED_HEADS, ids=str)
each_half = pytest.mark.parametrize("dtype", inputs.HALVES, ids=str)


@pytest.mark.tiny
@each_half
@each_kernel_shape
@pytest.mark.parametrize("scores", ["plain", "modified", "general"])
def test_every_kernel(device, dtype, dims, scores):
    tensors = inputs.dense(150, 290, heads=(2, 1), dims=dims, dtype=dtype)
    options = {
        "plain": {},
        "modified": {"softcap": 3.0},
        "general": {"softcap": 3.0, "bias": torch.randn(150, 290)},
    }
    options = {"causal": True, **options[scores]}
    out, _ = check_attention(*tensors, **options)
    if automatic_backend(device) == "sm90":
        kernel = softfuse.explain(softfuse.attention, *tensors, **options).kernel
        built = variants.fused_head_dims("kTensor", scores)
        dim, dim_v = next(row for row in built if row[0] >= dims[0] and row[1] >= dims[1])
        assert kernel == f"attention_forward_{str(dtype)[6:]}_d{dim}v{dim_v}_{scores}"
    assert_same_bits(softfuse.attention(*tensors, **options), out)


@each_half
@each_kernel_shape
@pytest.mark.parametrize("kind", inputs.VALUE_KINDS)
def test_hard_values(device, dtype, dims, kind):
    check_attention(*inputs.harden(kind, *inputs.dense(70, 700, dims=dims, dtype=dtype)))


@pytest.mark.parametrize(
    "dims",
    [
        *((dim, dim) for dim in (1, 8, 40, 80, 96, 160, 192, 255)),
        *((7, 9), (65, 63), (128, 64), (64, 128), (129, 128), (32, 256), (256, 8)),
    ],
    ids=str,
)
def test_head_dims(device, dims):
    check_attention(*inputs.dense(140, 150, batch=2, heads=(2, 2), dims=dims), causal=True)


@pytest.mark.parametrize("group", [*range(1, 18), 32, 48, 64, 71, 128])
def test_query_heads_per_kv_head(device, group):
    for queries in (1, 21):
        tensors = inputs.dense(queries, 37, heads=(2 * group, 2))
        check_attention(*tensors, **inputs.features(2 * group))


@pytest.mark.parametrize("heads", [(7, 1), (14, 2), (71, 1)], ids=str)
def test_short_sequences_whose_tiles_overhang_the_group(backend, shape, heads):
    tensors = inputs.dense(70, 70, batch=2, heads=heads, **shape)
    check_attention(*tensors, causal=True, **backend)


@pytest.mark.parametrize(
    "length", [1, 17, 63, 64, 65, 95, 96, 97, 127, 128, 129, 191, 192, 193, 257]
)
def test_tile_edges_with_very_negative_scores(device, shape, length):
    for queries, keys, causal in [(length, length, True), (5, length, False), (length, 130, True)]:
        tensors = inputs.harden("shifted", *inputs.dense(queries, keys, **shape))
        check_attention(*tensors, causal=causal)


@pytest.mark.parametrize(
    "pair", [*combinations([*inputs.features(1), "bias", "mask"], 2)][:-1], ids="+".join
)
def test_each_pair_of_options_changes_the_answer(device, family_shape, pair):
    tensors = inputs.dense(140, 200, heads=(4, 2), **family_shape)
    choices = {name: {name: value} for name, value in inputs.features(4).items()}
    choices["bias"] = {"bias": torch.randn(4, 140, 200)}
    choices["mask"] = {"bias": torch.rand(140, 200) < 0.7}
    both, _ = check_attention(*tensors, **choices[pair[0]], **choices[pair[1]])
    for name in pair:
        assert (softfuse.attention(*tensors, **choices[name]) - both).abs().max() > 0.02


@pytest.mark.parametrize(
    "window", [(0, 0), (3, 0), (0, 3), (127, 0), (128, -1), (-1, 130), (2**40, 1)]
)
def test_windows(device, family_shape, window):
    for queries, keys in [(400, 400), (150, 400), (400, 150)]:
        check_attention(*inputs.dense(queries, keys, **family_shape), window=window)


@pytest.mark.parametrize("scale", [0.0, -0.2, 1e-35, 3.0])
def test_any_scale(device, family_shape, scale):
    check_attention(*inputs.dense(40, 300, **family_shape), scale=scale, causal=True)


@pytest.mark.parametrize("shape", [(), (90,), (50, 1), (4, 1, 90), (2, 1, 50, 90), (2, 4, 50, 90)])
@pytest.mark.parametrize("dtype", [torch.bool, *inputs.HALVES, torch.float, torch.double], ids=str)
def test_bias_shapes_and_types(device, shape, dtype):
    bias = torch.rand(shape) < 0.6 if dtype == torch.bool else torch.randn(shape).to(dtype)
    check_attention(*inputs.dense(50, 90, batch=2, heads=(4, 2)), bias=bias)


@pytest.mark.parametrize("dtype", [*inputs.HALVES, torch.double], ids=str)
def test_slopes_per_sequence_and_in_any_float_type(device, dtype):
    options = {"alibi_slopes": torch.rand(3, 4).to(dtype), "sinks": torch.randn(8).to(dtype)[::2]}
    check_attention(*inputs.dense(30, 140, batch=3, heads=(4, 1)), **options)
    tensors, lengths = inputs.packed([30, 5, 70], [140, 9, 70], heads=(4, 1))
    check_attention(*tensors, **lengths, **options)


@pytest.mark.tiny
@pytest.mark.parametrize("causal", [False, True])
def test_packed(device, shape, causal):
    tensors, lengths = inputs.packed(
        [1, 200, 0, 64, 130, 7], [90, 200, 5, 0, 129, 300], padding=9, heads=(4, 2), **shape
    )
    out, _ = check_attention(*tensors, **lengths, causal=causal)
    wide = {name: torch.stack([t, t], 1).long()[:, 0] for name, t in lengths.items()}
    bounded = softfuse.attention(
        *tensors, **wide, causal=causal, max_seqlen_q=200, max_seqlen_k=300
    )
    assert_same_bits(bounded, out)


@pytest.mark.parametrize(
    "options", [{}, {"causal": True}, {"window": (300, 0), "softcap": 9.0}], ids=str
)
def test_more_tiles_than_ctas(gpu, shape, options):
    check_attention(*inputs.dense(1100, 1100, batch=3, heads=(24, 6), **shape), **options)
    lengths = torch.randint(0, 700, (24,)).tolist()
    tensors, offsets = inputs.packed(lengths, lengths, heads=(12, 4), **shape)
    check_attention(*tensors, **offsets, **options)


@each_half
@pytest.mark.parametrize(("queries", "keys"), [(3, 131072), (30000, 60000)])
def test_error_does_not_grow_with_length(device, dtype, queries, keys):
    if device == "cpu" and queries > 3:
        queries = 100
    q, k, v = inputs.harden("same_sign", *inputs.dense(queries, keys, dtype=dtype))
    exact = softfuse.reference.attention(q[:, -100:], k, v)
    error = (softfuse.attention(q, k, v)[:, -100:] - exact).abs() / exact
    assert error.max() <= torch.finfo(dtype).eps * 0.75


@pytest.mark.tiny
def test_few_queries_for_many_keys(device, shape):
    for queries in (1, 5, 70):
        tensors = inputs.dense(queries, 1500, batch=2, heads=(6, 2), **shape)
        assert "Keys are split" in softfuse.explain(softfuse.attention, *tensors).reason
        check_attention(*tensors, causal=True, sinks=torch.ones(6))


@pytest.mark.parametrize("kind", ["normal", "late_maximum", "early_maximum"])
@pytest.mark.parametrize("queries", [9000, 20000])
def test_long_sums_are_flushed_and_added_back(gpu, shape, kind, queries):
    q, k, v = inputs.harden(kind, *inputs.dense(queries, 17000, **shape))
    out, lse = softfuse.attention(q, k, v, return_lse=True)
    judge(out[:, ::97], lse[..., ::97], softfuse.reference.attention, (q[:, ::97], k, v), {})


@pytest.mark.parametrize("softcap", [1e-20, 1e6, 1e20])
def test_any_softcap(device, family_shape, softcap):
    check_attention(
        *inputs.dense(40, 300, **family_shape), softcap=softcap, alibi_slopes=torch.tensor([0.01])
    )


@pytest.mark.parametrize("spread", [1, 3.5, 5, 12])
def test_a_softcap_on_either_side_of_its_polynomial(device, spread):
    q, k, v = inputs.dense(400, 600, dtype=torch.float16)
    check_attention(q * spread, k, v, softcap=30.0)


@settings(max_examples=60)
@given(data=st.data())
def test_random_calls(device, data):
    lengths = st.lists(st.tuples(st.integers(0, 270), st.integers(0, 400)), min_size=1, max_size=3)
    queries, keys = zip(*data.draw(lengths), strict=True)
    kv_heads, group = data.draw(st.integers(1, 2)), data.draw(st.integers(1, 4))
    shape = {
        "heads": (kv_heads * group, kv_heads),
        "dims": (data.draw(st.integers(1, 256)), data.draw(st.integers(1, 256))),
    }
    features = inputs.features(kv_heads * group)
    features["window"] = data.draw(st.tuples(st.integers(-1, 300), st.integers(-1, 300)))
    options = {name: features[name] for name in data.draw(st.sets(st.sampled_from([*features])))}
    torch.manual_seed(0)
    if data.draw(st.booleans()):
        tensors, offsets = inputs.packed(
            queries, keys, padding=data.draw(st.integers(0, 3)), **shape
        )
        check_attention(*tensors, **offsets, **options)
    else:
        check_attention(*inputs.dense(queries[0], keys[0], batch=len(keys), **shape), **options)
