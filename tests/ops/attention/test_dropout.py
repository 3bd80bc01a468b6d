"""Dropout: its results, and the statistics of its generator."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import softfuse
from softfuse._reference_masks import dropout_factors
from tests.helpers import inputs
from tests.helpers.checks import assert_same_bits, capture
from tests.helpers.gradients import check_both_passes, run_backward

DROPOUT = {"dropout_p": 0.25, "dropout_seed": 7}


def survivors(queries, keys, *, batch=1, heads=(1, 1), dtype=torch.bfloat16, **options):
    """`[B, Hq, Sq, Sk]`, as the forward pass kept them. The values are the identity."""
    q, k, _ = inputs.dense(queries, keys, batch=batch, heads=heads, dtype=dtype)
    v = torch.eye(keys, dtype=dtype)[None, :, None].expand(batch, -1, heads[1], -1)
    return softfuse.attention(q * 0, k, v, **options).transpose(1, 2) != 0


@pytest.mark.parametrize("causal", [False, True])
def test_each_head_dim(backend, shape, causal):
    tensors = inputs.dense(210, 330, batch=2, heads=(4, 2), **shape)
    check_both_passes(*tensors, causal=causal, **DROPOUT, **backend)


@pytest.mark.parametrize("name", inputs.features(1))
def test_with_each_option(backend, family_shape, name):
    tensors = inputs.dense(150, 200, heads=(4, 2), **family_shape)
    check_both_passes(*tensors, **{name: inputs.features(4)[name]}, **DROPOUT, **backend)


@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("rate", [0.1, 0.9])
def test_packed_float16(backend, rate, deterministic):
    tensors, offsets = inputs.packed(
        [150, 0, 2, 70], [150, 5, 1500, 90], padding=2, heads=(2, 1), dtype=torch.float16
    )
    seed = torch.tensor([-5])
    check_both_passes(
        *tensors,
        **offsets,
        dropout_p=rate,
        dropout_seed=seed,
        deterministic=deterministic,
        **backend,
    )


def test_the_gradient_of_a_bias(backend):
    check_both_passes(
        *inputs.dense(100, 130, batch=2), bias=torch.randn(100, 130), **DROPOUT, **backend
    )


@pytest.mark.parametrize("dtype", [*inputs.HALVES, torch.float32], ids=str)
@pytest.mark.parametrize("keys", [64, 128, 256, 600])
def test_both_passes_of_every_kernel_drop_the_same(backend, dtype, keys):
    expected = dropout_factors(0.25, 7, range(2), (2, keys, keys), torch.get_default_device()) != 0
    assert torch.equal(
        survivors(keys, keys, batch=2, heads=(2, 1), dtype=dtype, **DROPOUT, **backend), expected
    )
    q, k, v = inputs.dense(keys, keys, batch=2, heads=(2, 2), dims=(64, keys), dtype=dtype)
    identity = torch.eye(keys, dtype=dtype)[None, :, None].expand_as(v)
    dv = run_backward(q * 0, k, v, [identity], **DROPOUT, **backend)["v"]
    assert torch.equal(dv.permute(0, 2, 3, 1) != 0, expected)


def test_the_lse_is_not_affected(backend):
    tensors = inputs.dense(100, 200)
    lses = (
        softfuse.attention(*tensors, return_lse=True, **each, **backend)[1]
        for each in ({}, DROPOUT)
    )
    torch.testing.assert_close(*lses)


def assert_standard_normal(scores):
    """Of many independent ones. The largest of a million is about 5."""
    assert scores.abs().max() < 6
    assert abs(scores.square().mean() - 1) < 6 * (2 / scores.numel()) ** 0.5


def standardised(rate, seed=3):
    kept = survivors(512, 512, batch=4, heads=(8, 1), dropout_p=rate, dropout_seed=seed)
    return (kept.float() - (1 - rate)) / (rate * (1 - rate)) ** 0.5


@pytest.mark.parametrize("rate", [0.02, 0.1, 0.5, 0.9])
def test_the_rate(rate):
    noise = standardised(rate)
    assert abs(noise.mean()) < 4 / noise.numel() ** 0.5
    assert_standard_normal(noise.sum((0, 1, 2)) / (32 * 512) ** 0.5)
    assert_standard_normal(noise.view(4, 2, 4, 512, 512).sum((2, 4)) / 2048**0.5)


@pytest.mark.parametrize("axis", range(4))
@pytest.mark.parametrize("rate", [0.1, 0.5])
def test_independence_along_each_axis(rate, axis):
    noise = standardised(rate).movedim(axis, 0).flatten(1)
    pairs = torch.triu_indices(len(noise), len(noise), 1)
    assert_standard_normal((noise @ noise.T)[pairs[0], pairs[1]] / noise.shape[1] ** 0.5)


def test_the_corners_of_rectangles_are_independent():
    """A product of two hashes could tie them together."""
    noise = standardised(0.5)
    for distance in (1, 2, 64):
        rows = noise[:, :, distance:] * noise[:, :, :-distance]
        corners = rows[..., distance:] * rows[..., :-distance]
        assert_standard_normal(corners.sum(-1) / corners.shape[-1] ** 0.5)


@pytest.mark.parametrize("other", [4, 3 + 2**32, 3 - 2**63])
def test_independence_between_seeds(other):
    products = standardised(0.5) * standardised(0.5, other)
    assert_standard_normal(products.sum(-1) / 512**0.5)


def test_pytorchs_generator_draws_the_seed(device):
    torch.manual_seed(1)
    first, second = (survivors(64, 64, dropout_p=0.5) for _ in range(2))
    torch.manual_seed(1)
    assert torch.equal(survivors(64, 64, dropout_p=0.5), first)
    assert not torch.equal(first, second)


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_checkpointing_recomputes_the_same(device, is_reentrant):
    def attend(*leaves):
        return softfuse.attention(*leaves, dropout_p=0.5, deterministic=True).square()

    def gradients(run):
        torch.manual_seed(1)
        leaves = [tensor.requires_grad_() for tensor in inputs.dense(70, 90)]
        run(*leaves).sum().backward()
        return [leaf.grad for leaf in leaves]

    assert_same_bits(
        gradients(lambda *leaves: checkpoint(attend, *leaves, use_reentrant=is_reentrant)),
        gradients(attend),
    )


def test_each_replay_of_a_graph_draws_anew(gpu):
    tensors = inputs.dense(64, 64)
    graph, out = capture(lambda: softfuse.attention(*tensors, dropout_p=0.5))
    graph.replay()
    first = out.clone()
    graph.replay()
    assert not torch.equal(out, first)


def test_vmap_gives_each_sample_its_own_call(device):
    stacks = [torch.stack([tensor] * 2) for tensor in inputs.dense(20, 30)]
    mapped = torch.vmap(lambda *tensors: softfuse.attention(*tensors, **DROPOUT))(*stacks)
    assert_same_bits(mapped[1], softfuse.attention(*(stack[1] for stack in stacks), **DROPOUT))


@pytest.mark.parametrize(
    "options",
    [
        *({"dropout_p": rate} for rate in (-0.1, 1, 1.5, float("nan"), "0.1", torch.tensor(0.1))),
        *(
            {"dropout_p": 0.1, "dropout_seed": seed}
            for seed in (0.5, torch.tensor([1, 2]), torch.tensor(1).int())
        ),
    ],
    ids=str,
)
def test_wrong_arguments(options):
    with pytest.raises(ValueError, match=[*options][-1]):
        softfuse.attention(*inputs.dense(5, 7), **options)
