from itertools import product

import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st

import softfuse
from softfuse.distributed import context_parallel_attention, join_sequence, split_sequence
from softfuse.distributed._layout import Layout
from tests.helpers import masks
from tests.helpers.checks import assert_accurate, assert_lse
from tests.helpers.gradients import differentiate, upstream_for
from tests.helpers.inputs import dense


def positions_of(rank, layout):
    chunks = torch.arange(2 * layout.ranks * layout.length).view(-1, layout.length)
    return torch.cat([chunks[rank], chunks[-1 - rank]])


def kept(behind, left, right):
    return ((behind <= left) | (left < 0)) & ((-behind <= right) | (right < 0))


def times_computed(layout, rank):
    counts = torch.zeros(2 * layout.length, 2 * layout.ranks * layout.length, dtype=torch.int64)
    for owner in range(layout.ranks):
        for block in layout.blocks(rank, owner):
            keys = positions_of(owner, layout)[block.keys]
            places = torch.arange(len(keys))
            counts[block.queries, keys] += kept(places[:, None] - places, *block.window)
    return counts


@given(
    st.builds(Layout, st.integers(1, 5), st.integers(1, 6), st.integers(0, 70), st.integers(0, 70))
)
def test_blocks_cover_the_window_once(layout):
    for rank in range(layout.ranks):
        behind = positions_of(rank, layout)[:, None] - torch.arange(
            2 * layout.ranks * layout.length
        )
        assert times_computed(layout, rank).equal(kept(behind, layout.left, layout.right).long())


def test_causal_work_is_the_same_on_every_rank():
    layout = Layout(ranks=4, length=8, left=64, right=0)
    assert len({int(times_computed(layout, rank).sum()) for rank in range(4)}) == 1


def matches_the_whole(dtype, length=24):
    q, k, v = dense(
        *[length * dist.get_world_size()] * 2, batch=2, heads=(4, 2), dims=(64, 32), dtype=dtype
    )
    d_out, of_lse = upstream_for(q, v, of_lse=True)
    parts = [split_sequence(t) for t in (q, k, v)]
    upstream = [split_sequence(d_out), split_sequence(of_lse, dim=2)]
    extras = [{}, {"softcap": 2.0, "scale": 0.3, "sinks": torch.linspace(1, 4, 4)}]
    windows = [None, (5, 3), (30, -1), (0, 0)]
    extras.append({"key_spans": masks.dense_spans("documents", 2, q.shape[1], q.shape[1])})
    for causal, window, extra in product([False, True], windows, extras):
        options = {"causal": causal, "window": window, **extra}
        own = {name: split_sequence(v) if name == "key_spans" else v for name, v in options.items()}
        reference = softfuse.reference.attention
        out, lse = context_parallel_attention(*parts, return_lse=True, **own)
        exact, exact_lse = reference(q, k, v, return_lse=True, **options)
        assert_accurate(
            join_sequence(out), exact, reference(q, k, v, compute_dtype=dtype, **options)
        )
        assert_lse(join_sequence(lse, dim=2), exact_lse, is_capped="softcap" in extra)

        ours = differentiate(context_parallel_attention, *parts, upstream, **own)
        whole = reference, q, k, v, [d_out, of_lse]
        exact = differentiate(*whole, dtype=torch.float64, **options)
        plain = differentiate(*whole, compute_dtype=dtype, **options)
        for name, gradient in ours.items():
            if name == "sinks":
                dist.all_reduce(gradient)
            joined = gradient.to(dtype) if name == "sinks" else join_sequence(gradient)
            assert_accurate(joined, exact[name], plain[name])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_matches_attention_over_the_whole_sequence(ranks, dtype):
    ranks.run(matches_the_whole, dtype)


def test_one_rank(one_rank):
    matches_the_whole(torch.bfloat16, length=400)


def at_huge_scores():
    length = 8 * dist.get_world_size()
    q, k, v = dense(length, length, dtype=torch.float32)
    # Two keys score alike wherever they lie, which a float32 lse of that size cannot tell.
    q, k = q * 3e3, k[:, :2].repeat(1, length // 2, 1, 1) * 3e3
    upstream = upstream_for(q, v)
    parts = [split_sequence(t) for t in (q, k, v)]
    reference = softfuse.reference.attention
    out = context_parallel_attention(*parts, causal=True)
    assert_accurate(join_sequence(out), reference(q, k, v, causal=True), None)
    ours = differentiate(
        context_parallel_attention, *parts, [split_sequence(upstream[0])], causal=True
    )
    exact = differentiate(reference, q, k, v, upstream, dtype=torch.float64, causal=True)
    assert_accurate(join_sequence(ours["v"]), exact["v"], None)


def test_huge_scores(ranks):
    ranks.run(at_huge_scores)


def in_a_subgroup():
    group = dist.new_group([1, 2])
    q, k, v = dense(16, 16, dtype=torch.float32)
    if dist.get_rank() > 0:
        parts = [split_sequence(t, group) for t in (q, k, v)]
        out = context_parallel_attention(*parts, process_group=group, causal=True)
        exact = softfuse.reference.attention(q, k, v, causal=True)
        assert_accurate(join_sequence(out, group), exact, None)


@pytest.mark.parametrize("ranks", [3], indirect=True)
def test_in_a_subgroup(ranks):
    ranks.run(in_a_subgroup)


def faults():
    with pytest.raises(ValueError, match="pad it to a multiple of 4"):
        split_sequence(torch.zeros(1, 6))
    with pytest.raises(ValueError, match="same even number"):
        context_parallel_attention(*dense(3, 3))
    with pytest.raises(ValueError, match="window is"):
        context_parallel_attention(*dense(4, 4), window=(-2, 0))
    q, k, v = dense(4, 4)
    out = context_parallel_attention(q.requires_grad_(), k, v)
    (dq,) = torch.autograd.grad(out.sum(), q, create_graph=True)
    with pytest.raises(NotImplementedError, match="backward pass of context_parallel_attention"):
        (q.sum() + dq.square().sum()).backward()
    with pytest.raises(ValueError, match="must agree"):
        context_parallel_attention(*dense(*[2 + 2 * dist.get_rank()] * 2))


@pytest.mark.parametrize("ranks", [2], indirect=True)
def test_faults(ranks):
    ranks.run(faults)
