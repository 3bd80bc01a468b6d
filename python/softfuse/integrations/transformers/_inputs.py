"""The inputs of a model's call that tell its documents, of which mask functions are given none."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import Cache, GenerationMixin, PreTrainedModel, masking_utils
from transformers.utils.import_utils import is_tracing

from softfuse.integrations.transformers._batching import read_in_place, start_batching
from softfuse.integrations.transformers._cache import cache_among, recall, remember
from softfuse.integrations.transformers._calls import running
from softfuse.integrations.transformers._documents import (
    Documents,
    find_documents,
    starts_of_offsets,
)
from softfuse.integrations.transformers._methods import (
    argument,
    eager_unless_one_graph,
    only_inlined,
    rebound_copy,
    wrap_method,
)


@dataclass
class Inputs:
    positions: Tensor | None
    offsets: Tensor | None  # cu_seq_lens_q
    cache: Cache | None
    has_decoder: bool = False  # If so, a bidirectional mask is its cross-attention's.
    documents: Documents | None = None  # Found once, for all the masks of the call

    def describe(self, rows: int, length: int) -> bool:
        """Whether the positions are one number for each of these tokens, and not a grid's."""
        return self.positions is None or self.positions.shape in ((1, length), (rows, length))

    def find(
        self, rows: int, past: int, length: int, is_real: Tensor | None, device: torch.device
    ) -> Documents:
        if self.documents is None or self.documents.positions.shape[1] != past + length:
            marked = None
            if self.offsets is not None and past == 0:
                if (
                    is_real is not None
                    and not is_tracing(is_real)
                    and self.offsets[-1] != rows * length
                    and not is_real.all()
                ):
                    raise ValueError(
                        f"softfuse: cu_seq_lens_q ends at {int(self.offsets[-1])}; with padding it "
                        f"must count all {rows * length} tokens, the pads too"
                    )
                marked = starts_of_offsets(self.offsets.to(device), rows, length)
            cached = recall(self.cache, rows, past, device)
            self.documents = find_documents(cached, length, self.positions, is_real, marked)
        return self.documents

    @eager_unless_one_graph
    def update_cache(self, output: Any = None) -> None:
        """A model that was given no cache may have made one, which is then in its output."""
        values = output.values() if isinstance(output, Mapping) else output
        cache = self.cache
        if cache is None and isinstance(output, (Mapping, tuple)):
            cache = cache_among(values)
        if cache is not None and self.documents is not None:
            remember(cache, self.documents)


def current_inputs() -> Inputs | None:
    return getattr(running, "inputs", None)


def note_inputs(model: PreTrainedModel) -> None:
    """From now on, `current_inputs` holds those of each call of the model while it runs."""
    parameters = inspect.signature(type(model).forward).parameters
    if parameters.keys() & {"position_ids", "past_key_values", "cache"}:
        wrap_method(model, "forward", _call)
        wrap_method(model, "_replicate_for_data_parallel", rebound_copy)
    if isinstance(model, GenerationMixin):
        # With a static cache, `generate` makes the masks before it calls the model.
        default = masking_utils.create_masks_for_generate
        wrap_method(model, "create_masks_for_generate", _call, default)
        wrap_method(model, "init_continuous_batching", start_batching)


@only_inlined
def _call(model: Any, method: Any, /, *args: Any, **kwargs: Any) -> Any:
    if "write_index" in kwargs:
        return method(*args, **kwargs | {"cache": read_in_place(kwargs["cache"])})
    mask = argument(model, "attention_mask", args, kwargs)
    # Finished masks need nothing from us, so a compiled step of decoding stays one graph.
    if mask is not None and not (isinstance(mask, Tensor) and mask.dim() == 2):
        return method(*args, **kwargs)
    return _call_with_inputs(model, method, args, kwargs)


@only_inlined
def _call_with_inputs(model: Any, method: Any, args: Any, kwargs: Any) -> Any:
    inputs = _inputs_of_call(model, args, kwargs)
    outer, running.inputs = current_inputs(), inputs
    try:
        output = method(*args, **kwargs)
    finally:
        running.inputs = outer
    inputs.update_cache(output)
    return output


@eager_unless_one_graph
def _inputs_of_call(model: Any, args: Any, kwargs: Any) -> Inputs:
    positions = argument(model, "position_ids", args, kwargs)
    return Inputs(positions, kwargs.get("cu_seq_lens_q"), cache_among([*args, *kwargs.values()]))


def inputs_of_running_layers() -> Inputs:
    """For a model that was never patched: the arguments of the modules that are calling us.

    transformers shows the cache to no attention function, and some models hide the positions too.
    """
    inputs, frame = Inputs(None, None, None), inspect.currentframe()
    while frame is not None and (inputs.positions is None or inputs.cache is None):
        # Reading a frame's variables keeps them alive, so only frames of methods are read.
        variables = frame.f_locals if "self" in frame.f_code.co_varnames else {}
        if isinstance(module := variables.get("self"), torch.nn.Module):
            named = {**variables, **variables.get("kwargs", {})}
            if inputs.positions is None:
                inputs.positions = named.get("position_ids")
            if inputs.cache is None:
                inputs.cache = cache_among([*named.values(), *named.get("args", ())])
            if isinstance(module, PreTrainedModel):
                break
        frame = frame.f_back
    return inputs
