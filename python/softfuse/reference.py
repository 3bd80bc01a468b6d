"""Each operator in plain PyTorch, with the same arguments: slow, and easy to check by eye.

Results are float64. `compute_dtype` shows what plain PyTorch would give in a narrower type.
`rounds_to_8_bits` shows what the 8-bit kernel behind `precision="fp8"` gives.
Arguments that only choose how a kernel runs are accepted and have no effect.
"""

import math
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, TypeGuard

import torch
from torch import Tensor

from softfuse._arguments import Scale
from softfuse._attention import draw_seed
from softfuse._mask import Mask
from softfuse._reference_8bit import fp8_listed_probs, fp8_probs, fp8_values, int8_dots
from softfuse._reference_masks import dropout_factors, kept_by_spans, named_keys, times_named
from softfuse._reference_vocab import linear_cross_entropy, linear_kl_divergence, linear_log_probs

__all__ = [
    "attention",
    "linear_cross_entropy",
    "linear_kl_divergence",
    "linear_log_probs",
    "merge_attention",
    "paged_attention",
    "write_kv_cache",
]


@dataclass(frozen=True)
class _Formula:
    """The score formula, for a batch of sequences with the same lengths."""

    causal: bool
    scale: float | None
    window: tuple[int, int] | None
    softcap: float | None
    alibi_slopes: Tensor | None
    sinks: Tensor | None
    dtype: torch.dtype
    dropout_p: float = 0.0
    seed: int = 0
    rounds_probs: bool = False
    rounds_inputs: bool = False

    def __call__(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        sequences: range,
        bias: Tensor | None,
        spans: Tensor | None,
        mask: Mask | None = None,
        named: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        (_, queries, heads, dim), keys = q.shape, k.shape[1]
        positions = torch.arange(queries, device=q.device) + keys - queries
        behind = positions[:, None] - torch.arange(keys, device=q.device)
        kept = self._band(behind)
        if spans is not None:
            kept = kept & kept_by_spans(spans, keys)
        if mask is not None:
            kept = kept & mask.to_tensor()
        if named is not None:
            counts = times_named(named, keys)
            kept = kept & (counts > 0)
        if bias is not None and bias.dtype == torch.bool:
            kept, bias = kept & bias, None
        is_alive = kept.any(dim=-2)[..., None]
        group = heads // k.shape[2]

        def by_query_head(tensor: Tensor) -> Tensor:
            repeated = tensor.to(self.dtype).repeat_interleave(group, dim=2)
            return torch.where(is_alive, repeated.transpose(1, 2), 0)

        q = q.to(self.dtype).transpose(1, 2)
        k, v = by_query_head(k), by_query_head(v)
        if self.rounds_inputs and queries > 0 and keys > 0:
            is_live = is_alive.expand(*k.shape[:3], 1)
            first_key = int(self._band(behind).any(dim=0).int().argmax())
            scores, v = int8_dots(q, k, is_live, first_key, group), fp8_values(v)
        else:
            scores = q @ k.mT
        scores = scores * (dim**-0.5 if self.scale is None else self.scale)
        if self.softcap is not None:
            scores = self.softcap * torch.tanh(scores / self.softcap)
        if (slopes := self.alibi_slopes) is not None:
            slopes = slopes[sequences.start : sequences.stop] if slopes.dim() == 2 else slopes
            scores = scores - (slopes.double()[..., None, None] * behind.abs()).to(self.dtype)
        if bias is not None:
            scores = scores + bias.to(self.dtype)
        if named is not None:
            scores = scores + counts.double().log().to(self.dtype)

        sinks = q.new_full((heads,), -math.inf) if self.sinks is None else self.sinks
        sink_column = sinks.to(self.dtype)[:, None, None].expand(*scores.shape[:-1], 1)
        scores = torch.cat([torch.where(kept, scores, -math.inf), sink_column], dim=-1)
        is_empty = scores.isneginf().all(dim=-1, keepdim=True)
        scores = torch.where(is_empty, 0, scores)
        probs = torch.where(is_empty, 0, scores.softmax(dim=-1))[..., :-1]
        lse = torch.where(is_empty[..., 0], -math.inf, scores.logsumexp(dim=-1))
        if self.rounds_probs and keys > 0:
            probs = (
                fp8_probs(probs, dim)
                if named is None
                else fp8_listed_probs(probs, named, counts, dim)
            )
        if self.dropout_p:
            shape = heads, queries, keys
            factors = dropout_factors(self.dropout_p, self.seed, sequences, shape, q.device)
            probs = probs * factors.to(self.dtype)
        return (probs @ v).transpose(1, 2), lse

    def _band(self, behind: Tensor) -> Tensor:
        left, right = self.window or (-1, -1)
        kept = (behind >= 0) | (not self.causal)
        return kept & ((behind <= left) | (left < 0)) & ((-behind <= right) | (right < 0))


def _dequantised(stored: Tensor, scale: Scale) -> Tensor:
    if stored.itemsize > 1:
        return stored
    factor = torch.as_tensor(1 if scale is None else scale, dtype=torch.float32)
    return stored.double() * factor.to(stored.device).reshape(-1, 1)


def _rows(spans: Tensor | None, begin: int, end: int) -> Tensor | None:
    return None if spans is None else spans[None, begin:end]


def _packed(
    parts: list[tuple[Tensor, Tensor]], q: Tensor, no_rows: Tensor
) -> tuple[Tensor, Tensor]:
    """Lays the sequences' results end to end, and pads them to the length of q."""
    out = torch.cat([no_rows, *(out[0] for out, _ in parts)])
    lse = torch.cat([no_rows.new_empty(q.shape[1], 0), *(lse[0] for _, lse in parts)], dim=1)
    padding = len(q) - len(out)
    pad = torch.nn.functional.pad
    return pad(out, (0, 0, 0, 0, 0, padding)), pad(lse, (0, padding), value=-math.inf)


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = False,
    scale: float | None = None,
    window: tuple[int, int] | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    bias: Tensor | None = None,
    key_spans: Tensor | None = None,
    mask: Mask | None = None,
    dropout_p: float = 0.0,
    dropout_seed: int | Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    q_scale: Scale = None,
    k_scale: Scale = None,
    v_scale: Scale = None,
    precision: str | None = None,
    deterministic: bool | None = None,
    max_sms: int | None = None,
    return_lse: bool = False,
    out: Tensor | None = None,
    backend: str | None = None,
    compute_dtype: torch.dtype = torch.float64,
    rounds_to_8_bits: bool = False,
) -> Any:
    """See `softfuse.attention`."""
    roundings = rounds_to_8_bits, rounds_to_8_bits and q.itemsize > 1
    q, k, v = _dequantised(q, q_scale), _dequantised(k, k_scale), _dequantised(v, v_scale)
    seed = int(draw_seed(q) if dropout_seed is None else dropout_seed) if dropout_p else 0
    formula = _Formula(
        causal,
        scale,
        window,
        softcap,
        alibi_slopes,
        sinks,
        compute_dtype,
        dropout_p,
        seed,
        *roundings,
    )
    if cu_seqlens_q is None and cu_seqlens_k is None:
        result, lse = formula(q, k, v, range(len(q)), bias, key_spans, mask)
    elif cu_seqlens_q is None or cu_seqlens_k is None or bias is not None or mask is not None:
        raise ValueError(
            "softfuse: the packed form needs both cu_seqlens, and takes no bias or mask"
        )
    else:
        bounds = zip(pairwise(cu_seqlens_q.tolist()), pairwise(cu_seqlens_k.tolist()), strict=True)
        parts = [
            formula(
                q[None, a:b],
                k[None, c:d],
                v[None, c:d],
                range(i, i + 1),
                None,
                _rows(key_spans, a, b),
            )
            for i, ((a, b), (c, d)) in enumerate(bounds)
        ]
        result, lse = _packed(parts, q, q.new_empty(0, q.shape[1], v.shape[2], dtype=compute_dtype))
    result = result if out is None else out.copy_(result)
    return (result, lse) if return_lse else result


