"""What `softfuse.reference` keeps of the scores under spans, indices and dropout."""

import torch
from torch import Tensor

_GAMMA, _ODD, _WORD = 0x9E3779B97F4A7C15, 0x9E3779B1, 2**32


def kept_by_spans(spans: Tensor, keys: int) -> Tensor:
    """From `[B, Sq, n, 2]` to `[B, 1, Sq, Sk]`."""
    key = torch.arange(keys, device=spans.device)
    return ((spans[..., :1] <= key) & (key < spans[..., 1:])).any(dim=-2)[:, None]


def named_keys(indices: Tensor, keys: int) -> Tensor:
    """An unused entry names one key past the last."""
    return indices.long().where((indices >= 0) & (indices < keys), keys)


def times_named(named: Tensor, keys: int) -> Tensor:
    """From `[Lq, K]` to `[Lq, Lk]`."""
    counts = named.new_zeros(len(named), keys + 1)
    return counts.scatter_add(1, named, torch.ones_like(named))[:, :keys]


def _split_mix(state: int) -> int:
    state = (state + _GAMMA) % 2**64
    state = (state ^ state >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    state = (state ^ state >> 27) * 0x94D049BB133111EB % 2**64
    return state ^ state >> 31


def _hash(index: Tensor, first_salt: int | Tensor, second_salt: int | Tensor) -> Tensor:
    term = (4 * (index * _ODD + first_salt) + 1) % _WORD
    square = term * term + second_salt % _WORD
    return (square ^ square >> 32) % _WORD | 1


def dropout_factors(
    rate: float, seed: int, sequences: range, shape: tuple[int, int, int], device: torch.device
) -> Tensor:
    """What each probability is multiplied by: float64 `[sequences, heads, queries, keys]`."""
    head, query, key = (torch.arange(size, device=device) for size in shape)
    threshold = 2 * int(rate * 2**31)
    kept = torch.empty(len(sequences), *shape, dtype=torch.bool, device=device)
    for place, sequence in enumerate(sequences):
        of_keys = _split_mix(_split_mix(seed) + _GAMMA * sequence)
        high, low = divmod(_split_mix(of_keys), _WORD)
        queries = _hash(query, _hash(head, low, high)[:, None], (high + head * _ODD)[:, None])
        kept[place] = (
            queries[..., None] * _hash(key, of_keys % _WORD, of_keys // _WORD) % _WORD >= threshold
        )
    return kept.double() * (_WORD / (_WORD - threshold))
