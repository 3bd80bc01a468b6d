"""`key_spans`, in dense, packed and paged calls."""

import pytest
import torch

import softfuse
from tests.helpers import inputs, masks
from tests.helpers.checks import assert_same_bits, capture, check_attention
from tests.helpers.gradients import check_both_passes, run_backward, upstream_for
from tests.helpers.paging import FP8, MIXED, check_paged, paged

each_kind = pytest.mark.parametrize("kind", masks.SPAN_KINDS)


@pytest.mark.parametrize("kind", ["documents", "first_tokens", "scattered"])
def test_each_head_dim(backend, shape, kind):
    tensors = inputs.dense(300, 450, batch=2, heads=(4, 2), **shape)
    check_both_passes(*tensors, key_spans=masks.dense_spans(kind, 2, 300, 450), **backend)


@each_kind
@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize(("queries", "keys", "heads"), [(700, 700, (1, 1)), (333, 190, (6, 2))])
def test_each_kind(backend, kind, deterministic, queries, keys, heads):
    tensors = inputs.dense(queries, keys, batch=2, heads=heads, dtype=torch.float16)
    spans = masks.spans(kind, queries, keys)[None]
    check_both_passes(*tensors, key_spans=spans, deterministic=deterministic, **backend)


@each_kind
def test_packed(backend, kind):
    queries, keys = [200, 0, 1, 330, 17], [200, 9, 400, 500, 0]
    tensors, offsets = inputs.packed(queries, keys, padding=3, heads=(4, 1), dims=(128, 128))
    spans = masks.packed_spans(kind, queries, keys, padding=3)
    check_both_passes(*tensors, key_spans=spans, **offsets, **backend)


@pytest.mark.parametrize("name", inputs.features(1))
def test_with_each_option(backend, family_shape, name):
    tensors = inputs.dense(200, 330, heads=(4, 2), **family_shape)
    spans = masks.spans("prefix", 200, 330)[None].int()
    check_both_passes(*tensors, key_spans=spans, **{name: inputs.features(4)[name]}, **backend)


@each_kind
@pytest.mark.parametrize(
    ("page", "cache_dtype", "options"),
    [(16, None, {}), (5, None, {"causal": False}), (32, FP8[0], {"num_splits": 3})],
    ids=["boxes", "gathered", "fp8-split"],
)
def test_paged(backend, kind, page, cache_dtype, options):
    tensors = paged(MIXED, page=page, padding=2, cache_dtype=cache_dtype, heads=(4, 2))
    spans = masks.packed_spans(kind, *zip(*MIXED, strict=True), padding=2)
    check_paged(*tensors, key_spans=spans, **options, **backend)


@pytest.mark.parametrize("dims", inputs.PAGED_HEADS, ids=str)
def test_pages_between_the_spans_are_not_read(backend, dims):
    q, k_cache, v_cache, table, *lengths = paged([(40, 900)], dims=dims)
    for cache in (k_cache, v_cache):
        cache[table[0, 0], 5:] = cache[table[0, 1:37]] = cache[table[0, 37], :3] = torch.nan
    spans = torch.tensor([[0, 5], [595, 900]]).expand(40, 2, 2)
    out, _ = check_paged(q, k_cache, v_cache, table, *lengths, key_spans=spans, **backend)
    assert out.isfinite().all()


@pytest.mark.parametrize("options", [{}, {"softcap": 3.0}, {"deterministic": True}], ids=str)
@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_keys_that_no_query_keeps_may_hold_anything(backend, family_shape, options, poison):
    q, k, v = inputs.dense(150, 600, heads=(2, 1), **family_shape)
    spans = torch.tensor([[21, 90], [107, 301], [555, 590]]).expand(1, 150, 3, 2)
    is_dead = torch.ones(600, dtype=torch.bool)
    for begin, end in spans[0, 0].tolist():
        is_dead[begin:end] = False
    k[:, is_dead] = v[:, is_dead] = poison
    gradients = check_both_passes(q, k, v, key_spans=spans, **options, **backend)
    assert not gradients["k"][:, is_dead].any()
    assert not gradients["v"][:, is_dead].any()


def test_a_nan_that_is_kept_reaches_the_gradients(backend):
    q, k, v = inputs.dense(70, 70)
    k[0, 5, 0, 0] = torch.nan
    spans = torch.tensor([0, 70]).expand(1, 70, 1, 2)
    gradients = run_backward(q, k, v, upstream_for(q, v), key_spans=spans, **backend)
    assert all(gradient.isnan().any() for gradient in gradients.values())


def test_rows_that_keep_nothing(backend, family_shape):
    q, k, v = inputs.dense(200, 200, **family_shape)
    spans = torch.zeros(1, 200, 1, 2, dtype=torch.int32)
    out, lse = softfuse.attention(q, k, v, key_spans=spans, return_lse=True, **backend)
    gradients = run_backward(q, k, v, upstream_for(q, v), key_spans=spans, **backend)
    assert lse.isneginf().all()
    assert not any(tensor.any() for tensor in (out, *gradients.values()))


