"""`python -m softfuse check`: does each kernel give right results on this machine?"""

import math
import platform
import sys
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import softfuse
from softfuse._check_calls import Call, every_call

# Relative L2 errors. Rounding leaves under a third of these, and a wrong index or mask far more.
TOLERANCES: dict[torch.dtype | str, float] = {
    torch.bfloat16: 2e-2,
    torch.float16: 4e-3,
    "fp8": 0.12,
    "tf32": 4e-3,
    "fp32": 1e-4,
    torch.float32: 1e-4,
}
_WITHOUT_BACKENDS = ("merge_attention", "write_kv_cache")


def _placed(call: Call, device: torch.device, backend: str | None) -> dict[str, Any]:
    # Values that are the keys stay so.
    copies: dict[int, Tensor] = {}

    def place(name: str, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        copy = value.to(device, copy=True).requires_grad_(name in call.differentiated)
        return copies.setdefault(id(value), copy)

    forced = {} if call.operator in _WITHOUT_BACKENDS else {"backend": backend}
    return {name: place(name, value) for name, value in call.arguments.items()} | forced


def _results(function: Callable[..., Any], call: Call, arguments: dict[str, Any]) -> list[Tensor]:
    """All that the call returns or writes, and its gradients, as float64 on the CPU."""
    returned = function(**arguments)
    if returned is None:
        returned = [arguments[name] for name in arguments if name.endswith(("_cache", "_scale"))]
    results = [returned] if isinstance(returned, Tensor) else [*returned]
    if call.differentiated:
        upstream = [torch.arange(r.numel()).cos().view(r.shape).bfloat16().to(r) for r in results]
        results += torch.autograd.grad(
            results, [arguments[name] for name in call.differentiated], upstream
        )
    return [result.detach().cpu().double() for result in results]


def choose_kernel(call: Call, arguments: dict[str, Any]) -> str | None:
    """None if a forced back end leaves this call to another."""
    try:
        choice = softfuse.explain(getattr(softfuse, call.operator), **arguments)
    except ValueError as refusal:
        if str(refusal).startswith("softfuse: no kernel of"):
            return None
        raise
    return f"{choice.backend:5} {choice.kernel}"


def _backends(device: torch.device) -> list[str]:
    """The automatic choice raises, and says why, if the build has nothing for this card."""
    q = torch.zeros(1, 1, 1, 64, dtype=torch.bfloat16, device=device)
    best = softfuse.explain(softfuse.attention, q, q, q).backend
    return [best, "sm80"] if best == "sm90" else [best]


def _describe(device: torch.device) -> None:
    gpus = torch.ops.softfuse.built_for_gpus()
    print(
        f"softfuse {softfuse.__version__}, built",
        f"for the GPUs {gpus}" if gpus else "for the CPU only",
    )
    print(f"PyTorch {torch.__version__}, Python {platform.python_version()}, {platform.machine()}")
    if device.type == "cuda":
        card = torch.cuda.get_device_properties(device)
        capability = f"compute capability {card.major}.{card.minor}"
        print(f"{card.name}: {capability}, {card.multi_processor_count} SMs")
    else:
        print("The CPU")


def _show_progress(done: int, total: int) -> None:
    if sys.stderr.isatty():
        bar = f"[{'#' * (40 * done // total):40}] {done}/{total}"
        print("\r" + (bar if done < total else " " * len(bar) + "\r"), end="", file=sys.stderr)


def _compare(call: Call, device: torch.device, backends: list[str]) -> dict[str, float]:
    """For each kernel, its largest error as a share of the tolerance."""
    on_cpu = _placed(call, torch.device("cpu"), None)
    exact = _results(getattr(softfuse.reference, call.operator), call, on_cpu)
    shares = {}
    for backend in backends:
        arguments = _placed(call, device, backend)
        if kernel := choose_kernel(call, arguments):
            results = _results(getattr(softfuse, call.operator), call, arguments)
            errors = [(a - b).norm() / b.norm() for a, b in zip(results, exact, strict=True)]
            largest = torch.stack(errors).nan_to_num(nan=math.inf, posinf=math.inf).max()
            shares[kernel] = largest.item() / TOLERANCES[call.arithmetic]
    return shares


def check(device_name: str | None = None) -> bool:
    """Prints a report, and returns whether every kernel was right."""
    worst: dict[str, float] = defaultdict(float)
    doing = "start"
    try:
        device = torch.device(device_name or ("cuda" if torch.cuda.is_available() else "cpu"))
        _describe(device)
        backends, calls = _backends(device), every_call()
        for done, call in enumerate(calls, 1):
            doing = f"finish call {done}, of {call.operator}"
            for kernel, share in _compare(call, device, backends).items():
                worst[kernel] = max(worst[kernel], share)
            _show_progress(done, len(calls))
    except (RuntimeError, ValueError) as error:
        # After a fault on a GPU, no later call would work.
        print(f"\nThe check could not {doing}: {error}")
        return False

    print("\nEach kernel's largest error, gradients included, as a share of its tolerance:")
    for kernel, share in sorted(worst.items()):
        print(f"  {kernel:66} {share:6.2f}  {'ok' if share <= 1 else 'WRONG'}")
    wrong = sum(share > 1 for share in worst.values())
    print(
        f"\n{wrong} of {len(worst)} kernels are wrong."
        if wrong
        else f"\nAll {len(worst)} kernels are right."
    )
    return wrong == 0
