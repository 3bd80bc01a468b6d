"""Calls share no state, repeat bit for bit, and can be captured in a graph."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import softfuse
from tests.helpers import inputs
from tests.helpers.checks import assert_same_bits, capture


@pytest.mark.parametrize(
    "options", [{}, {"causal": True}, {"softcap": 9.0, "window": (99, 0)}], ids=str
)
def test_250_runs_give_the_same_bits(gpu, shape, options):
    tensors = inputs.dense(900, 900, batch=4, heads=(16, 4), **shape)
    first = softfuse.attention(*tensors, **options)
    changes = sum((softfuse.attention(*tensors, **options) != first).sum() for _ in range(250))
    assert changes == 0


def test_the_thread_count_changes_no_bit():
    tensors = inputs.dense(300, 300, heads=(4, 2), dtype=torch.float32)
    threads = torch.get_num_threads()
    results = []
    for count in (1, 3, threads):
        torch.set_num_threads(count)
        results.append(softfuse.attention(*tensors, causal=True))
    assert_same_bits(results[0], results[1])


@pytest.mark.parametrize("captured", [0, 1])
def test_a_graph_follows_lengths_that_change(gpu, family_shape, captured):
    cases = [([1, 0, 3, 2], [4, 9, 3, 0]), ([700, 900, 1, 399], [700, 1000, 200, 100])]
    tensors, offsets = inputs.packed([500] * 4, [500] * 4, heads=(16, 4), **family_shape)

    def call():
        return softfuse.attention(*tensors, **offsets, causal=True, return_lse=True)

    def set_lengths(case):
        for tensor, lengths in zip(offsets.values(), case, strict=True):
            tensor.copy_(inputs.offsets(lengths))

    set_lengths(cases[captured])
    graph, results = capture(call)
    for case in cases * 2:
        set_lengths(case)
        graph.replay()
        assert_same_bits(results, call())


def test_a_checked_call_can_still_be_captured(gpu, monkeypatch):
    monkeypatch.setenv("SOFTFUSE_CHECK", "1")
    tensors, offsets = inputs.packed([5, 9], [5, 9])
    graph, out = capture(lambda: softfuse.attention(*tensors, **offsets))
    graph.replay()
    assert_same_bits(out, softfuse.attention(*tensors, **offsets))


def test_streams_with_a_delayed_producer(gpu, family_shape):
    cases = [inputs.packed([n] * 8, [n] * 8, heads=(8, 8), **family_shape) for n in (1, 900)]
    expected = [softfuse.attention(*tensors, **offsets) for tensors, offsets in cases]
    torch.cuda.synchronize()
    results, streams = [], [torch.cuda.Stream() for _ in cases]
    for stream, (tensors, offsets) in zip(streams, cases, strict=True):
        with torch.cuda.stream(stream):
            late = [torch.zeros_like(t) for t in (*tensors, *offsets.values())]
            torch.cuda._sleep(50_000_000)
            torch._foreach_copy_(late, [*tensors, *offsets.values()])
            results.append(
                softfuse.attention(*late[:3], cu_seqlens_q=late[3], cu_seqlens_k=late[4])
            )
    assert not streams[-1].query(), "the call waited for the device"
    torch.cuda.synchronize()
    assert_same_bits(results, expected)


@pytest.mark.parametrize("batch", [70, 250, 1100])
def test_a_result_does_not_depend_on_how_tiles_are_dealt(gpu, shape, batch):
    """On Hopper, the smaller batches take several rounds without a counter."""
    tensors = inputs.dense(100, 100, batch=batch, heads=(2, 2), **shape)
    parts = zip(*(tensor.split(10) for tensor in tensors), strict=True)
    expected = torch.cat([softfuse.attention(*part, causal=True) for part in parts])
    assert_same_bits(softfuse.attention(*tensors, causal=True), expected)


@pytest.mark.parametrize("batch", [1, 100])
def test_a_brief_call_waits_for_the_one_before(gpu, batch):
    first, _, _ = inputs.dense(100, 100, batch=batch, heads=(4, 4))

    def chain(between=lambda: None):
        out = first
        for _ in range(8):
            out = softfuse.attention(out, first, out, causal=True)
            between()
        return out

    graph, out = capture(chain)
    graph.replay()
    assert_same_bits(out, chain(torch.cuda.synchronize))


def test_threads(device):
    cases = [inputs.dense(length, length, heads=(4, 4)) for length in (1, 60, 130, 300)] * 4
    with ThreadPoolExecutor(4) as pool:
        results = [*pool.map(lambda tensors: softfuse.attention(*tensors, causal=True), cases)]
    assert_same_bits(results, [softfuse.attention(*tensors, causal=True) for tensors in cases])


def test_a_gpu_that_is_not_the_current_one(gpu):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    tensors = inputs.dense(200, 200)
    out = softfuse.attention(*(t.to("cuda:1") for t in tensors))
    assert torch.cuda.current_device() == 0
    assert_same_bits(out.to("cuda:0"), softfuse.attention(*tensors))


def test_memory_does_not_grow_with_queries_times_keys(gpu):
    tensors, offsets = inputs.packed([65536], [65536], heads=(2, 2))
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    out = softfuse.attention(*tensors, **offsets, causal=True)
    assert torch.cuda.max_memory_allocated() - before <= out.nbytes + 2**24
