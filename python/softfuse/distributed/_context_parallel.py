"""Context-parallel attention: keys come to the queries, one rank's at a time."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from softfuse import _arguments, _attention_ops, _no_gradient, _results
from softfuse._arguments import Backend, Precision
from softfuse._attention import attention, prepare
from softfuse._explain import explain
from softfuse._library import Arguments
from softfuse._merge import merge_attention
from softfuse.distributed._layout import Block, Layout


@torch.compiler.disable
def context_parallel_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    process_group: Any = None,
    causal: bool = False,
    scale: float | None = None,
    window: tuple[int, int] | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    key_spans: Tensor | None = None,
    precision: Precision | None = None,
    deterministic: bool | None = None,
    return_lse: bool = False,
    backend: Backend | None = None,
) -> Any:
    """This rank's slice of `softfuse.attention` over the whole sequence.

    q, k and v are dense, and hold the tokens that `split_sequence` gives this rank. The gradient of
    `sinks` is this rank's share, like that of any parameter that all ranks hold. `key_spans` are
    those of this rank's queries, and count keys within the whole sequence.
    """
    options: Arguments = {"scale": scale, "softcap": softcap}
    explain(
        attention, q, k, v, window=window, sinks=sinks, key_spans=key_spans, precision=precision,
        deterministic=deterministic, backend=backend, **options,
    )  # fmt: skip
    if q.itemsize == 1 or precision == "fp8":
        raise ValueError("softfuse: q or precision is FP8; split attention has no 8-bit form")
    if q.shape[1] != k.shape[1] or q.shape[1] % 2:
        raise ValueError(
            f"softfuse: q and k have {q.shape[1]} and {k.shape[1]} tokens; they must have the same "
            "even number, as split_sequence gives them"
        )
    options |= {"q": q, "k": k, "v": v}
    prepare(options, window, precision, deterministic, backend, None)
    q, k, v = map(options.pop, ("q", "k", "v"))

    group = dist.group.WORLD if process_group is None else process_group
    ranks = dist.get_world_size(group)
    left, right = (ranks * q.shape[1] if side < 0 else side for side in window or (-1, -1))
    layout = Layout(ranks, q.shape[1] // 2, left, 0 if causal else right)
    if _arguments.may_read(q):
        _check_ranks_agree(group, (tuple(k.shape), tuple(v.shape), k.dtype, layout))
    if key_spans is not None:
        key_spans = key_spans.clamp(0, ranks * q.shape[1])
    with torch.autocast(q.device.type, enabled=False):
        out, lse = _Attention.apply(q, k, v, sinks, _Call(group, layout, options, key_spans))
    return (out, lse) if return_lse else out


def _check_ranks_agree(group: Any, own: tuple[Any, ...]) -> None:
    everyone: list[Any] = [None] * dist.get_world_size(group)
    dist.all_gather_object(everyone, own, group=group)
    if any(other != own for other in everyone):
        raise ValueError(f"softfuse: the ranks' k, v and masks must agree; they are {everyone}")


class _Exchange:
    """Sends to one rank and receives from another, while the caller goes on working."""

    def __init__(
        self, group: Any, sent: Sequence[Tensor], to: int, received: Sequence[Tensor], source: int
    ) -> None:
        self.sent, self.received = [tensor.contiguous() for tensor in sent], received
        transfers = [
            dist.P2POp(move, tensor, group=group, group_peer=peer)
            for move, tensors, peer in ((dist.isend, self.sent, to), (dist.irecv, received, source))
            for tensor in tensors
            if tensor.numel()
        ]
        self.requests = dist.batch_isend_irecv(transfers) if transfers else []

    def wait(self) -> Sequence[Tensor]:
        for request in self.requests:
            request.wait()
        return self.received


def _empty_rows(like: Tensor, rows: slice) -> Tensor:
    return like.new_empty(len(like), rows.stop - rows.start, *like.shape[2:])


@dataclass(frozen=True)
class _Call:
    """In step s, a rank works with the keys of the rank s places before it."""

    group: Any
    layout: Layout
    options: Arguments
    key_spans: Tensor | None

    def neighbours(self, step: int) -> tuple[int, int, int]:
        """Whose keys this rank reads in a step, itself, and who reads its own."""
        rank, ranks = dist.get_rank(self.group), self.layout.ranks
        return (rank - step) % ranks, rank, (rank + step) % ranks

    def lent_rows(self, step: int) -> slice:
        _, rank, reader = self.neighbours(step)
        return self.layout.keys_seen(reader, rank)

    def fetch(self, step: int, k: Tensor, v: Tensor) -> _Exchange:
        owner, rank, reader = self.neighbours(step)
        lent, seen = self.lent_rows(step), self.layout.keys_seen(rank, owner)
        buffers = [_empty_rows(t, seen) for t in (k, v)]
        return _Exchange(self.group, [k[:, lent], v[:, lent]], reader, buffers, owner)

    def give_back(self, step: int, gradients: Sequence[Tensor]) -> _Exchange:
        owner, _, reader = self.neighbours(step)
        buffers = [_empty_rows(t, self.lent_rows(step)) for t in gradients]
        return _Exchange(self.group, gradients, owner, buffers, reader)

    def steps(self, k: Tensor, v: Tensor) -> Iterator[tuple[Sequence[Tensor], list[Block]]]:
        """Each step's keys and values, and its blocks. The next step's are on their way."""
        held: Sequence[Tensor] = (k, v)
        for step in range(self.layout.ranks):
            coming = self.fetch(step + 1, k, v) if step + 1 < self.layout.ranks else None
            owner, rank, _ = self.neighbours(step)
            first = self.layout.keys_seen(rank, owner).start
            yield held, [
                block._replace(keys=slice(block.keys.start - first, block.keys.stop - first))
                for block in self.layout.blocks(rank, owner)
            ]  # fmt: skip
            held = coming.wait() if coming else ()

    def arguments_for(
        self, step: int, block: Block, q: Tensor, held: Sequence[Tensor], sinks: Tensor | None
    ) -> Arguments:
        """A sink counts once: in the block where a chunk meets itself."""
        is_diagonal = step == 0 and block.queries == block.keys
        spans = self.key_spans
        return self.options | {
            "q": q[:, block.queries],
            "key_spans": None if spans is None else spans[:, block.queries] - block.first_key,
            "k": held[0][:, block.keys],
            "v": held[1][:, block.keys],
            "window_left": block.window[0],
            "window_right": block.window[1],
            "sinks": sinks if is_diagonal else None,
        }


class _Attention(torch.autograd.Function):
    """All that is summed over the steps stays float32."""

    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, call: _Call
    ) -> Any:
        out = _results.empty_out(q, v).zero_().float()
        # The lse is their sum. At large scores one float32 would lose the parts' shares.
        top = _results.empty_lse(q).fill_(torch.finfo(torch.float32).min)
        rest = torch.full_like(top, -torch.inf)
        for step, (held, blocks) in enumerate(call.steps(k, v)):
            for block in blocks:
                rows = block.queries
                part, part_lse, residual = _attention_ops.attention.call(
                    call.arguments_for(step, block, q, held, sinks) | {"for_backward": True}
                )
                new_top = torch.maximum(top[..., rows], part_lse)
                out[:, rows], rest[..., rows] = merge_attention(
                    out[:, rows], (top[..., rows] - new_top) + rest[..., rows],
                    part.float(), (part_lse - new_top) + residual,
                )  # fmt: skip
                top[..., rows] = new_top
        out, lse = out.to(q.dtype), top + rest
        ctx.save_for_backward(q, k, v, sinks, out, lse, (top - lse) + rest)
        ctx.call = call
        return out, lse

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> Any:
        saved = ctx.saved_tensors
        with torch.no_grad():
            gradients = _Attention._differentiate(ctx.call, saved, *grad_outputs)
        if torch.is_grad_enabled():
            what = "the backward pass of context_parallel_attention"
            inputs = *saved, *grad_outputs
            gradients = [
                g if g is None else _no_gradient.guard(g, what, *inputs) for g in gradients
            ]
        return *gradients, None

    @staticmethod
    def _differentiate(call: _Call, saved: Any, grad_out: Tensor, grad_lse: Tensor) -> Any:
        q, k, v, sinks, out, lse, residual = saved
        grad_q, *own = (torch.zeros_like(t, dtype=torch.float32) for t in (q, k, v))
        grad_sinks = None if sinks is None else torch.zeros_like(sinks, dtype=torch.float32)
        returning: list[tuple[slice, _Exchange]] = []

        def collect() -> None:
            for rows, exchange in returning:
                for total, part in zip(own, exchange.wait(), strict=True):
                    total[:, rows] += part
            returning.clear()

        for step, (held, blocks) in enumerate(call.steps(k, v)):
            sums = [torch.zeros_like(t, dtype=torch.float32) for t in held] if step else own
            for block in blocks:
                rows = block.queries
                # With the results over all of the keys, these keys get their share.
                arguments = call.arguments_for(step, block, q, held, sinks) | {
                    "out": out[:, rows],
                    "lse": lse[..., rows],
                    "lse_residual": residual[..., rows],
                    "grad_out": grad_out[:, rows],
                    "grad_lse": grad_lse[..., rows],
                }
                has_sinks = arguments["sinks"] is not None
                share = _attention_ops.differentiate(arguments, ["sinks"] if has_sinks else [])
                grad_q[:, rows] += share["q"]
                for total, name in zip(sums, ("k", "v"), strict=True):
                    total[:, block.keys] += share[name]
                if has_sinks and grad_sinks is not None:
                    grad_sinks += share["sinks"]
            collect()
            if step:
                returning.append((call.lent_rows(step), call.give_back(step, sums)))
        collect()
        return grad_q, *own, grad_sinks
