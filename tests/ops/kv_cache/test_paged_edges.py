"""Paged attention as servers use it: odd caches, dead memory, graphs, and bad metadata."""

import math
import re
from functools import partial

import pytest
import torch

import softfuse
from tests.helpers import inputs
from tests.helpers.checks import assert_same_bits, automatic_backend, capture
from tests.helpers.paging import FP8, MIXED, attend, check_paged, paged

each_cache = pytest.mark.parametrize("cache_dtype", [None, FP8[0]], ids=str)


@pytest.mark.parametrize(
    "sequences", [[(1, 5), (1, 0), (1, 0)], [(0, 0)], [(3, 1)], [(0, 9)], []], ids=str
)
@pytest.mark.parametrize("padding", [0, 150])
def test_empty_sequences(backend, sequences, padding):
    check_paged(*paged(sequences, padding=padding), sinks=torch.ones(1), num_splits=2, **backend)


@pytest.mark.parametrize("num_splits", [1, 2, 7])
def test_a_sink_counts_once_however_keys_are_split(backend, num_splits):
    q, k_cache, v_cache, *rest = paged([(1, 1000)])
    sinks = torch.tensor([math.log(3000)])
    options = {"sinks": sinks, "num_splits": num_splits, **backend}
    out, lse = attend(q * 0, k_cache, v_cache.fill_(1), *rest, **options)
    assert (out == 0.25).all()
    assert lse.item() == pytest.approx(math.log(4000))


@pytest.mark.parametrize("size", [-32, 1e15, -1e15])
def test_kv_splits_with_huge_scores_weigh_the_same(backend, size):
    q, k_cache, v_cache, table, *rest = paged([(1, 1024)])
    v_cache[table[0, :16]], v_cache[table[0, 16:64]] = 1, 0
    options = {"num_splits": 4, **backend}
    out, _ = attend(q.fill_(abs(size)), k_cache.fill_(size), v_cache, table, *rest, **options)
    assert (out == 0.25).all()


