"""The loss against float64: shapes, options, and the ways that scratch cuts a call."""

import itertools
import re

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.helpers.losses import (
    OPTIONS,
    REDUCING,
    TYPES,
    check_loss,
    explain_loss,
    least_scratch,
    loss_inputs,
    relative_error,
    run_exactly,
    run_loss,
    with_options,
)

VOCAB_SIZE = 1000


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize(
    "shape",
    [(1, 1, 1), (3, 8, 5), (77, 123, 123), (255, 191, 63), (256, 192, 64), (257, 193, 65),
     (129, 769, 384), (700, 2049, 264), (40, 50257, 72), (300, 511, 1160),
     (384, 577, 520), (100, 30001, 776)],
)  # fmt: skip
def test_shapes(device, dtype, shape):
    check_loss(*loss_inputs(*shape, dtype, ignored=0))


@pytest.mark.tiny
@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("hidden_size", [72, 203])
@pytest.mark.parametrize("extra", [(), ("smoothing",)])
def test_every_option_at_once(device, dtype, hidden_size, extra):
    names = ["bias", "softcap", "scale", "shift", "z_loss", "classes", "stats", "none", *extra]
    inputs, options = with_options(names, loss_inputs((3, 100), 777, hidden_size, dtype))
    check_loss(*inputs, **options)
    check_loss(*inputs, **options, max_scratch_bytes=least_scratch(*inputs, **options))


@pytest.mark.parametrize(
    "pair", [pair for pair in itertools.combinations(OPTIONS, 2) if not set(pair) <= REDUCING]
)
def test_pairs_of_options(device, pair):
    inputs, options = with_options(pair, loss_inputs((2, 70), 300, 40, torch.float32))
    check_loss(*inputs, **options)


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("name", sorted(OPTIONS.keys() - {"stats", "none", "ignore"}))
def test_each_option_changes_the_answer(device, dtype, name):
    inputs, options = with_options([name], loss_inputs((2, 150), VOCAB_SIZE, 96, dtype))
    without = run_loss(*inputs).gradients["weight"].double()
    assert relative_error(check_loss(*inputs, **options).gradients["weight"], without) > 0.05


FROZEN = [(), ("weight", "bias"), ("hidden", "bias"), ("weight",), ("hidden", "weight")]


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("frozen", FROZEN)
@pytest.mark.parametrize("room", [1, 1.5, 3, 100])
def test_less_scratch_costs_no_accuracy(device, dtype, frozen, room):
    inputs = loss_inputs(900, 3000, 136, dtype)
    options = {"bias": torch.randn(3000).to(dtype), "frozen": frozen}
    options["max_scratch_bytes"] = int(room * least_scratch(*inputs, **options))
    assert explain_loss(*inputs, **options).workspace_bytes <= options["max_scratch_bytes"]
    check_loss(*inputs, **options)


@pytest.mark.parametrize("shape", [(200, 9000, 520), (600, 20000, 200), (1100, 9000, 520)])
def test_logits_kept_in_the_weights_gradient(device, shape):
    inputs = loss_inputs(*shape)
    limit = 2 * least_scratch(*inputs)
    reason = explain_loss(*inputs, max_scratch_bytes=limit).reason
    assert int(re.search(r"(\d+) in the weight's gradient", reason)[1]) > 1
    check_loss(*inputs, max_scratch_bytes=limit)


def test_blocks_that_come_twice(device):
    inputs = loss_inputs(4000, 600, 520, ignored=0.05)
    limit = 2 * least_scratch(*inputs)
    assert "does so twice" in explain_loss(*inputs, max_scratch_bytes=limit).reason
    check_loss(*inputs, max_scratch_bytes=limit)


def test_random_calls(device):
    @settings(max_examples=40)
    @given(
        shape=st.tuples(st.integers(3, 700), st.integers(8, 2500), st.integers(2, 300)),
        dtype=st.sampled_from(TYPES),
        names=st.sets(st.sampled_from(sorted(OPTIONS.keys() - REDUCING))),
        reducing=st.sets(st.sampled_from(sorted(REDUCING)), max_size=1),
        frozen=st.sampled_from(FROZEN),
        room=st.floats(1, 4),
    )
    def check(shape, dtype, names, reducing, frozen, room):
        torch.manual_seed(0)
        inputs, options = with_options(sorted(names | reducing), loss_inputs(*shape, dtype))
        options["frozen"] = frozen
        limit = int(room * least_scratch(*inputs, **options))
        check_loss(*inputs, **options, max_scratch_bytes=limit)

    check()


@pytest.mark.parametrize(("dtype", "limit"), [(torch.bfloat16, 0.004), (torch.float16, 0.0005)])
@pytest.mark.parametrize("sharpness", [1, 8])
def test_gradients_are_a_few_roundings_from_exact(device, dtype, limit, sharpness):
    inputs = loss_inputs(500, 5000, 128, dtype, sharpness=sharpness)
    ours, exact = (run(*inputs, reduction="sum").gradients for run in (run_loss, run_exactly))
    assert max(relative_error(ours[name], exact[name]) for name in exact) < limit


def test_float32_keeps_its_accuracy_over_a_long_same_sign_sum(device):
    hidden, weight = torch.rand(64, 16384), torch.rand(300, 16384) / 400
    check_loss(hidden, weight, torch.randint(300, (64,)), reduction="none")
