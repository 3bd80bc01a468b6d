import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

import softfuse

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture(autouse=True)
def _beside_the_examples(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)


def test_continuous_batching(device, capsys):
    runpy.run_path(str(EXAMPLES / "continuous_batching.py"))["main"]()
    assert capsys.readouterr().out.count("from dense") == 6


def test_masks_are_drawn_and_right(device, capsys):
    runpy.run_path(str(EXAMPLES / "masks.py"))["main"]()
    report = capsys.readouterr().out
    errors = [*map(float, re.findall("relative error (.*)", report))]
    assert len(errors) == 4
    assert max(errors) < 0.005
    assert "██████████" + "· " * 4 + "▒▒" + "· " * 6 in report.splitlines()


@pytest.mark.slow
def test_the_demo_prints_only_its_table_of_small_errors(device):
    environment = os.environ | {"PYTHONPATH": str(Path(softfuse.__file__).parent.parent)}
    if device == "cpu":
        environment["CUDA_VISIBLE_DEVICES"] = ""
    run = subprocess.run(
        [sys.executable, EXAMPLES / "demo.py"], env=environment, capture_output=True, text=True
    )
    assert (run.returncode, run.stderr) == (0, "")
    report = run.stdout
    assert len(report.splitlines()) == 14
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


@pytest.mark.slow
@pytest.mark.skipif(os.environ.get("HF_HUB_OFFLINE") == "1", reason="downloads a model")
def test_a_pretrained_model_says_and_learns_the_same(capsys):
    runpy.run_path(str(EXAMPLES / "fine_tune.py"))["main"](
        ["--steps=3", "--batch=1", "--length=129"]
    )
    report = capsys.readouterr().out
    eager, ours = re.findall("greedy text: (.*)", report)
    assert ours == eager
    eager_before, eager_after, before, after = map(float, re.findall("perplexity.*: (.*)", report))
    assert before == pytest.approx(eager_before, rel=1e-4)
    assert after == pytest.approx(eager_after, rel=1e-2)
    assert after != before


@pytest.mark.slow
@pytest.mark.skipif(os.environ.get("HF_HUB_OFFLINE") == "1", reason="downloads a model")
def test_post_training_gives_trls_own_losses(capsys):
    runpy.run_path(str(EXAMPLES / "post_training.py"))["main"](
        ["--steps=2", "--batch=1", "--words=6"]
    )
    runs = [
        [*map(float, line.split())] for line in re.findall("losses (.*)", capsys.readouterr().out)
    ]
    assert [len(losses) for losses in runs] == [2] * 4
    for theirs, ours in runs[:2], runs[2:]:
        assert ours == pytest.approx(theirs, rel=0.01)


@pytest.mark.slow
@pytest.mark.skipif(os.environ.get("HF_HUB_OFFLINE") == "1", reason="downloads a model")
def test_8_bits_keep_a_pretrained_models_perplexity(capsys):
    runpy.run_path(str(EXAMPLES / "eight_bits.py"))["main"](["--length=384"])
    exact, rounded, *errors = map(float, re.findall(r"\d+\.\d+", capsys.readouterr().out))
    assert rounded == pytest.approx(exact, rel=0.01)
    assert len(errors) == 30
    assert 0.005 < min(errors) <= max(errors) < 0.06
