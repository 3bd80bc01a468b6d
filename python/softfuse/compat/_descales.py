"""FlashAttention-3's scales of FP8 inputs, which it has for each sequence and KV head."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from softfuse import _arguments, _no_gradient
from softfuse.compat._conventions import refuse, refuse_shape

Given = tuple[Tensor | None, Tensor | None, Tensor | None]


class Descales:
    """Ours are the same for all sequences. Others move to the queries and to the result."""

    def __init__(self, q: Tensor, k: Tensor, given: Given, offsets: Tensor | None = None) -> None:
        if q.itemsize > 1:
            refuse(
                f"a descale with a q of type {q.dtype} and FP8 keys", "use softfuse's own scales"
            )
        if q.dim() != (4 if offsets is None else 3):
            refuse_shape("q", q, "[B, S, H, D]" if offsets is None else "[T, H, D]")
        if k.dim() < 3 or not k.shape[-2] or q.shape[-2] % k.shape[-2]:
            refuse_shape("k", k, f"[..., Hkv, D], where Hkv divides q's {q.shape[-2]} heads")
        shape = len(q) if offsets is None else len(offsets) - 1, k.shape[-2]
        for name, descale in zip(("q_descale", "k_descale", "v_descale"), given, strict=True):
            if descale is None:
                continue
            if not isinstance(descale, Tensor) or descale.device != q.device:
                raise ValueError(f"softfuse: {name} must be a tensor on q's device, {q.device}")
            if descale.shape != shape:
                refuse_shape(name, descale, f"[B, Hkv] = {[*shape]}")
        self._q, self._group = q, q.shape[-2] // shape[1]
        # Without a sequence, there is nothing to scale.
        self._given = given if shape[0] else (None, None, None)

    def as_our_scales(self) -> dict[str, Tensor | None] | None:
        """None if they may differ between sequences."""
        if any(own is not None and len(own) > 1 and own.stride(0) for own in self._given):
            return None
        of_q, of_k, of_v = (None if own is None else own[0].float() for own in self._given)
        of_q = None if of_q is None else of_q.repeat_interleave(self._group)
        return {"q_scale": of_q, "k_scale": of_k, "v_scale": of_v}

    def queries(self, sequences: Tensor | None = None) -> Tensor:
        """In bfloat16, with the keys' scales too. Packed rows need the sequence of each."""
        q = self._q.float()
        for descale in self._given[:2]:
            q = self._times(q, descale, sequences)
        return q.bfloat16()

    def result(self, out: Tensor, sequences: Tensor | None = None) -> Tensor:
        return self._times(out, self._given[2], sequences).to(out.dtype)

    def _times(self, tensor: Tensor, descale: Tensor | None, sequences: Tensor | None) -> Tensor:
        if descale is None:
            return tensor
        factors = descale.float().repeat_interleave(self._group, dim=1)[..., None]
        return tensor * (factors[:, None] if sequences is None else factors[sequences])


def widened(name: str, stored: Tensor) -> Tensor:
    """bfloat16 holds every FP8 value."""
    if stored.dtype != torch.float8_e4m3fn:
        raise ValueError(f"softfuse: {name} is {stored.dtype}; it must be float8_e4m3fn, as q is")
    return stored.bfloat16()


def attend_descaled(
    attend: Callable[..., Any],
    q: Tensor,
    k: Tensor,
    v: Tensor,
    given: Given,
    offsets: Tensor | None = None,
    is_paged: bool = False,
) -> Any:
    """As there, descales have no effect on 16-bit inputs."""
    if 1 not in (q.itemsize, k.itemsize):
        return attend(q, k, v)
    descales = Descales(q, k, given, offsets)
    if _no_gradient.is_wanted(q, k, v):
        _arguments.refuse_8_bit_gradients(q, None)
    if scales := descales.as_our_scales():
        return attend(q, k, v, **scales)
    if not is_paged:
        k, v = widened("k", k), widened("v", v)
    sequences = None
    if offsets is not None:
        tokens = torch.arange(len(q), dtype=offsets.dtype, device=q.device)
        sequences = torch.bucketize(tokens, offsets[1:-1].contiguous(), right=True)
    result = attend(descales.queries(sequences), k, v)
    if isinstance(result, Tensor):
        return descales.result(result, sequences)
    return descales.result(result[0], sequences), result[1]
