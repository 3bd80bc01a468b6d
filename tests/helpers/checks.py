"""How results are judged.

Against float64, a 16-bit result may have twice the largest and 1.5 times the mean error of plain
PyTorch in the same type, plus one rounding step. A float32 result has a relative L2 error under
2e-5; with TF32 it is judged like a 16-bit one, against exact arithmetic on rounded inputs.
Each sequence is judged alone.
"""

import contextlib
import gc
import math
import os
from functools import partial
from itertools import accumulate, pairwise

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

import softfuse

GUARD = 64


def automatic_backend(device):
    if device == "cpu":
        return "cpu"
    is_hopper = torch.cuda.get_device_capability()[0] == 9
    return "sm90" if is_hopper and "SOFTFUSE_CAPABILITY" not in os.environ else "sm80"


def require_backend(name):
    """Skips the test unless this GPU runs that back end. Asserts that forcing it selects it."""
    if name not in (automatic_backend("cuda"), "sm80"):
        pytest.skip(f"needs a GPU that runs {name}")
    # A short decode, which Hopper leaves to sm80 unless told otherwise.
    cache = torch.zeros(1, 16, 1, 64, dtype=torch.bfloat16, device="cuda")
    indices = (torch.tensor(values, device="cuda") for values in ([[0]], [0, 1], [1]))
    tensors = cache[0, :1], cache, cache, *indices
    assert softfuse.explain(softfuse.paged_attention, *tensors, backend=name).backend == name


@contextlib.contextmanager
def poisoned_allocations():
    """In this mode PyTorch fills new GPU tensors, scratch included, with NaN or with 0xFF."""
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def run_guarded(function, q, k, v, *rest, **options):
    """(out, lse), with out written over NaN and between guards that must stay as they are."""
    shape = (*q.shape[:-1], v.shape[-1])
    buffer = q.new_full((math.prod(shape) + 2 * GUARD,), 7)
    out = buffer[GUARD:-GUARD].view(shape).fill_(torch.nan)
    with poisoned_allocations():
        _, lse = function(q, k, v, *rest, out=out, return_lse=True, **options)
    assert (buffer[:GUARD] == 7).all()
    assert (buffer[-GUARD:] == 7).all()
    return out, lse


def is_tf32(tensor):
    is_allowed = torch.backends.cuda.matmul.fp32_precision == "tf32"
    return is_allowed and tensor.is_cuda and tensor.dtype == torch.float32


def round_to_tf32(tensor):
    return (tensor.view(torch.int32) + 0x1000 & -0x2000).view(torch.float32)


def assert_accurate(actual, exact, plain, *, is_tf32=False):
    if actual.numel() == 0:
        return
    error = (actual.double() - exact).abs()
    if actual.dtype == torch.float32 and not is_tf32:
        assert error.norm().item() <= 2e-5 * exact.norm().item()
        return
    plain_error = (plain.double() - exact).abs()
    step = (2**-10 if is_tf32 else torch.finfo(actual.dtype).eps) * exact.abs()
    assert error.max().item() <= (2 * plain_error.max() + step.max()).item()
    assert error.mean().item() <= (1.5 * plain_error.mean() + step.mean() / 2).item()


def assert_lse(actual, exact, *, is_capped=False, allowance=0):
    # The GPU's tanh instruction has a relative error of 2^-11.
    tolerance = 2**-10 if is_capped and actual.is_cuda else 2e-5
    assert actual.dtype == torch.float32
    torch.testing.assert_close(actual.double(), exact, rtol=tolerance, atol=tolerance + allowance)


def assert_same_bits(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def _largest_difference(lse, exact):
    return max((lse - exact).nan_to_num().abs().flatten().tolist(), default=0)


def rounded_keys_allowance(reference, args, options, exact_lse):
    """A GPU rounds keys with scales of their own to q's type. This is twice what that does."""
    q, k_cache, v_cache, *indices = args
    scales = options["k_scale"].view(*k_cache.shape[:3], -1, 1)
    keys = (k_cache.float().unflatten(-1, (scales.shape[3], -1)) * scales).flatten(-2).to(q.dtype)
    rounded = options | {"k_scale": None, "return_lse": True}
    _, lse = reference(q, keys, v_cache, *indices, **rounded)
    return 2 * _largest_difference(lse, exact_lse)


def judge(out, lse, reference, args, options, cu_seqlens_q=None):
    exact, exact_lse = reference(*args, **options, return_lse=True)
    allowance = 0
    if is_tf32(out):
        plain, plain_lse = reference(*map(round_to_tf32, args), **options, return_lse=True)
        allowance = 2 * _largest_difference(plain_lse, exact_lse)
    else:
        plain = reference(*args, **options, compute_dtype=args[0].dtype)
        if out.is_cuda and getattr(options.get("k_scale"), "ndim", 0) >= 3:
            allowance = rounded_keys_allowance(reference, args, options, exact_lse)
    cuts = range(len(out) + 1) if cu_seqlens_q is None else [*cu_seqlens_q.tolist(), len(out)]
    for begin, end in pairwise(cuts):
        assert_accurate(out[begin:end], exact[begin:end], plain[begin:end], is_tf32=is_tf32(out))
    assert_lse(
        lse, exact_lse, is_capped="softcap" in options and out.itemsize == 2, allowance=allowance
    )


def check_attention(q, k, v, **options):
    out, lse = run_guarded(softfuse.attention, q, k, v, **options)
    judge(out, lse, softfuse.reference.attention, (q, k, v), options, options.get("cu_seqlens_q"))
    return out, lse


def check_fp8_inputs(name, tensors, half=torch.bfloat16, **options):
    reference = partial(getattr(softfuse.reference, name), *tensors, **options, return_lse=True)
    (exact, exact_lse), (plain, plain_lse) = reference(), reference(compute_dtype=half)
    given = None if half == torch.bfloat16 else torch.full_like(plain, torch.nan)
    with poisoned_allocations():
        out, lse = getattr(softfuse, name)(*tensors, **options, out=given, return_lse=True)
    assert out.dtype == half
    assert_accurate(out, exact, plain)
    # A GPU rounds the dequantised inputs to 16 bits, as plain PyTorch does.
    rounding = _largest_difference(plain_lse, exact_lse)
    assert_lse(lse, exact_lse, allowance=rounding if out.is_cuda else 0)


def peak_bytes(call):
    """The most that the call allocates at once, on the default device."""
    if torch.get_default_device().type == "cuda":
        # Or what earlier work left could be freed meanwhile, and hide part of the peak. Autograd's
        # thread holds on to its last pass for a moment.
        gc.collect()
        torch.ones((), requires_grad=True).neg().backward()
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        call()
        return torch.cuda.max_memory_allocated() - before
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True, acc_events=True) as run:
        call()
    events = run.profiler.kineto_results.events()
    changes = sorted((e.start_ns(), e.nbytes()) for e in events if e.name() == "[memory]")
    return max(accumulate(change for _, change in changes))


def capture(call):
    """A CUDA graph of the call, and the results that its replays fill."""
    call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = call()
    return graph, results
