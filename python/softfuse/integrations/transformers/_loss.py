"""softfuse.linear_cross_entropy, as a model's `loss_function`."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers.loss.loss_utils import ForCausalLMLoss

from softfuse._loss import linear_cross_entropy
from softfuse.integrations.transformers._calls import Call, running_call
from softfuse.integrations.transformers._logits import DeferredLogits
from softfuse.integrations.transformers._methods import (
    eager_unless_one_graph,
    is_in_one_graph,
    only_inlined,
)
from softfuse.integrations.transformers._traced_logits import TracedLogits


def unserved_head() -> NotImplementedError:
    return NotImplementedError(
        "softfuse: this model has a loss of its own, or does more between its head and its loss "
        "than scale, cap and add GEMMs; load it again, and patch it with loss=False"
    )


def _note_gradient(call: Call, gradient: Tensor | None) -> None:
    if gradient is None:
        return
    if call.logits_have_hooks:
        raise NotImplementedError(
            "softfuse: the logits have a hook or retain their gradient, but the loss's gradient "
            "does not pass through them; load the model again, and patch it with loss=False"
        )
    call.loss_has_gradient = True


class Loss:
    def __init__(self) -> None:
        self.options: dict[str, Any] = {}

    @property
    def terms(self) -> list[str]:
        """The options that change the loss's value, and that no other loss would apply."""
        return [name for name in ("label_smoothing", "z_loss") if self.options.get(name)]

    def bypassed(self) -> NotImplementedError:
        return NotImplementedError(
            f"softfuse: patch was given {' and '.join(self.terms)}, which only the model's own "
            "loss applies, and this loss is computed outside the model (as with a Trainer's "
            "compute_loss_func or label_smoothing_factor); call the model with labels and use its "
            "loss, or patch it again without that"
        )

    @only_inlined
    def guard(self, output: Any) -> None:
        """A backward pass through `output` raises, unless it comes from this call's loss too."""
        # One graph with labels gives out only its loss and its logits, which guard themselves.
        if not (is_in_one_graph() and running_call() is not None):
            self._guard(output)

    @torch.compiler.disable
    def _guard(self, output: Any) -> None:
        if not isinstance(output, Tensor) or output.grad_fn is None:
            return
        call = running_call()

        def check() -> None:
            if call is None or not call.loss_has_gradient:
                raise self.bypassed()

        def hook(gradients: tuple[Tensor | None, ...]) -> None:
            # The loss's turn may come after that of the logits.
            if any(gradient is not None for gradient in gradients):
                torch.autograd.Variable._execution_engine.queue_callback(check)

        output.grad_fn.register_prehook(hook)

    @eager_unless_one_graph
    def __call__(
        self,
        logits: Tensor,
        labels: Tensor,
        vocab_size: int,
        num_items_in_batch: Any = None,
        ignore_index: int = -100,
        shift_labels: Tensor | None = None,
        **_: Any,
    ) -> Tensor:
        divisor = num_items_in_batch
        if isinstance(divisor, Tensor) and divisor.dtype in (torch.bfloat16, torch.float16):
            raise ValueError(
                f"softfuse: num_items_in_batch is {divisor.dtype}, which rounds it (FSDP casts a "
                "model's float inputs); give it as an integer tensor or a number"
            )
        if not isinstance(logits, (DeferredLogits, TracedLogits)) or logits.formula is None:
            if running_call() is not None:
                raise unserved_head()
            # A trainer may call this itself, with logits that already exist.
            if self.terms:
                raise self.bypassed()
            theirs: Tensor = ForCausalLMLoss(
                logits, labels, vocab_size, divisor, ignore_index, shift_labels
            )
            return theirs

        if logits.call.is_over:
            logits.check_inputs()
        inputs = logits.formula.as_options()
        device = inputs["hidden"].device
        targets = labels if shift_labels is None else shift_labels.reshape(logits.shape[:-1])
        loss: Tensor = linear_cross_entropy(
            targets=targets.to(device),
            shift=int(shift_labels is None),
            ignore_index=ignore_index,
            divisor=divisor.to(device) if isinstance(divisor, Tensor) else divisor,
            **inputs,
            **self.options,
        )
        # ZeRO-3 must gather the head's parameters again before their gradients arrive.
        for mark in logits.formula.marks:
            loss = mark.apply(loss)
        logits.call.has_loss = True
        if isinstance(logits, TracedLogits):
            logits.loss = self
        elif loss.requires_grad:
            loss.register_hook(partial(_note_gradient, logits.call))
        return loss
