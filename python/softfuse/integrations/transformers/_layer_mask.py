"""What goes through a model in the place of a `[B, 1, Sq, Sk]` tensor: options of attention."""

from dataclasses import replace
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only
from transformers.utils.import_utils import is_tracing

from softfuse import Mask
from softfuse._reference_masks import kept_by_spans
from softfuse.integrations.transformers._request import Request


def _refuse_tensor_use() -> NoReturn:
    raise NotImplementedError(
        "softfuse: this model computes with its attention mask itself, so it cannot use our "
        "attention; load it again, and patch it with attention=False"
    )


class LayerMask:
    def __init__(self, window: tuple[int, int] = (-1, -1), bias: Tensor | None = None) -> None:
        self.window = window
        self.bias = bias  # A dense mask of any type
        # These two have one query where all share them.
        self.spans: Tensor | None = None
        self.blocks: Mask | None = None
        self.lengths: tuple[int, int] | None = None  # Sq and Sk, if the mask depends on them
        self.keys: int | None = None  # How many to read, if not all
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

    # `generate` and some models hand a mask on to another, which asks for these two.
    ndim = 4

    @property
    def shape(self) -> torch.Size:
        request = self._request_for_tensor()
        return torch.Size((request.rows, 1, request.queries, request.keys))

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
        if name not in ("dtype", "size", "dim", "expand", "masked_fill", "clone", "repeat"):
            raise AttributeError(name)
        return getattr(self._tensor(), name)

    def __getitem__(self, index: Any) -> Tensor:
        return self._tensor()[index]

    def __add__(self, other: Any) -> Any:
        return self._tensor() + other

    __radd__ = __add__

    def __invert__(self) -> NoReturn:
        _refuse_tensor_use()

    def _request_for_tensor(self) -> Request:
        """A model that allowed a skip was ready for no tensor. Any other may compute with it."""
        if self.request is None or self.request.may_skip:
            _refuse_tensor_use()
        return self.request

    def _tensor(self) -> Tensor:
        request = self._request_for_tensor()
        options = self.options(request.queries, request.device)
        kept: Any = options["mask"].to_tensor() if "mask" in options else True
        if "key_spans" in options:
            kept = kept & kept_by_spans(options["key_spans"], request.keys)
        dtype = request.arguments.get("dtype", torch.float32)
        mask = torch.zeros(self.shape, dtype=dtype, device=request.device)
        return mask.where(torch.as_tensor(kept, device=mask.device), torch.finfo(dtype).min)
