"""Attention where kernels tend to break: closed forms, empty work, dead memory and layouts."""

import math

import pytest
import torch

import softfuse
from tests.helpers import inputs
from tests.helpers.checks import assert_same_bits, check_attention, run_guarded


def attend(*tensors, **options):
    return run_guarded(softfuse.attention, *tensors, **options)


def test_a_window_counts_the_query_itself(device, family_shape):
    q, k, v = inputs.dense(8, 8, **family_shape)
    v[:] = torch.arange(8)[:, None, None]
    out, _ = attend(q * 0, k, v, causal=True, window=(3, 0))
    assert out[0, :, 0, 0].tolist() == [0, 0.5, 1, 1.5, 2.5, 3.5, 4.5, 5.5]


def test_padding_is_not_a_key(device):
    q, k, v = inputs.dense(1, 17)
    out, lse = attend(q * 0, k, v.fill_(1))
    assert (out == 1).all()
    assert lse.item() == pytest.approx(math.log(17))


def test_a_sink_counts_once_and_is_neither_scaled_nor_capped(device):
    q, k, v = inputs.dense(1, 300)
    out, lse = attend(q * 0, k, v.fill_(1), sinks=torch.tensor([math.log(900)]), softcap=1.0)
    assert (out == 0.25).all()
    assert lse.item() == pytest.approx(math.log(1200))


def test_float32_is_not_narrowed(device):
    q, k, v = inputs.dense(1, 32, dtype=torch.float32)
    assert (attend(q * 0, k, v.fill_(1 + 2**-12))[0] == 1 + 2**-12).all()


@pytest.mark.parametrize("dim_v", [128, 512])
@pytest.mark.parametrize("shift", [100, -100, 1e5, -1e5, 1e31, -1e31])
@pytest.mark.parametrize("options", [{}, {"alibi_slopes": 0}], ids=str)
def test_equal_scores_of_any_size(device, dim_v, shift, options):
    q, k, v = inputs.dense(3, 512, dims=(128, dim_v))
    q.fill_(math.sqrt(abs(shift) / 128**0.5))
    k.fill_(shift / 128**0.5 / q.max().item())
    v[:] = torch.arange(512)[:, None, None] % 2
    options = {name: torch.zeros(1) for name in options}
    out, lse = attend(q, k, v, **options)
    assert (out == 0.5).all()
    exact = softfuse.reference.attention(q, k, v, return_lse=True)[1]
    torch.testing.assert_close(lse.double(), exact, rtol=1e-5, atol=0)


@pytest.mark.parametrize("dtype", inputs.HALVES, ids=str)
@pytest.mark.parametrize("step", [-3.0, -0.02, 0.02, 3.0])
@pytest.mark.parametrize("dim_v", [64, 512])
def test_a_maximum_that_keeps_moving(device, dtype, step, dim_v):
    q, k, v = inputs.dense(20, 1500, dims=(64, dim_v), dtype=dtype)
    q[..., 0], k[..., 0] = 8, step * torch.arange(1500)[:, None]
    out, exact = attend(q, k, v)[0], softfuse.reference.attention(q, k, v)
    assert (out - exact).norm() <= torch.finfo(dtype).eps * exact.norm()


def test_the_softcap_saturates(device, family_shape):
    q, k, v = inputs.dense(1, 2, **family_shape)
    k[0, 0], k[0, 1], v[0, 0], v[0, 1] = 25, -25, 1, 0
    assert (attend(q.fill_(25), k, v, softcap=50.0)[0] == 1).all()


@pytest.mark.parametrize("kept", [slice(0, 5), slice(395, 400), slice(0, 0)])
def test_whole_blocks_masked_by_a_bias(device, family_shape, kept):
    bias = torch.full((400,), -torch.inf)
    bias[kept] = 0
    tensors = inputs.dense(9, 400, **family_shape)
    check_attention(*tensors, bias=bias)
    check_attention(*tensors, bias=bias == 0)


@pytest.mark.parametrize("sink", [-math.inf, 1.5])
def test_rows_without_keys(device, shape, sink):
    options = {"sinks": torch.tensor([sink]), "causal": True}
    for queries, keys in [(1, 0), (3, 1), (300, 2)]:
        out, lse = check_attention(*inputs.dense(queries, keys, **shape), **options)
        assert (out[:, : queries - keys] == 0).all()
        assert (lse[..., : queries - keys] == sink).all()


@pytest.mark.parametrize(
    ("queries", "keys"),
    [([0, 2, 2], [3, 0, 3]), ([1, 1, 1, 1], [5, 0, 0, 0]), ([0, 0], [4, 0]), ([2], [0]), ([], [])],
)
@pytest.mark.parametrize("padding", [0, 200])
def test_empty_sequences(device, shape, queries, keys, padding):
    tensors, offsets = inputs.packed(queries, keys, padding=padding, **shape)
    check_attention(*tensors, **offsets, sinks=torch.ones(1))


