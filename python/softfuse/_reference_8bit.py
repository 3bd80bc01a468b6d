"""How Hopper's 8-bit kernel rounds. Tensors are `[batch, head, token, column]`, in float64."""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

BLOCK_KEYS = 128
SAMPLES = 128


def _to_fp8(values: Tensor) -> Tensor:
    return values.float().to(torch.float8_e4m3fn).to(values.dtype)


def _block_maxima(values: Tensor, filler: float, keys: int = BLOCK_KEYS) -> Tensor:
    """For each place along the last axis, the largest value of its block."""
    count = values.shape[-1]
    blocks: Tensor = pad(values, (0, -count % keys), value=filler).unflatten(-1, (-1, keys))
    return blocks.amax(-1).repeat_interleave(keys, -1)[..., :count]


def _block_scales(rows: Tensor, largest: int) -> Tensor:
    return _block_maxima(rows.abs().amax(-1), 0).unsqueeze(-1).clamp(min=2**-116) / largest


def _relative(spreads: Tensor) -> Tensor:
    return spreads / spreads.mean(-1, keepdim=True).clamp(min=2**-126) + 1


def _channels(q: Tensor, k: Tensor, is_live: Tensor, first_key: int, group: int) -> list[Tensor]:
    """Each channel's mean and factor, from even samples."""
    sample = torch.arange(SAMPLES, device=q.device)
    keys = first_key + sample * (k.shape[2] - first_key) // SAMPLES
    k, counts = k[:, :, keys], is_live[:, :, keys]
    mean = k.sum(2, keepdim=True) / counts.sum(2, keepdim=True).clamp(min=1)
    of_keys = ((k - mean).abs() * counts).sum(2, keepdim=True)
    sizes = q.unflatten(1, (-1, group))[:, :, sample % group, sample * q.shape[2] // SAMPLES].abs()
    of_queries = (sizes / sizes.amax(-1, keepdim=True).clamp(min=2**-116)).sum(2, keepdim=True)
    ratio = _relative(of_keys) / _relative(of_queries).repeat_interleave(group, 1)
    return [mean, ratio.sqrt()]


def int8_dots(q: Tensor, k: Tensor, is_live: Tensor, first_key: int, group: int) -> Tensor:
    """k has a head for each of q's, and zeros for its dead keys."""
    mean, factor = _channels(q, k, is_live, first_key, group)
    queries, keys = q * factor, (k - mean) / factor * is_live
    units = queries.abs().amax(-1, keepdim=True).clamp(min=2**-116) / 127
    scales = _block_scales(keys, 127)
    rounded = (queries / units).round() * units @ ((keys / scales).round() * scales).mT
    return rounded + q @ mean.mT


def fp8_values(v: Tensor) -> Tensor:
    scales = _block_scales(v, 448)
    return _to_fp8(v / scales) * scales


def fp8_probs(probs: Tensor, head_dim: int) -> Tensor:
    """The largest of a row's block becomes 256. MLA's blocks are half as long."""
    keys = BLOCK_KEYS if head_dim <= 256 else BLOCK_KEYS // 2
    units = _block_maxima(probs, -math.inf, keys).clamp(min=2**-1000) / 256
    return _to_fp8(probs / units) * units


def fp8_listed_probs(probs: Tensor, named: Tensor, counts: Tensor, head_dim: int) -> Tensor:
    """With `key_indices`, a row's blocks are runs of its list, which holds only kept keys."""
    named = pad(named, (0, 1), value=probs.shape[-1]).expand(*probs.shape[:-1], -1)
    of_each_entry = pad(probs / counts.clamp(min=1), (0, 1))
    kept_first = (of_each_entry.gather(-1, named) == 0).argsort(stable=True)
    listed = named.gather(-1, kept_first)
    rounded = fp8_probs(of_each_entry.gather(-1, listed), head_dim)
    return torch.zeros_like(of_each_entry).scatter_add(-1, listed, rounded)[..., :-1]
