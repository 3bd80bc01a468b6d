"""Attention backward, alone, beside PyTorch's kernels and FlashAttention-3."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

import softfuse
from bench.harness.case import OURS, Case, Cycle
from bench.harness.timing import Call
from bench.ops.attention.dense import count_work, make_inputs, peers, sample, sdpa


def _in_a_row(*tensors: Tensor) -> Tensor:
    return torch.cat([tensor.flatten() for tensor in tensors])


def _backward_of(forward: Callable[[], Tensor], inputs: tuple[Tensor, ...], d_out: Tensor) -> Cycle:
    """The first call runs the forward pass too, and gives what the sampled queries cause."""
    graph: list[Tensor] = []

    def backward() -> Tensor:
        if graph:
            return torch.autograd.grad(graph, inputs, d_out, retain_graph=True)[0]
        graph.append(forward())
        sampled = torch.zeros_like(d_out)
        sample(sampled).copy_(sample(d_out))
        dq, dk, dv = torch.autograd.grad(graph, inputs, sampled, retain_graph=True)
        return _in_a_row(sample(dq), dk[-1:], dv[-1:])

    return [backward]


def case_of(
    shape: dict[str, Any],
    inputs: tuple[Tensor, ...],
    forwards: dict[str, Cycle],
    reference: Callable[..., Tensor],
    work: tuple[float, float],
) -> Case:
    """`reference` takes the sampled queries, and `work` is that of the forward pass."""
    q, k, v = inputs
    d_out = torch.randn(*q.shape[:-1], v.shape[-1], dtype=q.dtype, device=q.device)
    leaves = [t.detach().double().requires_grad_() for t in (sample(q), k[-1:], v[-1:])]
    exact = _in_a_row(*torch.autograd.grad(reference(*leaves), leaves, sample(d_out).double()))
    contenders = {name: _backward_of(cycle[0], inputs, d_out) for name, cycle in forwards.items()}
    flop, bytes_moved = work
    # Three GEMMs as wide as q, and two as wide as v.
    flop *= 2 + q.shape[-1] / (q.shape[-1] + v.shape[-1])
    timed = shape | {"target_us": shape.get("backward_target_us")}
    # The targets are for eager calls. Other shapes may be so short that those would time the host.
    eager = timed["target_us"] is not None
    return Case(timed, flop, 2 * bytes_moved, contenders, _in_a_row, exact, exact, is_eager=eager)


def build(shape: dict[str, Any]) -> Case:
    q, k, v = inputs = tuple(tensor.requires_grad_() for tensor in make_inputs(shape))
    causal = shape["causal"]
    options: dict[str, Any] = {key: shape.get(key) for key in ("causal", "softcap", "backend")}
    ours = partial(softfuse.attention, *inputs, **options, precision=shape.get("precision"))
    forwards: dict[str, Cycle] = {
        OURS: [ours],
        f"{OURS}, deterministic": [partial(ours, deterministic=True)],
    }
    if shape["dim"] > 256 or q.dtype == torch.float32:
        forwards["SDPA"] = [partial(sdpa, SDPBackend.EFFICIENT_ATTENTION, q, k, v, causal)]
    elif not options["softcap"]:
        forwards |= peers(q, k, v, causal)
    reference = partial(softfuse.reference.attention, **options)
    return case_of(shape, inputs, forwards, reference, count_work(q, k, v, causal))


def small_calls() -> dict[str, Call]:
    """Calls whose cost is all on the host, most of it in autograd's engine."""
    shape = {"batch": 1, "seq": 128, "heads": 8, "kv_heads": 8, "dim": 128, "causal": True}
    contenders = build(shape).contenders
    return {f"attention backward, {name}": contenders[name][0] for name in (OURS, "cuDNN")}
