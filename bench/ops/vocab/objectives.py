"""The losses of post-training, as sums over tokens: on our operators, and in plain PyTorch."""

from collections.abc import Callable
from functools import partial
from math import log, log1p
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

import softfuse

# It takes hidden, weight, and then the ids, or the teacher's hidden and weight.
Objective = Callable[..., Tensor]

ENTROPY_BONUS = 0.01
CHUNK_TOKENS = 1024


def _policy(log_probs: Tensor, entropy: Tensor) -> Tensor:
    return -log_probs.mean(-1).sum() - ENTROPY_BONUS * entropy.sum()


def _our_policy(*tensors: Tensor, **options: Any) -> Tensor:
    log_probs, _, entropy = softfuse.linear_log_probs(*tensors[:3], **options)
    return _policy(log_probs, entropy)


def _plain_policy(hidden: Tensor, weight: Tensor, ids: Tensor) -> Tensor:
    log_probs = (hidden @ weight.T).float().log_softmax(-1)
    return _policy(log_probs.gather(-1, ids), -(log_probs.exp() * log_probs).sum(-1))


def _plain_divergence(
    hidden: Tensor, weight: Tensor, teacher_hidden: Tensor, teacher_weight: Tensor, beta: float
) -> Tensor:
    s, t = (
        (h @ w.T).float().log_softmax(-1)
        for h, w in ((hidden, weight), (teacher_hidden, teacher_weight))
    )

    def kl(p: Tensor, q: Tensor) -> Tensor:
        return (p.exp() * (p - q)).sum()

    if beta in (0, 1):
        return kl(s, t) if beta else kl(t, s)
    m = torch.logaddexp(t + log(beta), s + log1p(-beta))
    return beta * kl(t, m) + (1 - beta) * kl(s, m)


def ours(shape: dict[str, Any]) -> Objective:
    if "ids" in shape:
        return partial(_our_policy, backend=shape.get("backend"))
    return partial(
        softfuse.linear_kl_divergence,
        beta=shape["beta"],
        reduction="sum",
        backend=shape.get("backend"),
    )


def plain(shape: dict[str, Any]) -> Objective:
    return _plain_policy if "ids" in shape else partial(_plain_divergence, beta=shape["beta"])


def chunked(shape: dict[str, Any]) -> Objective:
    """Plain PyTorch, with the logits of one chunk of tokens at a time, in both passes."""

    def objective(hidden: Tensor, weight: Tensor, by_token: Tensor, *rest: Tensor) -> Tensor:
        chunks = zip(hidden.split(CHUNK_TOKENS), by_token.split(CHUNK_TOKENS), strict=True)
        parts = [
            checkpoint(plain(shape), h, weight, own, *rest, use_reentrant=False)
            for h, own in chunks
        ]
        return torch.stack(parts).sum()

    return objective


def head(tokens: int, vocab_size: int, dim: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    return torch.randn(tokens, dim, dtype=dtype), (torch.randn(vocab_size, dim) / dim**0.5).to(
        dtype
    )


def constants(
    shape: dict[str, Any], tokens: int, vocab_size: int, dtype: torch.dtype
) -> tuple[Tensor, ...]:
    """What an objective takes after the hidden states and the weight."""
    if "ids" in shape:
        return (torch.randint(vocab_size, (tokens, shape["ids"])),)
    return head(tokens, vocab_size, shape["teacher_dim"], dtype)
