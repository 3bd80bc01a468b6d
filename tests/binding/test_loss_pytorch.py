"""The loss as PyTorch sees it: autograd, autocast, the compiler, and the module."""

import contextlib
import copy

import numpy
import pytest
import torch
from torch import distributed
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import softfuse
from tests.helpers.checks import assert_same_bits, automatic_backend, poisoned_allocations
from tests.helpers.losses import (
    assert_same_outcome,
    differentiate,
    explain_loss,
    least_scratch,
    loss_inputs,
    relative_error,
    run_exactly,
    run_loss,
)
from tests.helpers.recorder import Recorder


def leaves(*shape, **options):
    hidden, weight, targets = loss_inputs(*shape, **options)
    return hidden.requires_grad_(), weight.requires_grad_(), targets


def borrowing(inputs):
    options = {"max_scratch_bytes": 2 * least_scratch(*inputs)}
    assert " 0 in the weight's gradient" not in explain_loss(*inputs, **options).reason
    return options


@pytest.mark.parametrize("hooks", [contextlib.nullcontext, "copies"])
@pytest.mark.parametrize("borrows", [False, True])
def test_a_second_backward_pass_gives_the_same_bits(device, borrows, hooks):
    inputs = leaves(600, 9000, 264)
    originals = [tensor.clone() for tensor in inputs]
    copies = torch.autograd.graph.saved_tensors_hooks(torch.detach, torch.clone)
    with copies if hooks == "copies" else hooks():
        loss = softfuse.linear_cross_entropy(*inputs, **borrowing(inputs) if borrows else {})
    first = torch.autograd.grad(loss, inputs[:2], retain_graph=True)
    expected = [gradient.clone() for gradient in first]
    first[1].zero_()
    assert_same_bits(torch.autograd.grad(loss, inputs[:2], retain_graph=True), expected)
    assert_same_bits(torch.autograd.grad(loss / 2, inputs[:2]), [g / 2 for g in expected])
    assert not first[1].any()
    assert_same_bits(inputs, originals)


def off_alignment(tensor):
    return tensor.new_empty(tensor.numel() + 16)[16:].view(tensor.shape).copy_(tensor)


@pytest.mark.parametrize(
    "pack",
    [
        torch.clone,
        torch.Tensor.contiguous,
        off_alignment,
        lambda tensor: tensor.clone() if tensor.dtype == torch.uint8 else tensor,
    ],
)
@pytest.mark.parametrize("is_column_major", [False, True])
def test_hooks_may_move_what_is_saved(device, pack, is_column_major):
    hidden, weight, targets = loss_inputs(40, 3000, 264, torch.float32)
    inputs = hidden, weight.T.contiguous().T if is_column_major else weight, targets
    exact = run_exactly(*inputs).gradients.values()
    wanted = [tensor.requires_grad_() for tensor in inputs[:2]]
    for room in (1.2, 1.5, 2):
        limit = int(room * least_scratch(*inputs))
        with torch.autograd.graph.saved_tensors_hooks(lambda t: pack(t.detach()), pack):
            loss = softfuse.linear_cross_entropy(*inputs, max_scratch_bytes=limit)
        for _ in range(2):
            gradients = torch.autograd.grad(loss, wanted, retain_graph=True)
            assert max(map(relative_error, gradients, exact)) < 2e-5


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpointing(device, use_reentrant):
    inputs = leaves(600, 9000, 264)
    options = borrowing(inputs)
    checkpoint(
        lambda *tensors: softfuse.linear_cross_entropy(*tensors, **options),
        *inputs,
        use_reentrant=use_reentrant,
    ).backward()
    assert_same_bits(
        [t.grad for t in inputs[:2]], [*run_loss(*inputs, **options).gradients.values()]
    )


