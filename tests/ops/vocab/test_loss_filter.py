"""`filter_eps`: what it leaves out, and what it must not."""

import pytest
import torch

from tests.helpers.checks import assert_same_bits
from tests.helpers.losses import (
    TYPES,
    assert_float32_close,
    assert_same_outcome,
    check_loss,
    least_scratch,
    loss_inputs,
    relative_error,
    run_exactly,
    run_loss,
)


def skewed_inputs(tokens, vocab_size, hidden_size, dtype):
    """Only one id in eight is ever likely, and those lie all over the vocabulary."""
    hidden, weight, _ = loss_inputs(tokens, vocab_size, hidden_size, dtype, sharpness=1)
    likely = torch.randperm(vocab_size)[: vocab_size // 8]
    hidden[:, 0], weight[:, 0] = 4, -3
    weight[likely, 0] = 0
    targets = likely[torch.randint(len(likely), (tokens,))]
    return (hidden, weight, targets.masked_fill(torch.rand(tokens) < 0.1, -100)), likely


@pytest.mark.tiny
@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("room", [1, 3, 100])
def test_unlikely_ids_are_left_out(device, dtype, room):
    inputs, likely = skewed_inputs(600, 4000, 72, dtype)
    options = {"bias": torch.randn(4000) / 10, "reduction": "sum", "filter_eps": 2**-12}
    options["max_scratch_bytes"] = room * least_scratch(*inputs, **options)
    ours, exact = run_loss(*inputs, **options), run_exactly(*inputs, **options)
    assert_float32_close(ours.loss, exact.loss)
    for name, gradient in exact.gradients.items():
        assert relative_error(ours.gradients[name], gradient) < 0.004
    is_touched = ours.gradients["bias"] != 0
    assert is_touched[likely].all()
    assert is_touched.sum() <= 1024
    assert not ours.gradients["weight"][~is_touched].any()


@pytest.mark.parametrize("frozen", [(), ("weight",), ("hidden",)])
@pytest.mark.parametrize("room", [1, 100])
def test_one_likely_id_or_target_keeps_its_tile(device, frozen, room):
    (hidden, weight, targets), likely = skewed_inputs(900, 4000, 72, torch.bfloat16)
    rare = torch.ones(4000, dtype=torch.bool).index_fill(0, likely, False).nonzero()[:, 0]
    targets[[5, 600]], targets[300] = rare[:2], likely[0]
    hidden[:, 1], weight[:, 1] = 0, 0
    hidden[300, 1], weight[rare[2], 1] = 4, 5
    options = {"filter_eps": 2**-12, "reduction": "sum", "frozen": frozen}
    options["max_scratch_bytes"] = room * least_scratch(hidden, weight, targets, **options)
    ours, exact = (run(hidden, weight, targets, **options) for run in (run_loss, run_exactly))
    for name, gradient in exact.gradients.items():
        rows = rare[:3] if name == "weight" else [5, 300, 600]
        for actual, expected in zip(ours.gradients[name][rows], gradient[rows], strict=True):
            assert relative_error(actual, expected) < 0.01


def test_tokens_that_are_sure_share_their_tiles(device):
    """Every other token gives id 0 nearly all of its probability, and the rest spread theirs."""
    hidden, weight = torch.zeros(512, 8), torch.zeros(1024, 8)
    hidden[::2, 0], weight[0, 0] = 12, 1
    targets = torch.zeros(512, dtype=torch.int64)
    ours = run_loss(hidden, weight, targets, reduction="sum", filter_eps=2**-12)
    exact = run_exactly(hidden, weight, targets, reduction="sum")
    assert exact.gradients["weight"][256:, 0].all()
    assert not ours.gradients["weight"][256:].any()
    assert_float32_close(ours.gradients["hidden"][1::2], exact.gradients["hidden"][1::2])


def test_a_flat_softmax_is_filtered_only_on_request(device):
    hidden, weight = torch.ones(128, 8).bfloat16(), torch.zeros(32768, 8).bfloat16()
    inputs = hidden, weight, torch.zeros(128, dtype=torch.int64)
    exact, filtered = (run_loss(*inputs, reduction="sum", filter_eps=e) for e in (None, "auto"))
    assert (exact.gradients["weight"][1:] == 2**-8).all()
    assert not filtered.gradients["weight"][256:].any()
    assert_same_bits(filtered.loss, exact.loss)


@pytest.mark.parametrize("dtype", TYPES)
def test_auto_is_the_types_epsilon_over_32(device, dtype):
    inputs, _ = skewed_inputs(300, 3000, 40, dtype)
    by_number = run_loss(*inputs, filter_eps=torch.finfo(dtype).eps / 32)
    assert_same_outcome(run_loss(*inputs, filter_eps="auto"), by_number)


def test_a_tiny_threshold_changes_nothing_but_the_order(device):
    inputs = loss_inputs((2, 200), 1500, 72, torch.float32)
    options = {"bias": torch.randn(1500), "class_weight": torch.rand(1500), "return_stats": True}
    check_loss(*inputs, **options, shift=1, softcap=5.0, label_smoothing=0.1, filter_eps=1e-30)


def test_smoothing_above_the_threshold_keeps_every_tile(device):
    inputs, _ = skewed_inputs(300, 2000, 40, torch.float32)
    check_loss(*inputs, label_smoothing=0.5, filter_eps=2**-12)


def test_long_runs_of_empty_tiles_repeat(gpu):
    """Their blocks get ahead of their own stores, which is when a tile can be lost."""
    hidden, weight, _ = loss_inputs(256, 128_000, 2304, sharpness=0.1)
    inputs = hidden, weight, torch.randint(128_000, (20,)).repeat(13)[:256]
    first = run_loss(*inputs, filter_eps="auto").gradients["weight"]
    runs = (run_loss(*inputs, filter_eps="auto").gradients["weight"] for _ in range(250))
    assert sum((gradient != first).any() for gradient in runs) == 0
