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
    lines = [line for line in capsys.readouterr().out.splitlines() if "relative error" in line]
    assert len(lines) == 6
    assert all(float(line.split()[-1]) < 0.01 for line in lines)
