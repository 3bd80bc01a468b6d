"""Attention's gradients at the edges of their types' ranges."""

import pytest
import torch

import softfuse
from tests.helpers import inputs
from tests.helpers.checks import assert_same_bits, is_tf32, round_to_tf32
from tests.helpers.gradients import check_gradients, differentiate, run_backward, upstream_for
from tests.helpers.losses import relative_error

LEAST_FLOAT = torch.finfo(torch.float32).min


def exactly(*arguments, **options):
    return differentiate(softfuse.reference.attention, *arguments, dtype=torch.float64, **options)


def assert_exact_to_rounding(actual, exact):
    """P and the result are each rounded once."""
    step = 2**-10 if is_tf32(actual) else max(torch.finfo(actual.dtype).eps, 2e-5)
    assert relative_error(actual, exact) <= step


@pytest.mark.parametrize("sign", [1, -1])
def test_one_key_at_a_huge_score_takes_the_whole_gradient(backend, shape, sign):
    q, k, v = inputs.dense(1, 1, **shape)
    upstream = [upstream_for(q, v)[0].bfloat16().to(q.dtype)]
    gradients = run_backward(q.fill_(2048), k.fill_(sign * 2048), v, upstream, **backend)
    assert_exact_to_rounding(gradients["v"], upstream[0].double())


