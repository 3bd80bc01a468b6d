"""FP8 caches with a scale for each token and head, or for each group of its columns."""

import re

import pytest
import torch

import softfuse
from softfuse.compat._mla import latent_cache
from tests.helpers import inputs
from tests.helpers.checks import assert_same_bits, require_backend
from tests.helpers.paging import (
    FP8,
    FP8_CACHES,
    MIXED,
    attend,
    check_paged,
    deepseek_cache,
    paged,
    random_indices,
    with_token_scales,
)

each_fp8 = pytest.mark.parametrize("dtype", FP8_CACHES, ids=str)
SHAPES = [((64, 64), None), ((192, 128), 4), ((256, 256), 1), ((640, 272), 2), ((21, 13), None)]


@each_fp8
@pytest.mark.parametrize("half", inputs.HALVES, ids=str)
@pytest.mark.parametrize(("dims", "groups"), SHAPES, ids=str)
def test_against_float64(device, dtype, half, dims, groups):
    tensors, scales = with_token_scales(
        paged(MIXED, heads=(4, 2), dims=dims, dtype=half), dtype, groups
    )
    check_paged(*tensors, **scales)


def test_with_every_option(device):
    tensors, scales = with_token_scales(paged(MIXED, page=7, heads=(4, 2)))
    options = inputs.features(4) | {"qq_bias": torch.randn(9, 9), "num_splits": 2}
    check_paged(*tensors, **scales, **options)
    check_paged(*tensors, **scales, **options, key_indices=random_indices(MIXED, 200))


@pytest.mark.parametrize("is_sparse", [False, True])
def test_deepseeks_cache_is_read_in_place(device, is_sparse):
    sequences = [(1, 300), (5, 70)]
    q, latents, _, *indices = paged(sequences, page=64, heads=(16, 1), dims=(576, 8))
    cache, real = deepseek_cache(latents)
    views = latent_cache(cache, 512)
    assert {view.untyped_storage().data_ptr() for view in views.values()} == {cache.data_ptr()}
    options = {"key_indices": random_indices(sequences, 100)} if is_sparse else {}
    tensors = q, views.pop("k_cache"), views.pop("v_cache"), *indices
    check_paged(*tensors, **views, **options)
    torch.testing.assert_close(
        softfuse.reference.paged_attention(*tensors, **views, **options),
        softfuse.reference.paged_attention(q, real, real[..., :512], *indices, **options),
    )


def inline(buffer):
    """As vLLM lays them out: a key, its scale, a value, its scale."""
    caches = [half[..., :-4] for half in buffer.view(FP8[0]).chunk(2, dim=-1)]
    k_scale, v_scale = (half[..., -1] for half in buffer.view(torch.float32).chunk(2, dim=-1))
    return caches, {"k_scale": k_scale, "v_scale": v_scale}


# With one KV head, or with heads first, the slots are not a multiple of 16 bytes apart.
@pytest.mark.parametrize(
    ("kv_heads", "heads_first"), [(1, False), (2, False), (6, False), (2, True)]
)
@pytest.mark.parametrize("dim", [36, 64, 96, 128, 256])
def test_scales_may_lie_between_the_rows(backend, kv_heads, heads_first, dim):
    tensors, scales = with_token_scales(paged(MIXED, heads=(6, kv_heads), dims=(dim, dim)))
    q, *caches, table, offsets, lengths = tensors
    buffer = torch.empty(*caches[0].shape[:3], 2 * (dim + 4), dtype=torch.uint8)
    if heads_first:
        buffer = buffer.transpose(1, 2).contiguous().transpose(1, 2)
    views, scale_views = inline(buffer)
    for view, tensor in zip(
        (*views, *scale_views.values()), (*caches, *scales.values()), strict=True
    ):
        view.copy_(tensor)
    assert_same_bits(
        attend(q, *views, table, offsets, lengths, **scale_views, **backend),
        check_paged(*tensors, **scales, **backend),
    )