@pytest.mark.parametrize("borrows", [False, True])
def test_selective_checkpointing_may_skip_the_forward_pass(device, borrows):
    inputs = leaves(600, 9000, 264)
    options = borrowing(inputs) if borrows else {}
    saved = [torch.ops.softfuse.linear_cross_entropy_keeping.default]
    with poisoned_allocations():
        checkpoint(
            lambda *tensors: softfuse.linear_cross_entropy(*tensors, **options),
            *inputs,
            use_reentrant=False,
            context_fn=lambda: create_selective_checkpoint_contexts(saved),
        ).backward()
    assert_same_bits(
        [t.grad for t in inputs[:2]], [*run_loss(*inputs, **options).gradients.values()]
    )


def test_the_borrowed_gradient_is_not_copied(device):
    inputs = leaves(600, 9000, 264)
    addresses = []
    inputs[1].register_hook(lambda gradient: addresses.append(gradient.data_ptr()))
    softfuse.linear_cross_entropy(*inputs, **borrowing(inputs)).backward()
    assert addresses == [inputs[1].grad.data_ptr()]


def test_only_the_statistics_need_a_gradient(device):
    def of_log_probs(function):
        return lambda **arguments: function(**arguments, return_stats=True)[1].log_prob.sum()

    inputs = loss_inputs(100, 500, 32, torch.float32)
    ours, exact = (
        differentiate(of_log_probs(module.linear_cross_entropy), *inputs).gradients
        for module in (softfuse, softfuse.reference)
    )
    assert max(relative_error(ours[name], exact[name]) for name in exact) < 2e-5
    _, stats = softfuse.linear_cross_entropy(*leaves(4, 8, 16), return_stats=True)
    assert [stat.requires_grad for stat in stats] == [True, True, True, False]


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_second_derivatives_are_refused(device, smoothing):
    inputs = leaves(4, 8, 16)
    loss = softfuse.linear_cross_entropy(*inputs, label_smoothing=smoothing)
    (gradient,) = torch.autograd.grad(loss, inputs[0], create_graph=True)
    with pytest.raises(NotImplementedError, match="second derivatives"):
        (gradient.sum() + inputs[0].sum()).backward()


