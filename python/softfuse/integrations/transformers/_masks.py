"""Turns the mask that a model asks for into options of attention, where there are such."""

import inspect
from typing import Any, NoReturn

import torch
from torch import Tensor
from transformers import masking_utils
from transformers.utils.import_utils import is_tracing

from softfuse.integrations.transformers._cache import remembered
from softfuse.integrations.transformers._inputs import Inputs, current_inputs
from softfuse.integrations.transformers._packing import Packing
from softfuse.integrations.transformers._patterns import Pattern, recognise

# A dense mask goes through the model as a tensor, and has its `Mask` under this name.
MASK_ATTRIBUTE = "softfuse_mask"

_ENCODERS_FIND_DOCUMENTS = (
    "position_ids" in inspect.signature(masking_utils.create_bidirectional_mask).parameters
)


def _refuse_tensor_use(*_: Any) -> NoReturn:
    raise NotImplementedError(
        "softfuse: this model computes with its attention mask itself, so it cannot use our "
        "attention; load it again, and patch it with attention=False"
    )


class Request:
    """The arguments with which transformers asks for a mask."""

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

    def dense(self, **changes: Any) -> Tensor:
        changes |= {"q_offset": self.past, "allow_is_bidirectional_skip": False}
        mask: Tensor = masking_utils.eager_mask(**self.arguments | changes)
        return mask


class Mask:
    """Goes through the model in the place of a `[B, 1, Sq, Sk]` tensor."""

    def __init__(self, window: tuple[int, int] = (-1, -1), bias: Tensor | None = None) -> None:
        self.window = window
        self.bias = bias  # Padding, `[B, 1, 1, keys]`; or a dense mask of any type
        self.lengths: tuple[int, int] | None = None  # Sq and Sk, if the mask depends on them
        self.keys: int | None = None  # How many to read, if not all
        self.packing: Packing | None = None
        # Set until `separate_documents` has been called.
        self.pending: tuple[Request, Pattern | None] | None = None
        self.is_of_unpatched_model = self.has_seen_offsets = False

    # `generate` hands a mask back to the model, which then asks for this.
    ndim = 4
    shape = dtype = property(_refuse_tensor_use)
    __getitem__ = __radd__ = __add__ = __invert__ = size = dim = _refuse_tensor_use

    def to(self, target: Any = None, *args: Any, **kwargs: Any) -> "Mask":
        """Accelerate sends each argument to its layer's device. Attention does that for us."""
        if not isinstance(target, (torch.device, str, int)) or args or "dtype" in kwargs:
            _refuse_tensor_use()
        return self

    def contiguous(self) -> "Mask":
        return self

    def separate_documents(self, inputs: Inputs | None) -> None:
        assert self.pending is not None
        (request, pattern), self.pending = self.pending, None
        numbers = None
        if inputs is not None and _is_within_one_text(request, inputs):
            numbers = _numbers(request, inputs)
            self.has_seen_offsets = inputs.offsets is not None and request.past == 0
        if pattern is None:
            if numbers is not None and inputs is not None and self.bias is not None:
                # In place, for the model may already hold this tensor.
                self.bias.copy_(_separated(self.bias, request, numbers, inputs))
            return
        if pattern.numbers is not None:
            # Both rise at each start, so their sum rises at the starts of either.
            numbers = pattern.numbers if numbers is None else numbers + pattern.numbers
        if numbers is None:
            return
        numbers = numbers[:, request.first_key :]
        if pattern.numbers is None or numbers[:, -1].any():
            is_real = None if self.bias is None else self.bias[:, 0, 0]
            self.packing = Packing(numbers, is_real, request.queries, self.window)
            self.lengths = request.queries, request.keys


def _is_within_one_text(request: Request, inputs: Inputs) -> bool:
    """Whether the queries are the last of the keys, as they are not in cross-attention."""
    if request.is_causal:
        return bool(0 < request.queries <= request.written <= request.keys)
    is_marked = request.has_documents or inputs.offsets is not None
    is_square = request.queries == request.keys > 0 and request.past == 0
    return is_marked and is_square and not inputs.has_decoder


