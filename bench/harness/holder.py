"""Holds SMs from another stream, as a collective does. Importing it needs Triton."""

import time
from collections.abc import Callable

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import globaltimer

# Hopper's kernels leave at most 8 registers a lane in each quarter of an SM, which one small warp
# such as that of `torch.cuda._sleep` might fit. Eight warps in each quarter cannot.
WARPS = 32
# It gives up after this long, so that a kernel that waits for it does not hang.
DEADLINE_NS = 1_000_000_000
CTAS_PER_SM = 2
FILL_NS = 1_000_000
# Long enough for a call to have started.
HEAD_START_S = 0.001


@triton.jit
def _hold(is_released, deadline_ns):  # type: ignore[no-untyped-def]
    end = globaltimer() + deadline_ns
    while (tl.load(is_released, volatile=True) == 0) & (globaltimer() < end):
        tl.inline_asm_elementwise(
            "nanosleep.u32 100000; mov.u32 $0, 0;", "=r", [], tl.int32, is_pure=False, pack=1
        )


class Holder:
    def __init__(self) -> None:
        self.stream = torch.cuda.Stream()
        self.is_released = torch.zeros(1, dtype=torch.int32, device="cuda")
        # Loading a kernel can wait for those that run, so load the one that releases it now.
        self.is_released.fill_(1)

    def during(self, measure: Callable[[], float]) -> float | None:
        """What `measure` gives, or None if the SM was not held to its end.

        It must pause before its first launch, and then wait for its own stream only.
        """
        self.is_released.fill_(0)
        torch.cuda.synchronize()
        with torch.cuda.stream(self.stream):
            _hold[(1,)](self.is_released, DEADLINE_NS, num_warps=WARPS)
        # Also makes sure that the driver has sent the launch.
        was_held = not self.stream.query()
        result = measure()
        was_held &= not self.stream.query()
        self.is_released.fill_(1)
        torch.cuda.synchronize()
        return result if was_held else None

    def microseconds_to_fill(self, sms: int, call: Callable[[], object]) -> float:
        """The time of a kernel that fills `sms` SMs for FILL_NS, and is launched during `call`."""
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        self.is_released.fill_(0)
        torch.cuda.synchronize()
        call()
        time.sleep(HEAD_START_S)
        with torch.cuda.stream(self.stream):
            start.record()
            _hold[(CTAS_PER_SM * sms,)](self.is_released, FILL_NS, num_warps=WARPS)
            end.record()
        torch.cuda.synchronize()
        return 1e3 * float(start.elapsed_time(end))
