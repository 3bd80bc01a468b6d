import pytest
import torch
from torch.nn.attention.bias import causal_lower_right, causal_upper_left
from torch.nn.functional import scaled_dot_product_attention as sdpa

from softfuse.compat.torch import scaled_dot_product_attention
from tests.helpers.checks import assert_accurate, assert_same_bits


@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize("lengths", [(20, 50), (50, 20), (33, 33), (1, 9)], ids=str)
@pytest.mark.parametrize(
    "leading",
    [
        ((2, 4), (2, 2)),
        ((2, 4), (1, 1)),
        ((), ()),
        ((3,), (3,)),
        ((2, 3, 2), (3, 2)),
        ((2, 1), (2, 3)),
    ],
    ids=str,
)
def test_sdpa(device, leading, lengths, is_causal):
    q = torch.randn(*leading[0], lengths[0], 16, requires_grad=True)
    k, v = (torch.randn(*leading[1], lengths[1], dim, requires_grad=True) for dim in (16, 24))
    options = {"is_causal": is_causal, "scale": 0.3, "enable_gqa": leading == ((2, 4), (2, 2))}
    exact = sdpa(q.double(), k.double(), v.double(), **options)
    out = scaled_dot_product_attention(q, k, v, **options)
    assert out.shape == exact.shape
    assert_accurate(out, exact, None)
    upstream = torch.randn_like(out)
    ours, theirs = (torch.autograd.grad(x, (q, k, v), upstream.to(x)) for x in (out, exact))
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("shape", [(20, 30), (4, 1, 30), (2, 1, 1, 20, 30), (3, 4, 20, 1)], ids=str)
def test_sdpa_masks(device, shape):
    q, k, v = (torch.randn(2, 3, 4, length, 16) for length in (20, 30, 30))
    for mask in (torch.randn(shape), torch.rand(shape) < 0.7):
        wide = mask.double() if mask.is_floating_point() else mask
        exact = sdpa(q.double(), k.double(), v.double(), wide)
        assert_accurate(scaled_dot_product_attention(q, k, v, mask), exact, None)


@pytest.mark.slow
@pytest.mark.parametrize("with_gradients", [False, True])
def test_sdpa_compiles(device, with_gradients):
    q, k, v = (torch.randn(2, 4, length, 16) for length in (20, 30, 30))
    leaves = [t.requires_grad_(with_gradients) for t in (q, k, v, torch.randn(4, 20, 30))]

    def doubled(q, k, v, mask):
        return 2 * scaled_dot_product_attention(q.sin(), k.sin(), v.sin(), mask.sin())

    eager, compiled = doubled(*leaves), torch.compile(doubled, fullgraph=True)(*leaves)
    torch.testing.assert_close(compiled, eager)
    if with_gradients:
        gradients = (torch.autograd.grad(out, leaves, q) for out in (compiled, eager))
        torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("is_nested", [False, True])
def test_sdpa_with_dropout(device, is_nested):
    q = torch.zeros(1, 4, 64, 64)
    tensors = [q, q, torch.eye(64).expand_as(q)]
    if is_nested:
        parts = ([tensor[0].transpose(0, 1)] for tensor in tensors)
        tensors = [
            torch.nested.nested_tensor(p, layout=torch.jagged).transpose(1, 2) for p in parts
        ]
    out = scaled_dot_product_attention(*tensors, dropout_p=0.25)
    probs = out.values() if is_nested else out
    assert (probs == 0).float().mean().item() == pytest.approx(0.25, abs=0.02)
    assert probs.max().item() == pytest.approx(1 / 48)


def test_sdpa_refuses():
    q, k = torch.randn(1, 4, 5, 8), torch.randn(1, 2, 5, 8)
    with pytest.raises(ValueError, match="enable_gqa"):
        scaled_dot_product_attention(q, k, k)
    with pytest.raises(ValueError, match="dropout_p"):
        scaled_dot_product_attention(q, q, q, dropout_p=1.1)
    with pytest.raises(NotImplementedError, match="float64"):
        scaled_dot_product_attention(*[q.double()] * 3)
    with pytest.raises(ValueError, match="CausalBias for lengths"):
        scaled_dot_product_attention(q, q, q, causal_lower_right(4, 5))
    with pytest.raises(ValueError, match="is_causal is set"):
        scaled_dot_product_attention(q, q, q, causal_lower_right(5, 5), is_causal=True)


@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize("with_gradients", [False, True])
@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize(
    "order", [(0, 1, 2, 3), (0, 2, 1, 3), (2, 0, 1, 3), (0, 1, 2), (1, 0, 2), (0, 1)], ids=str
)
def test_the_outputs_strides_follow_the_querys(
    device, order, is_causal, with_gradients, is_compiled
):
    shape = (2, 4, 20, 16)[-len(order) :]
    q = torch.empty_permuted(shape, order).normal_().requires_grad_(with_gradients)
    k = torch.randn(*shape[:-2], 30, 16)
    torch.compiler.reset()
    function = torch.compile(
        scaled_dot_product_attention, fullgraph=True, backend="aot_eager", disable=not is_compiled
    )
    out = function(q, k, k, is_causal=is_causal)
    assert out.stride() == q.stride()
    assert_accurate(out, sdpa(q.double(), k.double(), k.double(), is_causal=is_causal), None)


@pytest.mark.parametrize("is_transposed", [False, True])
@pytest.mark.parametrize(
    "leading",
    [((1, 4), (2, 4)), ((2, 1), (2, 4)), ((2, 3, 4), (2, 3, 4)), ((2, 4), (1, 4))],
    ids=str,
)
def test_a_broadcast_or_a_fifth_axis_gives_a_contiguous_output(device, leading, is_transposed):
    q, k = (torch.randn(*axes, 20, 16) for axes in leading)
    q = q.transpose(-2, -3).contiguous().transpose(-2, -3) if is_transposed else q
    assert sdpa(q.double(), k.double(), k.double()).is_contiguous()
    assert scaled_dot_product_attention(q, k, k).is_contiguous()


@pytest.mark.parametrize("lengths", [(20, 50), (33, 33), (1, 9)], ids=str)
@pytest.mark.parametrize("leading", [(2, 4), (4,)], ids=str)
def test_a_causal_bias(device, leading, lengths):
    q, k, v = (torch.randn(*leading, length, 16) for length in (*lengths, lengths[1]))
    for make, diagonal in ((causal_upper_left, 0), (causal_lower_right, lengths[1] - lengths[0])):
        mask = torch.ones(lengths, dtype=torch.bool).tril(diagonal)
        exact = sdpa(q.double(), k.double(), v.double(), mask)
        assert_accurate(scaled_dot_product_attention(q, k, v, make(*lengths)), exact, None)


def test_key_and_value_may_group_their_heads_differently(device):
    q, k, v = (torch.randn(2, heads, 20, 16) for heads in (12, 2, 3))
    exact = sdpa(q.double(), k.double(), v.double(), enable_gqa=True)
    assert_accurate(scaled_dot_product_attention(q, k, v, enable_gqa=True), exact, None)


def test_the_scale_may_be_a_tensor(device):
    q = torch.randn(2, 4, 20, 16)
    assert_same_bits(
        *(scaled_dot_product_attention(q, q, q, scale=x) for x in (torch.tensor(0.5), 0.5))
    )