def with_huge_scores(queries, keys, size, **shape):
    """Each key comes three times. So probabilities are thirds, which a huge lse cannot tell."""
    q, k, v = inputs.dense(queries, keys, heads=(4, 2), **shape)
    size = min(size, 3e3) if q.dtype == torch.float16 else size
    q, k = q * size, k[:, : keys // 3].repeat(1, 3, 1, 1) * size
    return (round_to_tf32(q), round_to_tf32(k), v) if is_tf32(q) else (q, k, v)


@pytest.mark.parametrize("size", [3e3, 1e15])
@pytest.mark.parametrize("queries", [2, 150])
@pytest.mark.parametrize("scores", ["plain", "alibi", "bias"])
def test_dv_is_exact_at_huge_scores(backend, shape, size, queries, scores):
    tensors = with_huge_scores(queries, 300, size, **shape)
    options = {
        "plain": {"scale": 0.3},
        "alibi": {"alibi_slopes": torch.zeros(4)},
        "bias": {"bias": torch.ones(300, dtype=torch.bool)},
    }[scores]
    upstream = upstream_for(tensors[0], tensors[2])
    exact = exactly(*tensors, upstream, **options)["v"]
    for deterministic in (False, True):
        ours = run_backward(*tensors, upstream, deterministic=deterministic, **options, **backend)
        assert_exact_to_rounding(ours["v"], exact)
        assert all(g.isfinite().all() for g in ours.values()) or tensors[0].dtype == torch.float16


@pytest.mark.parametrize("slope", [0, 1e3])
def test_dv_is_exact_under_a_huge_softcap(backend, shape, slope):
    tensors = with_huge_scores(20, 90, 3e3, **shape)
    options = {"softcap": 3e8} | ({"alibi_slopes": torch.full((4,), slope)} if slope else {})
    upstream = upstream_for(tensors[0], tensors[2])
    ours = run_backward(*tensors, upstream, **options, **backend)
    assert_exact_to_rounding(ours["v"], exactly(*tensors, upstream, **options)["v"])


def test_dv_is_exact_where_the_forward_pass_splits_the_keys(backend, family_shape):
    tensors = with_huge_scores(2, 18000, 3e4, **family_shape)
    upstream = upstream_for(tensors[0], tensors[2])
    ours = run_backward(*tensors, upstream, **backend)
    assert_exact_to_rounding(ours["v"], exactly(*tensors, upstream)["v"])


@pytest.mark.parametrize("shift", [-(2**11), 2**20, -(2**23)])
def test_a_common_shift_of_the_scores_changes_no_gradient(backend, family_shape, shift):
    q, k, v = inputs.dense(70, 140, heads=(4, 2), **family_shape)
    # Whole scores, which stay exact beside the shift.
    q, k = q.round().clamp(-1, 1), k.round().clamp(-1, 1)
    bias, sinks = torch.randn(70, 140).round(), torch.randn(4).round() + 8
    upstream = upstream_for(q, v, of_lse=True)
    options = {"scale": 1.0, "causal": True, **backend}
    near = run_backward(q, k, v, upstream, bias=bias, sinks=sinks, **options)
    far = run_backward(q, k, v, upstream, bias=bias + shift, sinks=sinks + shift, **options)
    for name, gradient in near.items():
        assert_exact_to_rounding(far[name].to(q.dtype), gradient.double())


@pytest.mark.parametrize("size", [-1e9, -1e30, LEAST_FLOAT])
@pytest.mark.parametrize("keys", [3, 200])
def test_a_row_that_a_finite_bias_hides(backend, family_shape, size, keys):
    q, k, v = inputs.dense(5, keys, **family_shape)
    bias = torch.zeros(5, keys)
    bias[1] = size
    upstream = upstream_for(q, v)
    ours = run_backward(q, k, v, upstream, bias=bias, **backend)

    # Float32 absorbs that row's scores. So its probabilities are even, and have their derivative.
    def even(q, k, v, bias, **_):
        scores = q.transpose(1, 2) @ k.permute(0, 2, 3, 1) / 8 + (bias - bias.detach())
        scores = scores - scores.detach() * (bias != 0)
        return [(scores.softmax(-1).to(v.dtype) @ v.transpose(1, 2)).transpose(1, 2)]

    exact = differentiate(even, q, k, v, upstream, dtype=torch.float64, bias=bias)
    for name, gradient in exact.items():
        step = 4e-3 if is_tf32(q) else max(torch.finfo(q.dtype).eps, 2e-5)
        assert relative_error(ours[name], gradient) <= step, name


def test_rows_of_moderate_scores_keep_their_bits_beside_a_huge_one(backend, family_shape):
    q, k, v = inputs.dense(70, 140, **family_shape)
    arguments = k, v, upstream_for(q, v)
    clean = run_backward(q, *arguments, deterministic=True, **backend)["q"]
    q[:, 0] *= 1e5
    beside = run_backward(q, *arguments, deterministic=True, **backend)["q"]
    # The forward pass gives a warp's 16 rows one way to round.
    assert_same_bits(beside[:, 16:], clean[:, 16:])


FLOAT16_HEADS = [*inputs.TUNED_HEADS, (64, 264)]


@pytest.mark.parametrize("dims", FLOAT16_HEADS, ids=str)
@pytest.mark.parametrize("deterministic", [False, True])
def test_float16_keeps_its_accuracy_over_a_million_keys(gpu, dims, backend_name, deterministic):
    q, k, v = inputs.dense(64, 2**20 if dims == (64, 64) else 2**18, dims=dims, dtype=torch.float16)
    # So that the gradients of the keys are not themselves subnormal.
    upstream = [upstream_for(q, v)[0] * 256]
    ours = run_backward(q, k, v, upstream, backend=backend_name, deterministic=deterministic)
    for name, exact in exactly(q, k, v, upstream).items():
        assert relative_error(ours[name], exact) < 4.5e-4, name


@pytest.mark.parametrize("dims", FLOAT16_HEADS, ids=str)
@pytest.mark.parametrize("size", [2**-12, 1, 2**11])
def test_float16_keeps_its_accuracy_at_any_upstream_gradient(backend, dims, size):
    q, k, v = inputs.dense(300, 2000, batch=2, heads=(2, 1), dims=dims, dtype=torch.float16)
    upstream = [upstream_for(q, v)[0] * size]
    upstream[0][1] /= 4
    ours = run_backward(q, k, v, upstream, **backend)
    for name, exact in exactly(q, k, v, upstream).items():
        for actual, truth in zip(ours[name], exact, strict=True):
            assert relative_error(actual, truth) < 4e-4 + relative_error(truth.half(), truth), name


@pytest.mark.parametrize("dims", [(64, 64), (64, 264)], ids=str)
def test_float16_has_room_for_ds_where_the_gradients_fit(backend, dims):
    q, k, v = inputs.dense(4, 2, dims=dims, dtype=torch.float16)
    q, k, v = q / 1024, k / 1024, v * 1000
    upstream = [upstream_for(q, v)[0] * 1000]
    ours = run_backward(q, k, v, upstream, **backend)
    for name, exact in exactly(q, k, v, upstream).items():
        assert relative_error(ours[name], exact) < 2e-3, name


@pytest.mark.parametrize("deterministic", [False, True])
def test_float16_undoes_its_scaling_in_every_gradient(backend, deterministic):
    tensors = inputs.dense(70, 140, batch=2, heads=(8, 2), dtype=torch.float16)
    options = {"sinks": torch.randn(8), "softcap": 5.0, "deterministic": deterministic, **backend}
    for sizes in [(70, 140), (8, 70, 1)]:
        check_gradients(*tensors, bias=torch.randn(sizes), of_lse=True, **options)
