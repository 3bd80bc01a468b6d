"""The arguments with which transformers asks for a mask."""

import inspect
from typing import Any

import torch
from torch import Tensor
from torch._dynamo._trace_wrapped_higher_order_op import TransformGetItemToIndex
from transformers import masking_utils
from transformers.utils.import_utils import is_tracing

from softfuse import Mask
from softfuse.integrations.transformers._patterns import Pattern, recognise

_ENCODERS_FIND_DOCUMENTS = (
    "position_ids" in inspect.signature(masking_utils.create_bidirectional_mask).parameters
)


class Request:
    def __init__(self, arguments: dict[str, Any]) -> None:
        self.arguments = arguments
        self.rows, self.device = arguments["batch_size"], torch.device(arguments["device"])
        self.queries, self.keys = arguments["q_length"], arguments["kv_length"]
        # A static cache's offset is a tensor, which the first layer advances.
        past = arguments.get("q_offset", 0)
        self.past = int(past) if isinstance(past, Tensor) else past
        self.first_key = arguments.get("kv_offset", 0)
        # Only the makers of bidirectional masks pass this.
        self.is_causal = "allow_is_bidirectional_skip" not in arguments
        self.config = arguments.get("config")
        # The positions of an image's patches, for one, fall without starting anything.
        is_text = hasattr(self.config, "vocab_size")
        self.has_documents = self.is_causal or (_ENCODERS_FIND_DOCUMENTS and is_text)
        # If so, the model is ready to get something other than a tensor.
        self.may_skip = arguments.get("allow_is_causal_skip", True) or arguments.get(
            "allow_is_bidirectional_skip", False
        )
        self.padding: Tensor | None = masking_utils.prepare_padding_mask(
            arguments.get("attention_mask"), self.keys, self.first_key
        )
        # The queries are the last of these keys. A static cache has more, not yet written.
        self.written = self.past + self.queries - self.first_key

    def dense(self) -> Tensor:
        changes: dict[str, Any] = {"q_offset": self.past, "allow_is_bidirectional_skip": False}
        mask: Tensor = masking_utils.eager_mask(**self.arguments | changes)
        return mask

    def real_keys(self, keys: int) -> Tensor | None:
        """`[B, keys]`, False for padding."""
        if self.padding is None:
            return None
        return self.padding[:, self.first_key : self.first_key + keys].bool()

    def pattern(self, function: Any) -> Pattern | None:
        rows, queries, keys = (
            torch.arange(n, device=self.device) for n in (self.rows, self.queries, self.keys)
        )
        pattern = recognise(function, rows, queries + self.past, keys + self.first_key)
        if pattern is None or pattern.is_exact is None:
            return pattern
        if not is_tracing(pattern.is_exact):
            return pattern if pattern.is_exact else None
        # A graph cannot choose by values. Without `use_vmap` the function is transformers' own,
        # whose documents and chunks are always runs of tokens.
        if self.arguments.get("use_vmap"):
            return None
        torch._assert_async(
            pattern.is_exact,
            "softfuse: in a graph, each block of block_sequence_ids must be one run of tokens",
        )
        return pattern

    def blocks(self, function: Any) -> Mask:
        """Of any function, with the padding."""
        is_real = self.real_keys(self.keys)

        def keep(row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            indices = row, head, query + self.past, key + self.first_key
            if self.arguments.get("use_vmap"):
                with TransformGetItemToIndex():
                    kept: Tensor = masking_utils._vmap_expansion_sdpa(function)(
                        *(i.flatten() for i in indices)
                    )
            else:
                kept = function(*indices)
            return kept if is_real is None else kept & is_real[row, key]

        return Mask.from_function(
            keep, self.rows, None, self.queries, self.keys, device=self.device
        )
