"""Results as a Markdown table."""

from collections.abc import Sequence
from statistics import geometric_mean

from bench.case import OURS, Result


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


def table(results: Sequence[Result]) -> str:
    names = list(dict.fromkeys(name for result in results for name in result.microseconds))
    rows = []
    for result in results:
        ours = result.microseconds[OURS]
        times = [*map(result.microseconds.get, names), result.target_us]
        rates = [f"{result.flop / ours / 1e6:.0f}", f"{result.bytes_moved / ours / 1e6:.2f}"]
        rows.append([result.name, *map(_time, times), *rates, f"{result.floor_us / ours:.0%}"])

    lines = markdown(["Shape", *names, "Target", "TFLOP/s", "TB/s", "Share of floor"], rows)
    raced = [result.microseconds for result in results if len(result.microseconds) > 1]
    ratios_by_peer = {
        peer: [times[peer] / times[OURS] for times in raced if peer in times] for peer in names[1:]
    }
    if sum(not name.startswith(OURS) for name in names) > 1:
        ratios_by_peer["the best peer"] = [
            min(others) / times[OURS]
            for times in raced
            if (others := [times[peer] for peer in times if not peer.startswith(OURS)])
        ]
    lines += [speed_line(f"Speed over {peer}", ratios) for peer, ratios in ratios_by_peer.items()]
    for result in results:
        lines += [f"{peer} left {result.name}: {why}" for peer, why in result.refusals.items()]
    return "\n".join(lines)