@pytest.mark.parametrize("hidden_type", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("has_bias", [False, True])
def test_autocast(device, hidden_type, has_bias):
    hidden, weight, targets = loss_inputs(4, 8, 32, ignored=0)
    inputs = hidden.to(hidden_type), weight.float(), targets
    bias = torch.randn(8) if has_bias else None
    with torch.autocast(device, dtype=torch.bfloat16):
        ours = run_loss(*inputs, bias=bias)
    narrow = run_loss(hidden, weight, targets, bias=bias)
    assert_same_bits(ours.loss, narrow.loss)
    assert_same_bits(ours.gradients["hidden"], narrow.gradients["hidden"].to(hidden_type))
    assert_same_bits(ours.gradients["weight"], narrow.gradients["weight"].float())
    assert_same_bits(ours.gradients.get("bias"), narrow.gradients.get("bias"))


@pytest.mark.parametrize(
    "options",
    [{"label_smoothing": 0.1, "shift": 1, "reduction": "none", "return_stats": True},
     {"label_smoothing": 0.1, "filter_eps": "auto", "frozen": ("hidden",)}],
)  # fmt: skip
def test_opcheck(device, options):
    # Smoothing under a softcap keeps no logits, so these are the operators that a compiler traces.
    with Recorder() as recorder:
        run_loss(*loss_inputs((2, 150), 300, 32), bias=torch.randn(300), softcap=9.0, **options)
    forward, (backward, arguments) = recorder.calls
    torch.library.opcheck(*forward)
    torch.library.opcheck(backward, [a.detach() if torch.is_tensor(a) else a for a in arguments])


def test_the_operators_that_keep_logits_declare_what_they_write(device):
    inputs = loss_inputs(600, 9000, 264)
    options = borrowing(inputs)
    with Recorder() as recorder:
        run_loss(*inputs, **options)
    assert ["keeping" in operator.name() for operator, _ in recorder.calls] == [True, True]
    for operator, arguments in recorder.calls:
        arguments = [a.detach() if torch.is_tensor(a) else a for a in arguments]
        torch.library.opcheck(operator, arguments, test_utils=("test_schema", "test_faketensor"))


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_a_full_graph_with_dynamic_shapes(device, backend):
    def step(hidden, weight, targets, bias):
        options = {"shift": 1, "z_loss": 0.01, "return_stats": True, "filter_eps": 1e-9}
        loss, stats = softfuse.linear_cross_entropy(hidden, weight, targets, bias=bias, **options)
        return 2 * loss + stats.lse.mean() + stats.entropy.mean()

    torch.compiler.reset()
    compiled = torch.compile(step, fullgraph=True, dynamic=True, backend=backend)
    for lap, tokens in enumerate([(2, 128), (3, 300)]):
        inputs = loss_inputs(tokens, 4096, 32, torch.float32, ignored=0.25)
        bias = torch.randn(4096)
        with torch.compiler.set_stance("fail_on_recompile" if lap else "default"):
            ours = differentiate(compiled, *inputs, bias=bias)
        eager = differentiate(step, *inputs, bias=bias)
        torch.testing.assert_close(ours.loss, eager.loss)
        torch.testing.assert_close(ours.gradients, eager.gradients)


@pytest.mark.parametrize("number", [int, float, numpy.int64])
def test_a_changing_divisor_is_not_compiled_in(number):
    inputs = loss_inputs(9, 50, 16, torch.float32)
    torch.compiler.reset()
    compiled = torch.compile(softfuse.linear_cross_entropy, fullgraph=True, backend="aot_eager")
    for count in range(2, 14):
        expected = softfuse.linear_cross_entropy(*inputs, divisor=count)
        torch.testing.assert_close(compiled(*inputs, divisor=number(count)), expected)


def test_vmap_takes_constant_tensors():
    hidden, weight, targets = loss_inputs((2, 9), 50, 16, torch.float32)

    def loss(hidden, targets):
        options = {"class_weight": weight[:, 0].abs(), "divisor": torch.tensor(3)}
        return softfuse.linear_cross_entropy(hidden, weight, targets, **options)

    assert_same_bits(torch.vmap(loss)(hidden, targets), torch.stack([*map(loss, hidden, targets)]))


def test_meta_tensors():
    with torch.device("meta"):
        ours = run_loss(*loss_inputs((2, 9), 50, 16), shift=2, reduction="none")
    assert (ours.loss.shape, ours.gradients["hidden"].shape) == ((2, 7), (2, 9, 16))


def test_explain_says_what_is_kept(device):
    inputs = loss_inputs(300, 700, 64)
    assert "keeps 1 of them" in explain_loss(*inputs).reason
    assert "keeps 0 of them" in explain_loss(*inputs, label_smoothing=0.1, softcap=9.0).reason
    explanation = explain_loss(*inputs, frozen=("hidden", "weight"))
    assert explanation.backend == automatic_backend(device)
    assert "keeps" not in explanation.reason


def test_the_module(device):
    options = {"softcap": 4.0, "logit_scale": 2.0, "class_weight": torch.rand(50)}
    head = softfuse.LinearCrossEntropy(16, 50, bias=True, **options)
    head.load_state_dict(torch.nn.Linear(16, 50).state_dict())
    hidden, _, targets = loss_inputs(30, 50, 16, torch.float32)
    exact = run_exactly(hidden, head.weight, targets, bias=head.bias, reduction="sum", **options)
    head(hidden, targets, reduction="sum").backward()
    assert relative_error(head.weight.grad, exact.gradients["weight"]) < 2e-5
    plain = torch.nn.functional.cross_entropy(head(hidden), targets, options["class_weight"])
    torch.testing.assert_close(head(hidden, targets), plain)
    with pytest.raises(TypeError, match="no option 'smoothing'"):
        softfuse.LinearCrossEntropy(16, 50, smoothing=0.1)
    with pytest.raises(TypeError, match="no option 'cap'"):
        head(hidden, cap=30.0)


@pytest.fixture
def one_process(device, one_rank):
    with torch.device("cpu"):
        return distributed.init_device_mesh(device, (1,))


@pytest.mark.slow
def test_fsdp_wraps_the_module_and_its_shards_are_refused(one_process):
    head = softfuse.LinearCrossEntropy(32, 128)
    whole = copy.deepcopy(head)
    fully_shard(head, mesh=one_process)
    hidden, _, targets = loss_inputs(20, 128, 32, torch.float32)
    with pytest.raises(ValueError, match="weight is a DTensor"):
        softfuse.linear_cross_entropy(hidden, head.weight, targets)
    for module in head, whole:
        module(hidden, targets).backward()
    assert_same_bits(head.weight.grad.full_tensor(), whole.weight.grad)


@pytest.mark.slow
def test_fsdp_does_not_round_a_divisor_or_class_weights(one_process):
    head = softfuse.LinearCrossEntropy(32, 128)
    weight = head.weight.detach().bfloat16()
    fully_shard(head, mesh=one_process, mp_policy=MixedPrecisionPolicy(param_dtype=torch.bfloat16))
    hidden, _, targets = loss_inputs(20, 128, 32)
    options = {"divisor": torch.tensor(4097.0), "class_weight": torch.rand(128)}
    expected = softfuse.linear_cross_entropy(hidden, weight, targets, **options)
    assert_same_bits(head(hidden, targets, **options), expected)


def test_the_module_compiles_with_a_tensor_divisor():
    head = softfuse.LinearCrossEntropy(16, 50)
    hidden, _, targets = loss_inputs(9, 50, 16, torch.float32)
    torch.compiler.reset()

    def step(divisor):
        return head(hidden, targets, divisor=divisor)

    compiled = torch.compile(step, fullgraph=True, backend="aot_eager")
    assert_same_bits(compiled(torch.tensor(7.0)), step(torch.tensor(7.0)))


def off_its_alignment(tensor):
    """As a tensor that is mapped from a file may be."""
    memory = bytearray(1) + tensor.contiguous().view(torch.uint8).numpy().tobytes()
    return torch.frombuffer(memory, dtype=tensor.dtype, offset=1).view(tensor.shape)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_inputs_that_are_not_aligned_to_their_type(dtype):
    inputs = loss_inputs(30, 700, 72, dtype)
    options = {"bias": torch.randn(700), "class_weight": torch.rand(700)}
    moved = {name: off_its_alignment(value) for name, value in options.items()}
    assert_same_outcome(
        run_loss(*map(off_its_alignment, inputs), **moved), run_loss(*inputs, **options)
    )
    q, k, v, sinks = *torch.randn(3, 1, 9, 2, 40).to(dtype), torch.randn(2)
    assert_same_bits(
        softfuse.attention(*map(off_its_alignment, (q, k, v)), sinks=off_its_alignment(sinks)),
        softfuse.attention(q, k, v, sinks=sinks),
    )


def test_training_follows_plain_pytorch(device):
    def curve(function):
        hidden, weight, targets = inputs
        weight = weight.clone().requires_grad_()
        optimiser = torch.optim.Adam([weight], lr=0.02)
        for _ in range(20):
            optimiser.zero_grad()
            with torch.autocast(device, dtype=torch.bfloat16, enabled=function is ours):
                loss = function(hidden, weight, targets)
            loss.backward()
            optimiser.step()
            yield loss.item()

    ours = softfuse.linear_cross_entropy
    inputs = loss_inputs(256, 5000, 32, torch.float32, sharpness=1)
    expected = [*curve(softfuse.reference.linear_cross_entropy)]
    assert expected[-1] < expected[0] / 2
    assert [*curve(ours)] == pytest.approx(expected, rel=0.005)
