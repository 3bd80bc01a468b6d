"""Attention's gradients where kernels tend to break, and as PyTorch asks for them."""

import math

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import softfuse
from tests.helpers import inputs
from tests.helpers.checks import assert_same_bits, capture
from tests.helpers.gradients import check_gradients, differentiate, run_backward, upstream_for


def repeatably(*arguments, **options):
    return run_backward(*arguments, deterministic=True, **options)


@pytest.mark.parametrize(
    ("queries", "keys"), [([0, 2, 2], [3, 0, 3]), ([0, 0], [4, 0]), ([2], [0]), ([], [])]
)
@pytest.mark.parametrize("padding", [0, 200])
def test_empty_sequences_and_padding_get_zeros(device, family_shape, queries, keys, padding):
    (q, k, v), offsets = inputs.packed(queries, keys, padding=padding, **family_shape)
    gradients = run_backward(q, k, v, upstream_for(q, v, of_lse=True), **offsets)
    for name, owned in (("q", queries), ("k", keys), ("v", keys)):
        parts = gradients[name].split([*owned, padding])
        has_work = [a > 0 and b > 0 for a, b in zip(queries, keys, strict=True)]
        assert [bool(part.any()) for part in parts] == [*has_work, False]
        assert gradients[name].isfinite().all()


@pytest.mark.parametrize("sizes", [(0, 4, 5, 2), (2, 0, 5, 2), (2, 4, 0, 2), (2, 4, 5, 0)])
def test_no_scores(device, sizes):
    batch, queries, keys, heads = sizes
    q, k, v = inputs.dense(queries, keys, batch=batch, heads=(heads, 1))
    options = {"bias": torch.ones(keys), "sinks": torch.ones(heads)}
    assert not any(g.any() for g in run_backward(q, k, v, upstream_for(q, v), **options).values())