@pytest.mark.parametrize("shape", [(0, 4, 2), (2, 0, 2), (2, 4, 0)])
def test_no_rows(device, shape):
    batch, queries, heads = shape
    out, lse = attend(*inputs.dense(queries, 5, batch=batch, heads=(heads, 1)))
    assert (out.shape, lse.shape) == ((*shape, 64), (batch, heads, queries))


@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_dead_rows_may_hold_anything(device, shape, poison):
    (q, k, v), options = inputs.packed([5, 70, 5], [9, 300, 9], padding=30, **shape)
    options["window"] = (50, 0)
    clean, _ = attend(q, k, v, **options)
    for tensor in (k, v):
        tensor[: 9 + 300 - 70 - 50] = tensor[309:] = poison
    q[:5] = q[75:] = poison
    out, lse = attend(q, k, v, **options)
    assert_same_bits(out[5:75], clean[5:75])
    assert (out[80:] == 0).all()
    assert lse[:, 80:].isneginf().all()


@pytest.mark.tiny
@pytest.mark.parametrize("layout", inputs.LAYOUTS)
@pytest.mark.parametrize("dims", [(64, 64), (100, 36), (257, 299), (64, 512)], ids=str)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_layouts_give_the_same_bits(device, layout, dims, dtype):
    tensors = inputs.dense(70, 140, batch=2, heads=(4, 2), dims=dims, dtype=dtype)
    expected = softfuse.attention(*tensors, causal=True)
    for changed in range(3):
        views = [inputs.relaid(t, layout) if i == changed else t for i, t in enumerate(tensors)]
        assert_same_bits(attend(*views, causal=True)[0], expected)

    out = inputs.relaid(torch.zeros_like(expected), layout)
    whole = torch.tensor([], dtype=out.dtype).set_(out.untyped_storage())
    gaps = whole.isnan().sum()
    assert softfuse.attention(*tensors, causal=True, out=out) is out
    assert_same_bits(out, expected)
    assert whole.isnan().sum() == gaps


@pytest.mark.parametrize("axis", range(4))
def test_broadcast_inputs(device, family_shape, axis):
    tensors = inputs.dense(70, 140, batch=2, heads=(4, 2), **family_shape)
    views = [t.narrow(axis, 0, 1).expand_as(t) for t in tensors]
    assert_same_bits(attend(*views), attend(*(view.contiguous() for view in views)))


@pytest.mark.parametrize("start", [1, 2, 3])
def test_float32_views_off_the_vector_alignment(device, start):
    check_attention(*(torch.randn(4099)[start : start + 4096].view(1, 64, 1, 64) for _ in "qkv"))


def test_out_may_share_a_buffer_with_the_inputs(device):
    q, k, v, out = torch.randn(2, 50, 4, 3, 64).bfloat16().unbind(2)
    assert_same_bits(softfuse.attention(q, k, v, out=out), softfuse.attention(q, k, v))


@pytest.mark.parametrize("shape", [(65536, 1), (1, 65536)])
@pytest.mark.parametrize("dim", [8, 264])
def test_sizes_past_a_grid_axis(device, shape, dim):
    q, k, v = inputs.dense(1, 1, batch=shape[0], heads=(shape[1], shape[1]), dims=(dim, 8))
    assert_same_bits(attend(q, k, v)[0], v)
    offsets = torch.arange(shape[0] + 1)
    out, _ = attend(q[:, 0], k[:, 0], v[:, 0], cu_seqlens_q=offsets, cu_seqlens_k=offsets)
    assert_same_bits(out, v[:, 0])


@pytest.mark.parametrize("axis", range(3))
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_offsets_past_32_bits(device, axis, dtype):
    """Only the few rows in use are touched, so the CPU never has to back this buffer."""
    stride = 2**32 // dtype.itemsize + 2**20
    buffer = torch.empty(2 * stride + 2**20, dtype=dtype)
    strides = [576, 192, 64, 1]
    strides[axis] = stride
    q, k, v, out = (buffer.as_strided((3, 3, 3, 64), strides, 4096 * i) for i in range(4))
    bias = buffer.as_strided((3, 3, 3, 3), strides, 4096 * 4)
    small = [view.copy_(torch.randn(view.shape)).contiguous() for view in (q, k, v, bias)]
    softfuse.attention(q, k, v, bias=bias, out=out)
    assert_same_bits(out, softfuse.attention(*small[:3], bias=small[3]))
