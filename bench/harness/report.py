"""Results as a Markdown table."""

from collections.abc import Callable, Mapping, Sequence
from math import inf
from statistics import geometric_mean
from typing import Any

from bench.harness.case import OURS, Result


def _time(microseconds: float | None) -> str:
    if microseconds is None:
        return ""
    return f"{microseconds:.1f}" if microseconds < 100 else f"{microseconds:,.0f}"


def markdown(heading: Sequence[str], rows: Sequence[Sequence[str]]) -> list[str]:
    rule = ["---", *["--:"] * (len(heading) - 1)]
    return [f"| {' | '.join(row)} |" for row in (heading, rule, *rows)] + [""]


def speed_line(who: str, ratios: Sequence[float]) -> str:
    return (
        f"{who} on {len(ratios)} shapes: {geometric_mean(ratios):.2f}x as a geometric mean, "
        f"from {min(ratios):.2f}x to {max(ratios):.2f}x."
    )


def speed_over_best_peer(times: Mapping[str, float]) -> float | None:
    peers = [time for name, time in times.items() if not name.startswith(OURS)]
    return min(peers) / times[OURS] if peers else None


def worst_first(table: Callable[[Sequence[Any]], str]) -> Callable[[Sequence[Any]], str]:
    return lambda results: table(
        sorted(results, key=lambda result: speed_over_best_peer(result.microseconds) or inf)
    )


def table(results: Sequence[Result]) -> str:
    names = list(dict.fromkeys(name for result in results for name in result.microseconds))
    rows = []
    for result in results:
        ours = result.microseconds[OURS]
        times = [*map(result.microseconds.get, names), result.target_us]
        rates = [f"{result.flop / ours / 1e6:.0f}", f"{result.bytes_moved / ours / 1e6:.2f}"]
        speed = speed_over_best_peer(result.microseconds)
        shares = [f"{speed:.2f}x" if speed else "", f"{result.floor_us / ours:.0%}"]
        rows.append([result.name, *map(_time, times), *rates, *shares])

    figures = ["Target", "TFLOP/s", "TB/s", "Over best peer", "Share of floor"]
    lines = markdown(["Shape", *names, *figures], rows)
    raced = [result.microseconds for result in results if len(result.microseconds) > 1]
    ratios_by_peer = {
        peer: [times[peer] / times[OURS] for times in raced if peer in times] for peer in names[1:]
    }
    if sum(not name.startswith(OURS) for name in names) > 1:
        ratios_by_peer["the best peer"] = [*filter(None, map(speed_over_best_peer, raced))]
    lines += [speed_line(f"Speed over {peer}", ratios) for peer, ratios in ratios_by_peer.items()]
    for result in results:
        lines += [f"{peer} left {result.name}: {why}" for peer, why in result.refusals.items()]
    return "\n".join(lines)
