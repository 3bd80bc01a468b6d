"""Several losses that wait for one backward pass."""

import gc
import weakref
from contextlib import nullcontext
from functools import partial

import pytest
import torch
from torch.nn.functional import cross_entropy, linear
from torch.utils.flop_counter import FlopCounterMode

import softfuse
from tests.helpers.checks import assert_same_bits, peak_bytes, poisoned_allocations
from tests.helpers.losses import least_scratch, loss_inputs, relative_error


def plain_loss(hidden, weight, targets):
    return cross_entropy(linear(hidden, weight), targets)


def pending(loss, hidden, weight, targets):
    return sum(loss(h, weight, t) for h, t in zip(hidden, targets, strict=True))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=["bfloat16", "autocast"])
def test_16_small_losses_take_less_than_plain_pytorch(device, dtype):
    hidden, weight, targets = loss_inputs(
        (16, 16), 128_000, 4096 if device == "cuda" else 32, dtype
    )
    leaves = hidden.requires_grad_(), weight.requires_grad_()

    def run(loss, with_backward):
        with torch.autocast(device, torch.bfloat16):
            total = pending(loss, *leaves, targets)
        if with_backward:
            torch.autograd.grad(total, leaves)

    run(plain_loss, True)  # cuBLAS keeps its workspace.
    for with_backward in (False, True):
        ours = peak_bytes(partial(run, softfuse.linear_cross_entropy, with_backward))
        assert ours < peak_bytes(partial(run, plain_loss, with_backward))


def test_one_bound_holds_for_all_that_wait(device):
    hidden, weight, targets = loss_inputs((6, 600), 9000, 264)
    leaves = hidden.requires_grad_(), weight.requires_grad_()
    limit = 4 * least_scratch(hidden[0], weight, targets[0])
    loss = partial(softfuse.linear_cross_entropy, max_scratch_bytes=limit)
    gradients = 2 * (hidden.nbytes + weight.nbytes)  # Autograd holds a sum and its next term.
    peak = peak_bytes(lambda: torch.autograd.grad(pending(loss, *leaves, targets), leaves))
    assert peak <= limit + gradients


@pytest.mark.parametrize("room", [2, 100])
def test_a_later_call_changes_no_bit_of_an_earlier_one(device, room):
    hidden, weight, targets = loss_inputs((2, 600), 9000, 264)
    leaves = hidden.requires_grad_(), weight.requires_grad_()
    limit = room * least_scratch(hidden[0], weight, targets[0])

    def loss(index):
        return softfuse.linear_cross_entropy(
            hidden[index], weight, targets[index], max_scratch_bytes=limit
        )

    with poisoned_allocations():
        alone = [torch.autograd.grad(loss(index), leaves) for index in range(2)]
        for order in ([0, 1], [1, 0]):
            losses = [loss(0), loss(1)]
            for index in order:
                assert_same_bits(torch.autograd.grad(losses[index], leaves), alone[index])


def saved_weight(loss):
    return loss.grad_fn.saved_tensors[1]


@pytest.mark.parametrize("is_frozen", [False, True])
@pytest.mark.parametrize("mode", [nullcontext, partial(FlopCounterMode, display=False)])
def test_calls_share_one_autocast_copy_and_leave_none_behind(device, is_frozen, mode):
    hidden, weight, targets = loss_inputs(9, 50, 16, torch.float32)
    hidden.requires_grad_(), weight.requires_grad_(not is_frozen)
    with torch.autocast(device, torch.bfloat16), mode():
        losses = [softfuse.linear_cross_entropy(hidden, weight, targets) for _ in range(3)]
    assert len({saved_weight(each).data_ptr() for each in losses}) == 1
    copy = weakref.ref(saved_weight(losses[0]).untyped_storage())
    gc.disable()
    try:
        sum(losses).backward()
        assert copy() is None
    finally:
        gc.enable()
    if not is_frozen:
        (exact,) = torch.autograd.grad(3 * plain_loss(hidden, weight, targets), weight)
        assert relative_error(weight.grad, exact) < 0.02


@pytest.mark.parametrize("changed", [torch.Tensor.detach, lambda weight: weight.data])
def test_a_shared_copy_is_never_stale(device, changed):
    hidden, weight, targets = loss_inputs(9, 50, 16, torch.float32)
    with torch.autocast(device, torch.bfloat16):
        first = softfuse.linear_cross_entropy(hidden, weight.requires_grad_(), targets)
        changed(weight).mul_(2)
        second = softfuse.linear_cross_entropy(hidden, weight, targets)
        assert_same_bits(second, softfuse.linear_cross_entropy(hidden, weight.clone(), targets))
    assert first != second


def test_autocast_regions_share_nothing(device):
    hidden, weight, targets = loss_inputs(9, 50, 16, torch.float32)
    leaves = hidden.requires_grad_(), weight.requires_grad_()
    loss = torch.autocast(device, torch.bfloat16)(softfuse.linear_cross_entropy)
    alone = torch.autograd.grad(loss(*leaves, targets), leaves)
    losses = [loss(*leaves, targets) for _ in range(512)]
    weight.data.neg_()
    loss(*leaves, targets)
    weight.data.neg_()
    for total, one in zip(torch.autograd.grad(sum(losses), leaves), alone, strict=True):
        assert relative_error(total, 512 * one) < 1e-5


@pytest.mark.slow
def test_a_compiled_graph_holds_two_weight_gradients_at_a_time(device):
    hidden, weight, targets = loss_inputs((8, 4), 1 << 16, 256, torch.float32)
    leaves = hidden.requires_grad_(), weight.requires_grad_()
    eager = partial(pending, softfuse.linear_cross_entropy)
    compiled = torch.compile(eager, fullgraph=True)

    def run(function):
        return torch.autograd.grad(function(*leaves, targets), leaves)

    torch.testing.assert_close(run(compiled), run(eager))
    assert peak_bytes(partial(run, compiled)) < 3 * weight.nbytes
