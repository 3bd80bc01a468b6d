"""The memory in which a forward pass over the vocabulary leaves logits for its backward pass.

Only a device's newest call holds any, so one bound on scratch holds however many calls wait for a
backward pass. An older call computes its logits again, and gets the same bits.
"""

from contextlib import suppress
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from softfuse._library import Arguments

# The workspace starts with a control block, in which zeros say that it holds no logits.
_CONTROL_BYTES = 256


class KeptLogits:
    """A workspace, and the weight's gradient if logits wait there too."""

    def __init__(self, arguments: Arguments, workspace_bytes: int, borrows_gradient: bool) -> None:
        self._workspace_bytes, self._borrows_gradient = workspace_bytes, borrows_gradient
        self._layouts = _layouts_of(arguments)
        self._held: list[tuple[Tensor, Tensor]] = []

    def fits(self, arguments: Arguments) -> bool:
        """A hook on saved tensors may change a weight's layout, and with it the plan."""
        return _layouts_of(arguments) == self._layouts

    def allocate(self, weight: Tensor) -> tuple[Tensor, Tensor]:
        release(weight.device)
        return (
            weight.new_empty(self._workspace_bytes, dtype=torch.uint8),
            weight.new_empty(weight.shape if self._borrows_gradient else 0),
        )

    def hold(self, memory: tuple[Tensor, Tensor]) -> None:
        self._held.append(memory)
        _newest[memory[0].device] = self

    def take(self, weight: Tensor) -> tuple[Tensor, Tensor]:
        """For a backward pass, which uses the logits up."""
        with suppress(IndexError):
            return self._held.pop()
        workspace, gradient = self.allocate(weight)
        workspace[:_CONTROL_BYTES].zero_()
        return workspace, gradient

    def drop(self) -> None:
        self._held.clear()


_newest: WeakValueDictionary[torch.device, KeptLogits] = WeakValueDictionary()


def release(device: torch.device) -> None:
    """Before a call takes scratch of its own."""
    if holder := _newest.get(device):
        holder.drop()


def _layouts_of(arguments: Arguments) -> list[tuple[tuple[int, ...], int]]:
    weights = (arguments[name] for name in ("weight", "teacher_weight") if name in arguments)
    return [(weight.stride(), weight.data_ptr() % 64) for weight in weights]