@pytest.mark.parametrize("page", [1, 8, 48])
@pytest.mark.parametrize("window", [None, (70, 0)])
@pytest.mark.parametrize("dims", [(64, 64), (128, 64), (256, 256)], ids=str)
def test_any_page_size(backend, page, window, dims):
    tensors, scales = with_token_scales(paged(MIXED, page=page, heads=(4, 2), dims=dims))
    check_paged(*tensors, **scales, **backend, window=window)


def test_scales_far_outside_float16s_range(backend):
    (q, *rest), scales = with_token_scales(paged(MIXED, heads=(4, 2)))
    out, lse = attend(q, *rest, **scales, **backend)
    far = {"k_scale": scales["k_scale"] * -(2.0**-40), "v_scale": scales["v_scale"] * 2.0**40}
    assert_same_bits(attend(q * -(2.0**40), *rest, **far, **backend), (out * 2.0**40, lse))


def test_a_bad_page_spoils_only_its_sequence(gpu, backend_name):
    tensors, scales = with_token_scales(paged([(1, 700), (3, 300)], heads=(4, 2)))
    out, _ = attend(*tensors, **scales, backend=backend_name)
    tensors[3][0, 20] = 1 << 30
    out[0] = torch.nan
    assert_same_bits(attend(*tensors, **scales, backend=backend_name)[0], out)


@pytest.mark.parametrize(
    ("dims", "groups", "cause"),
    [
        ((64, 64), 2, "one scale for a whole row"),
        ((64, 62), None, "aligned words of 4 bytes"),
        ((264, 64), None, "limits are 256 and 256"),
    ],
)
def test_what_hopper_leaves_to_sm80(gpu, dims, groups, cause):
    require_backend("sm90")
    tensors, scales = with_token_scales(paged(MIXED, dims=dims), groups=groups)
    choice = softfuse.explain(softfuse.paged_attention, *tensors, **scales)
    assert choice.backend == "sm80"
    assert cause in choice.reason


def new_tokens(dims=(64, 64)):
    _, k, v = (t[0] for t in inputs.dense(0, 9, heads=(2, 2), dims=dims))
    sizes = (10.0 ** torch.arange(-4, 5))[:, None, None]
    k, v = (k * sizes).bfloat16(), (v / sizes).bfloat16()
    k[1], v[2, 0, 1], v[3, 1, 0] = 0, torch.inf, torch.nan
    return k, v, torch.tensor([3, 14, 0, 7, -1, 8, 9, 1, 12])


@each_fp8
@pytest.mark.parametrize(("dims", "groups"), SHAPES, ids=str)
def test_the_write_computes_them(device, dtype, dims, groups):
    k, v, slots = new_tokens(dims)
    results = []
    for write in (softfuse.write_kv_cache, softfuse.reference.write_kv_cache):
        caches = [torch.ones(3, 5, 2, dim).to(dtype) for dim in dims]
        k_scale, v_scale = torch.ones(2, 3, 5, 2, *([groups] if groups else []))
        write(k, v, *caches, slots, k_scale=k_scale, v_scale=v_scale)
        results.append([*(cache.float() for cache in caches), k_scale, v_scale])
    assert_same_bits(*results)
    keys, _, k_scale, _ = results[0]
    assert not keys[2, 4].any()
    assert (keys[0, 3].abs().amax(-1) == torch.finfo(dtype).max).all()
    stored = keys[0, 3].unflatten(-1, (groups or 1, -1)) * k_scale[0, 3].view(2, -1, 1)
    assert (stored.flatten(-2) - k[0]).norm() < 0.07 * k[0].float().norm()


