"""`precision="fp8"`: the rounding that the reference models, and Hopper's kernel against it."""

from functools import partial

import pytest
import torch

import softfuse
from softfuse import reference
from tests.helpers import inputs, masks, variants
from tests.helpers.checks import assert_same_bits, capture, poisoned_allocations, require_backend
from tests.helpers.losses import relative_error

FP8 = torch.float8_e4m3fn
DIMS = [
    tuple(shape[:2]) for of, shape, _ in variants.rows("sm90", "attention_8bit") if of == "kTensor"
]
HEADS = (4, 2)
attend = partial(softfuse.attention, precision="fp8", backend="sm90")
modelled = partial(reference.attention, rounds_to_8_bits=True)


@pytest.fixture
def hopper(gpu):
    require_backend("sm90")


@pytest.fixture(params=[torch.bfloat16, FP8], ids=str)
def stored(request, hopper):
    """Gives tensors the type."""
    return lambda tensors: [tensor.to(request.param) for tensor in tensors]


@pytest.fixture(params=["model", pytest.param("kernel", marks=pytest.mark.gpu)])
def rounded(request):
    """Either attention that rounds to 8 bits."""
    if request.param == "model":
        yield modelled
    else:
        require_backend("sm90")
        with torch.device("cuda"):
            yield attend


def check(*tensors, **options):
    """The kernel's last bits decide some roundings of P otherwise than the model's."""
    choice = softfuse.explain(softfuse.attention, *tensors, **attend.keywords, **options)
    assert choice.kernel.startswith("attention_8bit")
    with poisoned_allocations():
        out, lse = attend(*tensors, **options, return_lse=True)
    options.pop("out", None)
    expected, expected_lse = modelled(*tensors, **options, return_lse=True)
    assert relative_error(out, expected) <= 0.015
    assert not out[expected.abs().amax(-1) == 0].any()
    torch.testing.assert_close(lse.double(), expected_lse, rtol=0.01, atol=0.01)


def error_of(function, *tensors, **options):
    return relative_error(function(*tensors, **options), reference.attention(*tensors, **options))


@pytest.mark.parametrize("keys", [1024, 16384, pytest.param(131072, marks=pytest.mark.slow)])
def test_the_error_on_normal_inputs(rounded, keys):
    assert 0.02 < error_of(rounded, *inputs.dense(64, keys, dims=(128, 128))) <= 0.045


@pytest.mark.parametrize("kind", ["offset", "key_outliers", "query_outliers", "both"])
def test_the_error_with_an_offset_or_outlying_channels(rounded, kind):
    q, k, v = inputs.dense(128, 4096, dims=(128, 128))
    if kind == "offset":
        k += 10 * torch.randn(128)
    q[..., :4] *= {"query_outliers": 8, "both": 3}.get(kind, 1)
    k[..., :4] *= {"key_outliers": 8, "both": 3}.get(kind, 1)
    v[..., :4] *= 8
    assert error_of(rounded, q, k, v) <= 0.06


@pytest.mark.parametrize("kind", ["needle", "same_sign", "beside_a_huge_score"])
def test_long_sums_lose_nothing(stored, kind):
    q, k, v = inputs.dense(16, 131072, dims=(128, 128))
    v.abs_()
    if kind != "same_sign":
        # With the smaller score, the other keys together weigh as much as this one.
        q[..., 0], k[..., 0] = 16, 0
        k[:, 77777, :, 0] = 16 if kind == "needle" else 8
        v[:, 77777] = -1 if kind == "needle" else 0
    assert error_of(attend, *stored([q, k, v])) <= 0.045


@pytest.mark.parametrize("dims", [*DIMS, (80, 80), (21, 13), (136, 200)], ids=str)
@pytest.mark.parametrize("causal", [False, True])
def test_head_dims(stored, dims, causal):
    check(*stored(inputs.dense(333, 700, batch=2, heads=HEADS, dims=dims)), causal=causal)


@pytest.mark.parametrize(
    ("queries", "keys", "heads"),
    [(1, 40000, (7, 1)), (300, 64, (3, 3)), (129, 129, (24, 2)), (2100, 20000, (8, 1))],
    ids=str,
)
def test_lengths_and_groups(stored, queries, keys, heads):
    check(*stored(inputs.dense(queries, keys, heads=heads)), causal=True)


@pytest.mark.parametrize("dims", DIMS, ids=str)
@pytest.mark.parametrize("name", [*inputs.features(1), "all"])
def test_score_options_see_the_keys_mean(stored, dims, name):
    q, k, v = inputs.dense(200, 450, heads=HEADS, dims=dims)
    features = inputs.features(4)
    check(*stored([q, k + 0.5, v]), **(features if name == "all" else {name: features[name]}))


@pytest.mark.parametrize("dims", DIMS, ids=str)
@pytest.mark.parametrize("bias_dtype", [torch.bfloat16, torch.float32], ids=str)
def test_a_float_bias(stored, dims, bias_dtype):
    bias = 2 * torch.randn(4, 200, 450).to(bias_dtype)
    bias[:, 7], bias[1, :, 100:300] = -torch.inf, -torch.inf
    check(*stored(inputs.dense(200, 450, heads=HEADS, dims=dims)), bias=bias)


@pytest.mark.parametrize("dims", DIMS, ids=str)
def test_dropout(stored, dims):
    tensors = stored(inputs.dense(200, 450, batch=2, heads=HEADS, dims=dims))
    check(*tensors, causal=True, dropout_p=0.3, dropout_seed=5)


