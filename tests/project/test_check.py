"""`python -m softfuse check`."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import softfuse
from softfuse import _check
from softfuse._check_calls import every_call
from tests.helpers import variants


@pytest.mark.slow
def test_the_command_finds_every_kernel_right(device):
    environment = os.environ | {"PYTHONPATH": str(Path(softfuse.__file__).parent.parent)}
    command = [sys.executable, "-m", "softfuse", "check", "--device", device]
    run = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert (run.returncode, run.stderr) == (0, ""), run.stdout
    assert run.stdout.startswith(f"softfuse {softfuse.__version__}, built for")
    assert f"All {run.stdout.count(' ok')} kernels are right." in run.stdout


class WrongGradient(torch.autograd.Function):
    forward = staticmethod(lambda _, tensor: tensor.clone())
    backward = staticmethod(lambda _, gradient: gradient * 1.05)


@pytest.mark.parametrize(
    "spoil", [lambda out: out * 1.05, lambda out: out * torch.nan, WrongGradient.apply]
)
def test_a_wrong_result_fails_it(spoil, monkeypatch, capsys):
    def wrong(*args, attention=softfuse.attention, **kwargs):
        return spoil(attention(*args, **kwargs))

    wrong.__module__ = softfuse.attention.__module__
    monkeypatch.setattr(softfuse, "attention", wrong)
    monkeypatch.setattr(_check, "every_call", lambda: every_call()[:1])
    assert not _check.check("cpu")
    assert re.search(r"attention_forward_\w+ +\S+  WRONG", capsys.readouterr().out)


def test_an_error_fails_it_and_is_quoted(capsys):
    assert not _check.check("nowhere")
    assert re.search("could not start: .*nowhere", capsys.readouterr().out)


@pytest.mark.skipif(
    "90a" not in torch.ops.softfuse.built_for_gpus(), reason="needs all GPU kernels"
)
@pytest.mark.parametrize(
    ("backend", "families"),
    [
        ("sm80", ["attention"]),
        ("sm90", ["attention", "attention_8bit", "attention_mla", "attention_wide"]),
    ],
)
def test_its_calls_reach_every_forward_kernel(backend, families):
    reached = set()
    for call in every_call():
        arguments = _check._placed(call, torch.device("meta"), backend)
        if call.operator in ("attention", "paged_attention") and (
            kernel := _check.choose_kernel(call, arguments)
        ):
            reason = softfuse.explain(getattr(softfuse, call.operator), **arguments).reason
            # The rows for few queries share their names with others, but not their tiles.
            tile = re.search(r"A tile is (\d+) queries of (\d+) heads", reason)
            name = (
                kernel
                if "wide" in kernel and backend == "sm90"
                else re.sub("b?float16|float8_e4m3fn|tf32|fp32", "", kernel)
            )
            reached.add((name, int(tile[1]) * int(tile[2]) if backend == "sm80" else 0))
    rows = [row for family in families for row in variants.rows(backend, family)]
    assert len(reached) == sum(budget != "kNone" for row in rows for budget in row[-1])
