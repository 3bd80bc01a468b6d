"""All operators at once from several threads: no hang, no growth in memory, and the same bits.

On a GPU each thread has a stream, and replays graphs too, while another kernel holds an SM.
"""

import gc
import time
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import nullcontext
from random import Random

import pytest
import torch
from torch.utils._pytree import tree_leaves

import softfuse
from tests.helpers import calls
from tests.helpers.checks import capture

pytestmark = pytest.mark.slow

THREADS = 4
DIFFERENTIABLE = (calls.gradients, calls.loss, calls.log_probs, calls.divergence)


class Job:
    """A call whose first input takes turns between two values."""

    def __init__(self, kind, random):
        call = kind(random, {})
        self.name, self.function = kind.__name__, call.function
        self.given = dict(enumerate(call.tensors)) | call.options
        self.count = len(call.tensors)
        self.input = next(iter(self.given.values()))
        self.values = [self.input.clone(), (self.input.float() / 2).to(self.input.dtype)]
        self.leaves = [*self.given][:2] if kind in DIFFERENTIABLE else []
        if kind is calls.gradients:
            self.given["deterministic"] = True
        self.expected = [[t.clone() for t in self.run(turn)] for turn in (0, 1)]
        self.graph = capture(self._call) if self.input.is_cuda and not self.leaves else None

    def _call(self):
        leaves = {key: self.given[key].detach().requires_grad_() for key in self.leaves}
        given = self.given | leaves
        tensors = [given.pop(place) for place in range(self.count)]
        results = self.function(*tensors, **given)
        results = tensors[2:4] if self.function is softfuse.write_kv_cache else tree_leaves(results)
        gradients = torch.autograd.grad(results[0].sum(), [*leaves.values()]) if leaves else []
        return [tensor.detach() for tensor in (*results, *gradients)]

    def run(self, turn, may_replay=False):
        self.input.copy_(self.values[turn])
        if not may_replay or self.graph is None:
            return self._call()
        graph, results = self.graph
        graph.replay()
        return results


def mix(jobs, stream, seconds, seed):
    """Counts on the device, so that the host runs ahead of it."""
    random, end = Random(seed), time.monotonic() + seconds
    with torch.cuda.stream(stream) if stream else nullcontext():
        changes = torch.zeros(len(jobs), dtype=torch.int64, device=jobs[0].input.device)
        while True:
            for index in random.sample(range(len(jobs)), len(jobs)):
                job, turn = jobs[index], random.randrange(2)
                results = job.run(turn, may_replay=random.random() < 0.5)
                for actual, expected in zip(results, job.expected[turn], strict=True):
                    changes[index] += (actual.double() != expected.double()).sum()
            if time.monotonic() > end:
                return [job.name for job, n in zip(jobs, changes.tolist(), strict=True) if n]


def bytes_held(device):
    gc.collect()
    if device == "cuda":
        return torch.cuda.memory_allocated()
    tensors = (item for item in gc.get_objects() if type(item) is torch.Tensor)
    return sum(t.untyped_storage().nbytes() for t in tensors if torch._C._has_storage(t))


def test_soak(device, request):
    random, seconds = Random(0), request.config.getoption("--soak-seconds")
    kinds = [*dict.fromkeys(calls.KINDS)] * (THREADS if device == "cuda" else 1)
    random.shuffle(kinds)
    jobs = [Job(kind, random) for kind in kinds]
    streams, holder = [None] * THREADS, None
    if device == "cuda":
        from bench.harness.holder import Holder

        streams, holder = [torch.cuda.Stream() for _ in range(THREADS)], Holder()
        torch.cuda.synchronize()

    held = []
    with ThreadPoolExecutor(THREADS) as pool:
        for share in 0.1, 0.9:
            runs = [
                pool.submit(mix, jobs[index::THREADS], stream, share * seconds, index)
                for index, stream in enumerate(streams)
            ]
            while holder and wait(runs, 0).not_done:
                holder.during(lambda: time.sleep(0.5))
            assert [name for run in runs for name in run.result()] == []
            held.append(bytes_held(device))
    assert held[1] <= held[0]
