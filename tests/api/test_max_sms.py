"""`max_sms` changes no meaning, and no grid is larger than it."""

import json

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

import softfuse
from tests.helpers import inputs
from tests.helpers.checks import check_attention
from tests.helpers.gradients import check_gradients
from tests.helpers.paging import MIXED, check_paged, paged, random_indices

each_limit = pytest.mark.parametrize("max_sms", [1, 5, 10**12])
each_family = pytest.mark.parametrize("dims", [(64, 64), (256, 256), (64, 264)], ids=str)


@each_limit
@each_family
def test_both_passes(device, dims, max_sms):
    tensors = inputs.dense(300, 500, batch=2, heads=(4, 2), dims=dims)
    check_attention(*tensors, causal=True, max_sms=max_sms)
    for deterministic in (False, True):
        check_gradients(*tensors, causal=True, deterministic=deterministic, max_sms=max_sms)


@each_limit
def test_a_paged_call(backend, max_sms):
    check_paged(*paged([*MIXED, (1, 9000)], heads=(4, 2)), max_sms=max_sms, **backend)


@each_family
def test_no_grid_is_larger(gpu, backend_name, dims, tmp_path):
    q, k, v = (t.requires_grad_() for t in inputs.dense(900, 900, heads=(8, 2), dims=dims))
    tensors, indices = paged([(1, 9000)] * 3, heads=(8, 2)), random_indices([(3, 9000)], 2000)
    options = {"max_sms": 6, "backend": backend_name}
    with profile(activities=[ProfilerActivity.CUDA], acc_events=True) as run:
        softfuse.attention(q, k, v, **options).backward(q.new_ones(1, 900, 8, dims[1]))
        softfuse.paged_attention(*tensors, **options)
        softfuse.paged_attention(*tensors, key_indices=indices, **options)
        torch.cuda.synchronize()
    run.export_chrome_trace(str(tmp_path / "trace.json"))
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    ours = [e for e in events if e.get("cat") == "kernel" and "softfuse" in e["name"]]
    assert max(event["args"]["grid"][0] for event in ours) == 6


@pytest.mark.skipif(not softfuse.built_with_cuda(), reason="needs the GPU kernels")
def test_a_cluster_must_fit():
    q = torch.empty(1, 4096, 1, 512, dtype=torch.bfloat16, device="meta")

    def reason(max_sms):
        return softfuse.explain(softfuse.attention, q, q, q, max_sms=max_sms, backend="sm90").reason

    assert "in 3 clusters of 2 CTAs" in reason(7)
    assert "holds at most" not in reason(132)
    with pytest.raises(ValueError, match="max_sms is under its clusters' 2 SMs"):
        reason(1)


@pytest.mark.parametrize("max_sms", [0, -3, torch.tensor(4)], ids=str)
def test_a_wrong_limit_is_named(max_sms):
    with pytest.raises(ValueError, match="max_sms is"):
        softfuse.attention(*inputs.dense(3, 3), max_sms=max_sms)
    with pytest.raises(ValueError, match="max_sms is"):
        softfuse.paged_attention(*paged([(1, 3)]), max_sms=max_sms)
