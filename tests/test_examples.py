import re
import runpy
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parent.parent / "examples"


def test_continuous_batching(device, capsys):
    runpy.run_path(str(EXAMPLES / "continuous_batching.py"))["main"]()
    assert capsys.readouterr().out.count("from dense") == 6


@pytest.mark.slow
def test_the_demo_reports_small_errors(capsys):
    runpy.run_path(str(EXAMPLES / "demo.py"), run_name="__main__")
    report = capsys.readouterr().out
    ours, theirs = map(int, re.findall(r"(\d+) MiB", report))
    assert 0 < ours < theirs / 2
    lines = [line for line in report.splitlines() if "relative error" in line]
    assert len(lines) == 8
    assert all(float(line.split()[-1]) < 0.01 for line in lines)


@pytest.mark.slow
def test_training_follows_pytorch():
    ours, theirs = (
        run.losses for run in runpy.run_path(str(EXAMPLES / "train.py"))["main"](300).values()
    )
    assert ours[-20:].mean() < 0.8 * ours[0]
    assert (ours - theirs).abs().max() < 0.02