def _numbers(request: Request, inputs: Inputs) -> Tensor | None:
    """Each token's document, cached ones included; or None if every row is one document."""
    end = request.past + request.queries
    is_real = None if request.padding is None else request.padding[:, :end].bool()
    found = inputs.find(request.rows, request.past, request.queries, is_real, request.device)
    return None if found.numbers is None else found.numbers.expand(request.rows, -1)


def _separated(mask: Tensor, request: Request, numbers: Tensor, inputs: Inputs) -> Tensor:
    """A dense mask, with the keys of other documents hidden."""
    unwritten = request.keys - request.written
    numbers = torch.cat([numbers, numbers[:, -1:].expand(-1, unwritten)], 1)
    chunk = getattr(request.config, "attention_chunk_size", None)
    has_looked = request.padding is None and inputs.cache is None and not request.may_skip
    if chunk and chunk == request.arguments.get("local_size") and not has_looked:
        mask = request.dense(mask_function=_in_each_document(request, numbers))
    of_queries = numbers[:, None, request.past : request.past + request.queries, None]
    return mask.where(of_queries == numbers[:, None, None, request.first_key :], -torch.inf)


def _in_each_document(request: Request, numbers: Tensor) -> Any:
    """The mask function, with chunks counted from the start of each document."""
    starts = torch.searchsorted(numbers, numbers)
    if request.padding is not None:
        # The function itself takes away the padding on the left.
        starts = (starts - request.padding.int().argmax(1, keepdim=True)).clamp(min=0)
    indices = torch.arange(numbers.shape[1], device=numbers.device) - starts
    function = request.arguments["mask_function"]
    return lambda row, head, query, key: function(row, head, indices[row, query], indices[row, key])


def _without_tensor(request: Request, pattern: Pattern) -> Mask | None:
    # Models that find documents never allow a skip. Any other that does not wants a tensor.
    if not request.may_skip and pattern.numbers is None:
        return None
    mask, keys = Mask(pattern.window), request.keys
    if pattern.window != (-1, -1):
        mask.lengths = request.queries, request.keys
        if request.written != keys:
            if pattern.window[1] != 0 or not 0 < request.written < keys:
                return None
            mask.keys = keys = request.written
    if request.padding is not None:
        is_real = request.padding[:, None, None, request.first_key : request.first_key + keys]
        if is_tracing(is_real) or not is_real.all():
            mask.bias = is_real.bool()
    return mask


@torch.compiler.disable
def describe_mask(**arguments: Any) -> Mask | Tensor | None:
    """Any pattern but a window, such as an image's, becomes the eager model's dense mask."""
    if isinstance(arguments.get("attention_mask"), Mask):
        given: Mask = arguments["attention_mask"]
        return given
    inputs = current_inputs.get()
    if isinstance(arguments.get("q_offset"), Tensor) and is_tracing(arguments["q_offset"]):
        return _for_recorded_step(inputs, arguments)

    request = Request(arguments)
    is_square = request.past == request.first_key == 0 and request.queries == request.keys
    shape = (request.rows, request.queries) if is_square else None
    pattern = recognise(arguments["mask_function"], shape)
    mask = None if pattern is None else _without_tensor(request, pattern)
    if mask is None:
        mask, pattern = Mask(bias=request.dense()), None
    mask.pending, mask.is_of_unpatched_model = (request, pattern), inputs is None
    if inputs is not None:
        inputs.has_decoder |= request.is_causal
    if inputs is not None and inputs.describe(request.rows, request.queries):
        mask.separate_documents(inputs)
    elif pattern is not None and pattern.numbers is not None:
        mask.separate_documents(None)
    if pattern is not None or mask.bias is None:
        return mask
    # A second tensor on the same memory, or the two would refer to each other.
    dense = mask.bias.detach()
    if mask.pending is not None:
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


def mask_of_layer(q: Tensor, k: Tensor, is_causal: bool, sliding_window: int | None) -> Mask:
    """For a layer that is given no mask."""
    reach = -1 if sliding_window is None else sliding_window - 1
    mask = Mask((reach, 0 if is_causal else reach))
    rows, length = q.shape[:2]
    if is_causal and length == k.shape[1] > 1:
        sizes = {"batch_size": rows, "q_length": length, "kv_length": length, "device": q.device}
        mask.pending = Request(sizes), Pattern(mask.window)
    return mask
