"""The gradient of the loss's entropy."""

import pytest
import torch

from tests.helpers.losses import (
    OPTIONS,
    TYPES,
    check_loss,
    least_scratch,
    loss_inputs,
    relative_error,
    run_exactly,
    run_loss,
    with_options,
)


@pytest.mark.parametrize("dtype", TYPES, ids=str)
@pytest.mark.parametrize("sharpness", [0.5, 2, 8])
def test_the_entropy_alone_beside_masked_ids(backend, dtype, sharpness):
    hidden, weight, targets = loss_inputs(300, 3000, 64, dtype, sharpness=sharpness)
    bias = torch.randn(3000).masked_fill(torch.arange(3000) % 7 == 0, -torch.inf)
    upstream = [torch.zeros(()), *torch.zeros(2, 300), torch.randn(300)]
    options = {"bias": bias, "return_stats": True, "upstream": upstream, **backend}
    ours = check_loss(hidden, weight, targets.masked_fill(targets % 7 == 0, 1), **options)
    assert ours.gradients["hidden"].any()


@pytest.mark.parametrize("dtype", TYPES, ids=str)
@pytest.mark.parametrize("name", sorted(OPTIONS.keys() - {"stats", "none"}))
def test_the_entropy_beside_each_option(backend, dtype, name):
    inputs, options = with_options([name, "stats"], loss_inputs((2, 150), 700, 40, dtype))
    tokens = inputs[2][..., options.get("shift", 0) :].shape
    upstream = [torch.tensor(1.0), *torch.randn(3, *tokens) / 100]
    options |= backend
    check_loss(*inputs, **options, upstream=upstream)
    least = least_scratch(*inputs, **options)
    check_loss(*inputs, **options, upstream=upstream, max_scratch_bytes=least)


@pytest.mark.parametrize("bonus", [0.01, 1, 3, 100])
@pytest.mark.parametrize("sharpness", [0.01, 2, 12])
@pytest.mark.parametrize("is_likeliest", [False, True])
def test_no_size_of_an_entropy_bonus_costs_accuracy(backend, bonus, sharpness, is_likeliest):
    hidden, weight, targets = loss_inputs(300, 3000, 64, sharpness=sharpness)
    if is_likeliest:
        targets = (hidden.float() @ weight.float().T).argmax(-1)
    upstream = [torch.ones(()), *torch.zeros(2, 300), torch.full((300,), -bonus * 1.0)]
    options = {"reduction": "sum", "return_stats": True, "upstream": upstream, **backend}
    ours, exact = (run(hidden, weight, targets, **options) for run in (run_loss, run_exactly))
    for name, gradient in exact.gradients.items():
        assert relative_error(ours.gradients[name], gradient) < 0.004


@pytest.mark.parametrize("dtype", TYPES, ids=str)
def test_an_overflowed_upstream_gradient_shows(backend, dtype):
    upstream = [torch.tensor(torch.inf), *torch.zeros(2, 300), torch.full((300,), 1e-3)]
    inputs = loss_inputs(300, 3000, 64, dtype)
    gradients = run_loss(*inputs, return_stats=True, upstream=upstream, **backend).gradients
    assert not any(gradient.isfinite().all() for gradient in gradients.values())
