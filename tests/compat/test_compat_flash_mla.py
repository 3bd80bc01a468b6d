import pytest
import torch

from softfuse.compat import flash_mla
from tests.helpers.paging import deepseek_cache, paged

HEADS, SCALE = 4, 0.05
SINKS = [1.0, 4.0, -torch.inf, torch.inf]


def assert_attends(out, lse, q, keys, sinks=None):
    """For one query. The sink scales out alone, and an empty row has an lse of +inf."""
    if len(keys) == 0:
        assert not out.any()
        assert lse.isposinf().all()
        return
    scores = SCALE * q.double() @ keys.double().T
    exact = scores.softmax(-1) @ keys.double()[:, :512]
    if sinks is not None:
        exact = exact / (1 + (sinks - scores.logsumexp(-1)).exp())[:, None]
    assert (out - exact).norm() < 0.005 * exact.norm()
    torch.testing.assert_close(lse.double(), scores.logsumexp(-1), rtol=0, atol=0.005)


def stored(latents, is_fp8):
    return deepseek_cache(latents) if is_fp8 else (latents, latents)


@pytest.mark.parametrize("is_fp8", [False, True])
@pytest.mark.parametrize(("queries", "causal"), [(1, False), (3, False), (3, True)])
def test_dense_decoding(device, queries, causal, is_fp8):
    sequences = [(queries, keys) for keys in (150, 0, 64)]
    q, latents, _, table, _, lengths = paged(sequences, page=64, heads=(HEADS, 1), dims=(576, 8))
    q, (cache, real) = q.unflatten(0, (3, queries)), stored(latents, is_fp8)
    metadata, splits = flash_mla.get_mla_metadata(lengths, queries * HEADS, 1)
    out, lse = flash_mla.flash_mla_with_kvcache(
        q, cache, table, lengths, 512, metadata, splits, SCALE, causal, is_fp8
    )
    assert (out.shape, lse.shape) == ((3, queries, HEADS, 512), (3, HEADS, queries))
    assert out.is_contiguous()
    assert lse.is_contiguous()
    for i, (_, length) in enumerate(sequences):
        for j in range(queries):
            seen = max(length - (queries - 1 - j) * causal, 0)
            assert_attends(out[i, j], lse[i, :, j], q[i, j], real[table[i]].flatten(0, 2)[:seen])


def named(keys, indices, count):
    indices = indices[:count]
    return keys[indices[(indices >= 0) & (indices < len(keys))]]


@pytest.mark.parametrize("is_fp8", [False, True])
@pytest.mark.parametrize("has_extras", [False, True])
def test_sparse_decoding(device, is_fp8, has_extras):
    q = torch.randn(3, 2, HEADS, 576).bfloat16()
    cache, real = stored(torch.randn(5, 64, 1, 576).bfloat16(), is_fp8)
    indices = torch.randint(-30, 320, (3, 2, 50), dtype=torch.int32).clamp(min=-1)
    counts, sinks, given = (
        (torch.tensor([50, 0, 7]), torch.tensor(SINKS), q.new_empty(3, 2, HEADS, 512))
        if has_extras
        else [None] * 3
    )
    out, lse = flash_mla.flash_mla_with_kvcache(
        q, cache, None, None, 512, flash_mla.get_mla_metadata()[0], softmax_scale=SCALE,
        is_fp8_kvcache=is_fp8, indices=indices, attn_sink=sinks, topk_length=counts, out=given,
    )  # fmt: skip
    assert out is given or not has_extras
    for i in range(3):
        for j in range(2):
            keys = named(real.flatten(0, 2), indices[i, j], counts[i] if has_extras else None)
            assert_attends(out[i, j], lse[i, :, j], q[i, j], keys, sinks)


@pytest.mark.parametrize("keys", [0, 1, 200])
def test_sparse_prefill(device, keys):
    q, kv = torch.randn(4, HEADS, 576).bfloat16(), torch.randn(keys, 1, 576).bfloat16()
    indices, counts = torch.randint(-1, keys + 3, (4, 1, 40)), torch.tensor([40, 0, 9, 99])
    sinks = torch.tensor(SINKS)
    out, _, lse = flash_mla.flash_mla_sparse_fwd(q, kv, indices, SCALE, 512, sinks, counts)
    for i in range(4):
        assert_attends(out[i], lse[i], q[i], named(kv[:, 0], indices[i, 0], counts[i]), sinks)


@pytest.mark.parametrize(
    ("error", "words", "changes"),
    [
        (NotImplementedError, "extra_k_cache", {"extra_k_cache": torch.ones(1)}),
        (NotImplementedError, "584 bytes", {"k_cache": torch.ones(1, 64, 1, 584).byte()}),
        (ValueError, "causal is given with indices", {"causal": True}),
        (ValueError, "without indices", {"indices": None}),
        (ValueError, "head_dim_v is 256", {"head_dim_v": 256}),
    ],
)
def test_what_is_not_served_is_named(error, words, changes):
    arguments = {
        "q": torch.ones(1, 1, 1, 576).bfloat16(), "k_cache": torch.zeros(1, 64, 1, 656).byte(),
        "block_table": None, "cache_seqlens": None, "head_dim_v": 512,
        "tile_scheduler_metadata": None, "indices": torch.zeros(1, 1, 2).int(),
    }  # fmt: skip
    with pytest.raises(error, match=words):
        flash_mla.flash_mla_with_kvcache(**arguments | changes)
