"""Each operator in plain PyTorch, with the same arguments: slow, and easy to check by eye.

Results are float64. `compute_dtype` shows what plain PyTorch would give in a narrower type.
Arguments that only choose how a kernel runs are accepted and have no effect.
"""

import math
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from softfuse._attention import draw_seed
from softfuse._mask import Mask
from softfuse._reference_masks import dropout_factors, kept_by_spans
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

    def __call__(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        sequences: range,
        bias: Tensor | None,
        spans: Tensor | None,
        mask: Mask | None = None,
    ) -> tuple[Tensor, Tensor]:
        (_, queries, heads, dim), keys = q.shape, k.shape[1]
        positions = torch.arange(queries, device=q.device) + keys - queries
        behind = positions[:, None] - torch.arange(keys, device=q.device)
        kept = self._band(behind)
        if spans is not None:
            kept = kept & kept_by_spans(spans, keys)
        if mask is not None:
            kept = kept & mask.to_tensor()
        if bias is not None and bias.dtype == torch.bool:
            kept, bias = kept & bias, None
        is_alive = kept.any(dim=-2)[..., None]

        def by_query_head(tensor: Tensor) -> Tensor:
            repeated = tensor.to(self.dtype).repeat_interleave(heads // k.shape[2], dim=2)
            return torch.where(is_alive, repeated.transpose(1, 2), 0)

        scores = q.to(self.dtype).transpose(1, 2) @ by_query_head(k).mT
        scores = scores * (dim**-0.5 if self.scale is None else self.scale)
        if self.softcap is not None:
            scores = self.softcap * torch.tanh(scores / self.softcap)
        if (slopes := self.alibi_slopes) is not None:
            slopes = slopes[sequences.start : sequences.stop] if slopes.dim() == 2 else slopes
            scores = scores - (slopes.double()[..., None, None] * behind.abs()).to(self.dtype)
        if bias is not None:
            scores = scores + bias.to(self.dtype)

        sinks = q.new_full((heads,), -math.inf) if self.sinks is None else self.sinks
        sink_column = sinks.to(self.dtype)[:, None, None].expand(*scores.shape[:-1], 1)
        scores = torch.cat([torch.where(kept, scores, -math.inf), sink_column], dim=-1)
        is_empty = scores.isneginf().all(dim=-1, keepdim=True)
        scores = torch.where(is_empty, 0, scores)
        probs = torch.where(is_empty, 0, scores.softmax(dim=-1))[..., :-1]
        lse = torch.where(is_empty[..., 0], -math.inf, scores.logsumexp(dim=-1))
        if self.dropout_p:
            shape = heads, queries, keys
            factors = dropout_factors(self.dropout_p, self.seed, sequences, shape, q.device)
            probs = probs * factors.to(self.dtype)
        return (probs @ by_query_head(v)).transpose(1, 2), lse

    def _band(self, behind: Tensor) -> Tensor:
        left, right = self.window or (-1, -1)
        kept = (behind >= 0) | (not self.causal)
        return kept & ((behind <= left) | (left < 0)) & ((-behind <= right) | (right < 0))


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
    precision: str | None = None,
    deterministic: bool | None = None,
    return_lse: bool = False,
    out: Tensor | None = None,
    backend: str | None = None,
    compute_dtype: torch.dtype = torch.float64,
) -> Any:
    """See `softfuse.attention`."""
    seed = int(draw_seed(q) if dropout_seed is None else dropout_seed) if dropout_p else 0
    formula = _Formula(
        causal, scale, window, softcap, alibi_slopes, sinks, compute_dtype, dropout_p, seed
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


def _real(stored: Tensor, scale: float | Tensor | None) -> Tensor:
    factor = torch.as_tensor(1 if scale is None else scale, dtype=torch.float32)
    return stored.double() * factor.to(stored.device).reshape(-1, 1)


def _stored(real: Tensor, scale: float | Tensor | None, dtype: torch.dtype) -> Tensor:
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
    k_scale: float | Tensor | None = None,
    v_scale: float | Tensor | None = None,
    out_scale: float | Tensor | None = None,
    num_splits: int | None = None,
    batch_invariant: bool = False,
    return_lse: bool = False,
    out: Tensor | None = None,
    backend: str | None = None,
    compute_dtype: torch.dtype = torch.float64,
) -> Any:
    """See `softfuse.paged_attention`."""
    formula = _Formula(causal, scale, window, softcap, alibi_slopes, sinks, compute_dtype)
    pages, page_size = k_cache.shape[:2]
    parts = []
    bounds = zip(pairwise(cu_seqlens_q.tolist()), seqlens_k.tolist(), strict=True)
    for i, ((begin, end), length) in enumerate(bounds):
        keys = torch.arange(length, device=q.device)
        # The entries of dead pages may hold anything.
        places = block_table[i, keys // page_size].clamp(0, pages - 1), keys % page_size
        k, v = _real(k_cache[places], k_scale), _real(v_cache[places], v_scale)
        bias, queries = None, end - begin
        if qq_bias is not None:
            corner = qq_bias[:queries, :queries]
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
    k_scale: float | Tensor | None = None,
    v_scale: float | Tensor | None = None,
) -> None:
    """See `softfuse.write_kv_cache`. FP8 values are divided by their scale in float32."""
    kept = slots >= 0
    places = slots[kept] // k_cache.shape[1], slots[kept] % k_cache.shape[1]
    k_cache[places] = _stored(k[kept], k_scale, k_cache.dtype)
    v_cache[places] = _stored(v[kept], v_scale, v_cache.dtype)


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
