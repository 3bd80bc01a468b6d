"""Stands in for aiter's Triton `unified_attention`."""

from collections.abc import Sequence

from torch import Tensor

from softfuse.compat import _conventions


def unified_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    cu_seqlens_q: Tensor,
    max_seqlen_q: int,
    seqused_k: Tensor,
    max_seqlen_k: int,
    softmax_scale: float,
    causal: bool,
    window_size: Sequence[int],
    block_table: Tensor,
    softcap: float,
    q_descale: Tensor | None,
    k_descale: Tensor | None,
    v_descale: Tensor | None,
    q_scales: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    output_scale: Tensor | None = None,
    qq_bias: Tensor | None = None,
    sinks: Tensor | None = None,
    shuffled_kv_cache: bool = False,
    skip_reduce: bool = False,
) -> Tensor:
    """Writes `out`, and returns it."""
    _conventions.refuse_if(
        q_descale=q_descale is not None,
        q_scales=q_scales is not None,
        shuffled_kv_cache=shuffled_kv_cache,
        skip_reduce=skip_reduce,
    )
    _conventions.unified_attention(
        q, k, v, out, cu_seqlens_q, seqused_k, softmax_scale, causal, window_size, block_table,
        softcap, k_descale, v_descale, alibi_slopes, output_scale, qq_bias, sinks,
    )  # fmt: skip
    return out
