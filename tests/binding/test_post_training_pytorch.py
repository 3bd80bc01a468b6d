"""Log-probabilities and divergences as PyTorch sees them."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import softfuse
from tests.helpers.checks import assert_same_bits, capture
from tests.helpers.losses import relative_error
from tests.helpers.post_training import divergence_inputs, log_prob_inputs


@pytest.fixture(params=["log_probs", "kl_divergence"])
def case(request, device):
    """A scalar loss of (hidden, weight, *constants), and those arguments."""
    if request.param == "log_probs":
        inputs = log_prob_inputs(30, 400, 16, 3, torch.float32)

        def loss(*tensors):
            return sum(result.square().mean() for result in softfuse.linear_log_probs(*tensors))
    else:
        inputs = divergence_inputs(30, 400, (16, 24), torch.float32)

        def loss(*tensors):
            return softfuse.linear_kl_divergence(*tensors[:4], keep=tensors[4], beta=0.4)

    hidden, weight, *constants = inputs.values()
    return loss, (hidden.requires_grad_(), weight.requires_grad_(), *constants)


def gradients(loss, tensors):
    return torch.autograd.grad(loss(*tensors), tensors[:2])


def assert_near(actual, expected, tolerance=1e-6):
    assert (
        max(relative_error(a, b.double()) for a, b in zip(actual, expected, strict=True))
        < tolerance
    )


@pytest.mark.parametrize("dynamic", [False, True])
def test_one_compiled_graph(case, dynamic):
    loss, tensors = case
    torch.compiler.reset()
    compiled = torch.compile(loss, fullgraph=True, dynamic=dynamic, backend="aot_eager")
    assert_near(gradients(compiled, tensors), gradients(loss, tensors))


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpointing(case, use_reentrant):
    loss, tensors = case
    checkpoint(loss, *tensors, use_reentrant=use_reentrant).backward()
    assert_same_bits(tuple(tensor.grad for tensor in tensors[:2]), gradients(loss, tensors))


def test_per_sample_gradients(case):
    loss, (hidden, *others) = case
    samples = torch.stack([hidden, 2 * hidden]).detach()
    mapped = torch.vmap(lambda sample: torch.func.grad(loss)(sample, *others))(samples)
    assert_near(mapped, [gradients(loss, (s.requires_grad_(), *others))[0] for s in samples])


def test_autocast_rounds_every_operand(case, device):
    loss, tensors = case
    with torch.autocast(device, torch.bfloat16):
        actual = gradients(loss, tensors)
    rounded = [t.bfloat16() if t.is_floating_point() else t for t in tensors]
    assert_same_bits(actual, tuple(gradient.float() for gradient in gradients(loss, rounded)))


def test_second_derivatives_are_refused(case):
    loss, tensors = case
    (gradient,) = torch.autograd.grad(loss(*tensors), tensors[0], create_graph=True)
    with pytest.raises(NotImplementedError, match="no second derivatives"):
        gradient.sum().backward()


@pytest.mark.parametrize("is_frozen", [False, True])
def test_a_frozen_head_costs_no_weight_gradient(case, is_frozen):
    loss, tensors = case
    tensors[1].requires_grad_(not is_frozen)
    with FlopCounterMode(display=False) as counter:
        loss(*tensors).backward()
    teacher_width = 24 if len(tensors) > 3 else 0
    assert counter.get_total_flops() == 2 * 30 * 400 * (
        16 * (2 if is_frozen else 3) + teacher_width
    )


def test_the_fake_kernels_agree(case):
    loss, tensors = case
    name = "linear_log_probs" if len(tensors) == 3 else "linear_kl_divergence"
    operator = getattr(torch.ops.softfuse, name).default
    graph = torch.fx.experimental.proxy_tensor.make_fx(lambda *t: loss(*t))(
        *(t.detach() for t in tensors)
    )
    (node,) = (node for node in graph.graph.nodes if node.target is operator)
    inputs = iter(tensors)
    torch.library.opcheck(
        operator,
        tuple(next(inputs) if isinstance(a, torch.fx.Node) else a for a in node.args),
        test_utils=("test_schema", "test_autograd_registration", "test_faketensor"),
    )


def test_a_graph_replays_with_changed_inputs(case, device):
    if device == "cpu":
        pytest.skip("needs a GPU")
    loss, tensors = case
    graph, replayed = capture(lambda: gradients(loss, tensors))
    tensors[-1].copy_(tensors[-1].roll(1, 0))
    graph.replay()
    assert_same_bits(replayed, gradients(loss, tensors))


def test_the_modules_are_linear_layers_with_options(device):
    inputs = divergence_inputs(30, 400, (16, 24), torch.float32)
    hidden, teacher = inputs["hidden"], (inputs["teacher_hidden"], inputs["teacher_weight"])
    ids = torch.randint(400, (30, 2))
    linear = torch.nn.Linear(16, 400)
    options = {"bias": linear.bias, "softcap": 2.0}
    for kind, operator, operands in (
        (softfuse.LinearLogProbs, softfuse.linear_log_probs, (ids,)),
        (softfuse.LinearKLDivergence, softfuse.linear_kl_divergence, teacher),
    ):
        head = kind(16, 400, bias=True, softcap=2.0, logit_scale=9)
        head.load_state_dict(linear.state_dict())
        assert_same_bits(
            head(hidden, *operands, logit_scale=1),
            operator(hidden, linear.weight, *operands, **options),
        )
        torch.testing.assert_close(head(hidden), 2 * torch.tanh(4.5 * linear(hidden)))
        with pytest.raises(TypeError, match=f"{operator.__name__} has no option 'shift'"):
            kind(16, 400, shift=1)
