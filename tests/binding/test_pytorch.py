"""The operators as citizens of PyTorch."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import softfuse
from tests.helpers import inputs
from tests.helpers.checks import assert_same_bits, automatic_backend
from tests.helpers.paging import paged
from tests.helpers.recorder import Recorder


def every_form(q, k, v, offsets):
    a = softfuse.attention(q, k, v, causal=True, window=(9, 0), return_lse=True)
    b = softfuse.attention(q, k, v, softcap=5.0, return_lse=True, out=torch.empty_like(q))
    packed = softfuse.attention(
        q[0], k[0], v[0], cu_seqlens_q=offsets, cu_seqlens_k=offsets, max_seqlen_q=q.shape[1]
    )
    caches = k.new_zeros(2, 1, 160, 2, 64).unbind()
    softfuse.write_kv_cache(k[0], v[0], *caches, torch.arange(k.shape[1], device=k.device))
    batch = q[0], *caches, offsets[:1].expand(2, 1), offsets, offsets.diff()
    served = softfuse.paged_attention(*batch, max_seqlen_k=k.shape[1], return_lse=True)
    into = softfuse.paged_attention(*batch, out=torch.empty_like(q[0]))
    return *softfuse.merge_attention(*a, *b), packed, *served, into


def arguments(length):
    return *inputs.dense(length, length, batch=2, heads=(4, 2)), inputs.offsets([3, length - 3])


@pytest.mark.slow
def test_opcheck(device):
    with Recorder() as recorder:
        every_form(*arguments(20))
    assert len(recorder.calls) == 7
    for operator, args in recorder.calls:
        assert set(torch.library.opcheck(operator, args).values()) == {"SUCCESS"}


@pytest.mark.slow
def test_opcheck_with_gradients(device):
    q, k, v = (tensor.requires_grad_() for tensor in inputs.dense(20, 30, heads=(4, 2)))
    options = {"sinks": torch.ones(4, requires_grad=True), "deterministic": True}
    with Recorder() as recorder:
        part = softfuse.attention(q, k, v, **options, return_lse=True)
        softfuse.merge_attention(*part, *part)[0].sum().backward()
    assert len(recorder.calls) == 4
    for index, (operator, args) in enumerate(recorder.calls):
        is_forward = index < 2
        leaves = [
            a.detach().requires_grad_(is_forward) if isinstance(a, torch.Tensor) else a
            for a in args
        ]
        assert set(torch.library.opcheck(operator, leaves).values()) == {"SUCCESS"}


@pytest.mark.slow
def test_one_compiled_graph_serves_every_length(device):
    torch.compiler.reset()
    compiled = torch.compile(every_form, fullgraph=True, dynamic=True)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for length in (20, 150):
            args = arguments(length)
            assert_same_bits(compiled(*args), every_form(*args))


@pytest.mark.slow
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("cut_in_graph", [False, True])
def test_a_compiled_write_into_two_views_of_one_buffer(device, dynamic, axis, cut_in_graph):
    def cut_and_write(k, v, buffer, slots):
        softfuse.write_kv_cache(k, v, *buffer.unbind(axis), slots)

    torch.compiler.reset()
    k, v = torch.randn(2, 6, 4, 8).bfloat16()
    actual, expected = (k.new_ones(2, 3, 5, 4, 8).movedim(0, axis).contiguous() for _ in range(2))
    slots = torch.arange(4, 10)
    function = cut_and_write if cut_in_graph else softfuse.write_kv_cache
    caches = [actual] if cut_in_graph else actual.unbind(axis)
    torch.compile(function, fullgraph=True, dynamic=dynamic)(k, v, *caches, slots)
    softfuse.reference.write_kv_cache(k, v, *expected.unbind(axis), slots)
    assert_same_bits(actual, expected)


def test_a_tensor_left_on_the_meta_device():
    q, k, v = inputs.dense(4, 4)
    with pytest.raises(ValueError, match="the tensors are on cpu and meta"):
        softfuse.attention(q, k, v, sinks=torch.zeros(1, device="meta"))
    with pytest.raises(ValueError, match="the tensors are on cpu and meta"):
        softfuse.write_kv_cache(q[0], q[0], k, v, torch.arange(4, device="meta"))


def test_no_derivative_is_dropped_in_silence():
    q, k, v = inputs.dense(4, 4)
    with pytest.raises(NotImplementedError, match="no forward-mode derivatives"):
        torch.func.jvp(lambda v: softfuse.attention(q, k, v), (v,), (v,))
    tensors = paged([(2, 9)])
    with pytest.raises(NotImplementedError, match="no forward-mode derivatives"):
        torch.func.jvp(lambda q: softfuse.paged_attention(q, *tensors[1:]), *[(tensors[0],)] * 2)
    overwritten = tensors[0].detach().requires_grad_()
    softfuse.paged_attention(*tensors, out=2 * overwritten).sum().backward()
    assert not overwritten.grad.any()
    assert torch.vmap(lambda q: softfuse.attention(q, k, v))(q[None].requires_grad_()).requires_grad


def test_autocast_leaves_16_bits_alone_for_an_fp8_cache(device):
    tensors = paged([(2, 9)], dtype=torch.float16, cache_dtype=torch.float8_e4m3fn)
    with torch.autocast(device, torch.bfloat16):
        out = softfuse.paged_attention(*tensors)
    assert_same_bits(out, softfuse.paged_attention(*tensors))


@pytest.mark.parametrize("dtype", inputs.HALVES, ids=str)
def test_autocast(device, dtype):
    q, k, v = inputs.dense(9, 9, dtype=torch.float32)
    sinks = torch.tensor([1.001])
    with torch.autocast(device, dtype):
        out = softfuse.attention(q, k.to(dtype), v, sinks=sinks)
    assert_same_bits(out, softfuse.attention(q.to(dtype), k.to(dtype), v.to(dtype), sinks=sinks))


def test_autocast_follows_the_cache(device):
    q, *rest = paged([(2, 9)], dtype=torch.float16)
    with torch.autocast(device, torch.bfloat16):
        out = softfuse.paged_attention(q.float().requires_grad_(), *rest)
    assert_same_bits(out, softfuse.paged_attention(q, *rest))


def test_a_stated_precision_overrules_autocast():
    tensors = inputs.dense(9, 9, dtype=torch.float32)
    with torch.autocast("cpu", torch.bfloat16):
        out = softfuse.attention(*tensors, precision="fp32")
    assert_same_bits(out, softfuse.attention(*tensors))


def test_autograd_notices_that_out_was_overwritten(device):
    q, k, v = inputs.dense(4, 4)
    out = torch.ones_like(q)
    product = torch.ones_like(q, requires_grad=True) * out
    softfuse.attention(q, k, v, out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.sum().backward()


def test_inference_mode(device):
    tensors = inputs.dense(4, 4)
    with torch.inference_mode():
        out = softfuse.attention(*tensors, out=torch.empty_like(tensors[0]))
    assert_same_bits(out, softfuse.attention(*tensors))


def test_a_tensor_without_plain_storage_is_refused():
    q, k, v = inputs.dense(4, 4)
    with pytest.raises(NotImplementedError, match="SparseCPU"):
        softfuse.attention(q.to_sparse(), k, v)


def test_explain_runs_nothing(device):
    q, k, v = inputs.dense(4, 4)
    out = torch.zeros_like(q)
    choice = softfuse.explain(softfuse.attention, q, k, v, causal=True, out=out)
    assert choice.backend == automatic_backend(device)
    assert choice.kernel.startswith("attention_forward")
    assert choice.workspace_bytes == 0
    assert (out == 0).all()
    lse = torch.zeros(1, 1, 4)
    assert softfuse.explain(softfuse.merge_attention, q, lse, q, lse).kernel == "merge_bfloat16"


def test_explain_reports_a_copy(gpu):
    q, k, v = inputs.dense(400, 400)
    choice = softfuse.explain(softfuse.attention, q, inputs.relaid(k, "offset"), v)
    assert "k is copied first" in choice.reason
    assert k.nbytes <= choice.workspace_bytes <= k.nbytes + 512


def test_explain_checks_its_arguments():
    with pytest.raises(ValueError, match="softcap is -1"):
        softfuse.explain(softfuse.attention, *inputs.dense(4, 4), softcap=-1.0)
    with pytest.raises(ValueError, match="it must be an operator of softfuse"):
        softfuse.explain(softfuse.reference.attention, *inputs.dense(4, 4))


def test_import_needs_no_gpu_and_no_compiler():
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "PATH": ""}
    program = "import softfuse, torch; print(softfuse.attention(*torch.ones(3, 1, 1, 1, 1)).item())"
    package_parent = Path(softfuse.__file__).parent.parent
    output = subprocess.check_output(
        [sys.executable, "-c", program], cwd=package_parent, env=environment
    )
    assert output == b"1.0\n"
