"""A compatibility wrapper for aiter's Triton `unified_attention`."""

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
    window_size: _conventions.Window,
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
        q_scales=q_scales is not None,
        shuffled_kv_cache=shuffled_kv_cache,
        skip_reduce=skip_reduce,
    )
    # Unlike vLLM, aiter applies the descales to a 16-bit cache too. Our kernels take none there.
    out_factor = None
    if (k_descale is not None or v_descale is not None) and k.itemsize == 2 == q.itemsize:
        if k_descale is not None:
            q = (q * _conventions.first_element(k_descale)).to(q.dtype)
        if v_descale is not None and out.itemsize == 2:
            out_factor = _conventions.first_element(v_descale)
        elif v_descale is not None:
            stated = 1 if output_scale is None else _conventions.first_element(output_scale)
            output_scale = stated / _conventions.first_element(v_descale)
    _conventions.unified_attention(
        q, k, v, out, cu_seqlens_q, seqused_k, softmax_scale, causal, window_size, block_table,
        softcap, q_descale, k_descale, v_descale, alibi_slopes, output_scale, qq_bias, sinks,
    )  # fmt: skip
    return out if out_factor is None else out.mul_(out_factor)
