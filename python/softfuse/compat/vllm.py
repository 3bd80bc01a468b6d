"""A compatibility wrapper for vLLM's Triton `unified_attention`."""

from typing import Any

from torch import Tensor

from softfuse.compat import _conventions
from softfuse.compat._vllm_masks import Queries

# Of vLLM's KVQuantMode: none, and FP8 with a scale for the whole cache or for each token and head.
_FP8_PER_TOKEN_HEAD = 3
_QUANT_MODES = (0, 1, _FP8_PER_TOKEN_HEAD)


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
    causal: bool | Tensor,
    window_size: _conventions.Window,
    block_table: Tensor,
    softcap: float,
    q_descale: Tensor | None,
    k_descale: Tensor | None,
    v_descale: Tensor | None,
    seq_threshold_3D: int | None = None,
    num_par_softmax_segments: int | None = None,
    softmax_segm_output: Tensor | None = None,
    softmax_segm_max: Tensor | None = None,
    softmax_segm_expsum: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    output_scale: Tensor | None = None,
    qq_bias: Tensor | None = None,
    sinks: Tensor | None = None,
    mm_prefix_range: Tensor | None = None,
    rswa_prefix_lens: Tensor | None = None,
    rswa_window: int | None = None,
    use_alibi_sqrt: bool = False,
    kv_quant_mode: Any = 0,
    k_scale_cache: Tensor | None = None,
    v_scale_cache: Tensor | None = None,
    chunk_lookback: int = -1,
    use_td: bool = False,
    mm_prefix_clamp_sliding_window: bool = False,
) -> None:
    """Writes `out`. The arguments that only steer or serve vLLM's own kernels have no effect."""
    _conventions.refuse_if(
        rswa_prefix_lens=rswa_prefix_lens is not None,
        rswa_window=rswa_window is not None,
        use_alibi_sqrt=use_alibi_sqrt,
        kv_quant_mode=kv_quant_mode not in _QUANT_MODES,
    )
    has_token_scales = kv_quant_mode == _FP8_PER_TOKEN_HEAD
    if any((scales is not None) != has_token_scales for scales in (k_scale_cache, v_scale_cache)):
        raise ValueError(
            "softfuse: k_scale_cache and v_scale_cache must be given exactly if kv_quant_mode is "
            "FP8_PER_TOKEN_HEAD"
        )
    if has_token_scales:
        # There a head's scale follows its values, and the caches' rows may still include it.
        k, v = k[..., : q.shape[-1]], v[..., : out.shape[-1]]
    causal = causal if isinstance(causal, Tensor) else bool(causal)
    reach, _ = _conventions.sides(window_size)
    is_chunked = chunk_lookback >= 0 and reach >= 0
    spans = None
    if len(seqused_k) and (is_chunked or mm_prefix_range is not None or isinstance(causal, Tensor)):
        queries = Queries(len(q), cu_seqlens_q, seqused_k)
        if is_chunked:
            if reach < chunk_lookback:
                raise ValueError(
                    f"softfuse: chunk_lookback is {chunk_lookback}; it must be under the "
                    f"window's {reach + 1} keys"
                )
            spans = queries.chunks(causal, (reach + 1) // (chunk_lookback + 1), chunk_lookback)
        else:
            spans = queries.window(causal, reach)
        if mm_prefix_range is None:
            spans = spans[:, None]
        else:
            images = queries.images(mm_prefix_range)
            spans = queries.with_images(
                spans, images, reach if mm_prefix_clamp_sliding_window else -1
            )
        # The spans hold the rest of the mask.
        causal, window_size = causal is True and mm_prefix_range is None, (-1, -1)
    _conventions.unified_attention(
        q, k, v, out, cu_seqlens_q, seqused_k, softmax_scale, causal is True, window_size,
        block_table, softcap, q_descale, k_descale, v_descale, alibi_slopes, output_scale, qq_bias,
        sinks, spans, (k_scale_cache, v_scale_cache) if has_token_scales else None,
    )  # fmt: skip
