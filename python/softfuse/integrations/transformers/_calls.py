"""The state of one call of a patched model, which other threads do not see."""

import threading
from dataclasses import dataclass


@dataclass(eq=False)
class Call:
    """Hooks in the autograd graph refer to this, so it refers to no tensor and no module."""

    head_id: int
    is_over: bool = False
    has_loss: bool = False
    loss_has_gradient: bool = False
    logits_have_hooks: bool = False


# The compiler traces through a thread's variable, and would break its graph at a context's.
running = threading.local()


def running_call() -> Call | None:
    return getattr(running, "call", None)