@each_cache
def test_what_lies_left_of_the_window_is_dead(device, cache_dtype):
    tensors = paged([(1, 600), (40, 600)], cache_dtype=cache_dtype)
    expected = attend(*tensors, window=(99, 0))
    _, k_cache, v_cache, table, *_ = tensors
    for row, first_live in zip(table, (500, 461), strict=True):
        for cache in (k_cache, v_cache):
            cache[int(row[first_live // 16]), : first_live % 16].view(torch.uint8).fill_(0xFF)
        row[: first_live // 16] = -1
        row[38:] = 2**31 - 1
    assert_same_bits(attend(*tensors, window=(99, 0)), expected)


def interleaved(k_cache, v_cache):
    both = torch.cat([k_cache, v_cache], dim=3).transpose(1, 2).contiguous().transpose(1, 2)
    return both.chunk(2, dim=3)


def spanning_layers(k_cache, v_cache):
    return torch.stack([v_cache, k_cache, v_cache, k_cache], dim=1).unbind(1)[1:3]


@pytest.mark.tiny
@each_cache
@pytest.mark.parametrize("layout", [*inputs.LAYOUTS, interleaved, spanning_layers])
def test_cache_layouts_give_the_same_bits(device, layout, cache_dtype):
    q, *caches, table, offsets, lengths = tensors = paged(
        MIXED, heads=(4, 2), cache_dtype=cache_dtype
    )
    if callable(layout):
        views = layout(*caches)
    else:
        q, *views = (inputs.relaid(t, layout) for t in (q, *caches))
    indices = (torch.stack([t, t], dim=-1).long()[..., 0] for t in (table, offsets, lengths))
    assert_same_bits(attend(q, *views, *indices), attend(*tensors))


@pytest.mark.parametrize("pages", [65537, 131073, 262145])
def test_a_cache_past_32_bits(device, pages):
    """Only two pages are touched, so the CPU never has to back this buffer."""
    cache = torch.empty(pages, 16, 8, 128, dtype=torch.bfloat16)
    cache[0] = -1
    ones = torch.ones(1, 8, 128, dtype=torch.bfloat16)
    k_cache, v_cache = cache.chunk(2, dim=3)
    softfuse.write_kv_cache(
        *ones.chunk(2, dim=2), k_cache, v_cache, torch.tensor([16 * pages - 16])
    )
    indices = torch.tensor([[pages - 1]]), torch.tensor([0, 1]), torch.tensor([1])
    # One buffer serves every back end, since several tests share the GPU's memory.
    for name in {automatic_backend(device), "cpu" if device == "cpu" else "sm80"}:
        assert (attend(ones, cache, cache, *indices, backend=name)[0] == 1).all()


@pytest.mark.slow
@pytest.mark.parametrize("gib", [9, 65])
def test_small_pages_that_lie_far_apart(gpu, gib):
    """Past 64 GiB, 32 bits no longer count a cache's 16-byte vectors."""
    if torch.cuda.mem_get_info()[0] < gib + 1 << 30:
        pytest.skip("needs more memory")
    memory = torch.empty((gib << 29) + 8 * 64, dtype=torch.bfloat16)
    cache = memory.as_strided((2, 8, 1, 64), (gib << 29, 64, 64, 1))
    cache[0], cache[1] = -1, 1
    indices = torch.tensor([[1]]), torch.tensor([0, 8]), torch.tensor([8])
    assert (attend(cache[1], cache, cache, *indices)[0] == 1).all()


def test_65536_sequences(backend):
    q, k_cache, v_cache = inputs.dense(1, 1, batch=65536, dims=(8, 8))
    offsets = torch.arange(65537)
    out, _ = attend(
        q[:, 0], k_cache, v_cache, offsets[:-1, None], offsets, offsets.diff(), **backend
    )
    assert_same_bits(out, v_cache[:, 0])


@each_cache
@pytest.mark.parametrize("num_splits", [None, 3])
def test_batch_invariance(device, cache_dtype, num_splits):
    sequences = [(1, 8192), (4, 3000), (150, 1500), *[(1, 70 * i) for i in range(1, 30)]]
    q, k_cache, v_cache, table, offsets, lengths = paged(
        sequences, heads=(6, 2), cache_dtype=cache_dtype
    )
    parts = q.split(offsets.diff().tolist())

    def first_three(order):
        width = int(lengths[order].max()) // 16 + 1
        counts = [len(parts[i]) for i in order]
        batch = table[order, :width], inputs.offsets(counts), lengths[order]
        queries = torch.cat([parts[i] for i in order])
        out, lse = attend(
            queries, k_cache, v_cache, *batch, batch_invariant=True, num_splits=num_splits
        )
        results = zip(order, out.split(counts), lse.split(counts, dim=1), strict=True)
        return {i: pair for i, *pair in results if i < 3}

    alone = first_three([0]) | first_three([1]) | first_three([2])
    for order in ([*range(32)], [*range(31, -1, -1)], [9, 2, 20, 0, 1]):
        assert_same_bits(first_three(order), alone)


def test_the_order_of_pages_changes_no_bit(device):
    q, k_cache, v_cache, table, *rest = tensors = paged(MIXED, heads=(4, 2))
    reversed_pages = k_cache.flip(0), v_cache.flip(0), len(k_cache) - 1 - table
    assert_same_bits(attend(q, *reversed_pages, *rest), attend(*tensors))


@each_cache
@pytest.mark.parametrize("dims", inputs.TUNED_HEADS, ids=str)
def test_250_runs_give_the_same_bits(gpu, dims, cache_dtype):
    tensors = paged(
        [*MIXED * 6, (1, 9000), (600, 900)], heads=(16, 4), dims=dims, cache_dtype=cache_dtype
    )
    first = softfuse.paged_attention(*tensors)
    assert sum((softfuse.paged_attention(*tensors) != first).sum() for _ in range(250)) == 0


@pytest.mark.parametrize("captured", [0, 1])
def test_a_graph_follows_lengths_tables_and_scales(gpu, captured):
    tensors = paged([(100, 6000)] * 4, heads=(8, 2), cache_dtype=FP8[0])
    *_, table, offsets, lengths = tensors
    scale = torch.ones(2)
    cases = [([1, 0, 1, 1], [9, 0, 1, 30]), ([1, 390, 4, 1], [6000, 700, 5000, 3])]

    def call():
        return softfuse.paged_attention(*tensors, k_scale=scale, v_scale=scale, return_lse=True)

    def change(queries, keys):
        offsets.copy_(inputs.offsets(queries))
        lengths.copy_(torch.tensor(keys))
        table.copy_(table.roll(1, 0))
        scale.uniform_(0.5, 1)

    change(*cases[captured])
    graph, results = capture(call)
    for case in cases * 2:
        change(*case)
        graph.replay()
        assert_same_bits(results, check_paged(*tensors, k_scale=scale, v_scale=scale))


@pytest.mark.parametrize("sequences", [1, 4])
def test_lengths_that_the_kernel_before_is_still_writing(gpu, backend_name, sequences):
    """The plan starts while a cache write runs. Here the write's last row is the lengths."""
    *tensors, _ = paged([(1, 3000)] * sequences, heads=(8, 2))
    k, v, k_cache, v_cache = torch.zeros(4, 2**22, 1, 8, dtype=torch.bfloat16)
    slots = torch.arange(2**22)
    lengths, new_lengths = (t[-1, 0].view(torch.int32)[:sequences] for t in (k_cache, k))
    for _ in range(10):
        new_lengths.random_(0, 3000)
        torch.cuda._sleep(2_000_000)
        softfuse.write_kv_cache(k, v, k_cache[:, None], v_cache[:, None], slots)
        out = softfuse.paged_attention(*tensors, lengths, backend=backend_name)
        assert_same_bits(out, softfuse.paged_attention(*tensors, new_lengths, backend=backend_name))


def test_a_graph_follows_a_sole_sequence(gpu):
    tensors = paged([(40, 6000)], heads=(8, 2))
    *_, offsets, lengths = tensors
    graph, results = capture(lambda: softfuse.paged_attention(*tensors, return_lse=True))
    for queries, keys in [(1, 6000), (40, 50), (0, 9), (33, 5000), (3, 0)]:
        offsets[1], lengths[0] = queries, keys
        graph.replay()
        assert_same_bits(results, check_paged(*tensors))


def test_two_streams_at_once(gpu, backend_name):
    call = partial(softfuse.paged_attention, backend=backend_name)
    cases = [paged([(1, length)] * 3, heads=(8, 2)) for length in (3, 30000)]
    expected = [call(*tensors) for tensors in cases]
    torch.cuda.synchronize()
    results = []
    for stream, tensors in zip([torch.cuda.Stream(), torch.cuda.Stream()], cases, strict=True):
        with torch.cuda.stream(stream):
            torch.cuda._sleep(20_000_000)
            results.append([call(*tensors) for _ in range(20)])
    torch.cuda.synchronize()
    assert_same_bits(results, [[out] * 20 for out in expected])


@pytest.mark.parametrize(("queries", "most_mib"), [(1, 6), (4096, 48)])
def test_the_workspace_does_not_grow_with_the_context(device, queries, most_mib):
    q = torch.empty(128, dtype=torch.bfloat16).expand(64 * queries, 32, 128)
    cache = torch.empty(1, 16, 8, 128, dtype=torch.bfloat16)
    table = torch.zeros(1, dtype=torch.int32).expand(64, 2**26)
    indices = table, torch.arange(65) * queries, torch.ones(64, dtype=torch.int32)
    choice = softfuse.explain(softfuse.paged_attention, q, cache, cache, *indices)
    assert 0 < choice.workspace_bytes <= most_mib << 20


def test_batch_invariance_holds_for_any_batch_size(device):
    q = torch.empty(128, dtype=torch.bfloat16).expand(4096, 64, 128)
    cache = torch.empty(1, 16, 8, 128, dtype=torch.bfloat16)
    indices = torch.zeros(4096, 512).int(), torch.arange(4097), torch.ones(4096).int()
    choice = softfuse.explain(
        softfuse.paged_attention, q, cache, cache, *indices, batch_invariant=True
    )
    assert "each sequence's own length" in choice.reason


# Which tensor, where in it, the wrong value, and a part of the message.
BAD_METADATA = [
    (3, (1, 0), -1, "block_table[1, 0] is -1"),
    (3, (1, 37), 44, "block_table[1, 37] is 44"),
    (3, (1, 5), 2**32 + 1, "block_table[1, 5] is 4294967297"),
    (5, 1, 625, "sequence 1 has 625 keys"),
    (5, 1, -1, "sequence 1 has -1 keys"),
    (5, 1, 2**32 + 600, "sequence 1 has 4294967896 keys"),
    (5, 1, 601, "max_seqlen_k is 600"),
]


def spoil(queries, which, where, value):
    sound = paged([(1, 30), (queries, 600), (2, 30)], heads=(4, 2))
    spoiled = [*sound[:3], *(t.long() for t in sound[3:])]
    spoiled[which][where] = value
    return sound, spoiled, {"max_seqlen_k": 600} if value == 601 else {}


@pytest.mark.parametrize(("which", "where", "value", "message"), BAD_METADATA)
def test_bad_metadata_raises_where_it_is_checked(device, monkeypatch, which, where, value, message):
    if device == "cuda":
        monkeypatch.setenv("SOFTFUSE_CHECK", "1")
    sound, spoiled, options = spoil(1, which, where, value)
    softfuse.paged_attention(*sound, **options)
    with pytest.raises(ValueError, match=re.escape(message)):
        softfuse.paged_attention(*spoiled, **options)


@pytest.mark.tiny
@pytest.mark.parametrize("queries", [1, 200])
@pytest.mark.parametrize(("which", "where", "value"), [case[:3] for case in BAD_METADATA])
def test_bad_metadata_gives_nan_in_one_sequence_only(gpu, queries, which, where, value):
    sound, spoiled, options = spoil(queries, which, where, value)
    out, lse = attend(*sound, **options)
    results = softfuse.paged_attention(
        *spoiled, **options, out=torch.zeros_like(out), return_lse=True
    )
    is_spoiled = results[1].isnan()
    # The last query sees every key.
    is_spoiled[:, -3 if which == 3 else 1 : -2] = True
    assert not is_spoiled[:, [0, -2, -1]].any()
    out[is_spoiled.T] = lse[is_spoiled] = torch.nan
    assert_same_bits(results, (out, lse))


@pytest.mark.tiny
@each_cache
@pytest.mark.parametrize("page", [16, 8, 5])
@pytest.mark.parametrize("num_splits", [1, 3])
def test_every_query_that_sees_a_bad_page_gets_nan(
    gpu, cache_dtype, backend_name, page, num_splits
):
    tensors = paged([(500, 900)], page=page, heads=(4, 2), cache_dtype=cache_dtype)
    options = {"num_splits": num_splits, "backend": backend_name, "return_lse": True}
    out, lse = softfuse.paged_attention(*tensors, **options)
    tensors[3][0, 730 // page] = -1
    results = softfuse.paged_attention(*tensors, **options)
    is_spoiled = results[1].isnan() | (torch.arange(400, 900) >= 730 // page * page)
    out[is_spoiled.T] = lse[is_spoiled] = torch.nan
    assert_same_bits(results, (out, lse))


@pytest.mark.tiny
@pytest.mark.parametrize(
    ("offsets", "length", "spoiled"),
    [([0, 3], -1, 3), ([0, 3], 2**32 + 9, 3), ([1, 3], 9, 3), ([0, 6], 9, 5), ([0, -1], 9, 5)],
)
def test_bad_metadata_of_a_sole_sequence(gpu, offsets, length, spoiled):
    *tensors, _, _ = paged([(3, 2000)], padding=2, heads=(4, 2))
    out = softfuse.paged_attention(*tensors, torch.tensor(offsets), torch.tensor([length]))
    assert out[:spoiled].isnan().all()
    assert (out[spoiled:] == 0).all()


WRONG = {
    "q is float32; it must be bfloat16, float16 or": lambda t: {"q": t["q"].float()},
    "k_cache is float16; it must be bfloat16, float8": lambda t: {"k_cache": t["k_cache"].half()},
    "v_cache is float8_e5m2": lambda t: {"v_cache": t["v_cache"].to(FP8[1])},
    "v_cache has shape [3, 8, 2, 64]": lambda t: {"v_cache": t["v_cache"][:, :8]},
    "page size is 0": lambda t: {"k_cache": t["k_cache"][:, :0]},
    "block_table has shape [2]": lambda t: {"block_table": t["block_table"][0]},
    "block_table is int16": lambda t: {"block_table": t["block_table"].short()},
    "seqlens_k has shape [2]": lambda t: {"seqlens_k": t["cu_seqlens_q"]},
    "qq_bias is bool": lambda _: {"qq_bias": torch.ones(2, 2).bool()},
    "qq_bias has shape [9, 2, 2]": lambda _: {"qq_bias": torch.ones(9, 2, 2)},
    "qq_bias has shape [2]": lambda _: {"qq_bias": torch.ones(2)},
    "k_scale is given, but k_cache is bfloat16": lambda _: {"k_scale": 1.0},
    "out_scale is given, but out is bfloat16": lambda _: {"out_scale": 1.0},
    "out_scale is 0": lambda _: {"out_scale": 0.0},
    "out_scale has shape [3]": lambda _: {"out_scale": torch.ones(3)},
    "num_splits is 0": lambda _: {"num_splits": 0},
    "out is float16": lambda t: {"out": t["q"].half()},
    "out overlaps v_cache": lambda t: {"out": t["v_cache"][0, :4].view(2, 4, 64)},
    "num_splits is 64, which for 1048576 queries needs more than 480 MiB": lambda t: {
        "q": t["q"][:1].expand(2**20, 4, 64),
        "block_table": t["block_table"][:, :1].expand(1, 2**16),
        "num_splits": 64,
    },
}


@pytest.mark.parametrize("message", WRONG)
def test_wrong_arguments(device, message):
    names = ("q", "k_cache", "v_cache", "block_table", "cu_seqlens_q", "seqlens_k")
    tensors = dict(zip(names, paged([(2, 9)], heads=(4, 2)), strict=True))
    with pytest.raises(ValueError, match=re.escape(message)):
        softfuse.paged_attention(**tensors | WRONG[message](tensors))
