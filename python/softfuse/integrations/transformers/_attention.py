"""softfuse.attention, as transformers' attention layers call it."""

from typing import Any

import torch
from torch import Tensor

from softfuse._attention import attention
from softfuse.integrations.transformers._batching import KEYWORD
from softfuse.integrations.transformers._inputs import inputs_of_running_layers
from softfuse.integrations.transformers._layer_mask import LayerMask
from softfuse.integrations.transformers._masks import (
    MASK_ATTRIBUTE,
    heeds_causal_mark,
    mask_of_layer,
    separate_documents,
)

# transformers gives a meaning to names that hold "flash", "sdpa", "flex_attention" or a slash.
NAME = "softfuse"
PRECISION_ATTRIBUTE = "_softfuse_precision"

# Layers pass on every keyword of the model's call, so unknown ones cannot be refused. These are
# the ones by which a model changes what attention does.
_REFUSED = ("block_indices", "sinks", "head_mask", "cache", "block_table")


def _add(mask: Tensor | None, bias: Tensor | None) -> Tensor | None:
    if mask is None or bias is None:
        return bias if mask is None else mask
    return bias.where(mask, -torch.inf) if mask.dtype == torch.bool else mask + bias


def _only_selected(bias: Tensor | None, indices: Tensor, keys: int) -> Tensor | None:
    """Drops the keys that `[B, Sq, K]` does not name. Only some versions' masks already do."""
    is_used = (indices >= 0) & (indices < keys)
    kept = indices.new_zeros(*indices.shape[:-1], keys + 1, dtype=torch.bool)
    kept = kept.scatter(-1, indices.long().where(is_used, keys), True)[..., :keys]
    kept = kept[:, None] if kept.dim() == 3 else kept
    return bias & kept if bias is not None and bias.dtype == torch.bool else _add(kept, bias)


@torch.compiler.disable
def _find_documents(mask: LayerMask, positions: Tensor | None, offsets: Tensor | None) -> None:
    """The first layer does this for all, where the mask was made without the model's inputs."""
    request = mask.request
    assert request is not None
    switches = "is_decoder", "is_encoder_decoder", "add_cross_attention"
    inputs = inputs_of_running_layers()
    inputs.has_decoder = any(getattr(request.config, switch, False) for switch in switches)
    inputs.offsets = offsets
    if positions is not None:
        inputs.positions = positions
    if not inputs.describe(request.rows, request.queries):
        inputs.positions = None
    separate_documents(mask, inputs)
    inputs.update_cache()


def attend(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: LayerMask | Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    position_bias: Tensor | None = None,
    indices: Tensor | None = None,
    position_ids: Tensor | None = None,
    cu_seq_lens_q: Tensor | None = None,
    cu_seq_lens_k: Tensor | None = None,
    output_attentions: bool | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """Tensors come as `[B, heads, S, D]`. As in the eager model, a mask has the last word."""
    for name in _REFUSED:
        if others.get(name) is not None:
            raise NotImplementedError(f"softfuse: attention's argument {name!r} is not supported")
    if output_attentions:
        raise NotImplementedError("softfuse: output_attentions needs the eager attention")
    if indices is not None and cu_seq_lens_q is not None:
        raise NotImplementedError(
            "softfuse: sparse attention by indices takes no packed documents and no continuous "
            "batching; give each document a row of its own"
        )

    options: dict[str, Any] = {
        "scale": scaling,
        "softcap": softcap,
        "sinks": s_aux,
        "precision": getattr(module, PRECISION_ATTRIBUTE, None),
    }
    if (layer := others.get(KEYWORD)) is not None:
        if position_bias is not None or attention_mask is not None:
            raise NotImplementedError("softfuse: continuous batching takes no bias and no mask")
        return layer.attend(query, key, value, **options), None
    if isinstance(cu_seq_lens_k, dict):
        raise NotImplementedError(
            "softfuse: continuous batching needs each layer to cache its own keys"
        )

    q, k, v = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    if attention_mask is None:
        if is_causal is None:
            is_causal = getattr(module, "is_causal", False) and heeds_causal_mark(type(module))
        mask = mask_of_layer(q, k, bool(is_causal), sliding_window)
    elif isinstance(attention_mask, LayerMask):
        mask = attention_mask
    else:
        mask = getattr(attention_mask, MASK_ATTRIBUTE, None) or LayerMask(bias=attention_mask)
    is_plain = mask.is_window and position_bias is None
    if mask.awaits_documents and mask.request is not None:
        may_have_positions = position_ids is not None or mask.is_of_unpatched_model
        has_offsets = cu_seq_lens_q is not None and not is_plain
        if has_offsets or (may_have_positions and mask.request.has_documents):
            _find_documents(mask, position_ids, cu_seq_lens_q)
    if mask.lengths not in (None, (q.shape[1], k.shape[1])):
        raise NotImplementedError(
            "softfuse: this model attends to other tokens than its mask describes; load it again, "
            "and patch it with attention=False"
        )
    if mask.keys is not None:
        k, v = k[:, : mask.keys], v[:, : mask.keys]
        position_bias = None if position_bias is None else position_bias[..., : mask.keys]
    options["dropout_p"] = dropout if module.training else 0.0

    if cu_seq_lens_q is not None:
        is_cached = q.shape[1] != k.shape[1]
        if is_plain and (cu_seq_lens_k is not None or not is_cached):
            offsets_k = cu_seq_lens_q if cu_seq_lens_k is None else cu_seq_lens_k
            return _attend_packed(
                q, k, v, cu_seq_lens_q, offsets_k, window=mask.window, **options
            ), None
        if not mask.has_seen_offsets:
            raise NotImplementedError(
                "softfuse: cu_seq_lens_q cannot be combined with a dense mask of the caller's, and "
                "with cached keys it needs cu_seq_lens_k and no padding; use position_ids"
            )
    bias = _add(None if mask.bias is None else mask.bias.to(q.device), position_bias)
    if indices is not None:
        bias = _only_selected(bias, indices, k.shape[1])
    return attention(q, k, v, bias=bias, **mask.options(q.shape[1], q.device), **options), None


def _attend_packed(
    q: Tensor, k: Tensor, v: Tensor, offsets_q: Tensor, offsets_k: Tensor, **options: Any
) -> Tensor:
    """The offsets count through the rows of `[B, S, heads, D]`."""
    out: Tensor = attention(
        q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1),
        cu_seqlens_q=offsets_q.to(q.device), cu_seqlens_k=offsets_k.to(q.device), **options,
    )  # fmt: skip
    return out.view(*q.shape[:2], *out.shape[1:])
