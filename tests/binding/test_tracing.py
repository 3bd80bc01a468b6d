"""The operators under PyTorch's tracers and transforms, and what its counter makes of them."""

import io
from functools import partial

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import cross_entropy, scaled_dot_product_attention
from torch.utils.flop_counter import FlopCounterMode

import softfuse
from tests.helpers import inputs
from tests.helpers.losses import loss_inputs
from tests.helpers.paging import paged

assert_close = partial(torch.testing.assert_close, rtol=1e-4, atol=1e-5)


class Model(torch.nn.Module):
    def __init__(self, library=softfuse):
        super().__init__()
        self.library = library
        self.qkv = torch.nn.Linear(16, 48)
        self.sinks = torch.nn.Parameter(torch.randn(2))
        self.head = torch.nn.Linear(16, 50)

    def forward(self, x, targets):
        q, k, v = self.qkv(x).unflatten(-1, (3, 2, 8)).unbind(2)
        near = self.library.attention(q, k, v, causal=True, sinks=self.sinks, return_lse=True)
        far = self.library.attention(q, v, k, return_lse=True)
        out = self.library.merge_attention(*near, *far)[0] + self.library.attention(k, q, v)
        loss, stats = self.library.linear_cross_entropy(
            out.flatten(2), self.head.weight, targets, bias=self.head.bias, filter_eps=1e-30,
            return_stats=True,
        )  # fmt: skip
        return (loss + stats.entropy.mean()).float()


def example():
    return torch.randn(3, 9, 16), torch.randint(50, (3, 9))


def gradients_of(module, *arguments):
    module.zero_grad()
    module(*arguments).backward()
    return {name: parameter.grad for name, parameter in module.named_parameters()}


def reloaded(model, arguments):
    if not hasattr(torch.jit, "trace"):
        pytest.skip("this PyTorch has no TorchScript")
    file = io.BytesIO()
    torch.jit.save(torch.jit.trace(model, arguments), file)
    return torch.jit.load(io.BytesIO(file.getvalue()))


TRACERS = {
    "export": lambda *call: torch.export.export(*call).module(),
    "strict": lambda *call: torch.export.export(*call, strict=True).module(),
    "decomposed": lambda *call: torch.export.export(*call).run_decompositions().module(),
    "jit": reloaded,
}


@pytest.mark.filterwarnings("ignore:.*torch.jit.*deprecated")
@pytest.mark.parametrize("mode", [torch.no_grad, torch.enable_grad])
@pytest.mark.parametrize("tracer", TRACERS)
def test_a_traced_model_trains_whatever_the_grad_mode_was(tracer, mode):
    model, arguments = Model(), example()
    with mode():
        traced = TRACERS[tracer](model, arguments)
    exact = Model(softfuse.reference)
    exact.load_state_dict(model.state_dict())
    assert_close(gradients_of(traced, *arguments), gradients_of(exact, *arguments))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.enable_grad])
@pytest.mark.parametrize("pre_dispatch", [False, True])
def test_a_graph_of_real_tensors_trains_too(mode, pre_dispatch):
    def step(q, weight):
        hidden = softfuse.attention(q, q, q).flatten(2)
        return softfuse.linear_cross_entropy(hidden, weight, torch.arange(5)[None])

    leaves = torch.randn(1, 5, 2, 8).requires_grad_(), torch.randn(20, 16).requires_grad_()
    with mode():
        graph = make_fx(step, pre_dispatch=pre_dispatch)(*leaves)
    assert_close(*(torch.autograd.grad(run(*leaves), leaves) for run in (graph, step)))


def test_a_traced_out_refuses_a_gradient():
    q = torch.randn(1, 5, 2, 8)
    graph = make_fx(lambda q: softfuse.attention(q, q, q, out=torch.empty(q.shape)))(q)
    with pytest.raises(ValueError, match="a tensor needs a gradient"):
        graph(q.requires_grad_())


@pytest.mark.parametrize("pre_dispatch", [False, True])
def test_traced_paged_attention_refuses_a_gradient(pre_dispatch):
    q, *rest = paged([(2, 9)])
    with torch.no_grad():
        graph = make_fx(
            lambda q: softfuse.paged_attention(q, *rest) + q, pre_dispatch=pre_dispatch
        )(q)
    with pytest.raises(NotImplementedError, match="paged_attention has no gradient"):
        graph(q.requires_grad_()).sum().backward()


def test_a_batch_of_upstream_gradients(device):
    hidden, weight, targets = loss_inputs(4, 8, 16, torch.float32)

    def jacobian(library):
        losses = partial(
            library.linear_cross_entropy, weight=weight, targets=targets, reduction="none"
        )
        return torch.autograd.functional.jacobian(losses, hidden, vectorize=True)

    assert_close(jacobian(softfuse), jacobian(softfuse.reference))


def loss_of(model):
    return lambda parameters, *arguments: torch.func.functional_call(model, parameters, arguments)


def test_func_grad(device):
    model, arguments = Model(), example()
    ours = torch.func.grad(loss_of(model))(dict(model.named_parameters()), *arguments)
    assert_close(ours, gradients_of(model, *arguments))


