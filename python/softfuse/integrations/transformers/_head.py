"""Makes a model's head defer its logits while the model is called with labels."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor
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

_LINEAR = torch._C._nn.linear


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


@eager_unless_one_graph
def check_not_quantised(head: Any, remedy: str) -> None:
    """Such a weight is packed into integers, has 8 bits, or is a tensor of its library's own."""
    for tensor in (*head.parameters(), *head.buffers()):
        is_plain = (
            type(tensor) in (Tensor, torch.nn.Parameter, DTensor) and tensor.is_floating_point()
        )
        if tensor.dim() > 1 and not (is_plain and tensor.element_size() > 1):
            raise NotImplementedError(
                f"softfuse: the head is quantised, and our loss needs its plain weight; {remedy} "
                "to get our attention and keep its own loss"
            )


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
        # With that flag, TRL's forward lies further in, and applies the head itself.
        if argument(model, "labels", args, kwargs) is not None and not kwargs.get("fused_lm_head"):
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
        head = self._wrap_head(model)
        head_id, outer = id(head), running_call()
        # A model that was patched again under another library's wrapper comes here twice.
        if outer is not None and outer.head_id == head_id:
            return forward(*args, **kwargs)
        if model.loss_function is not self.loss:
            if self.loss.terms:
                raise self.loss.bypassed()
            return forward(*args, **kwargs)
        check_not_quantised(head, "load the model again, and patch it with loss=False")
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
    # ZeRO-3 frees the weight before the loss can read it, and so does FSDP if it wraps the head.
    is_partitioned = hasattr(head.weight, "ds_id")
    is_freed = is_partitioned or any(isinstance(module, FSDPModule) for module in head.modules())
    with _DeferLinear(call, len(head.weight), is_freed):
        if is_partitioned and _is_linear(head):
            return _plain_linear(head, forward, *args, **kwargs)
        for layer in filter(_is_linear, head.modules() if is_partitioned else ()):
            wrap_method(layer, "forward", _plain_linear)
        return forward(*args, **kwargs)


def _is_linear(module: torch.nn.Module) -> bool:
    return type(module).forward is torch.nn.Linear.forward


def _plain_linear(layer: Any, forward: Any, /, input: Tensor) -> Any:
    """ZeRO-3 replaces `functional.linear` by an autograd function, which no mode can see."""
    if running_call() is None:
        return forward(input)
    # The backward pass may find the weight itself partitioned.
    return _LINEAR(input, layer.weight.view_as(layer.weight), layer.bias)


class _DeferLinear(TorchFunctionMode):
    """Inside the head, defers each GEMM that has a column for every id of the vocabulary."""

    def __init__(self, call: Call, vocab_size: int, copies_weights: bool) -> None:
        super().__init__()
        self.call, self.vocab_size, self.copies_weights = call, vocab_size, copies_weights

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not _LINEAR or kwargs or len(args[1]) != self.vocab_size:
            return func(*args, **(kwargs or {}))
        hidden, weight, bias = args[0], args[1], args[2] if len(args) > 2 else None
        # A distributed weight is a subclass.
        if type(weight) not in (Tensor, torch.nn.Parameter):
            raise unserved_head()
        if self.copies_weights:
            weight, bias = weight.clone(), None if bias is None else bias.clone()
        return (TracedLogits if is_in_one_graph() else DeferredLogits).of_linear(
            hidden, weight, bias, self.call
        )
