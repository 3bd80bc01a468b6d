"""How every figure is measured."""

import statistics
import time
from collections.abc import Callable, Mapping, Sequence

import torch

Call = Callable[[], object]

BURST_US = 10_000
# The card throttles under sustained load, which would punish whoever runs later.
PAUSE_S = 0.05
# A graph shorter than this would show the gaps between replays.
GRAPH_US = 500
# The GPU waits while the host, slow after its pause, queues a burst's first call.
HEAD_START_CYCLES = 3_000_000


def _elapsed_us(call: Call, repeats: int) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda._sleep(HEAD_START_CYCLES)
    start.record()
    for _ in range(repeats):
        call()
    end.record()
    end.synchronize()
    return 1e3 * float(start.elapsed_time(end)) / repeats


def _capture(calls: Sequence[Call]) -> Call:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
        for call in calls:
            call()
    graph.replay()
    return graph.replay


class Burst:
    """A cycle of calls for about BURST_US, or once if it is longer; as a graph unless eager."""

    def __init__(self, cycle: Sequence[Call], is_eager: bool) -> None:
        self.replay = (lambda: [call() for call in cycle]) if is_eager else _capture(cycle)
        cycle_us = _elapsed_us(self.replay, 2)
        cycles = 1 if is_eager else max(1, round(GRAPH_US / cycle_us))
        if cycles > 1:
            self.replay = _capture([*cycle] * cycles)
        self.calls = cycles * len(cycle)
        self.repeats = max(1, round(BURST_US / (cycles * cycle_us)))

    def microseconds_per_call(self) -> float:
        time.sleep(PAUSE_S)
        return _elapsed_us(self.replay, self.repeats) / self.calls


def race(
    cycles: Mapping[str, Sequence[Call]], rounds: int, is_eager: bool = False
) -> dict[str, float]:
    """The median microseconds for a call of each contender, taking turns in bursts."""
    bursts = {name: Burst(cycle, is_eager) for name, cycle in cycles.items()}
    times = [
        {n: burst.microseconds_per_call() for n, burst in bursts.items()} for _ in range(rounds)
    ]
    return {name: statistics.median(lap[name] for lap in times) for name in bursts}


def host_microseconds(call: Call, rounds: int) -> float:
    """How long an eager call holds the CPU. The runs are too short to fill the launch queue."""
    repeats = 200

    def once() -> float:
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(repeats):
            call()
        return 1e6 * (time.perf_counter() - start) / repeats

    return statistics.median(once() for _ in range(rounds))


def added_microseconds(call: Call, baseline: Call, rounds: int) -> float:
    """In turns, since a host's speed drifts."""
    return statistics.median(
        host_microseconds(call, 1) - host_microseconds(baseline, 1) for _ in range(rounds)
    )
