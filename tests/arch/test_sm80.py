"""Each kernel of the sm80 back end, forced. SOFTFUSE_CAPABILITY=8.6 runs every other test on it."""

import pytest
import torch

import softfuse
from tests.helpers import inputs
from tests.helpers.checks import automatic_backend, check_attention
from tests.helpers.gradients import check_gradients
from tests.helpers.losses import check_loss, explain_loss, loss_inputs, relative_error
from tests.helpers.paging import FP8, check_paged, paged

pytestmark = pytest.mark.tiny
each_half = pytest.mark.parametrize("dtype", inputs.HALVES, ids=str)
each_score = pytest.mark.parametrize("options", [{}, {"softcap": 3.0}], ids=["plain", "modified"])


@pytest.fixture(params=[None, "8.0", "8.6"], ids=["own_memory", "163_KB", "99_KB"])
def forced(gpu, request, monkeypatch):
    if request.param:
        monkeypatch.setenv("SOFTFUSE_CAPABILITY", request.param)
    return {"backend": "sm80"}


@each_score
def test_attention_and_its_gradients(forced, shape, options):
    tensors = inputs.dense(150, 290, heads=(2, 1), **shape)
    assert "sm80" in softfuse.explain(softfuse.attention, *tensors, **forced).kernel
    check_attention(*tensors, causal=True, **options, **forced)
    for deterministic in (False, True):
        check_gradients(*tensors, causal=True, deterministic=deterministic, **options, **forced)


@each_half
@pytest.mark.parametrize("dims", inputs.PAGED_HEADS, ids=str)
@pytest.mark.parametrize("cache_dtype", [None, *FP8], ids=str)
def test_paged_attention(forced, dtype, dims, cache_dtype):
    shape = {"heads": (4, 2), "dims": dims, "dtype": dtype, "cache_dtype": cache_dtype}
    check_paged(*paged([(1, 600), (110, 140), (3, 20)], **shape), **forced)


@pytest.mark.parametrize("dtype", [*inputs.HALVES, torch.float32], ids=str)
@pytest.mark.parametrize("smoothing", [0, 0.1])
def test_the_loss(forced, dtype, smoothing):
    tensors = loss_inputs(300, 700, 136, dtype)
    assert explain_loss(*tensors, **forced).backend == "sm80"
    check_loss(*tensors, label_smoothing=smoothing, **forced)


@pytest.mark.parametrize("dim", [64, 128])
@pytest.mark.parametrize("keys", [16320, 16321, 16384, 16385])
def test_where_sums_begin_to_be_flushed(forced, dim, keys):
    tensors = paged([(3, keys)], dims=(dim, dim))
    check_paged(*tensors, max_seqlen_k=keys, num_splits=1, **forced)
    q, k, v = inputs.dense(8200, keys, dims=(dim, dim))
    out = softfuse.attention(q, k, v, **forced)
    assert relative_error(out[:, :9], softfuse.reference.attention(q[:, :9], k, v)) < 0.01


def test_hopper_leaves_it_the_decodes_on_which_it_is_faster(gpu):
    def backend_for(sequence, page=16, dim=128, **options):
        tensors = paged([sequence], page=page, dims=(dim, dim))
        return softfuse.explain(softfuse.paged_attention, *tensors, **options).backend

    long = 1, 40000
    assert backend_for((1, 9000)) == backend_for(long, window=(99, 0)) == "sm80"
    assert backend_for(long, page=1) == backend_for(long, dim=256) == "sm80"
    assert backend_for(long) == backend_for((9, 500)) == automatic_backend(gpu)
    assert backend_for((1, 500), batch_invariant=True) == automatic_backend(gpu)


def test_an_older_gpu_is_told_what_it_needs(gpu, monkeypatch):
    tensors = inputs.dense(4, 4)
    monkeypatch.setenv("SOFTFUSE_CAPABILITY", "8.9")
    assert softfuse.explain(softfuse.attention, *tensors).backend == "sm80"
    with pytest.raises(RuntimeError, match=r'capability 8.9; backend "sm90" needs 9.0'):
        softfuse.attention(*tensors, backend="sm90")
    monkeypatch.setenv("SOFTFUSE_CAPABILITY", "7.5")
    with pytest.raises(RuntimeError, match=r"capability 7.5; the GPU kernels need 8.0 or later"):
        softfuse.attention(*tensors)
