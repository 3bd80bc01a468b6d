import pytest
import torch

import softfuse
from softfuse.compat import aiter, vllm
from tests.helpers.checks import assert_same_bits
from tests.helpers.paging import MIXED, paged, tree_mask, with_token_scales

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
        ({"window": torch.tensor([31, 0], device="cpu")}, {"window": (31, 0)}),
        *((options, options) for options in shared),
    ]
    for theirs, ours in cases:
        expected = softfuse.paged_attention(*tensors, scale=0.2, **ours)
        assert_same_bits(unified(peer, tensors, **theirs), expected)


@pytest.mark.parametrize("causal", [True, False, (True, False, True, False)])
@pytest.mark.parametrize(("window", "lookback"), [(0, -1), (12, -1), (12, 0), (12, 2), (0, 1)])
@pytest.mark.parametrize("images", [None, "whole", "clamped"])
def test_vllms_masks(device, causal, window, lookback, images):
    sequences = [(30, 50), (1, 70), (0, 5), (40, 40)]
    ranges = [[(5, 30), (35, 44)], [(60, 69), (0, 0)], [(0, 0), (0, 0)], [(0, 17), (30, 60)]]
    tensors = paged(sequences, heads=HEADS, padding=3)

    def keep(sequence, query, key):
        is_causal = causal[sequence] if isinstance(causal, tuple) else causal
        is_kept = key <= query or not is_causal
        if window and lookback >= 0:
            size = window // (lookback + 1)
            is_kept &= query // size - key // size <= lookback
        elif window:
            is_kept &= abs(query - key) < window
        in_image = any(
            a < b and a <= min(query, key) and max(query, key) <= b for a, b in ranges[sequence]
        )
        is_near = images == "whole" or not window or query - key < window
        return is_kept or (images is not None and in_image and is_near)

    out = unified(
        vllm, tensors, causal=torch.tensor(causal) if isinstance(causal, tuple) else causal,
        window=(window - 1, 0), chunk_lookback=lookback,
        mm_prefix_range=images and torch.tensor(ranges, dtype=torch.int32),
        mm_prefix_clamp_sliding_window=images == "clamped",
    )  # fmt: skip
    q, k_cache, v_cache, table, offsets, _ = tensors
    for index, (queries, keys) in enumerate(sequences):
        rows = slice(*offsets[index : index + 2].tolist())
        k, v = (cache[table[index]].flatten(0, 1)[None, :keys] for cache in (k_cache, v_cache))
        kept = [[keep(index, i, j) for j in range(keys)] for i in range(keys - queries, keys)]
        bias = torch.tensor(kept, dtype=torch.bool).view(1, 1, queries, keys)
        expected = softfuse.reference.attention(q[None, rows], k, v, scale=0.2, bias=bias)
        torch.testing.assert_close(out[None, rows].double(), expected, rtol=0.02, atol=0.02)
    assert not out[-3:].any()


@unified_peers
@pytest.mark.parametrize("out_type", [torch.bfloat16, torch.float8_e4m3fn], ids=str)
def test_their_alibi_beside_sinks(device, peer, out_type):
    sequences = [(30, 50), (1, 70), (0, 5), (2, 0), (40, 40)]
    q, k_cache, v_cache, table, offsets, _ = tensors = paged(sequences, heads=HEADS, padding=3)
    slopes, sinks = torch.tensor([0.5, 0.2, 0.1, 0.02]), torch.tensor([8.0, 5, 3, 4])
    scale = torch.tensor(0.25) if out_type.itemsize == 1 else None
    out = torch.empty_like(q, dtype=out_type)
    unified(peer, tensors, alibi_slopes=slopes, sinks=sinks, out=out, output_scale=scale)
    out = out.double() * (1 if scale is None else scale)
    for index, (queries, keys) in enumerate(sequences):
        rows = slice(*offsets[index : index + 2].tolist())
        k, v = (cache[table[index]].flatten(0, 1)[None, :keys] for cache in (k_cache, v_cache))
        bias = slopes.view(4, 1, 1) * (torch.arange(keys) - (keys - queries))
        expected = softfuse.reference.attention(
            q[None, rows], k, v, scale=0.2, causal=True, bias=bias, sinks=sinks
        )
        assert (out[rows] - expected).norm() <= torch.finfo(out_type).eps / 2 * expected.norm()
    assert not out[-3:].any()


