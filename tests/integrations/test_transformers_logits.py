"""The logits of a call with labels are those of that call by every route, or they raise."""

import contextlib
import copy
import gc
import io
import pickle
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy
import pytest
import torch
from accelerate.utils import convert_to_fp32
from torch.utils import dlpack

from softfuse.integrations.transformers import patch
from softfuse.integrations.transformers._checksum import Checksum
from tests.helpers.losses import relative_error
from tests.helpers.models import Seen, build, tokens, twins


def saved_and_loaded(logits):
    torch.save(logits, file := io.BytesIO())
    file.seek(0)
    return torch.load(file)


def written_by_out(logits):
    return torch.add(logits, 0, out=torch.empty(logits.shape))


ROUTES = {
    "tensor": torch.tensor,
    "as_tensor": lambda x: torch.as_tensor(x, dtype=torch.float64),
    "asarray": lambda x: torch.asarray(x, copy=True, requires_grad=False),
    "new_tensor": lambda x: torch.empty(0).new_tensor(x),
    "data": lambda x: x.data,
    "detach": lambda x: x.detach(),
    "clone": lambda x: x.clone(),
    "computed": lambda x: x.computed(),
    "numpy": lambda x: torch.tensor(x.numpy(force=True)),
    "array": lambda x: torch.tensor(numpy.asarray(x.cpu())),
    "dlpack": torch.from_dlpack,
    "pickle": lambda x: pickle.loads(pickle.dumps(x)),
    "save": saved_and_loaded,
    "copy": copy.copy,
    "deepcopy": copy.deepcopy,
    "tolist": lambda x: torch.tensor(x.tolist()),
    "iterate": lambda x: torch.stack([*x]),
    "cat": lambda x: torch.cat([x, x])[:3],
    "stack": lambda x: torch.stack(tensors=[x, x])[1],
    "copy_": lambda x: torch.empty(x.shape).copy_(x),
    "out": written_by_out,
    "operator": lambda x: torch.ops.aten.neg(torch.ops.aten.neg(x)),
    "storage": lambda x: torch.empty(0).set_(x.untyped_storage()).view(x.shape),
}


@pytest.fixture
def outputs(device):
    ours, eager = twins("gemma2")
    ids = tokens()
    return lambda: (ours(ids, labels=ids), eager(ids, labels=ids))


@pytest.mark.filterwarnings("ignore:To copy construct")
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("route", ROUTES)
def test_every_route_gives_the_logits(outputs, route, mode):
    with mode():
        ours, eager = outputs()
        inside = ROUTES[route](outputs()[0].logits)
    for logits in (inside, ROUTES[route](ours.logits)):
        assert relative_error(logits, eager.logits) < 1e-4


@pytest.mark.filterwarnings("ignore:To copy construct")
@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("route", ["tensor", "data", "detach", "clone", "computed", "pickle"])
def test_what_was_read_outlasts_the_weights(device, route, mode):
    ours, eager = twins("gemma2")
    ids = tokens()
    logits = ours(ids, labels=ids).logits
    with mode():
        read = ROUTES[route](logits)
    ours.lm_head.weight.data.mul_(2)
    assert relative_error(read, eager(ids).logits) < 1e-4


def test_printing(outputs):
    logits = outputs()[0].logits
    assert f"{logits[0, 0, 0]:.4f}" in repr(outputs()[0].logits)


@pytest.mark.parametrize("is_computed", [False, True])
def test_native_code_never_reads_memory_that_is_not_there(outputs, is_computed):
    with torch.no_grad():
        logits = outputs()[0].logits
    if is_computed:
        logits.sum()
    other = torch.zeros(1)
    other.data = logits
    for use in (
        lambda: dlpack.to_dlpack(logits),
        other.sum,
        lambda: setattr(logits, "data", other),
    ):
        with pytest.raises(RuntimeError, match="no memory of their own"):
            use()


def test_changes_in_place(outputs):
    ours, eager = (output.logits for output in outputs())
    wider = ours.to(torch.float64)
    assert relative_error(ours.mul_(2), 2 * eager) < 1e-4
    ours[:, 0] = 0
    assert not ours[:, 0].any()
    assert relative_error(wider, eager) < 1e-4
    with pytest.raises(NotImplementedError, match=r"use logits\.computed"):
        ours.unsqueeze_(0)


class Reverse(torch.autograd.Function):
    forward = staticmethod(lambda _, tensor: tensor)
    backward = staticmethod(lambda _, gradient: -gradient)


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, tensor):
        ctx.save_for_backward(tensor)
        return tensor * tensor

    backward = staticmethod(lambda ctx, gradient: 2 * ctx.saved_tensors[0] * gradient)


@pytest.mark.parametrize("kind", ["gemma2", "phi"])
@pytest.mark.parametrize(
    "use",
    [lambda x: x[:, 3], Reverse.apply, Square.apply, lambda x: x.computed(), lambda x: x.half()],
    ids=["slice", "identity_function", "function", "computed", "half"],
)
def test_gradients_through_the_logits(device, kind, use):
    models, ids = twins(kind), tokens()
    for model in models:
        output = model(ids, labels=ids)
        output.logits.computed = getattr(output.logits, "computed", output.logits.clone)
        (output.loss + use(output.logits).float().sin().mean() * 100).backward()
    for ours, eager in zip(*(model.parameters() for model in models), strict=True):
        assert (ours.grad - eager.grad).norm() <= 1e-3 * eager.grad.norm() + 1e-6


