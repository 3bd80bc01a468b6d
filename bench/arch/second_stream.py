"""How long another stream's kernel takes beside a long call, with and without `max_sms`."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from bench.harness.report import markdown
from bench.harness.timing import Call
from bench.ops.kv_cache.paged import Batch


@dataclass(frozen=True)
class Result:
    name: str
    microseconds: dict[str, float]


@dataclass(frozen=True)
class Case:
    """The other kernel fills the SMs that `max_sms` leaves."""

    shape: dict[str, Any]

    def measure(self, rounds: int) -> Result:
        from bench.harness.holder import Holder  # The other suites need no Triton.

        batch, holder, limit = Batch(self.shape), Holder(), self.shape["max_sms"]
        spare = torch.cuda.get_device_properties().multi_processor_count - limit
        calls: dict[str, Call] = {
            "Alone": lambda: None,
            "Beside max_sms": batch.ours(max_sms=limit)[0],
            "Beside no limit": batch.ours()[0],
        }

        def median(call: Call) -> float:
            _, *warm = (holder.microseconds_to_fill(spare, call) for _ in range(1 + rounds))
            return statistics.median(warm)

        return Result(self.shape["name"], {name: median(call) for name, call in calls.items()})


def table(results: Sequence[Result]) -> str:
    heading = ["Shape", *(f"{name}, us" for name in results[0].microseconds)]
    rows = [[row.name, *(f"{us:,.0f}" for us in row.microseconds.values())] for row in results]
    return "\n".join(markdown(heading, rows))
