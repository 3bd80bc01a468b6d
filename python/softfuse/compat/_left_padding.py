"""Attention over an unpaged cache whose sequences do not start at its first token.

The cache is viewed as pages of one token, so that a block table can start anywhere. Nothing is
copied, and the padding is never read.
"""

from math import gcd
from typing import Any

import torch
from torch import Tensor

from softfuse import _arguments, _results
from softfuse._library import check_devices
from softfuse._paged import paged_attention

_MAX_PAGES = 2**31 - 1


def check_values(rows: Tensor, starts: Tensor, cached: Tensor, cache: Tensor) -> None:
    if not _arguments.may_read(starts):
        return
    for i, (row, start, end) in enumerate(torch.stack([rows, starts, cached], 1).tolist()):
        if not 0 <= row < len(cache):
            raise ValueError(
                f"softfuse: cache_batch_idx[{i}] is {row}; the cache has {len(cache)} sequences"
            )
        if not 0 <= start <= end:
            raise ValueError(
                f"softfuse: cache_leftpad[{i}] is {start}; it must be from 0 to cache_seqlens[{i}],"
                f" which is {end}"
            )


# An operator, since its views depend on the strides of the real caches.
@torch.library.custom_op("softfuse::attend_left_padded", mutates_args=())
def attend(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    rows: Tensor,
    starts: Tensor,
    ends: Tensor,
    causal: bool,
    scale: float | None,
    window_left: int,
    window_right: int,
    softcap: float | None,
    alibi_slopes: Tensor | None,
    num_splits: int | None,
) -> tuple[Tensor, Tensor]:
    """q[i] attends to `cache[rows[i], starts[i] : ends[i]]`. out and lse are packed."""
    check_values(rows, starts, ends, k_cache)
    (batch, queries), (cache_rows, capacity) = q.shape[:2], k_cache.shape[:2]
    packed = q.flatten(0, 1)
    offsets = torch.arange(batch + 1, device=q.device) * queries
    # A negative length makes the sequence's results NaN.
    is_sound = (rows >= 0) & (rows < cache_rows) & (starts >= 0) & (ends <= capacity)
    lengths = (ends - starts).where(is_sound, -1)
    if _arguments.may_read(ends) and (ends > capacity).any():
        raise ValueError(f"softfuse: a sequence ends at {int(ends.max())}; {capacity} tokens fit")

    def run(k_pages: Tensor, v_pages: Tensor, table: Tensor, lengths: Tensor) -> Any:
        return paged_attention(
            packed, k_pages, v_pages, table, offsets, lengths, max_seqlen_q=queries, causal=causal,
            scale=scale, window=(window_left, window_right), softcap=softcap,
            alibi_slopes=alibi_slopes, num_splits=num_splits, return_lse=True,
        )  # fmt: skip

    tokens = torch.arange(capacity, device=q.device)
    steps = row_step, token_step = _page_steps(k_cache)
    pages = (cache_rows - 1) * row_step + (capacity - 1) * token_step + 1
    if steps == _page_steps(v_cache) and pages <= _MAX_PAGES:
        first_pages = (rows * row_step).add_(starts, alpha=token_step)
        table = first_pages[:, None].add(tokens, alpha=token_step)
        out, lse = run(_as_pages(k_cache, pages), _as_pages(v_cache, pages), table, lengths)
        return out, lse

    # No one table fits both layouts, but within a row of the cache it does.
    table, no_keys = starts[:, None] + tokens, lengths.clamp(max=0)
    for row in range(cache_rows):
        is_here = rows == row
        part = run(
            k_cache[row, :, None], v_cache[row, :, None], table, lengths.where(is_here, no_keys)
        )
        if row == 0:
            out, lse = part
        else:
            is_here = is_here[:, None].expand(batch, queries).flatten()
            out, lse = part[0].where(is_here[:, None, None], out), part[1].where(is_here, lse)
    return out, lse


@attend.register_fake
def _fake(q: Tensor, k_cache: Tensor, v_cache: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    check_devices(q, k_cache, v_cache, *rest)
    packed = q.flatten(0, 1)
    return _results.empty_out(packed, v_cache), _results.empty_lse(packed)


def _outer_strides(cache: Tensor) -> list[int]:
    return [cache.stride(axis) if cache.shape[axis] > 1 else 0 for axis in (0, 1)]


def _page_steps(cache: Tensor) -> tuple[int, int]:
    """How many pages lie between two rows of the cache, and between two tokens."""
    row_stride, token_stride = _outer_strides(cache)
    page_stride = gcd(row_stride, token_stride) or 1
    return row_stride // page_stride, token_stride // page_stride


def _as_pages(cache: Tensor, pages: int) -> Tensor:
    """Every token starts a page. The pages in between are never looked up."""
    page_stride = gcd(*_outer_strides(cache))
    return cache.as_strided(
        (pages, 1, *cache.shape[2:]), (page_stride, page_stride, *cache.stride()[2:])
    )
