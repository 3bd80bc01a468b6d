"""Attention's gradients against float64, over shapes, values and options."""

from itertools import combinations

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import softfuse
from tests.helpers import inputs
from tests.helpers.gradients import check_gradients, differentiate, run_backward, upstream_for


@pytest.mark.tiny
@pytest.mark.parametrize("scores", ["plain", "modified"])
def test_every_kernel(device, shape, scores):
    tensors = inputs.dense(150, 290, batch=2, heads=(2, 1), **shape)
    modifiers = {"softcap": 3.0, "bias": torch.randn(150, 290), "alibi_slopes": torch.rand(2) / 20}
    check_gradients(*tensors, causal=True, **modifiers if scores == "modified" else {})


@pytest.mark.parametrize("dims", [*inputs.TUNED_HEADS, (512, 512)], ids=str)
@pytest.mark.parametrize("dtype", inputs.HALVES, ids=str)
@pytest.mark.parametrize("kind", ["normal", "sharp", "shifted", "same_sign"])
def test_hard_values(device, dims, dtype, kind):
    check_gradients(
        *inputs.harden(kind, *inputs.dense(200, 400, dims=dims, dtype=dtype)), of_lse=True
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize(
    "dims",
    [
        (1, 1),
        (7, 9),
        (65, 63),
        (64, 128),
        (96, 96),
        (129, 128),
        (32, 256),
        (255, 8),
        (257, 600),
        (1024, 1024),
    ],
    ids=str,
)
def test_head_dims(device, dims, dtype):
    check_gradients(
        *inputs.dense(140, 150, batch=2, heads=(2, 2), dims=dims, dtype=dtype), causal=True
    )


@pytest.mark.parametrize("dims", [*inputs.TUNED_HEADS, (21, 40), (150, 150)], ids=str)
@pytest.mark.parametrize("dtype", inputs.HALVES, ids=str)
def test_keys_that_fit_one_tile(device, dims, dtype):
    """Hopper's tile then stores dQ itself, unless some query has no key."""
    for queries, keys, heads, options in [
        (70, 128, (6, 2), {"window": (9, 0), "softcap": 3.0}),
        (1500, 77, (1, 1), {}),
        (200, 100, (2, 2), {"window": (-1, 100)}),
        (200, 100, (2, 2), {"window": (-1, 99)}),
        (300, 100, (2, 2), {"causal": True}),
    ]:
        tensors = inputs.dense(queries, keys, batch=2, heads=heads, dims=dims, dtype=dtype)
        check_gradients(*tensors, **options, of_lse=True)


@pytest.mark.parametrize("is_masked", [False, True])
@pytest.mark.parametrize("deterministic", [False, True])
def test_a_group_of_heads_that_splits_unevenly(gpu, is_masked, deterministic):
    tensors = inputs.dense(300, 300, batch=6, heads=(71, 1))
    bias = torch.rand(71, 300, 300) < 0.8 if is_masked else None
    check_gradients(*tensors, causal=True, bias=bias, deterministic=deterministic)


@pytest.mark.parametrize("group", [3, 4, 17, 48])
def test_query_heads_per_kv_head(device, family_shape, group):
    for queries in (1, 70):
        tensors = inputs.dense(queries, 137, heads=(2 * group, 2), **family_shape)
        check_gradients(*tensors, **inputs.features(2 * group), of_lse=True)


@pytest.mark.parametrize("length", [17, 63, 64, 65, 127, 128, 129, 256, 257])
def test_tile_edges_with_very_negative_scores(device, shape, length):
    for queries, keys, causal in [(length, length, True), (5, length, False), (length, 130, True)]:
        tensors = inputs.dense(queries, keys, **shape)
        # Float32 is judged more finely than such scores allow.
        kind = "normal" if shape["dtype"] == torch.float32 else "shifted"
        check_gradients(*inputs.harden(kind, *tensors), causal=causal)


@pytest.mark.parametrize(
    "pair", [*combinations([*inputs.features(1), "bias", "mask"], 2)][:-1], ids="+".join
)
def test_each_pair_of_options(device, family_shape, pair):
    choices = {name: {name: value} for name, value in inputs.features(16).items()}
    choices["bias"] = {"bias": torch.randn(16, 70, 140)}
    choices["mask"] = {"bias": torch.rand(70, 140) < 0.7}
    tensors = inputs.dense(70, 140, heads=(16, 2), **family_shape)
    check_gradients(*tensors, **choices[pair[0]], **choices[pair[1]], of_lse=True)


@pytest.mark.parametrize("window", [(3, 0), (0, 3), (127, 0), (128, -1), (-1, 130)])
@pytest.mark.parametrize("deterministic", [False, True])
def test_windows(device, family_shape, window, deterministic):
    for queries, keys in [(400, 400), (150, 600), (400, 150)]:
        check_gradients(
            *inputs.dense(queries, keys, **family_shape), window=window, deterministic=deterministic
        )


@pytest.mark.parametrize("scale", [-0.2, 0.5])
def test_any_scale(device, family_shape, scale):
    check_gradients(*inputs.dense(40, 300, **family_shape), scale=scale, causal=True)


@pytest.mark.parametrize(
    "sizes", [(90,), (4, 1, 90), (2, 1, 50, 90), (2, 4, 50, 90), (1, 4, 50, 1)], ids=str
)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.double], ids=str)
def test_a_bias_is_summed_over_its_broadcast_axes(device, family_shape, sizes, dtype):
    tensors = inputs.dense(50, 90, batch=2, heads=(4, 2), **family_shape)
    bias = torch.randn(sizes).to(torch.float32 if family_shape["dtype"] == torch.float32 else dtype)
    for deterministic in (False, True):
        check_gradients(*tensors, bias=bias, of_lse=True, deterministic=deterministic)