def test_a_latent_cache_is_written_once(device):
    latents, slots = torch.randn(6, 1, 576).bfloat16(), torch.arange(6)
    views = latent_cache(torch.zeros(2, 3, 1, 656, dtype=torch.uint8), 512)
    rope = views.pop("k_rope_cache")
    first, last = latents.split(512, dim=-1)
    softfuse.write_kv_cache(first, first, slots=slots, **views)
    softfuse.write_kv_cache(last, last, rope, rope, slots)
    expected = latent_cache(deepseek_cache(latents.view(2, 3, 1, 576))[0], 512)
    assert_same_bits(views["k_cache"].float(), expected["k_cache"].float())
    assert_same_bits([views["k_scale"], rope], [expected["k_scale"], expected["k_rope_cache"]])


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["apart", "stacked", "inline"])
@pytest.mark.parametrize("dynamic", [False, True])
def test_a_compiled_write(device, layout, dynamic):
    def write(k, v, slots, *memory):
        if layout == "inline":
            caches, scales = inline(memory[0])
        else:
            *caches, k_scale, v_scale = memory if layout == "apart" else (*memory[0], *memory[1])
            scales = {"k_scale": k_scale, "v_scale": v_scale}
        softfuse.write_kv_cache(k, v, *caches, slots, **scales)

    def written_by(function):
        memory = [torch.ones(2, 3, 5, 2, 64).to(FP8[0]), torch.ones(2, 3, 5, 2)]
        if layout == "apart":
            memory = [part.clone() for both in memory for part in both]
        elif layout == "inline":
            memory = [torch.ones(3, 5, 2, 2 * 68, dtype=torch.uint8)]
        function(*tokens, *memory)
        return [tensor.view(torch.uint8) for tensor in memory]

    torch.compiler.reset()
    tokens = new_tokens()
    assert_same_bits(
        written_by(torch.compile(write, fullgraph=True, dynamic=dynamic)), written_by(write)
    )


@pytest.mark.slow
def test_a_compiled_write_refuses_a_view_whose_base_is_lost(device):
    @torch.compile(fullgraph=True)
    def write(k, v, slots, buffer):
        softfuse.write_kv_cache(k, v, *(half.view(FP8[0]) for half in buffer), slots)

    with pytest.raises(RuntimeError, match="k_cache is a part of a tensor, viewed as another type"):
        write(*new_tokens(), torch.ones(2, 3, 5, 2, 64, dtype=torch.uint8))


WRONG = {
    "only k_scale has a scale for each token": lambda _: {"v_scale": 1.0},
    "v_scale is float64": lambda given: {"v_scale": given["v_scale"].double()},
    "k_scale has shape [2, 16, 1]": lambda given: {"k_scale": given["k_scale"][1:]},
    "k_scale has 16 groups": lambda _: {"k_scale": torch.ones(3, 16, 1, 16)},
    "k_rope_cache is float32": lambda _: {"k_rope_cache": torch.ones(3, 16, 1, 8)},
    "[pages, page_size, Hkv, D - Dr]": lambda _: {
        "k_rope_cache": torch.ones(3, 16, 1, 8).bfloat16()
    },
    "k_rope_cache is given, but": lambda _: {
        "k_rope_cache": torch.ones(1),
        "k_scale": 1.0,
        "v_scale": 1.0,
    },
}


@pytest.mark.parametrize("words", WRONG)
def test_wrong_arguments_are_named(words):
    tensors, scales = with_token_scales(paged([(1, 9)]))
    with pytest.raises(ValueError, match=re.escape(words)):
        softfuse.paged_attention(*tensors, **scales | WRONG[words](scales))


def test_written_scales_need_memory_of_their_own():
    k, v, slots = new_tokens()
    caches, scale = torch.ones(2, 3, 5, 2, 64).to(FP8[0]), torch.ones(3, 5, 2)
    with pytest.raises(ValueError, match="k_scale overlaps v_scale"):
        softfuse.write_kv_cache(k, v, *caches, slots, k_scale=scale, v_scale=scale)
    with pytest.raises(ValueError, match=r"v_scale has shape .* must not overlap"):
        softfuse.write_kv_cache(
            k, v, *caches, slots, k_scale=scale, v_scale=torch.ones(2).expand(3, 5, 2)
        )
    assert (caches.float() == 1).all()