def _is_for_tokens(scale: Scale) -> TypeGuard[Tensor]:
    return isinstance(scale, Tensor) and scale.dim() >= 3


def _by_group(scale: Tensor) -> Tensor:
    return scale if scale.dim() == 4 else scale[..., None]


def _real(cache: Tensor, places: tuple[Tensor, Tensor], scale: Scale) -> Tensor:
    if not _is_for_tokens(scale):
        return _dequantised(cache[places], scale)
    groups = _by_group(scale)[places]
    return cache[places].double() * groups.repeat_interleave(
        cache.shape[-1] // groups.shape[-1], dim=-1
    )


def _quantised(real: Tensor, groups: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The stored values, and the scale of each group of columns."""
    parts = real.float().unflatten(-1, (groups, -1))
    single, largest = torch.finfo(torch.float32), parts.new_tensor(torch.finfo(dtype).max)
    sizes = parts.abs().nan_to_num(nan=0, posinf=single.max).amax(dim=-1)
    scales = (sizes / largest).clamp(min=single.tiny)
    return (parts / scales[..., None]).clamp(-largest, largest).flatten(-2).to(dtype), scales


def _stored(real: Tensor, scale: Scale, dtype: torch.dtype) -> Tensor:
    if dtype.itemsize > 1:
        return real.to(dtype)
    factor = torch.as_tensor(1 if scale is None else scale, dtype=torch.float32).to(real.device)
    factor = factor.flatten().repeat_interleave(real.shape[1] // factor.numel())[:, None]
    largest = torch.finfo(dtype).max
    return (real / factor).clamp(-largest, largest).to(dtype)


def paged_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    block_table: Tensor,
    cu_seqlens_q: Tensor,
    seqlens_k: Tensor,
    *,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    causal: bool = True,
    scale: float | None = None,
    window: tuple[int, int] | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    qq_bias: Tensor | None = None,
    key_spans: Tensor | None = None,
    key_indices: Tensor | None = None,
    k_rope_cache: Tensor | None = None,
    q_scale: Scale = None,
    k_scale: Scale = None,
    v_scale: Scale = None,
    out_scale: Scale = None,
    precision: str | None = None,
    num_splits: int | None = None,
    batch_invariant: bool = False,
    max_sms: int | None = None,
    return_lse: bool = False,
    out: Tensor | None = None,
    backend: str | None = None,
    compute_dtype: torch.dtype = torch.float64,
    rounds_to_8_bits: bool = False,
) -> Any:
    """See `softfuse.paged_attention`."""
    options = causal, scale, window, softcap, alibi_slopes, sinks
    formula = _Formula(*options, compute_dtype, rounds_probs=rounds_to_8_bits)
    q = _dequantised(q, q_scale)
    pages, page_size = k_cache.shape[:2]
    parts = []
    bounds = zip(pairwise(cu_seqlens_q.tolist()), seqlens_k.tolist(), strict=True)
    for i, ((begin, end), length) in enumerate(bounds):
        keys = torch.arange(length, device=q.device)
        # The entries of dead pages may hold anything.
        places = block_table[i, keys // page_size].clamp(0, pages - 1), keys % page_size
        k, v = _real(k_cache, places, k_scale), _real(v_cache, places, v_scale)
        if k_rope_cache is not None:
            k = torch.cat([k, k_rope_cache[places].double()], dim=-1)
        bias, queries = None, end - begin
        if qq_bias is not None:
            corner = (qq_bias if qq_bias.dim() == 2 else qq_bias[i])[:queries, :queries]
            bias = qq_bias.new_zeros(queries, length + queries)
            bias[: corner.shape[0], length : length + corner.shape[1]] = corner
            bias = bias[:, queries:]
        parts.append(
            formula(
                q[None, begin:end],
                k[None],
                v[None],
                range(i, i + 1),
                bias,
                _rows(key_spans, begin, end),
                named=None if key_indices is None else named_keys(key_indices[begin:end], length),
            )
        )

    no_rows = q.new_empty(0, q.shape[1], v_cache.shape[3], dtype=compute_dtype)
    result, lse = _packed(parts, q, no_rows)
    result = result if out is None else out.copy_(_stored(result, out_scale, out.dtype))
    return (result, lse) if return_lse else result


def write_kv_cache(
    k: Tensor,
    v: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    slots: Tensor,
    *,
    k_scale: Scale = None,
    v_scale: Scale = None,
) -> None:
    """See `softfuse.write_kv_cache`. FP8 values are divided by their scale in float32."""
    kept = slots >= 0
    places = slots[kept] // k_cache.shape[1], slots[kept] % k_cache.shape[1]
    for real, cache, scale in ((k, k_cache, k_scale), (v, v_cache, v_scale)):
        if _is_for_tokens(scale):
            groups = _by_group(scale)
            cache[places], groups[places] = _quantised(real[kept], groups.shape[-1], cache.dtype)
        else:
            cache[places] = _stored(real[kept], scale, cache.dtype)


def merge_attention(
    out_a: Tensor, lse_a: Tensor, out_b: Tensor, lse_b: Tensor
) -> tuple[Tensor, Tensor]:
    """See `softfuse.merge_attention`."""
    lses = torch.stack([lse_a, lse_b]).double()
    is_empty = lses.isneginf().all(dim=0)
    lses = torch.where(is_empty, 0, lses)
    shares = torch.where(is_empty, 0, lses.softmax(dim=0)).mT[..., None]
    outs = torch.where(shares == 0, 0, torch.stack([out_a, out_b]).double())
    return (shares * outs).sum(dim=0), torch.where(is_empty, -math.inf, lses.logsumexp(dim=0))
