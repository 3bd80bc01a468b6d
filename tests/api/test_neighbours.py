"""A call leaves its process as it found it: when memory runs out, and in a CUDA context."""

import ctypes
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import softfuse
from tests.helpers import inputs
from tests.helpers.checks import assert_same_bits
from tests.helpers.gradients import differentiate, upstream_for
from tests.helpers.losses import differentiate as differentiate_loss
from tests.helpers.losses import loss_inputs
from tests.helpers.paging import paged


def too_large():
    """Calls whose inputs take no room, and whose results would take terabytes."""
    q = torch.ones(1024, dtype=torch.bfloat16).expand(2**14, 2**10, 2**7, 1024)
    k = q[:, :1]
    lse = torch.zeros(()).expand(2**14, 2**7, 2**10)
    _, *cache = paged([(1, 9)], dims=(1024, 1024))
    return {
        "attention": lambda: softfuse.attention(q, k, k),
        "compiled": lambda: torch.compile(softfuse.attention, backend="aot_eager")(q, k, k),
        "merge": lambda: softfuse.merge_attention(q, lse, q, lse),
        "paged": lambda: softfuse.paged_attention(q.flatten(0, 1), *cache),
    }


@pytest.mark.parametrize("name", ["attention", "compiled", "merge", "paged"])
def test_running_out_of_memory(device, name):
    words = "CUDA out of memory." if device == "cuda" else "can't allocate memory"
    with pytest.raises(torch.OutOfMemoryError, match=words):
        too_large()[name]()
    assert softfuse.attention(*torch.ones(3, 1, 1, 1, 1)).item() == 1


@pytest.mark.parametrize("operator", ["attention", "loss"])
def test_running_out_of_memory_in_the_backward_pass(gpu, operator):
    hidden, weight, targets = loss_inputs(8, 2**17, 1024)
    q = weight.requires_grad_().view(128, 1024, 8, 128)
    if operator == "loss":
        result = softfuse.linear_cross_entropy(hidden, weight, targets)
    else:
        result = softfuse.attention(q, q, q, window=(0, 0))
    upstream = torch.ones_like(result)
    torch.cuda.empty_cache()
    total = torch.cuda.get_device_properties().total_memory
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + (1 << 20)) / total)
    try:
        with pytest.raises(torch.OutOfMemoryError, match="CUDA out of memory"):
            result.backward(upstream, retain_graph=True)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    result.backward(upstream)
    assert weight.grad.isfinite().all()


def current_context():
    context = ctypes.c_void_p()
    assert ctypes.CDLL("libcuda.so.1").cuCtxGetCurrent(ctypes.byref(context)) == 0
    return context.value


def every_operator(**backend):
    torch.manual_seed(0)
    results = []
    for dims in [(64, 64), (512, 512)]:
        q, k, v = inputs.dense(700, 700, heads=(8, 2), dims=dims)
        part = softfuse.attention(q, k, v, return_lse=True, **backend)
        upstream = upstream_for(q, v)
        options = {"causal": True, "deterministic": True, **backend}
        results += [
            *softfuse.merge_attention(*part, *part),
            differentiate(softfuse.attention, q, k, v, upstream, **options),
        ]
    results.append(softfuse.paged_attention(*paged([(1, 3000), (200, 900)]), **backend))
    loss = differentiate_loss(softfuse.linear_cross_entropy, *loss_inputs(300, 900, 64), **backend)
    return *results, loss.loss, loss.gradients


def test_a_green_context_stays_current(gpu, backend_name):
    expected = every_operator(backend=backend_name)
    torch.cuda.synchronize()
    primary = current_context()
    green = torch.cuda.green_contexts.GreenContext.create(32, 0)
    green.set_context()
    try:
        inside = current_context()
        with torch.autograd.set_multithreading_enabled(False):
            results = every_operator(backend=backend_name)
        torch.cuda.synchronize()
        assert current_context() == inside != primary
    finally:
        green.pop_context()
    assert current_context() == primary
    torch.testing.assert_close(results, expected)


def test_a_thread_without_a_context_is_left_without_one(gpu):
    q, k, v = inputs.dense(200, 200)
    expected = softfuse.attention(q, k, v)
    out = torch.empty_like(expected)

    def run():
        before = current_context()
        softfuse.attention(q, k, v, out=out)
        return before, current_context()

    with ThreadPoolExecutor(1) as pool:
        before, after = pool.submit(run).result()
    assert after == before
    assert_same_bits(out, expected)
