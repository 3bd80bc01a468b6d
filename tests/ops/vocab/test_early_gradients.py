"""A mean or a sum over many tokens, whose forward pass computes most of the gradients."""

from functools import partial

import pytest
import torch

import softfuse
from tests.helpers import post_training
from tests.helpers.checks import assert_same_bits, peak_bytes, poisoned_allocations
from tests.helpers.losses import (
    TYPES,
    check_loss,
    explain_loss,
    loss_inputs,
    relative_error,
    run_exactly,
    run_loss,
    with_options,
)
from tests.helpers.post_training import BETAS, divergence_inputs
from tests.helpers.recorder import Recorder

EARLY = "The forward pass differentiates"


def with_early_blocks(explain):
    """The option that gives the most token blocks."""
    for limit in range(2 << 20, 32 << 20, 1 << 19):
        try:
            if EARLY in explain(max_scratch_bytes=limit).reason:
                return {"max_scratch_bytes": limit}
        except ValueError:
            continue
    raise AssertionError("no bound gives early blocks")


def early(*inputs, **options):
    return options | with_early_blocks(partial(explain_loss, *inputs, **options))


def skip_float32_on_a_gpu(dtype):
    if dtype == torch.float32 and torch.get_default_device().type == "cuda":
        pytest.skip("planes have no running sums")


@pytest.mark.parametrize("dtype", TYPES, ids=str)
@pytest.mark.parametrize("hidden_size", [32, 224, 544])
def test_every_type_and_width(backend, dtype, hidden_size):
    skip_float32_on_a_gpu(dtype)
    inputs = loss_inputs(1700, 5003, hidden_size, dtype)
    check_loss(*inputs, **early(*inputs, **backend), upstream=[torch.tensor(1234.5)])


@pytest.mark.parametrize("frozen", ["hidden", "weight"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_one_gradient(backend, frozen, dtype):
    if frozen == "hidden":
        skip_float32_on_a_gpu(dtype)
    inputs = loss_inputs(1700, 5003, 96 if frozen == "hidden" else 77, dtype)
    check_loss(*inputs, **early(*inputs, frozen=(frozen,), **backend))


@pytest.mark.parametrize(
    "names",
    [("softcap", "scale", "sum"), ("shift", "ignore", "z_loss"), ("smoothing", "classes"),
     ("smoothing", "tensor_divisor", "stats")],
    ids="-".join,
)  # fmt: skip
def test_options(backend, names):
    inputs, options = with_options(names, loss_inputs((3, 600), 5003, 64))
    check_loss(*inputs, **early(*inputs, **options, **backend), upstream=[torch.tensor(-0.3)])


@pytest.mark.parametrize("ignored", [0.7, 0.99])
def test_blocks_without_tokens(backend, ignored):
    inputs = loss_inputs(1700, 5003, 64, ignored=ignored)
    check_loss(*inputs, **early(*inputs, **backend))


def test_every_token_ignored(backend):
    inputs = loss_inputs(1700, 5003, 64, ignored=1)
    outcome = run_loss(*inputs, **early(*inputs, **backend))
    assert not any(gradient.any() for gradient in outcome.gradients.values())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_a_block_whose_estimates_fail(backend, dtype):
    hidden, weight, targets = loss_inputs(1700, 5003, 64, dtype)
    hidden[300:310] *= 20
    inputs = hidden, weight, targets
    check_loss(*inputs, **early(*inputs, **backend), upstream=[torch.tensor(512.0)])


def test_float16_does_not_underflow_before_loss_scaling(backend):
    inputs = loss_inputs(1700, 5003, 64, torch.float16)
    options = early(*inputs, divisor=1e9, **backend)
    check_loss(*inputs, **options, upstream=[torch.tensor(1e9)])


def test_many_blocks_lose_no_accuracy(backend):
    inputs = loss_inputs(20_000, 1500, 32, ignored=0)
    options = early(*inputs, **backend)
    exact, ours = run_exactly(*inputs), run_loss(*inputs, **options)
    for name, gradient in exact.gradients.items():
        assert relative_error(ours.gradients[name], gradient) < 0.003


def test_statistics_with_gradients(backend):
    inputs = loss_inputs(1700, 5003, 64)
    check_loss(*inputs, **early(*inputs, return_stats=True, **backend))


@pytest.mark.parametrize("frozen", [(), ("weight",)], ids=str)
def test_a_divergence(backend, frozen):
    for beta in BETAS:
        inputs = divergence_inputs(1700, 2003, (64, 40)) | backend | {"beta": beta}
        inputs |= with_early_blocks(
            lambda inputs=inputs, **limit: post_training.explain(inputs | limit, frozen)
        )
        post_training.check(inputs, frozen=frozen)


def test_no_bit_depends_on_other_calls(device):
    hidden, weight, targets = loss_inputs((2, 1700), 5003, 64)
    leaves = hidden.requires_grad_(), weight.requires_grad_()
    options = early(hidden[0], weight, targets[0])

    def loss(index):
        return softfuse.linear_cross_entropy(hidden[index], weight, targets[index], **options)

    def step(total):
        return total, *torch.autograd.grad(0.7 * total, leaves, retain_graph=True)

    with poisoned_allocations():
        step(loss(0))
        alone = [step(loss(index)) for index in range(2)]
        for order in ([0, 1, 1], [1, 0, 0]):
            losses = [loss(0), loss(1)]
            for index in order:
                assert_same_bits(step(losses[index]), alone[index])


def test_losses_that_wait_hold_no_gradients(device):
    hidden, weight, targets = loss_inputs((6, 1700), 5003, 256)
    hidden.requires_grad_(), weight.requires_grad_()
    options = early(hidden[0], weight, targets[0])

    def wait():
        pairs = zip(hidden, targets, strict=True)
        return [softfuse.linear_cross_entropy(h, weight, t, **options) for h, t in pairs]

    saved = 6 * 40 * 1700
    assert (
        peak_bytes(wait) <= options["max_scratch_bytes"] + hidden[0].nbytes + weight.nbytes + saved
    )


def test_gradients_are_started_only_while_they_get_used(device):
    hidden, weight, targets = loss_inputs(1700, 5003, 64)
    loss = partial(softfuse.linear_cross_entropy, hidden.requires_grad_(), weight, targets)
    explain = partial(explain_loss, hidden, weight, targets, frozen=("weight",))
    loss = partial(loss, **with_early_blocks(explain))

    def forward_passes(step):
        step()
        with Recorder() as recorder:
            step()
        keeping = torch.ops.softfuse.linear_cross_entropy_keeping.default
        calls = [arguments for operator, arguments in recorder.calls if operator is keeping]
        return [bool(arguments[-2].numel()) for arguments in calls]

    assert forward_passes(loss) == [False]
    assert forward_passes(lambda: (loss() + loss()).backward()) == [False, False, True, True]
    assert forward_passes(lambda: loss().backward()) == [True]
