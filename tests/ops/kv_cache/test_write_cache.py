import pytest
import torch

import softfuse
from tests.helpers import inputs
from tests.helpers.paging import FP8_CACHES, check_write


def arguments(dtype=torch.bfloat16, cache_dtype=None, dims=(64, 32), page=5):
    _, k, v = inputs.dense(0, 30, heads=(3, 3), dims=dims, dtype=dtype)
    caches = [torch.ones(9, page, 3, dim).to(cache_dtype or dtype) for dim in dims]
    slots = torch.randperm(9 * page)[:30]
    slots[::7] = -1
    return [k[0], v[0], *caches, slots]


@pytest.mark.tiny
@pytest.mark.parametrize("dtype", inputs.HALVES, ids=str)
@pytest.mark.parametrize("cache_dtype", [None, *FP8_CACHES], ids=str)
@pytest.mark.parametrize("dims", [(64, 32), (7, 13)], ids=str)
def test_types_and_sizes(device, dtype, cache_dtype, dims):
    scales = {"k_scale": 0.3, "v_scale": torch.tensor([1e-5, 0.7, 900])} if cache_dtype else {}
    check_write(*arguments(dtype, cache_dtype, dims), **scales)


@pytest.mark.parametrize("dtype", inputs.HALVES, ids=str)
@pytest.mark.parametrize("cache_dtype", FP8_CACHES, ids=str)
def test_every_value_rounds_to_nearest_and_saturates(device, dtype, cache_dtype):
    k = torch.arange(2**16).short().view(dtype).view(64, 1, 1024)
    caches = (torch.zeros(4, 16, 1, 1024).to(cache_dtype) for _ in "kv")
    check_write(k, k, *caches, torch.arange(64, dtype=torch.int32))


@pytest.mark.parametrize("layout", inputs.LAYOUTS)
@pytest.mark.parametrize("changed", range(4))
def test_layouts(device, layout, changed):
    tensors = arguments()
    tensors[changed] = inputs.relaid(tensors[changed], layout)
    check_write(*tensors)


def test_keys_and_values_interleaved_in_one_buffer(device):
    k, v, _, _, slots = arguments(dims=(64, 64))
    check_write(k, v, *k.new_zeros(9, 3, 5, 128).transpose(1, 2).chunk(2, dim=3), slots)


def test_a_slot_past_the_end(device, monkeypatch):
    k, v, k_cache, v_cache, slots = arguments()
    slots[:] = 40
    if device == "cuda":
        softfuse.write_kv_cache(k, v, k_cache[:8], v_cache[:8], slots)
        monkeypatch.setenv("SOFTFUSE_CHECK", "1")
    slots[0] = 0
    with pytest.raises(ValueError, match=r"slots\[1\] is 40; it must be under the cache's 40"):
        softfuse.write_kv_cache(k, v, k_cache[:8], v_cache[:8], slots)
    assert (k_cache == 1).all()


def test_wrong_arguments(device):
    k, v, k_cache, v_cache, slots = arguments(dims=(64, 64))
    for message, tensors in {
        "v has shape": (k, v[1:], k_cache, v_cache, slots),
        "k_cache has shape": (k, v, k_cache[:, :, 1:], v_cache, slots),
        "slots is float32": (k, v, k_cache, v_cache, slots.float()),
        "k_cache overlaps v_cache": (k, v, k_cache, k_cache, slots),
        "must not overlap": (k, v, k_cache[:1].expand_as(k_cache), v_cache, slots),
    }.items():
        with pytest.raises(ValueError, match=message):
            softfuse.write_kv_cache(*tensors)
    with pytest.raises(ValueError, match="v_scale is given, but v_cache is bfloat16"):
        softfuse.write_kv_cache(k, v, k_cache, v_cache, slots, v_scale=2.0)


def test_values_that_are_a_view_of_the_keys(device):
    k, slots = torch.randn(3, 1, 576).bfloat16(), torch.tensor([5, 0, 9])
    cache = k.new_zeros(3, 4, 1, 576)
    softfuse.write_kv_cache(k, k[..., :512], cache, cache[..., :512], slots)
    assert torch.equal(cache.flatten(0, 1)[slots], k)
    with pytest.raises(ValueError, match="v must then be the first columns of k"):
        softfuse.write_kv_cache(k, k[..., 64:], cache, cache[..., :512], slots)