def test_hooks_get_the_whole_gradient_or_the_backward_pass_raises(outputs):
    ours, eager = outputs()
    seen = []
    ours.logits.register_hook(seen.append)
    ours.logits.retain_grad()
    ours.logits.square().sum().backward(retain_graph=True)
    assert relative_error(seen[0], 2 * eager.logits) < 1e-4
    assert ours.logits.grad.equal(seen[0])
    with pytest.raises(NotImplementedError, match="does not pass through them"):
        ours.loss.backward()


@pytest.mark.parametrize(
    "between",
    [Reverse.apply, torch.Tensor.detach, torch.relu],
    ids=["function", "detach", "relu"],
)
def test_a_step_before_the_loss_is_never_skipped(between):
    model, ids = patch(build("llama")), tokens()
    model.lm_head.register_forward_hook(lambda *call: between(call[-1]))
    with pytest.raises(NotImplementedError, match="between its head and its loss"):
        model(ids, labels=ids)


def test_conversions_and_offloading_compute_nothing(device):
    ours, eager = twins("gemma2")
    ids, saved = tokens(), []

    def pack(tensor):
        saved.append(tensor.shape)
        return tensor.detach()

    with Seen() as seen, torch.autograd.graph.saved_tensors_hooks(pack, lambda t: t):
        with torch.autocast(device, torch.bfloat16):
            output = convert_to_fp32(ours(ids, labels=ids))
        output.loss.backward()
    assert not seen.has_logits
    assert output.logits.shape not in saved
    assert output.logits.dtype == torch.float32
    with torch.autocast(device, torch.bfloat16):
        hidden = ours.model(ids).last_hidden_state
        assert output.logits.equal(((eager.lm_head(hidden) / 3).tanh() * 3).float())


def fused_step(weight):
    weight.grad = torch.ones_like(weight)
    torch.optim.AdamW([weight], fused=True).step()


CHANGES = {
    "data": lambda weight: weight.data.mul_(2),
    "one_bit": lambda weight: weight.data.view(torch.int32)[-1, -1].add_(1),
    "rows": lambda weight: weight.data.copy_(weight.data.roll(1, 0)),
    "columns": lambda weight: weight.data.copy_(weight.data.roll(2, 1)),
    "replaced": lambda weight: setattr(weight, "data", weight.data.half()),
    "fused": fused_step,
}


@pytest.mark.parametrize("change", CHANGES)
def test_later_weights_raise(device, change):
    model, ids = patch(build("gemma2")), tokens()
    logits = model(ids, labels=ids).logits
    CHANGES[change](model.lm_head.weight)
    for read in (torch.Tensor.tolist, torch.sum, lambda x: model.loss_function(x, ids, 311)):
        with pytest.raises(RuntimeError, match="has been changed"):
            read(logits)


def test_a_later_bias_or_input_raises(device):
    model, ids = patch(build("phi")), tokens()
    for changed in (lambda _: model.lm_head.bias, lambda output: output.hidden_states[-1]):
        output = model(ids, labels=ids, output_hidden_states=True)
        changed(output).data.add_(1)
        with pytest.raises(RuntimeError, match="has been changed"):
            output.logits.sum()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("layout", ["plain", "odd", "shifted", "transposed"])
def test_checksums_of_any_layout(device, dtype, layout):
    whole = torch.randn(256, 512, dtype=dtype)
    tensor = {"plain": whole, "odd": whole[:, :7], "shifted": whole[:, 1:9], "transposed": whole.T}
    tensor = tensor[layout]
    for change in (lambda: tensor.mul_(2), tensor.neg_, tensor[:, 3::4].neg_):
        checksum = Checksum(tensor)
        assert not checksum.has_changed()
        change()
        assert checksum.has_changed()


def test_another_optimisers_step_changes_nothing(outputs):
    ours, eager = outputs()
    ours.loss.backward()
    fused_step(torch.nn.Parameter(torch.ones(3)))
    assert relative_error(ours.logits, eager.logits) < 1e-4


@pytest.mark.parametrize("options", [{}, {"z_loss": 0.1}])
def test_nothing_outlives_its_last_reference(options):
    ids = tokens()
    gc.disable()
    try:
        model = patch(build("gemma2"), **options)
        output = model(ids, labels=ids, output_hidden_states=True)
        (output.loss + output.logits.sum()).backward()
        loss, hidden = output.loss, weakref.ref(output.hidden_states[-1])
        del output
        assert hidden() is None
        weights = [weakref.ref(weight) for weight in model.parameters()]
        del model, loss
        assert not any(weight() is not None for weight in weights)
    finally:
        gc.enable()


@pytest.mark.parametrize("other_has_labels", [False, True])
def test_two_threads_share_a_model(other_has_labels):
    model, ids = patch(build("gemma2")), tokens()
    positions = torch.arange(ids.shape[1])[None] % 9
    calls = [
        {"labels": ids, "position_ids": positions},
        {"labels": ids} if other_has_labels else {},
    ]
    alone = [model(ids, **call) for call in calls]
    barrier = threading.Barrier(2, timeout=30)

    def meet(*_):
        barrier.wait()

    for module in (model.model.embed_tokens, model.lm_head):
        module.register_forward_pre_hook(meet)
        module.register_forward_hook(meet)
    with ThreadPoolExecutor(2) as pool:
        together = [*pool.map(lambda call: model(ids, **call), calls)]
    for output, expected in zip(together, alone, strict=True):
        assert type(output.logits) is type(expected.logits)
        assert output.logits.equal(expected.logits)
        assert output.loss == expected.loss
