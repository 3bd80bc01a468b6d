"""How the examples with pretrained models measure memory."""

import gc
from collections.abc import Callable

import torch
from torch.profiler import ProfilerActivity, profile

ON_GPU = torch.cuda.is_available()


def peak_mib(call: Callable[[], object]) -> float:
    """Beyond what is held before the call."""
    gc.collect()
    if ON_GPU:
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        call()
        return (torch.cuda.max_memory_allocated() - before) / 2**20
    with profile(
        activities=[ProfilerActivity.CPU], profile_memory=True, acc_events=True
    ) as profiler:
        call()
    events = profiler.profiler.kineto_results.events()
    changes = sorted((e.start_ns(), e.nbytes()) for e in events if e.name() == "[memory]")
    return torch.tensor([size for _, size in changes]).cumsum(0).max().item() / 2**20
