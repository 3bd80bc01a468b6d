"""What goes through a model in the place of a `[B, 1, Sq, Sk]` tensor: options of attention."""

import operator
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only
from transformers.utils.import_utils import is_tracing

from softfuse import Mask
from softfuse._reference_masks import kept_by_spans
from softfuse.integrations.transformers._request import Request

# Not all of a tensor's, since other libraries ask for those to tell whether they have a tensor.
_TENSOR_ATTRIBUTES = {
    *("dtype", "size", "dim", "expand", "masked_fill", "clone", "repeat", "repeat_interleave"),
    *("bool", "float", "squeeze", "unsqueeze", "view", "reshape"),
}


def _refuse_tensor_use() -> NoReturn:
    raise NotImplementedError(
        "softfuse: this model computes with its attention mask itself, so it cannot use our "
        "attention; load it again, and patch it with attention=False"
    )


def _on_tensor(operation: Callable[[Tensor, Any], Any]) -> Any:
    def method(mask: "LayerMask", other: Any) -> Any:
        if not isinstance(other, (int, float, Tensor)):
            return NotImplemented
        return operation(mask._tensor(), other)

    return method


def _start_of_last_queries(index: Any) -> int | None:
    """Of an index of the form `[:, :, start:, :]`."""
    if not isinstance(index, tuple) or len(index) not in (3, 4):
        return None
    if not all(isinstance(each, slice) and each.stop is each.step is None for each in index):
        return None
    rows, heads, queries, *keys = (each.start or 0 for each in index)
    return None if rows or heads or any(keys) else queries


