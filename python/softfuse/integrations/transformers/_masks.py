"""Turns the mask that a model asks for into options of attention."""

import sys
from functools import cache
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel, masking_utils
from transformers.utils.import_utils import is_tracing

from softfuse.integrations.transformers._cache import remembered
from softfuse.integrations.transformers._inputs import Inputs, current_inputs
from softfuse.integrations.transformers._layer_mask import LayerMask
from softfuse.integrations.transformers._methods import eager_unless_one_graph
from softfuse.integrations.transformers._request import Request

# A dense mask goes through the model as a tensor, and has its `LayerMask` under this name.
MASK_ATTRIBUTE = "softfuse_mask"


def _describe(mask: LayerMask, request: Request, function: Any) -> None:
    pattern, keys = request.pattern(function), request.keys
    mask.request, mask.lengths = request, (request.queries, request.keys)
    mask.window, mask.spans, mask.blocks, mask.keys = (-1, -1), None, None, None
    mask.is_window = False
    if pattern is None:
        mask.blocks = request.blocks(function)
        return
    if pattern.spans is not None:
        mask.spans = pattern.spans.int()
    elif not request.may_skip:
        # Nothing but the model's own wish for a tensor forbids a skip here.
        mask.bias, mask.lengths = request.dense(), None
        return
    elif pattern.window == (-1, -1):
        mask.lengths = None
    elif request.written == keys:
        mask.window = pattern.window
    elif pattern.window[1] == 0 and 0 < request.written < keys:
        mask.window = pattern.window
        mask.keys = keys = request.written
    else:
        own = (
            torch.arange(request.queries, device=request.device)[None]
            + request.past
            - request.first_key
        )
        left, right = (
            keys + request.past + request.queries if side < 0 else side for side in pattern.window
        )
        mask.narrow(own - left, own + right + 1)
    mask.is_window = mask.spans is None
    mask.pad(request.real_keys(keys))


def separate_documents(mask: LayerMask, inputs: Inputs) -> None:
    """The queries are the last keys. In a row with several documents, a pad sees no key."""
    request, mask.awaits_documents = mask.request, False
    assert request is not None
    if not _is_within_one_text(request, inputs):
        return
    end = request.past + request.queries
    is_real = None if request.padding is None else request.padding[:, :end].bool()
    numbers = inputs.find(
        request.rows, request.past, request.queries, is_real, request.device
    ).numbers
    mask.has_seen_offsets = inputs.offsets is not None and request.past == 0
    if numbers is None:
        return
    numbers = numbers.expand(request.rows, -1)
    numbers = torch.cat([numbers, numbers[:, -1:].expand(-1, request.keys - request.written)], 1)
    chunk = getattr(request.config, "attention_chunk_size", None)
    has_looked = request.padding is None and inputs.cache is None and not request.may_skip
    if chunk and chunk == request.arguments.get("local_size") and not has_looked:
        _describe(mask, request, _in_each_document(request, numbers))
    of_queries, of_keys = (
        numbers[:, request.past : end].contiguous(),
        numbers[:, request.first_key :].contiguous(),
    )
    if mask.bias is not None:
        # In place, for the model may already hold this tensor.
        mask.bias.masked_fill_((of_queries[:, :, None] != of_keys[:, None])[:, None], -torch.inf)
        return
    last = torch.searchsorted(of_keys, of_queries, right=True)
    if is_real is not None:
        last = last * (is_real[:, request.past :] | (numbers[:, -1:] == 0))
    mask.narrow(torch.searchsorted(of_keys, of_queries), last)
    mask.lengths = request.queries, request.keys


def _is_within_one_text(request: Request, inputs: Inputs) -> bool:
    """Whether the queries are the last of the keys, as they are not in cross-attention."""
    if request.is_causal:
        return bool(0 < request.queries <= request.written <= request.keys)
    is_marked = request.has_documents or inputs.offsets is not None
    is_square = request.queries == request.keys > 0 and request.past == 0
    return is_marked and is_square and not inputs.has_decoder


def _in_each_document(request: Request, numbers: Tensor) -> Any:
    """The mask function, with chunks counted from the start of each document."""
    starts = torch.searchsorted(numbers, numbers)
    if request.padding is not None:
        # The function itself takes away the padding on the left.
        starts = (starts - request.padding.int().argmax(1, keepdim=True)).clamp(min=0)
    indices = torch.arange(numbers.shape[1], device=numbers.device) - starts
    function = request.arguments["mask_function"]

    def keep(row: Any, head: Any, query: Any, key: Any) -> Any:
        is_kept = function(row, head, indices[row, query], indices[row, key])
        return is_kept & (numbers[row, query] == numbers[row, key])

    return keep


@eager_unless_one_graph
def describe_mask(**arguments: Any) -> LayerMask | Tensor | None:
    if isinstance(arguments.get("attention_mask"), LayerMask):
        given: LayerMask = arguments["attention_mask"]
        return given
    inputs = current_inputs()
    if isinstance(arguments.get("q_offset"), Tensor) and is_tracing(arguments["q_offset"]):
        return _for_recorded_step(inputs, arguments)

    request, mask = Request(arguments), LayerMask()
    _describe(mask, request, arguments["mask_function"])
    mask.awaits_documents, mask.is_of_unpatched_model = True, inputs is None
    if inputs is not None:
        inputs.has_decoder |= request.is_causal
    if inputs is not None and inputs.describe(request.rows, request.queries):
        separate_documents(mask, inputs)
    if mask.bias is None:
        return mask
    # A second tensor on the same memory, or the two would refer to each other.
    dense = mask.bias.detach()
    if mask.awaits_documents:
        setattr(dense, MASK_ATTRIBUTE, mask)
    return dense


def _for_recorded_step(inputs: Inputs | None, arguments: dict[str, Any]) -> Tensor | None:
    """A graph that is captured or exported serves every step, so it cannot follow documents."""
    documents = None if inputs is None else remembered(inputs.cache)
    if documents is not None and documents.numbers is not None:
        raise NotImplementedError(
            "softfuse: a step on a cache with packed documents cannot be captured or exported"
        )
    mask: Tensor | None = masking_utils.eager_mask(**arguments)
    return mask


@torch.compiler.assume_constant_result
def heeds_causal_mark(kind: type) -> bool:
    """Eager attention ignores a layer's `is_causal`, so in a model with no other it may err."""
    return _has_fused_attention(kind)


# Apart from its caller, since the compiler warns of a cache that it sees.
@cache
def _has_fused_attention(kind: type) -> bool:
    models = [
        item
        for item in vars(sys.modules.get(kind.__module__, kind)).values()
        if isinstance(item, type)
        and issubclass(item, PreTrainedModel)
        and item is not PreTrainedModel
    ]
    return not models or any(m._supports_sdpa or m._supports_flash_attn for m in models)


def mask_of_layer(q: Tensor, k: Tensor, is_causal: bool, sliding_window: int | None) -> LayerMask:
    """For a layer that is given no mask."""
    reach = -1 if sliding_window is None else sliding_window - 1
    mask = LayerMask((reach, 0 if is_causal else reach))
    rows, length = q.shape[:2]
    if is_causal and length == k.shape[1] > 1:
        sizes = {"batch_size": rows, "q_length": length, "kv_length": length, "device": q.device}
        mask.request, mask.awaits_documents = Request(sizes), True
    return mask
