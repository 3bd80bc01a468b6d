import pytest
import torch
from torch.nested import nested_tensor_from_jagged
from torch.nn.functional import scaled_dot_product_attention as sdpa

from softfuse.compat.torch import scaled_dot_product_attention
from tests.helpers.checks import assert_accurate, assert_same_bits, capture
from tests.helpers.inputs import offsets

QUERIES, KEYS = [5, 70, 0, 33, 2], [40, 9, 3, 33, 1]


def places(lengths, gap=0, first=0):
    """The offsets and lengths of a jagged tensor, with `gap` unused tokens after each sequence."""
    starts = offsets([length + gap for length in lengths], torch.int64) + first
    return starts, torch.tensor(lengths) if gap else None


def spans(starts, lengths):
    ends = starts[1:] if lengths is None else starts[:-1] + lengths
    return [slice(*span) for span in zip(starts.tolist(), ends.tolist(), strict=False)]


def tokens(place, heads, dim):
    values = torch.full((int(place[0][-1]), heads, dim), torch.nan)
    for span in spans(*place):
        values[span].normal_()
    return values.requires_grad_()


def jagged(values, place):
    return nested_tensor_from_jagged(values, *place).transpose(1, 2)


def tokens_first(q, k, v, **options):
    out = scaled_dot_product_attention(*(t.transpose(1, 2) for t in (q, k, v)), **options)
    return out.transpose(1, 2)


def check(where, function=tokens_first, **options):
    """`where` has the places of q, k and v."""
    leaves = [*map(tokens, where, (4, 2, 2), (16, 16, 24))]
    q, k, v = (nested_tensor_from_jagged(t, *at) for t, at in zip(leaves, where, strict=True))
    out = function(q, k, v, enable_gqa=True, **options)
    assert out.shape[:3] == q.shape[:3]
    values = out.values()
    assert values.is_contiguous()
    ours = torch.cat([values[span] for span in spans(*where[0])])
    exact = []
    for own in zip(*(spans(*place) for place in where), strict=True):
        parts = (t[span].transpose(0, 1).double() for t, span in zip(leaves, own, strict=True))
        exact.append(sdpa(*parts, enable_gqa=True, **options).transpose(0, 1))
    exact, upstream = torch.cat(exact), torch.randn_like(ours)
    assert_accurate(ours, exact, None)
    gradients = (torch.autograd.grad(x, leaves, upstream.to(x)) for x in (ours, exact))
    for gradient, expected in zip(*gradients, strict=True):
        assert_accurate(gradient, expected.double(), None)


PLACES = {
    "self": lambda: [places(QUERIES)] * 3,
    "cross": lambda: [places(QUERIES), *[places(KEYS)] * 2],
    "own offsets": lambda: [places(QUERIES), places(KEYS), places(KEYS)],
    "late start": lambda: [places(QUERIES, first=3)] * 3,
    "self with gaps": lambda: [places(QUERIES, gap=2)] * 3,
    "gaps in keys": lambda: [places(QUERIES), *[places(KEYS, 4)] * 2],
    "own gaps": lambda: [places(QUERIES, 1), places(KEYS, 4, 2), places(KEYS, 3)],
}


@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize("form", PLACES)
def test_jagged(device, form, is_causal):
    check(PLACES[form](), is_causal=is_causal, scale=0.3)


@pytest.mark.slow
@pytest.mark.parametrize("form", ["self", "cross", "own offsets", "gaps in keys"])
def test_jagged_compiles(device, form):
    torch.compiler.reset()
    function = torch.compile(tokens_first, fullgraph=True, backend="aot_eager")
    check(PLACES[form](), function, is_causal=True)


@pytest.mark.slow
def test_a_compiled_layer_with_a_residual(device):
    linear = torch.nn.Linear(32, 96)

    def layer(x):
        q, k, v = (t.view(*t.shape[:2], 2, 16).transpose(1, 2) for t in linear(x).chunk(3, -1))
        out = scaled_dot_product_attention(q, k, v, is_causal=True)
        return x + out.transpose(1, 2).flatten(-2)

    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    for lengths in ([3, 20, 7], [9, 4, 30]):
        x = torch.nested.nested_tensor([torch.randn(n, 32) for n in lengths], layout=torch.jagged)
        outs = [function(x).values() for function in (compiled, layer)]
        torch.testing.assert_close(*outs)
        torch.testing.assert_close(*(torch.autograd.grad(out.sum(), linear.weight) for out in outs))


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize(
    ("layout", "heads"), [(torch.strided, (2,)), (torch.strided, ()), (torch.jagged, ())], ids=str
)
def test_other_nested_forms(device, layout, heads):
    parts = [[torch.randn(*heads, n, 16) for n in side] for side in ([5, 9], [7, 4], [7, 4])]
    nested = [torch.nested.nested_tensor(side, layout=layout) for side in parts]
    out = scaled_dot_product_attention(*nested, is_causal=True)
    assert out.layout == layout
    for ours, *own in zip(out.unbind(), *parts, strict=True):
        assert_accurate(ours, sdpa(*(t.double() for t in own), is_causal=True), None)


def test_a_ragged_batch_axis(device):
    values = torch.randn(7, 2, 5, 16)
    x = nested_tensor_from_jagged(values, offsets([3, 4]))
    out = scaled_dot_product_attention(x, x, x)
    assert out.shape == x.shape
    assert_accurate(out.values(), sdpa(*[values.double()] * 3), None)


def test_jagged_under_autocast(device):
    place = places(QUERIES)
    values = tokens(place, 2, 16).detach()
    with torch.autocast(device, torch.bfloat16):
        out = scaled_dot_product_attention(*[jagged(values, place)] * 3)
    expected = scaled_dot_product_attention(*[jagged(values.bfloat16(), place)] * 3)
    assert_same_bits(out.values(), expected.values())


@pytest.mark.parametrize("form", ["self", "own gaps"])
def test_jagged_replays(gpu, form):
    where = PLACES[form]()
    leaves = [tokens(place, 2, 64).detach().bfloat16() for place in where]
    nested = [*map(jagged, leaves, where)]

    def call():
        return scaled_dot_product_attention(*nested, is_causal=True).values()

    graph, out = capture(call)
    leaves[0].neg_()
    graph.replay()
    assert_same_bits(out, call())


def test_nested_refuses():
    def make(lengths, heads=4):
        place = places(lengths)
        return jagged(tokens(place, heads, 16), place)

    q, other = make([3, 4]), make([4, 3])
    for message, arguments in {
        "attn_mask is given": (q, q, q, torch.ones(1, 1)),
        "key is unlike": (q, torch.ones(2, 4, 3, 16), q),
        "value is unlike": (q, q, make([3, 2, 2])),
        "enable_gqa": (q, *[make([3, 4], 2)] * 2),
        r"key has lengths \[3, 4\], and value \[4, 3\]": (q, q, other),
    }.items():
        with pytest.raises(ValueError, match=message):
            scaled_dot_product_attention(*arguments)
