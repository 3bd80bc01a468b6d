import pytest
import torch
from torch.nn.functional import cross_entropy

import softfuse
from softfuse.compat import cut_cross_entropy as cce
from softfuse.compat.liger import LigerFusedLinearCrossEntropyLoss
from tests.checks import assert_same_bits
from tests.losses import assert_float32_close, loss_inputs, relative_error


def test_apples_order_of_arguments(device):
    e, c, targets = loss_inputs((2, 30), 500, 32)
    bias = torch.randn(500)
    expected, stats = softfuse.linear_cross_entropy(
        e, c, targets, bias=bias, softcap=3.0, reduction="none", shift=1, return_stats=True
    )
    result = cce.linear_cross_entropy(e, c, targets, bias, -100, 3.0, "none", True, True)
    assert_same_bits(result, (expected, stats.lse))
    module = cce.LinearCrossEntropy(-100, 3.0, "none", 1)
    assert_same_bits(module(e, c, targets, bias), expected)


@pytest.mark.parametrize(
    ("options", "is_filtered"),
    [
        ({}, True),
        ({"accum_c_fp32": True, "impl": "CCE"}, True),
        ({"filter_eps": None}, False),
        ({"filter_c_grad": False}, False),
        ({"impl": "cce_exact"}, False),
        ({"impl": "torch_compile"}, False),
    ],
    ids=str,
)
def test_apple_filters_by_default(device, options, is_filtered):
    c = torch.zeros(8192, 16, dtype=torch.bfloat16, requires_grad=True)
    e, targets = torch.ones(8, 16, dtype=torch.bfloat16), torch.zeros(8, dtype=torch.int64)
    cce.linear_cross_entropy(e, c, targets, **options).backward()
    assert c.grad[-1, 0] == (0 if is_filtered else 2**-13)


def test_apple_refuses_by_name():
    inputs = loss_inputs(4, 8, 16)
    with pytest.raises(NotImplementedError, match="impl='other'"):
        cce.linear_cross_entropy(*inputs, impl="other")
    with pytest.raises(NotImplementedError, match="reduce_e_grad"):
        cce.linear_cross_entropy(
            *inputs, vocab_parallel_options=cce.VocabParallelOptions(0, 8, None, False)
        )


@pytest.mark.parametrize("scales", [False, True])
@pytest.mark.parametrize("is_weighted", [False, True])
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_liger(device, reduction, is_weighted, scales):
    hidden, weight, targets = loss_inputs(60, 20, 32, torch.float32)
    leaves = hidden.requires_grad_(), weight.requires_grad_(), torch.randn(20, requires_grad=True)
    class_weight = torch.rand(20) if is_weighted else None
    options = class_weight, -100, 0.01, 0.1, reduction, 5.0
    ours = LigerFusedLinearCrossEntropyLoss(*options, True, torch.float32, scales, True, True)(
        weight, hidden, targets, leaves[2]
    )

    kept = targets >= 0
    logits = 5 * torch.tanh((hidden.double() @ weight.double().T + leaves[2]) / 5)
    weights = class_weight.double() if is_weighted else logits.new_ones(20)
    factor = (-cross_entropy(logits, targets, reduction="none")).exp().detach() if scales else 1
    losses = factor * cross_entropy(logits, targets, weights, reduction="none", label_smoothing=0.1)
    z_losses = factor * 0.01 * logits.logsumexp(1) ** 2 * kept
    hits = (logits.argmax(1) == targets).double()
    if reduction == "mean":
        losses, z_losses = losses / weights[targets[kept]].sum(), z_losses / kept.sum()
    if reduction != "none":
        losses, z_losses, hits = losses.sum(), z_losses.sum(), hits.sum() / kept.sum()

    assert_float32_close(ours.loss, losses + z_losses)
    assert_float32_close(ours.z_loss, z_losses)
    assert_float32_close(ours.token_accuracy, hits)
    assert ours.predicted_tokens.equal(logits.argmax(1).where(kept, -1))
    gradients = (torch.autograd.grad(loss.sum(), leaves) for loss in (ours.loss, losses + z_losses))
    assert all(relative_error(a, b) < 2e-5 for a, b in zip(*gradients, strict=True))
    alone = LigerFusedLinearCrossEntropyLoss(*options, use_token_scaling=scales)
    assert_float32_close(alone(weight, hidden, targets, leaves[2]), losses + z_losses)
