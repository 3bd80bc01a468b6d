"""One small call for each compiled kernel, which `make sanitize` runs.

The inputs and the expected results come from the CPU, so that a sanitizer sees only our kernels.
"""

import pytest
import torch

import softfuse
from softfuse.compat.flash_attn import flash_attn_with_kvcache
from tests.helpers import inputs
from tests.helpers.losses import differentiate, loss_inputs, relative_error
from tests.helpers.paging import FP8, paged

pytestmark = [pytest.mark.gpu, pytest.mark.tiny]
each_backend = pytest.mark.parametrize("backend", [None, "sm80"], ids=["own", "sm80"])
each_half = pytest.mark.parametrize("dtype", inputs.HALVES, ids=str)
each_score = pytest.mark.parametrize("scores", ["plain", "modified", "biased"])
DENSE_SHAPES = [
    *((dims, dtype, None) for dims in (*inputs.TUNED_HEADS, (264, 72)) for dtype in inputs.HALVES),
    *(((dim, dim), torch.float32, "tf32") for dim in (64, 128, 136)),
    ((64, 64), torch.float32, "fp32"),
]


def moved(value, device):
    return value.detach().to(device, copy=True) if isinstance(value, torch.Tensor) else value


def assert_like_on_the_cpu(run, *tensors, backend=None, **options):
    def results(device, **extra):
        placed = {name: moved(value, device) for name, value in options.items()}
        return run(*(moved(tensor, device) for tensor in tensors), **placed, **extra)

    forced = {"backend": backend} if backend else {}
    for actual, expected in zip(results("cuda", **forced), results("cpu"), strict=True):
        assert relative_error(actual.cpu().float(), expected.float()) < 0.02


def score_options(scores, name, *shape):
    return {"plain": {}, "modified": {"softcap": 3.0}, "biased": {name: torch.randn(shape)}}[scores]


def attend_and_differentiate(q, k, v, upstream, **options):
    leaves = q, k, v, *(options[name] for name in ("sinks", "bias") if name in options)
    for leaf in leaves:
        leaf.requires_grad_()
    out = softfuse.attention(q, k, v, **options)
    return out.detach(), *torch.autograd.grad(out, leaves, upstream)


@each_backend
@each_score
@pytest.mark.parametrize(("dims", "dtype", "precision"), DENSE_SHAPES, ids=str)
def test_attention(backend, scores, dims, dtype, precision):
    q, k, v = inputs.dense(70, 150, heads=(2, 1), dims=dims, dtype=dtype)
    options = score_options(scores, "bias", 70, 150) | {"precision": precision, "backend": backend}
    upstream = torch.randn(1, 70, 2, dims[1]).to(dtype)
    assert_like_on_the_cpu(attend_and_differentiate, q, k, v, upstream, causal=True, **options)


@each_backend
@pytest.mark.parametrize("deterministic", [False, True])
def test_packed_attention_with_awkward_rows(backend, deterministic):
    tensors, options = inputs.packed([70, 3], [300, 9], padding=2, dims=(21, 21))
    options |= {"sinks": torch.ones(1), "deterministic": deterministic, "backend": backend}
    assert_like_on_the_cpu(attend_and_differentiate, *tensors, tensors[0].cos(), **options)


@each_score
@each_half
@pytest.mark.parametrize("dim", [64, 128, 256])
def test_deterministic_gradients_on_sm80(scores, dtype, dim):
    q, k, v = inputs.dense(70, 150, heads=(2, 1), dims=(dim, dim), dtype=dtype)
    options = score_options(scores, "bias", 70, 150) | {"deterministic": True, "backend": "sm80"}
    assert_like_on_the_cpu(attend_and_differentiate, q, k, v, q.cos(), **options)


@each_backend
@pytest.mark.parametrize("dim", [64, 256, 264])
def test_more_tiles_than_workers(backend, dim):
    q, k, v = inputs.dense(9, 9, batch=300, heads=(1, 1), dims=(dim, dim))
    assert_like_on_the_cpu(attend_and_differentiate, q, k, v, q.cos(), backend=backend)


@pytest.mark.parametrize("cache_dtype", [None, FP8[0]], ids=str)
@pytest.mark.parametrize("page", [5, 16])
def test_more_paged_tiles_than_workers(cache_dtype, page):
    tensors = paged([(2, 20)] * 300 + [(9, 700)], page=page, cache_dtype=cache_dtype)
    assert_like_on_the_cpu(softfuse.paged_attention, *tensors, return_lse=True)


@each_backend
@each_score
@each_half
@pytest.mark.parametrize("dims", inputs.PAGED_HEADS, ids=str)
@pytest.mark.parametrize("variant", ["16_bits", "fp8", "decodes"])
def test_paged_attention(backend, scores, dtype, dims, variant):
    cache_dtype = FP8[0] if variant == "fp8" else None
    sequences = [(1, 1100)] if variant == "decodes" else [(1, 150), (140, 140)]
    tensors = paged(sequences, dims=dims, dtype=dtype, cache_dtype=cache_dtype)
    options = score_options(scores, "qq_bias", 5, 5) | {"return_lse": True, "backend": backend}
    assert_like_on_the_cpu(softfuse.paged_attention, *tensors, **options)


@each_half
@pytest.mark.parametrize("cache_dtype", [None, *FP8], ids=str)
def test_writing_a_cache(dtype, cache_dtype):
    def write(k, v, k_cache, v_cache, slots):
        softfuse.write_kv_cache(k, v, k_cache, v_cache, slots)
        return k_cache, v_cache

    _, k, v = (tensor[0] for tensor in inputs.dense(0, 20, dtype=dtype))
    caches = torch.zeros(2, 2, 16, 1, 64).to(cache_dtype or dtype)
    assert_like_on_the_cpu(write, k, v, *caches, torch.randperm(32)[:20])


def test_appending_to_a_cache():
    def step(q, k_cache, v_cache, lengths):
        return [flash_attn_with_kvcache(q, k_cache, v_cache, q, q, cache_seqlens=lengths)]

    assert_like_on_the_cpu(step, *inputs.dense(2, 64, batch=2), torch.tensor([9, 40]))


def test_merging():
    def merge(upstream, *sides):
        out, _ = softfuse.merge_attention(*(side.requires_grad_() for side in sides))
        return out.detach(), *torch.autograd.grad(out, sides, upstream)

    upstream, a, b = torch.randn(3, 20, 2, 64)
    assert_like_on_the_cpu(merge, upstream, a, torch.randn(2, 20), b, torch.randn(2, 20))


@each_backend
@pytest.mark.parametrize("dtype", [*inputs.HALVES, torch.float32], ids=str)
@pytest.mark.parametrize("options", [{}, {"label_smoothing": 0.1, "filter_eps": 1e-9}], ids=str)
@pytest.mark.parametrize("width", [72, 200, 256])
def test_the_loss(backend, dtype, options, width):
    def step(*tensors, **options):
        outcome = differentiate(softfuse.linear_cross_entropy, *tensors, **options)
        return outcome.loss.detach(), *outcome.gradients.values()

    tensors = loss_inputs(70, 300, width, dtype)
    assert_like_on_the_cpu(step, *tensors, bias=torch.randn(300), backend=backend, **options)