@pytest.mark.parametrize("layout", ["offset", "odd_pitch", "strided_columns"])
def test_any_layout(backend, layout):
    tensors, spans = inputs.dense(100, 200, batch=2), masks.dense_spans("prefix", 2, 100, 200)
    assert_same_bits(
        softfuse.attention(*tensors, key_spans=inputs.relaid(spans.int(), layout), **backend),
        softfuse.attention(*tensors, key_spans=spans, **backend),
    )


@pytest.mark.parametrize("batch", [1, 200])
def test_more_blocks_than_a_list_holds(backend, family_shape, batch):
    if batch > 1 and not backend:
        pytest.skip("the CPU's lists hold any tile")
    q, k, v = inputs.dense(128, 17000, **family_shape)
    starts = torch.arange(512).view(1, 128, 4) * 33
    spans = torch.stack([starts, starts + 7], -1)
    expected = check_attention(q, k, v, key_spans=spans, **backend)[0]
    many = (tensor.expand(batch, -1, -1, -1) for tensor in (q, k, v))
    actual = softfuse.attention(*many, key_spans=spans, **backend)
    torch.testing.assert_close(actual, expected.expand_as(actual), atol=0.02, rtol=0.02)


@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("dim", [64, 128, 256, 264])
def test_one_tile_of_keys_that_every_query_sees(gpu, backend_name, dim, deterministic):
    """Long enough for that tile to be shared out among CTAs."""
    tensors = inputs.dense(4300, 4300, heads=(16, 2), dims=(dim, dim))
    end = torch.arange(1, 4301)
    spans = torch.stack([end - 100, end, end * 0, end.clamp(max=4)], -1).view(1, 4300, 2, 2)
    options = {"key_spans": spans, "backend": backend_name, "deterministic": deterministic}
    upstream = upstream_for(tensors[0], tensors[2])
    actual = run_backward(*tensors, upstream, **options)
    # The reference would take gigabytes, and a float bias shares no code with the lists.
    key = torch.arange(4300)
    is_kept = (key < end[:, None]) & ((key >= end[:, None] - 100) | (key < 4))
    expected = run_backward(*tensors, upstream, bias=is_kept.double().log(), backend=backend_name)
    for name, gradient in actual.items():
        assert (gradient - expected[name]).norm() < 0.005 * expected[name].norm()
    if deterministic:
        assert_same_bits(run_backward(*tensors, upstream, **options), actual)


def test_a_graph_follows_changed_spans(gpu, backend_name):
    q, k, v = inputs.dense(2100, 2100, heads=(2, 1))
    spans, upstream = masks.spans("prefix", 2100, 2100)[None], upstream_for(q, v)

    def step():
        options = {"key_spans": spans, "backend": backend_name, "deterministic": True}
        return softfuse.attention(q, k, v, **options), run_backward(q, k, v, upstream, **options)

    graph, results = capture(step)
    spans.copy_(masks.spans("first_tokens", 2100, 2100))
    graph.replay()
    assert_same_bits(results, step())


def test_the_workspace_grows_with_the_length(backend):
    def workspace(length):
        q = torch.empty(1, 1, 1, 64, dtype=torch.bfloat16).expand(1, length, 1, 64)
        spans = torch.empty(1, 1, 2, 2, dtype=torch.int32).expand(1, length, 2, 2)
        return softfuse.explain(
            softfuse.attention, q, q, q, key_spans=spans, **backend
        ).workspace_bytes

    assert workspace(1 << 22) <= 4 * workspace(1 << 20) < 256 << 20


@pytest.mark.parametrize(
    ("spans", "message"),
    [
        (torch.zeros(2, 5, 1, 2), "key_spans is float32"),
        (torch.zeros(5, 1, 2, dtype=torch.int32), r"key_spans has .*\[B or 1, Sq, n, 2\]"),
        (torch.zeros(3, 5, 1, 2, dtype=torch.int32), "key_spans has shape"),
        (torch.zeros(2, 1, 1, 2, dtype=torch.int32), "key_spans has shape"),
        (torch.zeros(2, 5, 1, 3, dtype=torch.int32), "key_spans has shape"),
        (torch.zeros(2, 5, 0, 2, dtype=torch.int32), "key_spans"),
        (torch.zeros(2, 5, 5, 2, dtype=torch.int32), "key_spans"),
    ],
)
def test_wrong_spans(device, spans, message):
    with pytest.raises(ValueError, match=message):
        softfuse.attention(*inputs.dense(5, 7, batch=2), key_spans=spans.to(device))


def test_spans_on_another_device(gpu):
    spans = torch.zeros(1, 5, 1, 2, dtype=torch.int32, device="cpu")
    with pytest.raises(ValueError, match="key_spans is on cpu"):
        softfuse.attention(*inputs.dense(5, 7), key_spans=spans)