@pytest.mark.tiny
@pytest.mark.parametrize("causal", [False, True])
def test_packed(device, shape, causal):
    tensors, offsets = inputs.packed(
        [1, 200, 0, 64, 130, 7], [90, 200, 5, 0, 129, 300], padding=9, heads=(4, 2), **shape
    )
    check_gradients(*tensors, **offsets, causal=causal, deterministic=causal)


@pytest.mark.parametrize(
    "options",
    [{}, {"causal": True, "deterministic": True}, {"window": (300, 0), "softcap": 9.0}],
    ids=str,
)
def test_more_tiles_than_ctas(gpu, shape, options):
    check_gradients(*inputs.dense(1100, 1100, batch=4, heads=(24, 12), **shape), **options)
    lengths = torch.randint(2, 700, (12,)).tolist()
    tensors, offsets = inputs.packed(lengths, lengths, heads=(12, 4), **shape)
    check_gradients(*tensors, **offsets, **options)


@pytest.mark.parametrize("lengths", [(300, 20000), (20000, 300)], ids=str)
def test_long_sums(gpu, shape, lengths):
    check_gradients(*inputs.dense(*lengths, heads=(2, 1), **shape))


@pytest.mark.parametrize("dtype", inputs.HALVES, ids=str)
@pytest.mark.parametrize("dims", [(64, 64), (64, 264)], ids=str)
def test_error_does_not_grow_with_length(gpu, dtype, dims):
    q, k, v = inputs.dense(131072, 64, batch=2, heads=(4, 1), dims=dims, dtype=dtype)
    upstream = [upstream_for(q, v)[0].abs()]
    exact = differentiate(softfuse.reference.attention, q, k, v, upstream, dtype=torch.float64)["v"]
    error = (run_backward(q, k, v, upstream)["v"] - exact).abs() / exact
    assert error.max() <= torch.finfo(dtype).eps * 0.75


@settings(max_examples=30)
@given(data=st.data())
def test_random_calls(device, data):
    length = st.just(0) | st.integers(8, 400)
    queries, keys = zip(
        *data.draw(st.lists(st.tuples(length, length), min_size=1, max_size=3)), strict=True
    )
    kv_heads, group = data.draw(st.integers(1, 2)), data.draw(st.integers(1, 4))
    features = inputs.features(kv_heads * group) | {"scale": 0.1, "deterministic": True}
    del features["sinks"]
    features["window"] = data.draw(st.tuples(st.integers(5, 300), st.integers(-1, 300)))
    options = {name: features[name] for name in data.draw(st.sets(st.sampled_from([*features])))}
    torch.manual_seed(0)
    tensors, offsets = inputs.packed(
        queries,
        keys,
        padding=1,
        heads=(kv_heads * group, kv_heads),
        dims=(data.draw(st.integers(8, 300)), data.draw(st.integers(8, 200))),
        dtype=data.draw(st.sampled_from([*inputs.HALVES, torch.float32])),
    )
    check_gradients(*tensors, **offsets, **options)
