from functools import partial

import pytest
import torch
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention as sdpa
from torch.utils.checkpoint import checkpoint

import softfuse
from softfuse.compat import aiter, flash_attn, vllm
from softfuse.compat.torch import scaled_dot_product_attention
from tests.checks import assert_accurate, assert_same_bits, capture, judge
from tests.inputs import dense, packed
from tests.paging import MIXED, paged, tree_mask

HEADS = (4, 2)
unified_peers = pytest.mark.parametrize("peer", [vllm, aiter], ids=["vllm", "aiter"])


def unified(
    peer, tensors, *, causal=True, window=(-1, -1), softcap=0, descales=(None,) * 3, **rest
):
    q, k, v, table, offsets, lengths = tensors
    out = rest.pop("out", torch.full_like(q, torch.nan))
    # Servers freeze the longest lengths at capture, so they may be too small.
    returned = peer.unified_attention(
        q, k, v, out, offsets, 1, lengths, 1, 0.2, causal, window, table, softcap, *descales, **rest
    )
    assert returned is (out if peer is aiter else None)
    return out


@unified_peers
def test_unified_options(device, peer):
    tensors = paged(MIXED, heads=HEADS)
    shared = (
        {"sinks": torch.randn(4)},
        {"alibi_slopes": torch.rand(4)},
        {"qq_bias": tree_mask([-1, 0, 0, 1])},
    )
    cases = [
        ({}, {}),
        ({"window": (31, 0), "softcap": 3.0}, {"window": (31, 0), "softcap": 3.0}),
        ({"window": (9, 0), "causal": False}, {"window": (9, 9), "causal": False}),
        ({"descales": (None, torch.tensor(2.0), torch.tensor(3.0))}, {}),
        *((options, options) for options in shared),
    ]
    for theirs, ours in cases:
        expected = softfuse.paged_attention(*tensors, scale=0.2, **ours)
        assert_same_bits(unified(peer, tensors, **theirs), expected)


@unified_peers
def test_unified_fp8(device, peer):
    tensors = paged(MIXED, heads=HEADS, cache_dtype=torch.float8_e4m3fn)
    descales = None, *(torch.tensor(x).expand(len(MIXED), 2) for x in (0.5, 3.0))
    outs = torch.empty(2, *tensors[0].shape, dtype=torch.float8_e4m3fn)
    unified(peer, tensors, descales=descales, out=outs[0], output_scale=torch.tensor(0.25))
    softfuse.paged_attention(
        *tensors, scale=0.2, k_scale=0.5, v_scale=3, out_scale=0.25, out=outs[1]
    )
    assert_same_bits(*outs.float())


@pytest.mark.parametrize(
    ("peer", "name", "value"),
    [
        *(
            (vllm, name, torch.ones(1))
            for name in ("mm_prefix_range", "rswa_prefix_lens", "k_scale_cache", "causal")
        ),
        *(
            (vllm, name, 2)
            for name in ("rswa_window", "use_alibi_sqrt", "kv_quant_mode", "chunk_lookback")
        ),
        *((aiter, name, True) for name in ("q_scales", "shuffled_kv_cache", "skip_reduce")),
        (aiter, "output_scale", torch.ones(1)),
    ],
)
def test_unified_refuses_by_name(peer, name, value):
    with pytest.raises(NotImplementedError, match=name):
        unified(peer, paged([(1, 5)]), **{name: value})


@unified_peers
def test_unified_refuses_what_would_differ(peer):
    q, *rest = tensors = paged([(1, 5)])
    with pytest.raises(NotImplementedError, match="alibi_slopes together with sinks"):
        unified(peer, tensors, alibi_slopes=torch.ones(1), sinks=torch.ones(1))
    with pytest.raises(NotImplementedError, match="alibi_slopes without causal"):
        unified(peer, tensors, alibi_slopes=torch.ones(1), causal=False)
    with pytest.raises(NotImplementedError, match="q_descale"):
        unified(peer, tensors, descales=[torch.ones(1)] * 3)
    with pytest.raises(NotImplementedError, match=r"q of type torch\.float8"):
        unified(peer, [q.to(torch.float8_e4m3fn), *rest])
    with pytest.raises(NotImplementedError, match="e4m3fnuz"):
        unified(peer, paged([(1, 5)], cache_dtype=torch.float8_e4m3fnuz))


