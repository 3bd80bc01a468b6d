"""The memory in which a forward pass over the vocabulary leaves its work for the backward pass.

Only a device's newest call holds any, so one bound on scratch holds however many calls wait for a
backward pass. An older call does that work again, and gets the same bits.
"""

from collections import defaultdict
from contextlib import suppress
from typing import NamedTuple
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from softfuse._library import Arguments

# The workspace starts with a control block, in which zeros say that it holds no logits.
_CONTROL_BYTES = 256


class Loans(NamedTuple):
    """As `LossMemory` in include/softfuse/loss.h."""

    workspace_bytes: int
    borrows_grad_weight: bool
    starts_gradients: bool


class KeptLogits:
    """A workspace, and the gradients that the forward pass writes to."""

    def __init__(self, arguments: Arguments, loans: Loans) -> None:
        self.loans = loans
        self._layouts = _layouts_of(arguments)
        self._held: list[dict[str, Tensor]] = []

    def fits(self, arguments: Arguments) -> bool:
        """A hook on saved tensors may change a weight's layout, and with it the plan."""
        return _layouts_of(arguments) == self._layouts

    def allocate(self, arguments: Arguments, with_gradients: bool = True) -> dict[str, Tensor]:
        hidden, weight = arguments["hidden"], arguments["weight"]
        release(weight.device)
        lends_hidden = with_gradients and self.loans.starts_gradients and arguments["wants_hidden"]
        lends_weight = with_gradients and self.loans.borrows_grad_weight
        return {
            "workspace": weight.new_empty(self.loans.workspace_bytes, dtype=torch.uint8),
            "grad_hidden": hidden.new_empty(hidden.shape if lends_hidden else 0),
            "grad_weight": weight.new_empty(weight.shape if lends_weight else 0),
        }

    def allocate_without_logits(self, arguments: Arguments) -> dict[str, Tensor]:
        memory = self.allocate(arguments)
        memory["workspace"][:_CONTROL_BYTES].zero_()
        return memory

    def hold(self, memory: dict[str, Tensor]) -> None:
        self._held.append(memory)
        _newest[memory["workspace"].device] = self

    def take(self) -> dict[str, Tensor] | None:
        """For a backward pass, which uses it up."""
        with suppress(IndexError):
            return self._held.pop()
        return None

    def drop(self) -> None:
        self._held.clear()


_newest: WeakValueDictionary[torch.device, KeptLogits] = WeakValueDictionary()


def release(device: torch.device) -> None:
    """Before a call takes scratch of its own."""
    if holder := _newest.get(device):
        holder.drop()


class Forecast:
    """Whether gradients that a forward pass starts are likely to be used.

    They are wasted if another call comes before the backward pass, if none comes, or if a statistic
    has a gradient. A program repeats its steps, so the last one tells. This changes no bit.
    """

    def __init__(self) -> None:
        self._waiting = 0
        self._were_usable = True

    def note_forward(self) -> bool:
        self._waiting += 1
        return self._waiting == 1 and self._were_usable

    def note_backward(self, could_use_them: bool) -> None:
        if self._waiting > 0:
            self._were_usable = could_use_them and self._waiting == 1
        self._waiting = 0


forecasts: defaultdict[torch.device, Forecast] = defaultdict(Forecast)


def _layouts_of(arguments: Arguments) -> list[tuple[tuple[int, ...], int]]:
    weights = (arguments[name] for name in ("weight", "teacher_weight") if name in arguments)
    return [(weight.stride(), weight.data_ptr() % 64) for weight in weights]
