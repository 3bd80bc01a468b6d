"""Masks for the tests, as spans and as tensors."""

import torch

import softfuse

SPAN_KINDS = ("documents", "prefix", "first_tokens", "shared_prompt", "scattered", "wild")


def _stacked(*ranges):
    return torch.stack([torch.stack(torch.broadcast_tensors(*pair), -1) for pair in ranges], -2)


def spans(kind, queries, keys):
    """`[queries, n, 2]`, one of SPAN_KINDS."""
    end = torch.arange(queries) + keys - queries + 1
    zero, fifth = end * 0, max(keys // 5, 1)
    start = (end - 1) // fifth * fifth
    if kind == "documents":
        # Each ends in padding, which sees nothing.
        return _stacked((start, end.where(end - start <= fifth - fifth // 4, 0)))
    if kind == "prefix":
        return _stacked((zero, end), (zero, zero + 2 * fifth))
    if kind == "first_tokens":
        return _stacked((end - fifth, end), (zero, end.clamp(max=4)))
    if kind == "shared_prompt":
        return _stacked((zero, end.clamp(max=fifth)), (start, end))
    if kind == "scattered":
        starts = torch.randint(keys + 1, (queries, 3))
        return torch.stack([starts, starts + torch.randint(-2, 9, starts.shape)], -1)
    limits = torch.tensor([-(2**63), 2**63 - 1, -(2**31), 2**31, 2**32 + 5, -1])
    wild = torch.randint(-20, keys + 20, (queries, 4, 2))
    return wild.where(torch.rand(wild.shape) < 0.9, limits[torch.randint(6, wild.shape)])


def dense_spans(kind, batch, queries, keys):
    """The second sequence's are those of the first, some keys later."""
    first = spans(kind, queries, keys)
    return torch.stack([first if kind == "wild" else first + 19 * row for row in range(batch)])


def packed_spans(kind, queries, keys, padding=0):
    """For lists of lengths."""
    parts = zip([*queries, padding], [*keys, 50], strict=True)
    return torch.cat([spans(kind, *lengths) for lengths in parts])


def random_blocks(block_size, queries, keys, outer=(1, 1), density=0.4):
    grid = -(-queries // block_size[0]), -(-keys // block_size[1])
    return softfuse.Mask.from_blocks(torch.rand(*outer, *grid) < density, block_size, queries, keys)


def patchy(queries, keys, outer=(1, 1)):
    """A boolean tensor with empty, full and partial blocks, whose edges are not ours."""
    kept, partly = (random_blocks((150, 170), queries, keys, outer).to_tensor() for _ in "ab")
    return kept | (partly & (torch.rand(*outer, queries, keys) < 0.5))
