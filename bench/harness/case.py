"""One shape of a suite: who competes on it, and how their results are checked."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from bench.harness.timing import race

OURS = "softfuse"
# The ceilings measured on an H100 80GB HBM3.
PEAK_FLOP_PER_US = 800e6
PEAK_BYTES_PER_US = 3.05e6
LAUNCH_US = 3
# Rounding to bfloat16 leaves about 0.003; a wrong mask or scale leaves far more.
LARGEST_ERROR = 0.008
# A float32 row must not be won in a narrower type.
LARGEST_ERROR_AT = {"tf32": 0.002, "fp32": 2e-5}

Cycle = Sequence[Callable[[], Tensor]]


@dataclass(frozen=True)
class Result:
    name: str
    microseconds: dict[str, float]
    errors: dict[str, float]
    refusals: dict[str, str]
    flop: float
    bytes_moved: float
    floor_us: float
    target_us: float | None


@dataclass(frozen=True)
class Case:
    shape: dict[str, Any]
    flop: float
    bytes_moved: float
    # A contender's calls take turns, so that none finds its inputs in L2. The first is checked.
    # Of several that are called "peer: setting", the fastest counts.
    contenders: dict[str, Cycle]
    # The part of a result that is checked, and its float64 value.
    sample: Callable[[Tensor], Tensor]
    exact: Tensor
    exact_for_peers: Tensor
    peak_flop_per_us: float = PEAK_FLOP_PER_US
    is_eager: bool = False
    largest_error: float = LARGEST_ERROR
    largest_error_of_peers: float | None = None  # If it is another
    # These are checked in the place of the contenders, whose results are random or scaled.
    checked: dict[str, Cycle] | None = None

    def measure(self, rounds: int) -> Result:
        errors, refusals = {}, {}
        for name, cycle in self.contenders.items():
            try:
                result = cycle[0]()
                errors[name] = self._check(
                    name, self.checked[name][0]() if self.checked else result
                )
            except RuntimeError as refusal:
                if name.startswith(OURS):
                    raise
                refusals[name] = str(refusal).splitlines()[0]
        raced = race({name: self.contenders[name] for name in errors}, rounds, self.is_eager)
        times: dict[str, float] = {}
        for name, time in raced.items():
            contender = name.partition(":")[0]
            times[contender] = min(time, times.get(contender, time))
        floor = max(
            self.flop / self.peak_flop_per_us, LAUNCH_US + self.bytes_moved / PEAK_BYTES_PER_US
        )
        figures = (self.flop, self.bytes_moved, floor, self.shape.get("target_us"))
        return Result(self.shape["name"], times, errors, refusals, *figures)

    def _check(self, name: str, out: Tensor) -> float:
        exact, largest = self.exact_for_peers, self.largest_error_of_peers or self.largest_error
        if name.startswith(OURS):
            exact = self.exact
            largest = LARGEST_ERROR_AT.get(self.shape.get("precision", ""), self.largest_error)
        error = float((self.sample(out) - exact).norm() / exact.norm())
        if not error <= largest:
            raise RuntimeError(f"wrong result on {self.shape['name']}: relative error {error:.3g}")
        return error
