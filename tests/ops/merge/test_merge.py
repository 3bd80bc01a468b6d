import pytest
import torch

import softfuse
from tests.helpers import inputs
from tests.helpers.checks import assert_lse, assert_same_bits, judge


def halves(q, k, v, sinks=None):
    a = softfuse.attention(q, k[:, :50], v[:, :50], sinks=sinks, return_lse=True)
    return *a, *softfuse.attention(q, k[:, 50:], v[:, 50:], return_lse=True)


@pytest.mark.tiny
@pytest.mark.parametrize("dtype", inputs.HALVES, ids=str)
@pytest.mark.parametrize("dim_v", [64, 13])
def test_two_halves_make_the_whole(device, dtype, dim_v):
    tensors = inputs.dense(33, 140, batch=2, heads=(4, 2), dims=(64, dim_v), dtype=dtype)
    options = {"sinks": torch.randn(4)}
    out, lse = softfuse.merge_attention(*halves(*tensors, **options))
    judge(out, lse, softfuse.reference.attention, tensors, options)


@pytest.mark.parametrize("shape", [(2, 9, 3), (9, 3), (0, 3), (5, 47, 7), (300, 1, 5), (2, 2, 600)])
@pytest.mark.parametrize("spread", [1, 50])
def test_float32_in_both_layouts(device, shape, spread):
    lse_shape = (*shape[:-2], shape[-1], shape[-2])
    sides = [t for _ in "ab" for t in (torch.randn(*shape, 24), spread * torch.randn(lse_shape))]
    out, lse = softfuse.merge_attention(*sides)
    exact, exact_lse = softfuse.reference.merge_attention(*sides)
    torch.testing.assert_close(out, exact.float())
    assert_lse(lse, exact_lse)


def test_the_cpus_logarithm_is_within_two_roundings():
    lse = torch.linspace(-20, 0, 4001)[None]
    out = torch.ones(4001, 1, 1)
    merged = softfuse.merge_attention(out, lse, out, torch.zeros_like(lse))[1]
    assert (merged - lse.double().exp().log1p()).abs().max() <= 2 * 2**-23


def test_an_empty_side_leaves_the_other(device):
    out, lse = softfuse.attention(*inputs.dense(5, 9), return_lse=True)
    empty = torch.full_like(out, torch.nan), torch.full_like(lse, -torch.inf)
    assert_same_bits(softfuse.merge_attention(out, lse, *empty), (out, lse))
    assert_same_bits(softfuse.merge_attention(*empty, out, lse), (out, lse))
    assert_same_bits(softfuse.merge_attention(*empty, *empty), (0 * out, empty[1]))


def test_an_invalid_side_stays_visible(device):
    out, lse = softfuse.attention(*inputs.dense(5, 9), return_lse=True)
    merged = softfuse.merge_attention(out, lse, out, torch.full_like(lse, torch.nan))
    assert all(t.isnan().all() for t in merged)


@pytest.mark.parametrize("layout", inputs.LAYOUTS)
def test_layouts_give_the_same_bits(device, layout):
    sides = halves(*inputs.dense(33, 140, batch=2, heads=(4, 2)))
    views = [inputs.relaid(t, layout) for t in sides]
    assert_same_bits(softfuse.merge_attention(*views), softfuse.merge_attention(*sides))


def test_wrong_arguments(device):
    out, lse, _, _ = halves(*inputs.dense(5, 60, heads=(2, 2)))
    for message, sides in {
        "out_b is float16": (out, lse, out.half(), lse),
        "out_b has shape": (out, lse, out[:, 1:], lse),
        "lse_a has shape": (out, lse.mT, out, lse),
        "lse_b is float64": (out, lse, out, lse.double()),
        "out_a has shape": (out[0, 0], lse, out[0, 0], lse),
    }.items():
        with pytest.raises(ValueError, match=message):
            softfuse.merge_attention(*sides)
    with pytest.raises(ValueError, match="out_a is "):
        torch.ops.softfuse.merge_attention_backward(*(out.cfloat(), lse) * 3)