def test_flash_dense_and_its_packed_forms(device):
    qkv = torch.stack(dense(70, 70, batch=2, heads=(4, 4)), 2).requires_grad_()
    q, k, v = qkv.unbind(2)
    slopes = torch.rand(4)
    theirs = 0.0, 0.2, True, (20, 5), 3.0, slopes, True
    expected, lse = softfuse.attention(
        q, k, v, scale=0.2, causal=True, window=(20, 5), softcap=3.0, alibi_slopes=slopes,
        deterministic=True, return_lse=True,
    )  # fmt: skip
    gradient = torch.autograd.grad(expected.sum(), qkv)
    for out in (
        flash_attn.flash_attn_func(q, k, v, *theirs),
        flash_attn.flash_attn_qkvpacked_func(qkv, *theirs),
        flash_attn.flash_attn_kvpacked_func(q, qkv[:, :, 1:], *theirs),
    ):
        assert_same_bits((out, *torch.autograd.grad(out.sum(), qkv)), (expected, *gradient))
    assert_same_bits(flash_attn.flash_attn_func(q, k, v, *theirs, True)[:2], (expected, lse))
    assert_same_bits(flash_attn.flash_attn_func(q, k, v), softfuse.attention(q, k, v))


def test_flash_varlen_and_its_packed_forms(device):
    (q, k, v), offsets = packed([30, 0, 90], [30, 0, 90], heads=(2, 2))
    cuts, qkv = offsets["cu_seqlens_q"], torch.stack([q, k, v], 1).requires_grad_()
    q, k, v = qkv.unbind(1)
    options = {"causal": True, "deterministic": True}
    expected = softfuse.attention(q, k, v, **options, **offsets)
    gradient = torch.autograd.grad(expected.sum(), qkv)
    for out in (
        flash_attn.flash_attn_varlen_func(q, k, v, cuts, cuts, 90, 90, **options),
        flash_attn.flash_attn_varlen_qkvpacked_func(qkv, cuts, 90, **options),
        flash_attn.flash_attn_varlen_kvpacked_func(q, qkv[:, 1:], cuts, cuts, 90, 90, **options),
    ):
        assert_same_bits((out, *torch.autograd.grad(out.sum(), qkv)), (expected, *gradient))

    q, k, v, table, cuts, lengths = tensors = paged(MIXED, heads=HEADS)
    key_cuts = torch.cat([lengths.new_zeros(1), lengths.cumsum(0)])
    out = flash_attn.flash_attn_varlen_func(q, k, v, cuts, key_cuts, 150, 700, block_table=table)
    assert_same_bits(out, softfuse.paged_attention(*tensors, causal=False))


def test_a_missing_kv_is_named():
    q, cuts = torch.zeros(1, 4, 3, 2, 8), torch.tensor([0, 4])
    with pytest.raises(ValueError, match="softfuse: kv is None"):
        flash_attn.flash_attn_kvpacked_func(q, None)
    with pytest.raises(ValueError, match="softfuse: kv is None"):
        flash_attn.flash_attn_varlen_kvpacked_func(q[0], None, cuts, cuts, 4, 4)


JOINED = {
    "qkv": flash_attn.flash_attn_qkvpacked_func,
    "kv": lambda qkv, **rest: flash_attn.flash_attn_kvpacked_func(
        qkv[:, :, 0], qkv[:, :, 1:], **rest
    ),
}
WRAPPERS = {
    "autocast": lambda call, device: torch.autocast(device, torch.float16)(call),
    "checkpoint": lambda call, _: partial(checkpoint, call, use_reentrant=False),
    "compile": lambda call, _: torch.compile(call, fullgraph=True, backend="aot_eager"),
    "vmap": lambda call, _: lambda qkv: torch.vmap(call)(qkv[None])[0],
}


