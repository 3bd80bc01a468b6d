"""PyTorch's attention over nested tensors, through the packed call. Nothing is padded."""

from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from softfuse import _arguments
from softfuse._attention import attend
from softfuse._library import Arguments

# Where each sequence begins and ends among the packed tokens.
Spans = tuple[Tensor, Tensor]


def attend_jagged(q: Any, k: Any, v: Any, is_causal: bool, options: Arguments) -> Tensor:
    """They are `[B, heads, ragged, D]` or `[B, ragged, D]`. Returns the output's values."""
    is_whole = q.lengths() is None and k.lengths() is None
    queries, keys, values = values_of(q), values_of(k), values_of(v)
    if v.offsets() is not k.offsets() or v.lengths() is not k.lengths():
        values = _aligned(values, _spans(v), _spans(k), keys.shape[-2])
    tensors = queries, keys, values
    if is_whole and (not is_causal or q.offsets() is k.offsets()):
        # Tokens before the first sequence become one without keys, and one without queries.
        offsets_q = pad(torch.cat([q.offsets()[:1], q.offsets()]), (1, 0))
        offsets_k = pad(k.offsets(), (2, 0))
        return _attend_packed(*tensors, offsets_q, offsets_k, is_causal, options)
    is_square = q.offsets() is k.offsets() and q.lengths() is k.lengths()
    return _attend_spans(tensors, _spans(q), _spans(k), is_causal, is_square, options)


def attend_strided(q: Tensor, k: Tensor, v: Tensor, is_causal: bool, options: Arguments) -> Tensor:
    """The older layout, whose lengths are known on the host."""
    parts = [tensor.unbind() for tensor in (q, k, v)]
    queries, keys, values = ([part.shape[-2] for part in side] for side in parts)
    if keys != values:
        raise ValueError(f"softfuse: key has lengths {keys}, and value {values}; they must match")
    offsets = torch.tensor([[0, *accumulate(queries)], [0, *accumulate(keys)]], device=q.device)
    out = _attend_spans(
        tuple(torch.cat(side, -2) for side in parts),
        (offsets[0, :-1], offsets[0, 1:]), (offsets[1, :-1], offsets[1, 1:]),
        is_causal, queries == keys, options,
    )  # fmt: skip
    return torch.nested.as_nested_tensor([*out.split(queries, -2)])


def values_of(jagged: Any) -> Tensor:
    """The compiler takes `values()` for a dense tensor's method, whose backward pass fails."""
    values: Tensor = torch.ops.aten._nested_get_values.default(jagged)
    return values


def with_values(like: Any, values: Tensor) -> Tensor:
    """It shares the ragged size of `like`, and the extreme lengths, which cost a wait to find."""
    nested: Tensor = torch.nested.nested_tensor_from_jagged(
        values, like.offsets(), like.lengths(), like._ragged_idx,
        like._maybe_min_seqlen, like._maybe_max_seqlen,
    )  # fmt: skip
    return nested


def _spans(tensor: Any) -> Spans:
    offsets, lengths = tensor.offsets(), tensor.lengths()
    return offsets[:-1], offsets[1:] if lengths is None else offsets[:-1] + lengths


def _aligned(values: Tensor, own: Spans, keys: Spans, key_tokens: int) -> Tensor:
    """The values at their keys' places. A sequence whose two lengths differ gets NaN."""
    (begin, end), (k_begin, k_end) = own, keys
    is_wrong = end - begin != k_end - k_begin
    if _arguments.may_read(is_wrong) and is_wrong.any():
        raise ValueError(
            f"softfuse: key has lengths {(k_end - k_begin).tolist()}, and value "
            f"{(end - begin).tolist()}; they must match"
        )
    tokens = torch.arange(key_tokens, device=values.device)
    sequence = torch.searchsorted(k_begin[1:].long(), tokens, right=True)
    source = (tokens + (begin - k_begin)[sequence]).clamp(0, values.shape[-2] - 1)
    return values.index_select(-2, source).masked_fill(is_wrong[sequence, None], torch.nan)


def _attend_spans(
    tensors: tuple[Tensor, ...],
    queries: Spans,
    keys: Spans,
    is_causal: bool,
    is_square: bool,
    options: Arguments,
) -> Tensor:
    def run(queries: Spans, keys: Spans, causal: bool) -> Tensor:
        # The tokens between spans become sequences without keys, or without queries.
        (q_begin, q_end), (k_begin, k_end) = queries, keys
        offsets_q = torch.stack([q_begin, q_begin, q_end], 1)
        offsets_k = torch.stack([pad(k_end, (1, 0))[:-1], k_begin, k_end], 1)
        q, k, v = tensors
        return _attend_packed(
            q, k, v, pad(offsets_q.flatten(), (1, 0)), pad(offsets_k.flatten(), (1, 0)), causal,
            options,
        )  # fmt: skip

    if not is_causal or is_square:
        return run(queries, keys, is_causal)
    # Aligned at the top left, the mask is a square and then rows that see every key.
    (q_begin, q_end), (k_begin, k_end) = queries, keys
    side = torch.minimum(q_end - q_begin, k_end - k_begin)
    square = run((q_begin, q_begin + side), (k_begin, k_begin + side), True)
    return square + run((q_begin + side, q_end), keys, False)


def _attend_packed(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    offsets_q: Tensor,
    offsets_k: Tensor,
    causal: bool,
    options: Arguments,
) -> Tensor:
    """The tensors and the result are `[heads, T, D]` or `[T, D]`."""
    has_heads = q.dim() == 3
    q, k, v = (t.transpose(0, 1) if has_heads else t[:, None] for t in (q, k, v))
    out: Tensor = attend(
        q, k, v, causal=causal, cu_seqlens_q=offsets_q, cu_seqlens_k=offsets_k, **options
    )
    return out.transpose(0, 1) if has_heads else out[:, 0]
