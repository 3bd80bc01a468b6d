"""What the Python fronts of the operators on the vocabulary share."""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from softfuse import _arguments
from softfuse._library import Arguments
from softfuse._shared_cast import shared_cast
from softfuse._vocab_ops import refuse_gradient


def check_constant(name: str, value: Any) -> None:
    if isinstance(value, Tensor) and value.requires_grad and torch.is_grad_enabled():
        refuse_gradient(name)


def check_split(process_group: Any, vocab_start: int) -> None:
    if process_group is None and vocab_start != 0:
        raise ValueError(f"softfuse: vocab_start is {vocab_start}, but there is no process_group")


def add_reduction(arguments: Arguments, reduction: str, divisor: float | Tensor | None) -> None:
    arguments["reduction"] = _arguments.choice(
        "reduction", reduction, _arguments.REDUCTIONS, "one of"
    )
    if divisor is None:
        return
    check_constant("divisor", divisor)
    if not isinstance(divisor, Tensor) and torch.compiler.is_compiling():
        # A number would be compiled in, and this one changes with every step.
        divisor = arguments["hidden"].new_ones((), dtype=torch.float64) * divisor
    arguments.update(_arguments.tensor_or_number("divisor", divisor))


def add_backend(arguments: Arguments, backend: str | None) -> None:
    if backend is not None:
        arguments["backend"] = _arguments.choice("backend", backend, _arguments.BACKENDS)


def follow_autocast(arguments: Arguments, hidden: str = "hidden", weight: str = "weight") -> None:
    if dtype := _arguments.autocast_type(arguments[hidden]):
        arguments[hidden] = _arguments.autocast(arguments[hidden], dtype)
        arguments[weight] = shared_cast(arguments[weight], dtype)


def check_option_names(function: str, given: Collection[str], allowed: Collection[str]) -> None:
    if unknown := {*given} - {*allowed}:
        raise TypeError(f"softfuse: {function} has no option {min(unknown)!r}")
