"""FlashAttention-3's descales give 16-bit attention over what FP8 inputs stand for."""

from functools import partial

import pytest
import torch

import softfuse
from softfuse.compat import flash_attn
from tests.helpers.checks import assert_accurate, assert_same_bits
from tests.helpers.inputs import dense, offsets, packed
from tests.helpers.paging import paged

FP8, HEADS = torch.float8_e4m3fn, (6, 2)
QUERIES, KEYS = [30, 0, 9], [70, 5, 200]
NAMES = "q_descale", "k_descale", "v_descale"


@pytest.fixture(params=["each", "expanded", "one_number", "only_v"])
def descales(request, device):
    stored = {"expanded": (1, 2), "one_number": (1, 1)}.get(request.param, (3, 2))
    names = NAMES[2:] if request.param == "only_v" else NAMES
    return {name: (1.5 * torch.rand(stored) + 0.25).expand(3, 2) for name in names}


def narrow(tensors):
    return [tensor.to(FP8) for tensor in tensors]


def assert_each_sequence(outs, queries, keys, values, descales, **options):
    for row, (out, *stored) in enumerate(zip(outs, queries, keys, values, strict=True)):
        scales = {name[0] + "_scale": descale[row] for name, descale in descales.items()}
        if "q_scale" in scales:
            scales["q_scale"] = scales["q_scale"].repeat_interleave(3)
        reference = partial(
            softfuse.reference.attention, *(t[None] for t in stored), **scales, **options
        )
        assert out.dtype == torch.bfloat16
        assert_accurate(out[None], reference(), reference(compute_dtype=torch.bfloat16))


def test_dense(descales):
    tensors = narrow(dense(40, 90, batch=3, heads=HEADS))
    out, _, _ = flash_attn.flash_attn_func(
        *tensors, softcap=2.0, return_attn_probs=True, **descales
    )
    assert_each_sequence(out, *tensors, descales, softcap=2.0)


def test_packed(descales):
    tensors, ends = packed(QUERIES, KEYS, heads=HEADS)
    q, k, v = narrow(tensors)
    out = flash_attn.flash_attn_varlen_func(q, k, v, *ends.values(), 30, 200, **descales)
    parts = out.split(QUERIES), q.split(QUERIES), k.split(KEYS), v.split(KEYS)
    assert_each_sequence(*parts, descales)


def test_paged(descales):
    *tensors, table, cuts, _ = paged([*zip(QUERIES, KEYS, strict=True)], heads=HEADS)
    q, *caches = narrow(tensors)
    out = flash_attn.flash_attn_varlen_func(
        q, *caches, cuts, offsets(KEYS), 30, 200, block_table=table, **descales
    )
    k, v = (
        [cache[pages].flatten(0, 1)[:keys] for pages, keys in zip(table, KEYS, strict=True)]
        for cache in caches
    )
    assert_each_sequence(out.split(QUERIES), q.split(QUERIES), k, v, descales)


def test_new_tokens_are_cached_as_they_are(descales):
    q, k, v = narrow(dense(4, 90, batch=3, heads=HEADS))
    caches = [tensor.clone() for tensor in (k, v)]
    for cache in caches:
        cache[:, 86:] = torch.nan
    out = flash_attn.flash_attn_with_kvcache(
        q, *caches, k[:, 86:], v[:, 86:], cache_seqlens=86, causal=True, **descales
    )
    assert_same_bits([cache.float() for cache in caches], [k.float(), v.float()])
    assert_each_sequence(out, q, k, v, descales, causal=True)


def test_they_have_no_effect_on_16_bits(descales):
    tensors = dense(4, 90, batch=3, heads=HEADS)
    for function in flash_attn.flash_attn_func, flash_attn.flash_attn_with_kvcache:
        assert_same_bits(function(*tensors, **descales), function(*tensors))


def test_they_compile_into_one_graph(descales):
    tensors = narrow(dense(4, 90, batch=3, heads=HEADS))
    torch.compiler.reset()
    compiled = torch.compile(flash_attn.flash_attn_func, backend="aot_eager", fullgraph=True)
    assert_each_sequence(compiled(*tensors, **descales), *tensors, descales)


@pytest.mark.parametrize(
    "function", [flash_attn.flash_attn_func, flash_attn.flash_attn_with_kvcache]
)
def test_bad_input_is_named(function):
    q, k, v = narrow(dense(4, 90, batch=3, heads=HEADS))
    with pytest.raises(ValueError, match=r"q_descale has shape \[3, 6\].* = \[3, 2\]"):
        function(q, k, v, q_descale=torch.ones(3, 6))
    with pytest.raises(ValueError, match="v_descale must be a tensor"):
        function(q, k, v, v_descale=0.5)
    with pytest.raises(NotImplementedError, match="a descale with a q of type"):
        function(q.bfloat16(), k, v, k_descale=torch.ones(3, 2))


def test_a_gradient_is_refused():
    q, k, v = narrow(dense(4, 90, batch=3, heads=HEADS))
    with pytest.raises(ValueError, match="8-bit attention has none"):
        flash_attn.flash_attn_func(q, k.requires_grad_(), v, k_descale=torch.ones(3, 2))