def test_func_grad_when_compiled():
    model, arguments = Model(), example()
    torch.compiler.reset()
    compiled = torch.compile(torch.func.grad(loss_of(model)), fullgraph=True, backend="aot_eager")
    parameters = {name: value.detach() for name, value in model.named_parameters()}
    assert_close(compiled(parameters, *arguments), gradients_of(model, *arguments))


@pytest.mark.filterwarnings("error")
def test_per_sample_gradients(device):
    model, (x, targets) = Model(), example()
    per_sample = torch.vmap(torch.func.grad(loss_of(model)), (None, 0, 0))
    ours = per_sample(dict(model.named_parameters()), x[:, None], targets[:, None])
    for i in range(len(x)):
        expected = gradients_of(model, x[i : i + 1], targets[i : i + 1])
        assert_close({name: value[i] for name, value in ours.items()}, expected)


@pytest.mark.parametrize("in_dims", [(0, 0, 0), (2, None, None), (None, 1, 4)], ids=str)
@pytest.mark.parametrize("has_bias", [False, True])
def test_vmap_along_any_axis_keeps_gradients(device, in_dims, has_bias):
    options = {"bias": torch.randn(5, 7) if has_bias else None, "return_lse": True}
    leaves = [
        (t if dim is None else torch.stack([t, 2 * t, -t], dim)).requires_grad_()
        for t, dim in zip(inputs.dense(5, 7, batch=2, dtype=torch.float32), in_dims, strict=True)
    ]

    def run(function):
        results = torch.vmap(partial(function, **options), in_dims)(*leaves)
        total = sum(result.sin().sum() for result in results)
        return [result.float() for result in results], torch.autograd.grad(total, leaves)

    assert_close(run(softfuse.attention), run(softfuse.reference.attention))


def test_a_jacobian(device):
    tensors = inputs.dense(3, 4, dims=(8, 8), dtype=torch.float32)
    ours = torch.func.jacrev(softfuse.attention, (0, 1, 2))(*tensors)
    exact = torch.func.jacrev(softfuse.reference.attention, (0, 1, 2))(*tensors)
    assert_close(ours, exact, check_dtype=False)


def test_a_second_derivative_raises_under_transforms(device):
    q, k, v = inputs.dense(3, 4, dtype=torch.float32)
    hidden, weight, targets = loss_inputs(4, 8, 16, torch.float32, ignored=0)
    for function, x in [
        (lambda q: softfuse.attention(q, k, v).sum(), q),
        (lambda hidden: softfuse.linear_cross_entropy(hidden, weight, targets), hidden),
    ]:
        first = torch.func.grad(function)
        with pytest.raises(NotImplementedError, match="no second derivatives"):
            torch.func.grad(lambda x, first=first: first(x).sum())(x)
        with pytest.raises(NotImplementedError, match="no second derivatives"):
            (first(x.clone().requires_grad_()).sum() + 1).backward()
        with pytest.raises(NotImplementedError, match="no forward-mode"):
            torch.func.hessian(function)(x)


def count_flops(call):
    with FlopCounterMode(display=False) as counter:
        call()
    return counter.get_total_flops()


def test_flops_of_attention(device):
    q, k, v = (t.requires_grad_() for t in inputs.dense(5, 7, batch=2, heads=(4, 2), dims=(16, 8)))
    scores = 2 * 4 * 5 * 7
    assert count_flops(lambda: softfuse.attention(q, k, v, causal=True)) == 2 * scores * (16 + 8)
    both = count_flops(lambda: softfuse.attention(q, k, v).sum().backward())
    assert both == 2 * scores * (4 * 16 + 3 * 8)
    tensors, offsets = inputs.packed([2, 0, 3], [4, 5, 6], padding=2, heads=(4, 2))
    assert count_flops(lambda: softfuse.attention(*tensors, **offsets)) == 2 * 4 * 26 * 128
    tensors = paged([(2, 9), (1, 30)], heads=(4, 2))
    assert count_flops(lambda: softfuse.paged_attention(*tensors)) == 2 * 4 * 48 * 128


def test_flops_equal_those_of_sdpa(gpu):
    leaves = [t.requires_grad_() for t in inputs.dense(128, 128, batch=2, heads=(4, 4))]
    heads_first = [tensor.transpose(1, 2) for tensor in leaves]
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        theirs = count_flops(
            lambda: scaled_dot_product_attention(*heads_first, is_causal=True).sum().backward()
        )
    assert count_flops(lambda: softfuse.attention(*leaves, causal=True).sum().backward()) == theirs


@pytest.mark.parametrize("is_frozen", [False, True])
@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_flops_of_the_loss_equal_those_of_a_linear_layer(device, is_frozen, smoothing):
    hidden, weight, targets = loss_inputs(9, 50, 16)
    hidden.requires_grad_(), weight.requires_grad_(not is_frozen)
    ours = partial(softfuse.linear_cross_entropy, label_smoothing=smoothing)
    assert count_flops(lambda: ours(hidden, weight, targets).backward()) == count_flops(
        lambda: cross_entropy(hidden @ weight.T, targets).backward()
    )