@pytest.mark.parametrize("form", JOINED)
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_flash_packed_forms_under_pytorchs_tools(device, form, wrapper):
    qkv = torch.stack(dense(20, 20, heads=(2, 2)), 2).requires_grad_()

    def results(call):
        wrapped = WRAPPERS[wrapper](call, device)
        out = wrapped(qkv)
        return wrapped(qkv.detach()), out, *torch.autograd.grad(out.square().sum(), qkv)

    assert_same_bits(
        results(lambda qkv: JOINED[form](qkv, deterministic=True)),
        results(lambda qkv: softfuse.attention(*qkv.unbind(2), deterministic=True)),
    )


@pytest.mark.parametrize("form", JOINED)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("axes", [(2, 0, 1, 3, 4), (0, 1, 3, 2, 4), (0, 1, 3, 4, 2)], ids=str)
def test_flash_packed_forms_take_any_strides(device, form, dtype, axes):
    qkv = torch.stack(dense(20, 20, batch=2, heads=(2, 2), dtype=dtype), 2)
    view = torch.empty_permuted(qkv.shape, axes, dtype=dtype).copy_(qkv)
    assert_same_bits(JOINED[form](view), softfuse.attention(*qkv.unbind(2)))
    assert JOINED[form](view[:0]).shape == (0, 20, 2, 64)


@pytest.mark.parametrize("form", JOINED)
def test_flash_packed_forms_keep_autograds_guards(form):
    qkv = torch.stack(dense(5, 5), 2).requires_grad_().clone()
    (gradient,) = torch.autograd.grad(JOINED[form](qkv).sum(), qkv, create_graph=True)
    with pytest.raises(NotImplementedError, match="no second derivatives"):
        gradient.sum().backward()
    out = JOINED[form](qkv)
    qkv[:, :, 2] = 0
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()
    with pytest.raises(ValueError, match=rf"softfuse: {form} has shape .* must be \[B, S, "):
        JOINED[form](qkv[:, :, :2])
    with pytest.raises(ValueError, match="q is "):
        JOINED[form](qkv.cfloat())


@pytest.mark.parametrize("new", [0, 3])
@pytest.mark.parametrize("form", ["plain", "number", "batch_idx", "paged"])
def test_flash_with_kvcache(device, form, new):
    q, k, v = dense(3, 96, batch=3, heads=HEADS)
    before = torch.tensor([40] * 3 if form == "number" else [93, 0, 15], dtype=torch.int32)
    places = before[:, None] + torch.arange(new)
    fresh = [t[torch.arange(3)[:, None], places] if new else None for t in (k, v)]
    is_old = (torch.arange(96) < before[:, None])[..., None, None]
    is_live = (torch.arange(96) < before[:, None] + new)[..., None, None]

    options, order = {}, torch.randperm(18 if form == "paged" else 3)
    if form in ("paged", "batch_idx"):
        options = (
            {"block_table": order.view(3, 6)} if form == "paged" else {"cache_batch_idx": order}
        )

    def stored(is_there):
        both = torch.stack([k, v], 2).where(is_there[..., None], torch.nan)
        both = both.view(len(order), -1, *both.shape[2:])
        return both[order.argsort()] if options else both

    cache = stored(is_old)
    out, lse = flash_attn.flash_attn_with_kvcache(
        q, *cache.unbind(2), *fresh, cache_seqlens=40 if form == "number" else before,
        causal=True, window_size=(50, 0), softcap=5.0, return_softmax_lse=True, **options,
    )  # fmt: skip
    assert_same_bits(cache, stored(is_live))
    for i, length in enumerate((before + new).tolist()):
        tensors = q[i, None], k[i, None, :length], v[i, None, :length]
        formula = {"causal": True, "window": (50, 0), "softcap": 5.0}
        judge(out[i, None], lse[i, None], softfuse.reference.attention, tensors, formula)


