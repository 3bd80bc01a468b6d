"""Attention's gradients, and how they are judged."""

from itertools import pairwise

import torch

import softfuse
from tests.helpers.checks import (
    assert_accurate,
    check_attention,
    is_tf32,
    poisoned_allocations,
    round_to_tf32,
)


def differentiate(function, q, k, v, upstream, *, dtype=None, frozen=(), **options):
    """`upstream` has the gradient of out, and perhaps that of the lse."""
    given = {"q": q, "k": k, "v": v, "sinks": options.get("sinks"), "bias": options.get("bias")}
    leaves = {
        name: tensor.detach().to(dtype or tensor.dtype).requires_grad_()
        for name, tensor in given.items()
        if tensor is not None and tensor.is_floating_point() and name not in frozen
    }
    results = function(**options | leaves, return_lse=True)[: len(upstream)]
    upstream = [
        gradient.to(result.dtype) for gradient, result in zip(upstream, results, strict=True)
    ]
    gradients = torch.autograd.grad(results, [*leaves.values()], upstream, materialize_grads=True)
    return dict(zip(leaves, gradients, strict=True))


def run_backward(*arguments, deterministic=False, **options):
    with poisoned_allocations():
        return differentiate(softfuse.attention, *arguments, deterministic=deterministic, **options)


def upstream_for(q, v, *, of_lse=False):
    d_out = torch.randn(*q.shape[:-1], v.shape[-1]).to(q.dtype)
    return [d_out, torch.randn(q.shape[:-1]).mT] if of_lse else [d_out]


def check_gradients(q, k, v, *, of_lse=False, **options):
    upstream = upstream_for(q, v, of_lse=of_lse)
    ours = run_backward(q, k, v, upstream, **options)
    reference = softfuse.reference.attention
    exact = differentiate(reference, q, k, v, upstream, dtype=torch.float64, **options)
    if is_tf32(q):
        *rounded, d_out = map(round_to_tf32, (q, k, v, upstream[0]))
        plain = differentiate(reference, *rounded, [d_out, *upstream[1:]], **options)
    else:
        plain = differentiate(reference, q, k, v, upstream, compute_dtype=q.dtype, **options)

    for name, gradient in exact.items():
        assert ours[name].dtype == plain[name].dtype
        offsets = options.get(
            {"q": "cu_seqlens_q", "k": "cu_seqlens_k", "v": "cu_seqlens_k"}.get(name)
        )
        if offsets is not None:
            parts = [slice(*ends) for ends in pairwise(offsets.tolist())]
            assert not ours[name][offsets[-1] :].any(), f"the padding of {name} has a gradient"
        else:
            parts = range(len(gradient)) if name in ("q", "k", "v") else [...]
        for part in parts:
            judge_gradient(name, ours[name][part].to(q.dtype), gradient[part], plain[name][part])
    return ours


def check_both_passes(*tensors, deterministic=False, frozen=(), **options):
    check_attention(*tensors, **options)
    return check_gradients(*tensors, deterministic=deterministic, frozen=frozen, **options)


def judge_gradient(name, actual, exact, plain):
    # With one key, it is the difference of two equal float32 sums.
    if name != "v" and not exact.any():
        assert (actual.abs() < (0.1 if is_tf32(actual) else 2e-4)).all()
    else:
        assert_accurate(actual, exact, plain, is_tf32=is_tf32(actual))
