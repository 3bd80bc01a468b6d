"""The rotary embedding of FlashAttention's cached call, in plain PyTorch."""

import torch
from torch import Tensor

from softfuse import _arguments
from softfuse.compat._conventions import refuse_shape


def check_tables(cos: Tensor, sin: Tensor, q: Tensor, k: Tensor, capacity: int) -> None:
    head_dim = min(q.shape[3], k.shape[3])
    for name, table in (("rotary_cos", cos), ("rotary_sin", sin)):
        if table.dim() != 2 or table.shape[0] < capacity or 2 * table.shape[1] > head_dim:
            refuse_shape(
                name, table,
                f"[positions, rotary_dim / 2], with at least the {capacity} positions that the "
                f"cache holds and a rotary_dim of at most {head_dim}",
            )  # fmt: skip
        if not table.is_floating_point() or table.device != q.device:
            raise ValueError(
                f"softfuse: {name} is {table.dtype} on {table.device}; it must be of a float type "
                f"and on q's device, {q.device}"
            )
    if sin.shape != cos.shape:
        refuse_shape("rotary_sin", sin, f"rotary_cos's, {[*cos.shape]}")


def rotate_step(
    q: Tensor,
    k: Tensor,
    cos: Tensor,
    sin: Tensor,
    first_positions: Tensor,
    queries_advance: bool,
    interleaved: bool,
) -> tuple[Tensor, Tensor]:
    """Unless `queries_advance`, a sequence's queries all take its first position."""
    queries, keys = q.shape[1] if queries_advance else 1, k.shape[1]
    rows = cos.shape[0]
    positions = first_positions[:, None] + torch.arange(max(queries, keys), device=q.device)
    # A key outside the tables is outside the cache too, which the step itself reports.
    inside = positions.clamp(0, rows - 1)
    cos, sin = cos[inside].float(), sin[inside].float()
    if queries > keys:
        is_past = positions >= rows
        if _arguments.may_read(is_past) and is_past.any():
            raise ValueError(
                f"softfuse: a query has position {int(positions.max())}; rotary_cos has {rows} rows"
            )
        cos = cos.masked_fill(is_past[..., None], torch.nan)
    return (
        _rotate(q, cos[:, :queries, None], sin[:, :queries, None], interleaved),
        _rotate(k, cos[:, :keys, None], sin[:, :keys, None], interleaved),
    )


def _rotate(tensor: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    """In float32, so that the result is rounded once."""
    pairs = cos.shape[-1]
    first = slice(0, 2 * pairs, 2) if interleaved else slice(0, pairs)
    second = slice(1, 2 * pairs, 2) if interleaved else slice(pairs, 2 * pairs)
    x, y = tensor[..., first], tensor[..., second]
    rotated = tensor.clone()
    rotated[..., first] = (x * cos).addcmul_(y, sin, value=-1)
    rotated[..., second] = (x * sin).addcmul_(y, cos)
    return rotated
