"""Makes a model's head defer its logits while the model is called with labels."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.distributed.fsdp import FSDPModule
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedModel

from softfuse.integrations.transformers._calls import Call, running, running_call
from softfuse.integrations.transformers._logits import DeferredLogits
from softfuse.integrations.transformers._loss import Loss, unserved_head
from softfuse.integrations.transformers._methods import (
    argument,
    eager_unless_one_graph,
    is_in_one_graph,
    only_inlined,
    wrap_method,
)
from softfuse.integrations.transformers._traced_logits import TracedLogits


def replace_loss(model: PreTrainedModel, options: dict[str, Any]) -> None:
    loss = model.loss_function if isinstance(model.loss_function, Loss) else Loss()
    loss.options, model.loss_function = options, loss
    # A hook would not do, since PEFT calls past hooks.
    wrap_method(model, "forward", _ModelForward(loss))
    wrap_method(model.get_output_embeddings(), "forward", _HeadForward(loss))
    vars(model)["_replicate_for_data_parallel"] = _refuse_replicas
    if loss.terms:
        for decoder in {model.base_model, model.get_decoder()} - {model}:
            wrap_method(decoder, "forward", _DecoderForward(loss))


def _refuse_replicas() -> NoReturn:
    """Gathering the replicas' outputs would compute all the logits."""
    raise NotImplementedError(
        "softfuse: use DistributedDataParallel; DataParallel is not supported with our loss"
    )


@dataclass(frozen=True)
class _ModelForward:
    loss: Loss

    @only_inlined
    def __call__(self, model: Any, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        if argument(model, "labels", args, kwargs) is not None:
            return self._with_labels(model, forward, args, kwargs)
        if self.loss.terms:
            # A trainer has taken the labels out. In evaluation no gradient would show that.
            if kwargs.get("num_items_in_batch") is not None:
                raise self.loss.bypassed()
            self._wrap_head(model)
        return forward(*args, **kwargs)

    @eager_unless_one_graph
    def _wrap_head(self, model: Any) -> Any:
        """The head is found anew, since an adapter or a resized vocabulary replaces it."""
        head = model.get_output_embeddings()
        wrap_method(head, "forward", _HeadForward(self.loss))
        return head

    @only_inlined
    def _with_labels(self, model: Any, forward: Any, args: Any, kwargs: Any) -> Any:
        head_id, outer = id(self._wrap_head(model)), running_call()
        # A model that was patched again under another library's wrapper comes here twice.
        if outer is not None and outer.head_id == head_id:
            return forward(*args, **kwargs)
        if model.loss_function is not self.loss:
            if self.loss.terms:
                raise self.loss.bypassed()
            return forward(*args, **kwargs)
        running.call = call = Call(head_id)
        try:
            output = forward(*args, **kwargs)
        finally:
            running.call, call.is_over = outer, True
        if not call.has_loss:
            raise unserved_head()
        return output


@dataclass(frozen=True)
class _DecoderForward:
    """Some trainers take the decoder's output, and apply the head's weight themselves."""

    loss: Loss

    @only_inlined
    def __call__(self, _: Any, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        output = forward(*args, **kwargs)
        if self.loss.terms and torch.is_grad_enabled():
            values = [*output.values()] if isinstance(output, Mapping) else output
            self.loss.guard(values if isinstance(values, Tensor) else values[0])
        return output


@dataclass(frozen=True)
class _HeadForward:
    loss: Loss

    @only_inlined
    def __call__(self, head: Any, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        call = running_call()
        if call is None:
            output = forward(*args, **kwargs)
        else:
            output = _deferring(call, head, forward, args, kwargs)
        if self.loss.terms and torch.is_grad_enabled():
            self.loss.guard(output)
        return output


@eager_unless_one_graph
def _deferring(call: Call, head: Any, forward: Any, args: Any, kwargs: Any) -> Any:
    if call.head_id != id(head) or not isinstance(getattr(head, "weight", None), Tensor):
        return forward(*args, **kwargs)
    # If FSDP wraps the head by itself, it frees the weight before the loss can read it.
    is_freed = any(isinstance(module, FSDPModule) for module in head.modules())
    with _DeferLinear(call, len(head.weight), is_freed):
        return forward(*args, **kwargs)


class _DeferLinear(TorchFunctionMode):
    """Inside the head, defers each GEMM that has a column for every id of the vocabulary."""

    def __init__(self, call: Call, vocab_size: int, copies_weights: bool) -> None:
        super().__init__()
        self.call, self.vocab_size, self.copies_weights = call, vocab_size, copies_weights

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not torch.nn.functional.linear or kwargs or len(args[1]) != self.vocab_size:
            return func(*args, **(kwargs or {}))
        hidden, weight, bias = args[0], args[1], args[2] if len(args) > 2 else None
        # A quantised or distributed weight is a subclass.
        if type(weight) not in (Tensor, torch.nn.Parameter):
            raise unserved_head()
        if self.copies_weights:
            weight, bias = weight.clone(), None if bias is None else bias.clone()
        return (TracedLogits if is_in_one_graph() else DeferredLogits).of_linear(
            hidden, weight, bias, self.call
        )