def test_scales_of_either_sign_and_a_float16_result(hopper):
    tensors = [tensor.to(FP8) for tensor in inputs.dense(200, 300, heads=HEADS)]
    scales = {"q_scale": [0.5, -1, 0, 1.5], "k_scale": [-0.7, 1.1], "v_scale": [3.0, -0.01]}
    out = torch.empty(1, 200, 4, 64, dtype=torch.float16)
    check(*tensors, **{name: torch.tensor(values) for name, values in scales.items()}, out=out)
    check(*inputs.dense(200, 300, heads=HEADS, dtype=torch.float16))


@pytest.mark.parametrize("causal", [False, True])
def test_packed_sequences_with_garbage_after_them(stored, causal):
    tensors, offsets = inputs.packed(
        [70, 0, 3, 1, 400], [300, 5, 0, 900, 256], padding=9, heads=HEADS
    )
    for tensor in tensors:
        tensor[-9:] = torch.nan
    check(*stored(tensors), **offsets, causal=causal)


@pytest.mark.parametrize("dims", [DIMS[1], DIMS[-1]], ids=str)
@pytest.mark.parametrize("kind", ["documents", "prefix", "first_tokens", "shared_prompt"])
def test_spans(stored, dims, kind):
    tensors = inputs.dense(1100, 1100, heads=HEADS, dims=dims)
    check(*stored(tensors), key_spans=masks.spans(kind, 1100, 1100)[None])


@pytest.mark.parametrize("garbage", [torch.nan, 1e30])
@pytest.mark.parametrize("how", ["window", "padding", "spans", "head"])
def test_dead_keys_may_hold_anything(stored, garbage, how):
    """There are more live keys than one list holds."""
    q, k, v = inputs.dense(300, 20000, heads=(2, 2))
    is_live = torch.arange(20000) >= 1000
    by_head = torch.stack([is_live, is_live.flip(0)]) if how == "head" else is_live.expand(2, -1)
    options = {
        "window": {"window": (18700, 0)},
        "padding": {"bias": is_live},
        "spans": {"key_spans": torch.tensor([1000, 20000]).expand(1, 300, 1, 2)},
        "head": {"bias": by_head[:, None]},
    }[how]
    dirty = [tensor.masked_fill(~by_head.T[..., None], garbage) for tensor in (k, v)]
    clean = stored([q, k, v])
    assert_same_bits(attend(*stored([q, *dirty]), **options), attend(*clean, **options))
    check(*clean, **options)


def test_runs_that_straddle_every_block(hopper):
    """This makes the longest lists."""
    key = torch.arange(2000)
    tensors = [tensor.to(FP8) for tensor in inputs.dense(200, 2000)]
    assert error_of(attend, *tensors, bias=((key + 1) % 128 < 2) | (key % 128 % 18 == 0)) <= 0.045


@pytest.mark.parametrize("which", range(3))
def test_nan_in_a_live_row_is_not_hidden(stored, which):
    tensors = inputs.dense(300, 300)
    tensors[which][0, 290, 0, 5] = torch.nan
    out = attend(*stored(tensors), causal=True)[0, :, 0]
    assert out[290].isnan().any()
    assert out[:128].isfinite().all()


@pytest.mark.parametrize("which", range(3))
def test_zeros(stored, which):
    tensors = inputs.dense(100, 300)
    tensors[which].zero_()
    if which < 2:
        check(*stored(tensors))
    else:
        assert not attend(*stored(tensors)).any()


@pytest.mark.parametrize("size", [1e-20, 1e4, 1e15])
def test_scores_of_any_size(hopper, size):
    q, k, v = inputs.dense(100, 500)
    check(q * size, k, v * size)


def test_a_bad_offset_spoils_only_its_sequences(stored):
    tensors, offsets = inputs.packed([200] * 4, [200] * 4)
    expected = attend(*stored(tensors), **offsets)
    offsets["cu_seqlens_k"][2] = 1 << 30
    expected[200:600] = torch.nan
    assert_same_bits(attend(*stored(tensors), **offsets), expected)


@pytest.mark.parametrize("layout", inputs.LAYOUTS)
def test_any_layout_gives_the_same_bits(stored, layout):
    tensors = stored(inputs.dense(140, 300, batch=2, heads=HEADS, dims=(72, 72)))
    assert_same_bits(attend(*(inputs.relaid(t, layout) for t in tensors)), attend(*tensors))


def test_a_graph_follows_its_inputs(hopper):
    tensors, offsets = inputs.packed([200, 300], [400, 300], heads=HEADS)
    call = partial(attend, *tensors, **offsets)
    graph, out = capture(call)
    tensors[1].mul_(2).add_(1)
    offsets["cu_seqlens_k"][1] = 130
    graph.replay()
    assert_same_bits(out, call())


@pytest.mark.parametrize(
    ("keys", "options", "words"),
    [
        (4096, {}, "rounded to INT8"),
        (4096, {"max_sms": 10}, "takes every SM"),
        (20, {}, "memory of 128 keys"),
    ],
)
def test_explain_says_whether_anything_is_rounded(keys, options, words):
    with torch.device("meta"):
        tensors = inputs.dense(4096, keys, heads=HEADS)
    reason = softfuse.explain(softfuse.attention, *tensors, **attend.keywords, **options).reason
    assert words in reason
    assert ("nothing is rounded" in reason) != (words == "rounded to INT8")
