"""Wide pages whose values are a view of the keys' first columns."""

import pytest
import torch

import softfuse
from softfuse.compat._mla import latent_cache
from tests.helpers.checks import assert_same_bits
from tests.helpers.paging import FP8, attend, check_paged, deepseek_cache, paged, random_indices

each_cache = pytest.mark.parametrize("cache_dtype", [None, *FP8], ids=str)
MIXED = [(1, 700), (2, 130), (9, 9), (1, 0), (1, 33)]


def latent(sequences, heads, dims=(576, 512), **options):
    q, k_cache, _, *rest = paged(sequences, heads=heads, dims=(dims[0], 8), **options)
    tensors = q, k_cache, k_cache[..., : dims[1]], *rest
    choice = softfuse.explain(softfuse.paged_attention, *tensors)
    assert choice.kernel.endswith("_mla") == (choice.backend == "sm90")
    return tensors


@each_cache
@pytest.mark.parametrize("heads", [(16, 1), (128, 1), (10, 2)], ids=str)
@pytest.mark.parametrize("page", [1, 16, 24, 64])
def test_heads_and_pages(gpu, cache_dtype, heads, page):
    check_paged(*latent(MIXED, heads, page=page, cache_dtype=cache_dtype, padding=2))


@each_cache
@pytest.mark.parametrize("dims", [(576, 512), (320, 256), (512, 512), (301, 77)], ids=str)
def test_head_dims_in_float16(gpu, cache_dtype, dims):
    check_paged(*latent(MIXED, (8, 1), dims, dtype=torch.float16, cache_dtype=cache_dtype))


@each_cache
@pytest.mark.parametrize(
    "options",
    [{"num_splits": 1}, {"num_splits": 3}, {"batch_invariant": True}, {"window": (70, 0)},
     {"causal": False}, {"scale": 3.0}],
    ids=str,
)  # fmt: skip
def test_options(gpu, cache_dtype, options):
    tensors = latent([*MIXED, (70, 200)], (16, 1), cache_dtype=cache_dtype)
    scales = {"k_scale": -0.6, "v_scale": 1.7} if cache_dtype else {}
    check_paged(*tensors, sinks=torch.randn(16), **scales, **options)


@pytest.mark.parametrize("page", [1, 64])
def test_more_tiles_than_sms_and_a_sequence_that_is_flushed(gpu, page):
    tensors = latent([(1, 40_000), *((1, 1 + 7 * i) for i in range(300))], (4, 1), page=page)
    check_paged(*tensors, num_splits=1)


def deepseek(sequences, heads, **options):
    """Its unused slots hold NaN, and so do their scales."""
    q, latents, _, *rest = paged(sequences, heads=(heads, 1), dims=(576, 8), **options)
    views = latent_cache(
        deepseek_cache(latents * (0.1 + torch.rand_like(latents[..., :1])))[0], 512
    )
    tensors = q, views.pop("k_cache"), views.pop("v_cache"), *rest
    choice = softfuse.explain(softfuse.paged_attention, *tensors, **views)
    assert choice.kernel.endswith("_mla") == (choice.backend == "sm90")
    return tensors, views


@pytest.mark.parametrize(("heads", "page"), [(16, 64), (128, 64), (3, 7)])
@pytest.mark.parametrize("option", ["plain", "sparse", "window", "splits"])
def test_deepseeks_cache(gpu, heads, page, option):
    sequences = [*MIXED, *((1, 1 + 3 * i) for i in range(150 if heads == 3 else 0))]
    tensors, views = deepseek(sequences, heads, page=page, padding=2)
    options = {
        "plain": {},
        "sparse": {"key_indices": random_indices(sequences, 200, 2)},
        "window": {"window": (70, 0)},
        "splits": {"num_splits": 3},
    }[option]
    check_paged(*tensors, **views, **options)


def test_a_bad_page_of_deepseeks_cache_spoils_only_its_sequence(gpu):
    tensors, views = deepseek([(1, 100), (1, 200)], 16)
    expected, _ = attend(*tensors, **views)
    tensors[3][1, 2] = -5
    expected[1] = torch.nan
    assert_same_bits(attend(*tensors, **views)[0], expected)


def test_any_layout_and_type_of_out(device):
    tensors = latent(MIXED, (16, 1))
    expected = softfuse.paged_attention(*tensors)
    strided = expected.new_empty(*expected.shape, 2)[..., 0]
    assert_same_bits(softfuse.paged_attention(*tensors, out=strided), expected)
    narrow = softfuse.paged_attention(*tensors, out=torch.empty_like(expected, dtype=FP8[0]))
    torch.testing.assert_close(narrow.float(), expected.float(), rtol=0.07, atol=2**-9)


@each_cache
@pytest.mark.parametrize("page", [1, 64])
def test_on_the_cpu(cache_dtype, page):
    check_paged(*latent(MIXED, (16, 1), page=page, cache_dtype=cache_dtype))
