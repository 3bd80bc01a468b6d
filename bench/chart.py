"""Draws charts from the results of `python -m bench`."""

import argparse
import json
from pathlib import Path
from statistics import geometric_mean
from typing import Any

from matplotlib import rc_context
from matplotlib.figure import Figure

from bench.harness.case import OURS
from bench.harness.report import speed_over_best_peer

TITLES = {
    "dense": "Attention",
    "backward": "Attention backward",
    "paged": "Paged attention",
    "wide": "Wide heads and TF32",
    "loss": "Linear cross-entropy",
}
# These have too many shapes for charts of their own.
RANDOM_TITLES = {
    "random-dense": "Attention",
    "random-backward": "Attention backward",
    "random-paged": "Paged attention",
    "random-loss": "Linear cross-entropy",
}
WIN, LOSS = "#2a7ab0", "#d1793a"
# Text stays text, and the same results give the same file.
STYLE: Any = {
    "svg.fonttype": "none",
    "svg.hashsalt": OURS,
    "text.parse_math": False,
    "font.size": 9,
}

Speeds = dict[str, float]


def _bars(speeds: Speeds, title: str) -> Figure:
    """Each starts at the peer's speed, so a loss points left."""
    figure = Figure((7, 0.9 + 0.25 * len(speeds)), layout="constrained")
    axes = figure.subplots()
    gains = [speed - 1 for speed in speeds.values()]
    bars = axes.barh([*speeds], gains, left=1, color=[LOSS if gain < 0 else WIN for gain in gains])
    axes.bar_label(bars, [f"{speed:.2f}x" for speed in speeds.values()], padding=3)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.use_sticky_edges = False
    axes.margins(x=0.12, y=0.02)
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_title(title, loc="left")
    axes.set_xlabel("Speed over the fastest peer on each shape")
    return figure


def draw(record: dict[str, Any], folder: Path) -> None:
    """One chart for each suite in TITLES that was run, and headline.svg with all the means."""
    suites = {
        suite: {
            result["name"]: speed
            for result in record.get(suite, [])
            if (speed := speed_over_best_peer(result["microseconds"]))
        }
        for suite in TITLES | RANDOM_TITLES
    }
    charts = {suite: (suites[suite], title) for suite, title in TITLES.items() if suites[suite]}
    means = {
        f"{title}, {len(speeds)} {kind} shapes": geometric_mean(speeds.values())
        for kind, titles in (("random", RANDOM_TITLES), ("tuned", TITLES))
        for suite, title in titles.items()
        if (speeds := suites[suite])
    }
    charts["headline"] = means, "Geometric means"
    folder.mkdir(parents=True, exist_ok=True)
    with rc_context(STYLE):
        for name, (speeds, title) in charts.items():
            figure = _bars(speeds, f"{title}, on {record['device']}")
            figure.savefig(folder / f"{name}.svg", metadata={"Date": None, "Creator": None})


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.chart", description=__doc__)
    parser.add_argument("results", nargs="+", type=Path, help="a later file's suites win")
    parser.add_argument("--into", type=Path, default=Path("docs/charts"))
    options = parser.parse_args()
    record: dict[str, Any] = {}
    for path in options.results:
        results = json.loads(path.read_text())
        if not results.keys() & TITLES.keys():
            parser.error(f"{path} has none of the suites {', '.join(TITLES)}")
        record |= results
    draw(record, options.into)


if __name__ == "__main__":
    main()
