"""Paged batches for the tests. Every slot that no sequence owns holds NaN."""

import copy

import torch

import softfuse
from tests.helpers import inputs
from tests.helpers.checks import assert_same_bits, judge, run_guarded

FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
FP8_CACHES = (*FP8, torch.float8_e4m3fnuz)
# Decodes, a draft, prefill chunks, and sequences without queries or without keys.
MIXED = [(1, 700), (4, 130), (150, 150), (0, 40), (1, 1), (70, 600), (1, 0), (1, 257)]


def paged(sequences, *, page=16, padding=0, cache_dtype=None, kind="normal", **shape):
    """The six tensors of a call, for a list of (queries, keys), with shuffled pages."""
    queries, keys = ([pair[side] for pair in sequences] for side in range(2))
    q, k, v = (t[0] for t in inputs.dense(sum(queries) + padding, sum(keys), **shape))
    inputs.harden(kind, q, k, v)
    needed = [-(-length // page) for length in keys]
    shuffled = (torch.randperm(sum(needed)) + 1).split(needed)
    table = torch.zeros(len(keys), max(needed, default=0) + 1, dtype=torch.int32)
    caches = [t.new_full((sum(needed) + 2, page, *t.shape[1:]), torch.nan) for t in (k, v)]
    for row, ids, *parts in zip(table, shuffled, k.split(keys), v.split(keys), strict=True):
        row[: len(ids)] = ids
        places = torch.arange(len(parts[0]))
        for cache, part in zip(caches, parts, strict=True):
            cache[ids[places // page], places % page] = part
    caches = [cache.to(cache_dtype or q.dtype) for cache in caches]
    return [q, *caches, table, inputs.offsets(queries), torch.tensor(keys, dtype=torch.int32)]


def with_token_scales(tensors, dtype=FP8[0], groups=None):
    """The call with its caches quantised, and their scales. Tokens and groups differ in size."""
    q, *caches, table, offsets, lengths = tensors
    scales = {}
    for name, place in (("k_scale", 0), ("v_scale", 1)):
        real = caches[place].float().unflatten(-1, (groups or 1, -1))
        real = real * 2 ** torch.empty(*real.shape[:-1], 1).uniform_(-2, 1)
        scale = real.abs().amax(-1, keepdim=True) / torch.finfo(dtype).max
        caches[place] = (real / scale).flatten(-2).to(dtype)
        scales[name] = scale[..., 0] if groups else scale[..., 0, 0]
    return [q, *caches, table, offsets, lengths], scales


def deepseek_cache(latents):
    """`[..., 576]` as the 656 bytes of DeepSeek-V3.2's FP8 cache, and the values that they hold."""
    groups, rope = latents[..., :512].float().unflatten(-1, (4, 128)), latents[..., 512:].bfloat16()
    # On a GPU, PyTorch divides by a number through its reciprocal.
    scales = groups.abs().amax(-1, keepdim=True) / groups.new_full((1,), 448)
    stored = (groups / scales).to(FP8[0])
    parts = stored.flatten(-2), scales.flatten(-2), rope
    real = torch.cat([(stored.double() * scales).flatten(-2), rope], -1)
    return torch.cat([part.contiguous().view(torch.uint8) for part in parts], -1), real


def random_indices(sequences, width, padding=0):
    """Some lie outside their sequence, some repeat, and some lie ahead of their query."""
    parts = [torch.randint(-2, keys + 3, (queries, width)) for queries, keys in sequences]
    return torch.cat([*parts, torch.zeros(padding, width, dtype=torch.int64)])


def attend(*tensors, **options):
    return run_guarded(softfuse.paged_attention, *tensors, **options)


def check_paged(*tensors, **options):
    out, lse = attend(*tensors, **options)
    judge(out, lse, softfuse.reference.paged_attention, tensors, options, tensors[4])
    return out, lse


def check_write(k, v, k_cache, v_cache, slots, **scales):
    expected = copy.deepcopy({"k_cache": k_cache, "v_cache": v_cache} | scales)
    softfuse.reference.write_kv_cache(k, v, slots=slots, **expected)
    softfuse.write_kv_cache(k, v, k_cache, v_cache, slots, **scales)
    for actual, written in zip(
        (k_cache, v_cache, *scales.values()), expected.values(), strict=True
    ):
        assert_same_bits(torch.as_tensor(actual).float(), torch.as_tensor(written).float())


def tree_mask(parents):
    """The bias under which a draft token sees its ancestors and itself."""
    bias = torch.full((len(parents), len(parents)), -torch.inf)
    for token, parent in enumerate(parents):
        if parent >= 0:
            bias[token] = bias[parent]
        bias[token, token] = 0
    return bias
