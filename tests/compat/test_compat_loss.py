import pytest
import torch
from torch.nn.functional import cross_entropy

import softfuse
from softfuse.compat import cut_cross_entropy as cce
from softfuse.compat import liger
from softfuse.compat import torch as compat_torch
from softfuse.compat.liger import (
    LigerFusedLinearCrossEntropyFunction,
    LigerFusedLinearCrossEntropyLoss,
)
from tests.helpers.checks import assert_same_bits
from tests.helpers.losses import assert_float32_close, loss_inputs, relative_error
from tests.helpers.post_training import divergence_inputs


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
        ({}, False),
        ({"accum_c_fp32": True, "filter_e_grad": True, "filter_c_grad": True}, False),
        ({"filter_eps": "auto"}, True),
        ({"filter_eps": "high"}, True),
        ({"filter_eps": 2**-10}, True),
        ({"filter_eps": 2**-20}, False),
        ({"impl": "cce"}, True),
        ({"impl": cce.LinearCrossEntropyImpl.CCE}, True),
        ({"impl": "cce", "filter_eps": None}, False),
        ({"impl": "cce", "filter_c_grad": False}, False),
        ({"impl": "cce_exact", "filter_eps": "auto"}, False),
        ({"impl": "torch_compile"}, False),
    ],
    ids=str,
)
@pytest.mark.parametrize("is_module", [False, True])
def test_apple_filters_only_when_asked(device, options, is_filtered, is_module):
    c = torch.zeros(32768, 16, dtype=torch.bfloat16, requires_grad=True)
    e, targets = torch.ones(128, 16, dtype=torch.bfloat16), torch.zeros(128, dtype=torch.int64)
    options = {"reduction": "sum", **options}
    if is_module:
        cce.LinearCrossEntropy(**options)(e, c, targets).backward()
    else:
        cce.linear_cross_entropy(e, c, targets, **options).backward()
    assert c.grad[-1, 0] == 0 if is_filtered else (c.grad[1:] == 2**-8).all()


@pytest.mark.parametrize("impl", [None, "cce", cce.LinearCrossEntropyImpl.CCE_EXACT], ids=str)
def test_apple_compiles(device, impl):
    inputs, module = loss_inputs(30, 100, 32), cce.LinearCrossEntropy(impl=impl)
    compiled = torch.compile(module, fullgraph=True, backend="aot_eager")
    assert_same_bits(compiled(*inputs), module(*inputs))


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


@pytest.mark.parametrize("is_compiled", [False, True])
def test_ligers_function(device, is_compiled):
    hidden, weight, targets = loss_inputs(60, 20, 32, torch.float32)
    leaves = hidden.requires_grad_(), weight.requires_grad_(), torch.randn(20, requires_grad=True)
    options = torch.rand(20), -100, 0.01, 0.1, "sum", 5.0, True, None, False, True, True
    expected = LigerFusedLinearCrossEntropyLoss(*options)(weight, hidden, targets, leaves[2])

    @torch.compile(fullgraph=True, backend="aot_eager", disable=not is_compiled)
    def apply(*arguments):
        return LigerFusedLinearCrossEntropyFunction.apply(hidden, weight, targets, *arguments)

    results = apply(leaves[2], *options, None, None, 1)
    torch.testing.assert_close(results, (*vars(expected).values(),))
    gradients = (torch.autograd.grad(loss, leaves) for loss in (results[0], expected.loss))
    assert all(relative_error(a, b) < 2e-5 for a, b in zip(*gradients, strict=True))
    loss, *rest = apply()
    assert rest == [None] * 3
    assert_float32_close(loss, cross_entropy(hidden.double() @ weight.double().T, targets))


def test_ligers_z_loss_has_its_gradient(device):
    hidden, weight, targets = loss_inputs(60, 20, 32, torch.float32, ignored=0)
    module = LigerFusedLinearCrossEntropyLoss(lse_square_scale=0.1, return_z_loss=True)
    ours = module(weight.requires_grad_(), hidden, targets).z_loss
    exact = 0.1 * (hidden.double() @ weight.double().T).logsumexp(1).square().mean()
    assert relative_error(*(torch.autograd.grad(x, weight)[0] for x in (ours, exact))) < 2e-5


@pytest.mark.parametrize("beta", [0, 0.2, 1])
@pytest.mark.parametrize("has_labels", [False, True])
def test_ligers_jsd(device, beta, has_labels):
    hidden, weight, *teacher, keep = divergence_inputs(20, 300, (16, 24), torch.float32).values()
    labels = torch.where(keep, 5, 7) if has_labels else None
    expected = softfuse.linear_kl_divergence(
        hidden, weight, *teacher, beta=beta, temperature=2, keep=keep if has_labels else None
    )
    tensors = hidden, weight, *teacher, labels
    assert liger.LigerFusedLinearJSD(beta, 7, 2)(*tensors) == expected
    assert liger.liger_fused_linear_jsd(*tensors, beta, 7, 2) == expected
    assert (
        liger.LigerFusedLinearJSDFunction.apply(*tensors, beta, 7, 2, None, None, None) == expected
    )


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize(("batch", "axes"), [((9,), ()), ((), ()), ((9,), (2, 3))])
@pytest.mark.parametrize("has_options", [False, True])
def test_pytorchs_linear_cross_entropy(device, reduction, batch, axes, has_options):
    leaves = [
        torch.randn(shape, requires_grad=True)
        for shape in ((*batch, 16), (11, *axes, 16), (11, *axes))
    ]
    hidden, weight, bias = leaves
    target = torch.randint(11, (*batch, *axes))
    options = {"weight": torch.rand(11), "ignore_index": 3, "label_smoothing": 0.1}
    options = (options if has_options else {}) | {"reduction": reduction}
    ours = compat_torch.linear_cross_entropy(hidden, weight, target, linear_bias=bias, **options)
    logits = torch.tensordot(hidden, weight, ([-1], [-1])) + bias
    theirs = torch.nn.functional.cross_entropy(logits, target, **options)
    torch.testing.assert_close(
        *((loss, *torch.autograd.grad(loss.sum(), leaves)) for loss in (ours, theirs)),
        rtol=1e-4,
        atol=1e-5,
    )


def test_pytorchs_loss_has_the_inputs_type_and_takes_no_probabilities(device):
    hidden, weight, targets = loss_inputs(4, 8, 16)
    assert compat_torch.linear_cross_entropy(hidden, weight, targets).dtype == torch.bfloat16
    with torch.autocast(device, torch.bfloat16):
        assert compat_torch.linear_cross_entropy(hidden, weight, targets).dtype == torch.float32
    with pytest.raises(NotImplementedError, match="class probabilities"):
        compat_torch.linear_cross_entropy(hidden, weight, torch.rand(4, 8))