def test_vllms_scales_for_each_token(device):
    tensors, scales = with_token_scales(paged(MIXED, heads=HEADS))
    theirs = {f"{name}_cache": scale for name, scale in scales.items()}
    q, *caches, table, offsets, lengths = tensors
    padded = [torch.cat([cache, cache[..., :4]], -1) for cache in caches]
    out = unified(vllm, [q, *padded, table, offsets, lengths], kv_quant_mode=3, **theirs)
    assert_same_bits(out, softfuse.paged_attention(*tensors, scale=0.2, **scales))
    with pytest.raises(ValueError, match="k_scale_cache and v_scale_cache must be given"):
        unified(vllm, tensors, **theirs)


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


@unified_peers
def test_unified_fp8_queries(device, peer):
    q, *rest = paged(MIXED, heads=HEADS, cache_dtype=torch.float8_e4m3fn)
    tensors = [q.to(torch.float8_e4m3fn), *rest]
    descales = [torch.tensor(x).expand(len(MIXED), 2) for x in (1.7, 0.5, 3.0)]
    assert_same_bits(
        unified(peer, tensors, descales=descales, out=torch.empty_like(q)),
        softfuse.paged_attention(*tensors, scale=0.2, q_scale=1.7, k_scale=0.5, v_scale=3),
    )


@pytest.mark.parametrize(
    ("peer", "name", "value"),
    [
        (vllm, "rswa_prefix_lens", torch.ones(1)),
        *((vllm, name, 2) for name in ("rswa_window", "use_alibi_sqrt", "kv_quant_mode")),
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
    with pytest.raises(NotImplementedError, match="alibi_slopes without causal"):
        unified(peer, tensors, alibi_slopes=torch.ones(1), causal=False)
    with pytest.raises(NotImplementedError, match="q_descale"):
        unified(peer, tensors, descales=[torch.ones(1)] * 3)
    with pytest.raises(NotImplementedError, match=r"q of type torch\.float32"):
        unified(peer, [q.float(), *rest])
    with pytest.raises(NotImplementedError, match="e5m2fnuz"):
        unified(peer, paged([(1, 5)], cache_dtype=torch.float8_e5m2fnuz))


@unified_peers
@pytest.mark.parametrize("out_type", [torch.bfloat16, torch.float8_e4m3fn], ids=str)
def test_only_aiter_applies_descales_to_a_16_bit_cache(device, peer, out_type):
    q, k, v, *indices = tensors = paged(MIXED, heads=HEADS)
    descales = None, *(torch.tensor(x).expand(len(MIXED), 2) for x in (2.0, 0.25))
    outs = torch.empty(2, *q.shape, dtype=out_type)
    unified(peer, tensors, descales=descales, out=outs[0])
    caches = (2 * k, v / 4) if peer is aiter else (k, v)
    softfuse.paged_attention(q, *caches, *indices, scale=0.2, out=outs[1])
    assert_same_bits(*outs.float())


@unified_peers
def test_unified_runs_with_gradients_on_and_raises_for_them(device, peer):
    q, *rest = tensors = paged(MIXED, heads=HEADS)
    expected, out = unified(peer, tensors), torch.empty_like(q)
    for _ in range(2):
        assert_same_bits(unified(peer, [q.requires_grad_(), *rest], out=out), expected)
    with pytest.raises(NotImplementedError, match="paged_attention has no gradient"):
        out.sum().backward()


@pytest.mark.parametrize("has_out", [False, True])
def test_paged_attention_itself_loses_no_gradient_in_silence(device, has_out):
    q, *rest = tensors = paged(MIXED, heads=HEADS)
    expected = softfuse.paged_attention(*tensors)
    given = torch.empty_like(expected) if has_out else None
    out = softfuse.paged_attention(q.requires_grad_(), *rest, out=given)
    assert out is given or not has_out
    assert_same_bits(out, expected)
    with pytest.raises(NotImplementedError, match="paged_attention has no gradient"):
        out.sum().backward()
