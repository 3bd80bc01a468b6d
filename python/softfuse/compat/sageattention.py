"""A compatibility wrapper for SageAttention's `sageattn`."""

from typing import Any

from torch import Tensor

from softfuse._attention import attend
from softfuse.compat import _conventions


def sageattn(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    tensor_layout: str = "HND",
    is_causal: bool = False,
    sm_scale: float | None = None,
    return_lse: bool = False,
    **kwargs: Any,
) -> Any:
    """The other keywords tune the peer's kernels, and have no effect."""
    _conventions.refuse_if(
        attn_mask=kwargs.get("attn_mask") is not None, dropout_p=kwargs.get("dropout_p")
    )
    if tensor_layout not in ("HND", "NHD"):
        raise ValueError(f"softfuse: tensor_layout is {tensor_layout!r}; it must be HND or NHD")
    tokens = 2 if tensor_layout == "HND" else 1
    if is_causal and q.shape[tokens] != k.shape[tokens]:
        _conventions.refuse("is_causal with q and k of different lengths")
    return attend(
        q, k, v, precision="fp8", causal=is_causal, scale=_conventions.number(sm_scale),
        return_lse=return_lse, heads_first=tensor_layout == "HND",
    )  # fmt: skip