class LayerMask:
    def __init__(self, window: tuple[int, int] = (-1, -1), bias: Tensor | None = None) -> None:
        self.window = window
        self.bias = bias  # A dense mask of any type
        # These two have one query where all share them.
        self.spans: Tensor | None = None
        self.blocks: Mask | None = None
        self.lengths: tuple[int, int] | None = None  # Sq and Sk, if the mask depends on them
        self.keys: int | None = None  # How many to read, if not all
        self.first_query = 0  # Of the request's
        self.is_window = bias is None  # But for documents
        self.request: Request | None = None
        self.awaits_documents = self.is_of_unpatched_model = self.has_seen_offsets = False

    def narrow(self, start: Tensor, end: Tensor) -> None:
        """Keeps only these keys. Both are `[B, Sq or 1]`."""
        start, end = start[..., None], end[..., None]
        if self.spans is not None:
            start, end = (
                torch.maximum(start, self.spans[..., 0]),
                torch.minimum(end, self.spans[..., 1]),
            )
        self.spans = torch.stack(torch.broadcast_tensors(start, end), -1).int()

    def pad(self, is_real: Tensor | None) -> None:
        """Padding on either side becomes a span. Pads between real tokens need a table."""
        if is_real is None or is_real.numel() == 0:
            return
        is_whole = is_one_run = False
        start, count = is_real.int().argmax(1, keepdim=True), is_real.sum(1, keepdim=True)
        if not is_tracing(is_real):
            runs = (is_real[:, 1:] & ~is_real[:, :-1]).sum(1) + is_real[:, 0]
            is_whole, is_one_run = torch.stack([is_real.all(), runs.max() <= 1]).tolist()
        if is_whole:
            return
        self.is_window = False
        if is_one_run:
            self.narrow(start, start + count)
        else:
            self.blocks = Mask.from_tensor(is_real[:, None, None])

    def options(self, queries: int, device: torch.device) -> dict[str, Any]:
        options: dict[str, Any] = {"window": self.window}
        if self.spans is not None:
            options["key_spans"] = self.spans.to(device).expand(-1, queries, -1, -1)
        if self.blocks is not None:
            mask = self.blocks.to(device)
            rows = (queries + mask.block_size[0] - 1) // mask.block_size[0]
            options["mask"] = replace(
                mask, blocks=mask.blocks.expand(-1, -1, rows, -1), seqlen_q=queries
            )
        return options

    # `generate` and some models hand a mask on to another, which asks for these.
    ndim = 4

    @property
    def shape(self) -> torch.Size:
        request = self._request()
        return torch.Size((request.rows, 1, request.queries - self.first_query, request.keys))

    @property
    def device(self) -> torch.device:
        return self._request().device

    def to(self, target: Any = None, *args: Any, **kwargs: Any) -> Any:
        """Accelerate sends each argument to its layer's device. Attention does that for us."""
        if isinstance(target, (torch.device, str, int)) and not args and "dtype" not in kwargs:
            return self
        return self._tensor().to(*([] if target is None else [target]), *args, **kwargs)

    def contiguous(self) -> "LayerMask":
        return self

    @classmethod
    def __torch_function__(cls, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(cls, cls._tensor, (args, kwargs or {}))
        return func(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name not in _TENSOR_ATTRIBUTES:
            raise AttributeError(name)
        return getattr(self._tensor(), name)

    def __getitem__(self, index: Any) -> "LayerMask | Tensor":
        """Layers that reuse keys may run for the last queries alone, which needs no tensor."""
        start = _start_of_last_queries(index)
        if start == 0:
            return self
        if start is None or (self.blocks is not None and self.blocks.seqlen_q > 1):
            return self._tensor()[index]
        queries = self.shape[2]
        start = max(queries + start, 0) if start < 0 else min(start, queries)
        last = LayerMask(self.window)
        last.request, last.first_query = self.request, self.first_query + start
        last.blocks, last.keys = self.blocks, self.keys
        last.is_of_unpatched_model = self.is_of_unpatched_model
        if self.spans is not None:
            last.spans = self.spans if self.spans.shape[1] == 1 else self.spans[:, start:]
        if self.lengths is not None:
            last.lengths = queries - start, self.lengths[1]
        # cu_seq_lens_q counts all the queries, so only the spans can keep documents apart.
        last.is_window, last.has_seen_offsets = False, self.has_seen_offsets
        return last

    __add__ = __radd__ = _on_tensor(operator.add)
    __mul__ = __rmul__ = _on_tensor(operator.mul)
    __sub__, __rsub__ = _on_tensor(operator.sub), _on_tensor(Tensor.__rsub__)
    __lt__, __le__ = _on_tensor(operator.lt), _on_tensor(operator.le)
    __gt__, __ge__ = _on_tensor(operator.gt), _on_tensor(operator.ge)
    # Python's own would answer `mask == 0` with False.
    __eq__, __ne__ = _on_tensor(operator.eq), _on_tensor(operator.ne)
    __hash__ = object.__hash__

    def __invert__(self) -> NoReturn:
        _refuse_tensor_use()

    def _request(self) -> Request:
        if self.request is None:
            _refuse_tensor_use()
        return self.request

    def _tensor(self) -> Tensor:
        """The eager model's mask, with the documents."""
        request, (rows, _, queries, all_keys) = self._request(), self.shape
        # A model that `patch` has not seen may want it for attention code of its own.
        if request.may_skip and (self.is_of_unpatched_model or self.awaits_documents):
            _refuse_tensor_use()
        keys = all_keys if self.keys is None else self.keys
        options = self.options(queries, request.device)
        kept = torch.ones(rows, 1, queries, keys, dtype=torch.bool, device=request.device)
        left, right = self.window
        if left >= 0:
            kept = kept.triu(keys - queries - left)
        if right >= 0:
            kept = kept.tril(keys - queries + right)
        if "mask" in options:
            kept = kept & options["mask"].to_tensor()
        if "key_spans" in options:
            kept = kept & kept_by_spans(options["key_spans"], keys)
        dtype = request.arguments.get("dtype", torch.float32)
        mask = torch.full(self.shape, torch.finfo(dtype).min, dtype=dtype, device=request.device)
        mask[..., :keys].masked_fill_(kept, 0)
        return mask
