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


def build(shape: dict[str, Any]) -> Case:
    q, k, v = inputs = tuple(tensor.requires_grad_() for tensor in make_inputs(shape))
    d_out = torch.randn(*q.shape[:-1], v.shape[-1], dtype=q.dtype, device=q.device)
    options: dict[str, Any] = {key: shape.get(key) for key in ("causal", "softcap", "backend")}
    ours = partial(softfuse.attention, *inputs, **options, precision=shape.get("precision"))
    forwards: dict[str, Callable[[], Tensor]] = {
        OURS: ours,
        f"{OURS}, deterministic": partial(ours, deterministic=True),
    }
    if shape["dim"] > 256 or q.dtype == torch.float32:
        forwards["SDPA"] = partial(sdpa, SDPBackend.EFFICIENT_ATTENTION, q, k, v, shape["causal"])
    elif not options["softcap"]:
        forwards |= {name: cycle[0] for name, cycle in peers(q, k, v, shape["causal"]).items()}

    leaves = [t.detach().double().requires_grad_() for t in (sample(q), k[-1:], v[-1:])]
    out = softfuse.reference.attention(*leaves, **options)
    exact = _in_a_row(*torch.autograd.grad(out, leaves, sample(d_out).double()))
    contenders = {name: _backward_of(forward, inputs, d_out) for name, forward in forwards.items()}
    flop, bytes_moved = count_work(q, k, v, shape["causal"])
    # Three GEMMs as wide as q, and two as wide as v.
    flop *= 2 + q.shape[-1] / (q.shape[-1] + v.shape[-1])
    timed = shape | {"target_us": shape.get("backward_target_us")}
    # The targets are for eager calls. Other shapes may be so short that those would time the host.
    eager = timed["target_us"] is not None
    return Case(timed, flop, 2 * bytes_moved, contenders, _in_a_row, exact, exact, is_eager=eager)


def small_calls() -> dict[str, Call]:
    """Calls whose cost is all on the host, most of it in autograd's engine."""
    shape = {"batch": 1, "seq": 128, "heads": 8, "kv_heads": 8, "dim": 128, "causal": True}
    contenders = build(shape).contenders
    return {f"attention backward, {name}": contenders[name][0] for name in (OURS, "cuDNN")}