def test_rows_without_keys_give_their_lse_to_the_sink(device, family_shape):
    q, k, v = inputs.dense(300, 2, **family_shape)
    upstream = upstream_for(q, v, of_lse=True)
    upstream[0][:, -2:] = upstream[1][..., -2:] = 0
    gradients = run_backward(q, k, v, upstream, causal=True, sinks=torch.tensor([1.5]))
    assert not gradients["q"].any()
    torch.testing.assert_close(gradients["sinks"][0], upstream[1].sum(), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_dead_rows_may_hold_anything(device, shape, poison):
    (q, k, v), options = inputs.packed([5, 70, 5], [9, 300, 9], padding=30, **shape)
    upstream = upstream_for(q, v)
    clean = repeatably(q, k, v, upstream, **options, window=(50, 0))
    for tensor in (k, v):
        tensor[: 9 + 300 - 70 - 50] = tensor[309:] = poison
    for tensor in (q, upstream[0]):
        tensor[:5] = tensor[75:] = poison
    spoiled = repeatably(q, k, v, upstream, **options, window=(50, 0))
    for name, rows, padding in (
        ("q", slice(5, 75), 80),
        ("k", slice(9, 309), 318),
        ("v", slice(9, 309), 318),
    ):
        assert_same_bits(spoiled[name][rows], clean[name][rows])
        assert not spoiled[name][padding:].any()


@pytest.mark.parametrize("size", [-9e3, -1e31, -math.inf, torch.finfo(torch.float32).min])
def test_very_negative_scores_give_no_nan(device, family_shape, size):
    q, k, v = inputs.dense(20, 150, **family_shape)
    bias = torch.zeros(20, 150)
    bias[:5] = bias[:, :70] = size
    assert all(
        g.isfinite().all() for g in run_backward(q, k, v, upstream_for(q, v), bias=bias).values()
    )
    if size > -1e32:
        q[..., 0], k[..., 0] = -math.sqrt(-8 * size), math.sqrt(-8 * size)
        assert all(g.isfinite().all() for g in run_backward(q, k, v, upstream_for(q, v)).values())


@pytest.mark.parametrize("deterministic", [False, True])
def test_a_huge_masked_value_leaves_the_bias_gradient_alone(device, family_shape, deterministic):
    q, k, v = inputs.dense(60, 90, heads=(2, 1), **family_shape)
    bias = torch.randn(60, 90)
    v[:, -1], bias[:, -1] = 1e30, -math.inf
    check_gradients(q, k, v, bias=bias, deterministic=deterministic)


def test_the_softcap_saturates(device, family_shape):
    q, k, v = inputs.dense(1, 2, **family_shape)
    k[0, 0], k[0, 1] = 25, -25
    gradients = run_backward(q.fill_(25), k, v, upstream_for(q, v), softcap=50.0)
    assert not gradients["q"].any()
    assert not gradients["k"].any()


@pytest.mark.parametrize("run", [run_backward, repeatably])
def test_an_overflow_upstream_reaches_every_gradient(device, family_shape, run):
    q, k, v = inputs.dense(20, 150, **family_shape)
    upstream = upstream_for(q, v)
    upstream[0][0, 3, 0, 0] = math.inf
    gradients = run(q, k, v, upstream, bias=torch.zeros(150), sinks=torch.zeros(1))
    assert not any(gradient.isfinite().all() for gradient in gradients.values())


@pytest.mark.tiny
@pytest.mark.parametrize("layout", inputs.LAYOUTS)
def test_layouts_give_the_same_bits(device, family_shape, layout):
    tensors = inputs.dense(70, 140, batch=2, heads=(4, 2), **family_shape)
    upstream = upstream_for(tensors[0], tensors[2])
    views = [inputs.relaid(tensor, layout) for tensor in (*tensors, *upstream)]
    assert_same_bits(
        repeatably(*views[:3], views[3:], causal=True), repeatably(*tensors, upstream, causal=True)
    )


def test_an_upstream_gradient_that_is_broadcast_or_absent(device, family_shape):
    q, k, v = (tensor.requires_grad_() for tensor in inputs.dense(70, 140, **family_shape))
    results = softfuse.attention(q, k, v, return_lse=True, deterministic=True)
    for index, result in enumerate(results):
        upstream = [
            torch.full_like(other, float(other is result)) for other in results[: index + 1]
        ]
        expected = [*repeatably(q, k, v, upstream).values()]
        assert_same_bits(
            [*torch.autograd.grad(result.sum(), (q, k, v), retain_graph=True)], expected
        )


@pytest.mark.parametrize(
    "options", [{}, {"causal": True}, {"window": (300, 0), "softcap": 9.0}], ids=str
)
def test_250_runs_find_no_race(gpu, shape, options):
    q, k, v = (t.requires_grad_() for t in inputs.dense(600, 600, batch=3, heads=(12, 6), **shape))
    upstream = upstream_for(q, v)

    def runs(deterministic):
        out = softfuse.attention(q, k, v, deterministic=deterministic, **options)
        for _ in range(125):
            yield torch.cat(
                [
                    g.flatten()
                    for g in torch.autograd.grad(out, (q, k, v), upstream, retain_graph=True)
                ]
            )

    first = next(runs(True))
    assert sum((run != first).sum() for run in runs(True)) == 0
    # In any order, a sum may round the other way.
    assert sum(((run - first).abs() > first.abs() / 100 + 1e-5).sum() for run in runs(False)) == 0


@pytest.mark.parametrize("dim", [64, 128, 192, 256])
@pytest.mark.parametrize("is_packed", [False, True])
@pytest.mark.parametrize(("batch", "heads"), [(16, (8, 4)), (2, (16, 2))], ids=["whole", "split"])
def test_sums_are_not_rounded_before_their_last_tile(gpu, dim, is_packed, batch, heads):
    shape = {"heads": heads, "dims": (dim, 128 if dim == 192 else dim)}
    tensors, options = inputs.dense(1500, 1500, batch=batch, **shape), {}
    if is_packed:
        lengths = [2900, 0, 100] * (batch // 2)
        tensors, options = inputs.packed(lengths, lengths, **shape)
    leaves = [tensor.requires_grad_() for tensor in tensors]
    out = softfuse.attention(*leaves, causal=True, **options)
    upstream = torch.randn_like(out)
    other = softfuse.attention(*leaves, causal=True, backend="sm80", **options)
    expected = torch.autograd.grad(other, leaves, upstream)
    # With each change of sign, the sums that the last run left are wrong.
    for sign in [1, -1] * 10:
        gradients = torch.autograd.grad(out, leaves, sign * upstream, retain_graph=True)
        for gradient, truth in zip(gradients, expected, strict=True):
            error = (sign * gradient - truth).float().norm(dim=-1)
            assert (error <= 0.03 * truth.float().norm(dim=-1) + 0.03).all()


def test_pytorchs_switch_gives_the_same_bits(device, family_shape):
    q, k, v = inputs.dense(512, 512, heads=(4, 1), **family_shape)
    arguments = q, k, v, upstream_for(q, v)
    options = {"bias": torch.randn(512), "sinks": torch.randn(4), "deterministic": None}
    assert_same_bits(run_backward(*arguments, **options), run_backward(*arguments, **options))


@pytest.mark.slow
@pytest.mark.parametrize("queries", [1, 64])
def test_scratch_past_32_bits(gpu, queries):
    q, k, v = inputs.dense(1, 1, batch=16600, heads=(16, 16), dims=(128, 128))
    upstream = upstream_for(q, v)[0]
    gradients = run_backward(
        q.expand(-1, queries, -1, -1), k, v, [upstream.expand(-1, queries, -1, -1)]
    )
    assert_same_bits(gradients["v"], upstream * queries)
    assert max(gradients[name].abs().max() for name in "qk") < 1e-4 * queries


@pytest.mark.parametrize("axis", range(3))
def test_offsets_past_32_bits(device, axis):
    stride = 2**31 + 2**20
    buffer = torch.empty(2 * stride + 2**20, dtype=torch.bfloat16)
    strides = [576, 192, 64, 1]
    strides[axis] = stride
    views = [buffer.as_strided((3, 3, 3, 64), strides, 4096 * i) for i in range(4)]
    small = [view.copy_(torch.randn(view.shape)).contiguous() for view in views]
    assert_same_bits(run_backward(*views[:3], views[3:]), run_backward(*small[:3], small[3:]))


def test_memory_grows_with_tokens_alone(gpu, family_shape):
    q, k, v = inputs.dense(32768, 32768, heads=(2, 2), **family_shape)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    run_backward(q, k, v, upstream_for(q, v), causal=True)
    assert torch.cuda.max_memory_allocated() - before <= 8 * (q.nbytes + v.nbytes) + (512 << 20)


def test_a_graph_follows_lengths_that_change(gpu, family_shape):
    (q, k, v), offsets = inputs.packed([500] * 4, [500] * 4, heads=(8, 4), **family_shape)
    upstream = upstream_for(q, v)

    def call():
        return differentiate(
            softfuse.attention, q, k, v, upstream, **offsets, causal=True, deterministic=True
        )

    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda.synchronize()
        graph, gradients = capture(call)
        for case in [([1, 0, 3, 2], [4, 9, 3, 0]), ([700, 900, 1, 399], [700, 1000, 200, 100])]:
            for tensor, lengths in zip(offsets.values(), case, strict=True):
                tensor.copy_(inputs.offsets(lengths))
            graph.replay()
            assert_same_bits(gradients, call())


def split_in_two(q, k, v, sinks, bias, **_):
    half = k.shape[1] // 2
    options = {"return_lse": True, "deterministic": True}
    a = softfuse.attention(
        q, k[:, :half], v[:, :half], sinks=sinks, bias=bias[..., :half], **options
    )
    b = softfuse.attention(q, k[:, half:], v[:, half:], bias=bias[..., half:], **options)
    return softfuse.merge_attention(*a, *b)


def case_of(length, dtype=torch.float32):
    q, k, v = inputs.dense(length, length, batch=2, heads=(4, 2), dims=(40, 24), dtype=dtype)
    options = {"sinks": torch.randn(4), "bias": torch.randn(length, length)}
    return (q, k, v, upstream_for(q, v, of_lse=True)), options


def test_gradients_flow_through_a_merge(device):
    arguments, options = case_of(90)
    options["bias"][:9, 45:] = -math.inf
    exact = differentiate(softfuse.reference.attention, *arguments, dtype=torch.float64, **options)
    for name, gradient in differentiate(split_in_two, *arguments, **options).items():
        assert (gradient - exact[name]).norm() <= 2e-5 * exact[name].norm()


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_a_full_graph_with_dynamic_shapes(device, backend):
    torch.compiler.reset()
    compiled = torch.compile(split_in_two, fullgraph=True, dynamic=True, backend=backend)
    for lap, length in enumerate((90, 300)):
        arguments, options = case_of(length)
        with torch.compiler.set_stance("fail_on_recompile" if lap else "default"):
            ours = differentiate(compiled, *arguments, **options)
        assert_same_bits(ours, differentiate(split_in_two, *arguments, **options))


def test_checkpointing_and_autocast(device):
    def mixed(**arguments):
        with torch.autocast(device, torch.bfloat16):
            return checkpoint(split_in_two, **arguments, use_reentrant=False)

    (*tensors, upstream), options = case_of(90, torch.bfloat16)
    ours = differentiate(mixed, *tensors, upstream, dtype=torch.float32, **options)
    expected = differentiate(split_in_two, *tensors, upstream, **options)
    assert all(gradient.dtype == torch.float32 for gradient in ours.values())
    assert_same_bits([ours[name] for name in "kv"], [expected[name].float() for name in "kv"])


@pytest.mark.parametrize("dim", [64, 128, 512])
def test_ten_times_the_length_takes_no_more_memory_for_each_token(gpu, dim):
    def peak(tokens):
        # Autograd's thread may still hold the last pass's tensors, until it has run another.
        torch.ones((), requires_grad=True).exp().backward()
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        leaves = [
            t.requires_grad_() for t in inputs.dense(tokens, tokens, heads=(8, 2), dims=(dim, dim))
        ]
        out = softfuse.attention(*leaves, causal=True)
        torch.autograd.grad(out, leaves, out.detach())
        return torch.cuda.max_memory_allocated() - before

    assert peak(20_000) <= 10.5 * peak(2_000)


def test_only_what_is_wanted_gets_a_gradient(device):
    q, k, v = inputs.dense(30, 40)
    bias = torch.randn(40)
    softfuse.attention(q, k.requires_grad_(), v, bias=bias).sum().backward()
    assert (q.grad, v.grad, bias.grad) == (None, None, None)
    assert k.grad.any()
    check_gradients(q, k, v, bias=bias > 0)


def test_gradients_that_do_not_exist_say_so(device):
    q, k, v = inputs.dense(4, 4)
    with pytest.raises(NotImplementedError, match="alibi_slopes have no gradient"):
        softfuse.attention(q, k, v, alibi_slopes=torch.ones(1, requires_grad=True)).sum().backward()
    out, lse = softfuse.attention(q, k, v, return_lse=True)
    with pytest.raises(NotImplementedError, match="no forward-mode derivatives"):
        torch.func.jvp(lambda a: softfuse.merge_attention(a, lse, out, lse), (out,), (out,))
    out = softfuse.attention(q.requires_grad_(), k, v)
    (gradient,) = torch.autograd.grad(out.sum(), q, create_graph=True)
    with pytest.raises(NotImplementedError, match="attention has no second derivatives"):
        gradient.sum().backward()