def test_flash_with_a_full_kvcache(device):
    q, k, v = dense(2, 50, batch=2, heads=HEADS)
    out, lse = flash_attn.flash_attn_with_kvcache(q, k, v, return_softmax_lse=True)
    judge(out, lse, softfuse.reference.attention, (q, k, v), {})

    kept, lengths = k.clone(), torch.tensor([49, -1])
    arguments = q, k, v, *dense(2, 2, batch=2, heads=HEADS)[1:]
    if device == "cuda":
        assert flash_attn.flash_attn_with_kvcache(*arguments, cache_seqlens=lengths).isnan().all()
    else:
        with pytest.raises(ValueError, match="sequence 0 has 51 keys"):
            flash_attn.flash_attn_with_kvcache(*arguments, cache_seqlens=lengths)
    assert_same_bits(k, kept)


def test_a_step_that_raises_writes_nothing():
    q, k, v = dense(1, 8, batch=2)
    before = k.clone(), v.clone()
    with pytest.raises(ValueError, match="sequence 1 has 9 keys"):
        flash_attn.flash_attn_with_kvcache(q, k, v, q, q, cache_seqlens=torch.tensor([3, 8]))
    assert_same_bits((k, v), before)


def test_flash_with_kvcache_replays(gpu):
    q, k, v = dense(1, 300, batch=2, heads=HEADS)
    new, lengths = dense(1, 1, batch=2, heads=HEADS)[1:], torch.tensor([1, 1])

    def step():
        return flash_attn.flash_attn_with_kvcache(q, k, v, *new, cache_seqlens=lengths)

    graph, out = capture(step)
    lengths.copy_(torch.tensor([299, 77]))
    graph.replay()
    assert_same_bits(k[1, 77], new[0][1, 0])
    assert_same_bits(out, step())


def test_flash_refuses_by_name():
    q, k, v = dense(2, 2)
    with pytest.raises(NotImplementedError, match="dropout_p"):
        flash_attn.flash_attn_func(q, k, v, 0.1)
    for name in ("rotary_cos", "rotary_sin", "cache_leftpad"):
        with pytest.raises(NotImplementedError, match=name):
            flash_attn.flash_attn_with_kvcache(q, k, v, **{name: q})
    with pytest.raises(ValueError, match="without cache_seqlens"):
        flash_attn.flash_attn_with_kvcache(q, k, v, k, v)
    with pytest.raises(ValueError, match=r"cache_batch_idx has shape \[3\]"):
        flash_attn.flash_attn_with_kvcache(q, k, v, cache_batch_idx=torch.arange(3))
    with pytest.raises(ValueError, match=r"v has shape \[2, .* with q's B = 1"):
        flash_attn.flash_attn_with_kvcache(q, k, v, k, v.repeat(2, 1, 1, 1), cache_seqlens=0)
    with pytest.raises(ValueError, match="at least q's 2"):
        flash_attn.flash_attn_with_kvcache(q.expand(2, -1, -1, -1), k, v)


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


def test_sdpa_refuses():
    q, k = torch.randn(1, 4, 5, 8), torch.randn(1, 2, 5, 8)
    with pytest.raises(ValueError, match="enable_gqa"):
        scaled_dot_product_attention(q, k, k)
    with pytest.raises(NotImplementedError, match="dropout_p"):
        scaled_dot_product_attention(q, q, q, dropout_p=0.1)
    with pytest.raises(NotImplementedError, match="float64"):
        scaled_dot_product_attention(*[q.double()] * 3)
    with pytest.raises(NotImplementedError, match="CausalBias"):
        scaled_dot_product_attention(q, q, q, causal_lower_right(5, 5))
