"""Stands in for Apple's `cut_cross_entropy`."""

from dataclasses import dataclass
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import Tensor

from softfuse import _loss
from softfuse.compat._conventions import refuse

# None of these filters both gradients. Ours are filtered together or not at all.
_UNFILTERED = (
    "torch_compile",
    "cce_exact",
    "cce_kahan_full",
    "cce_kahan_full_c",
    "cce_kahan_full_e",
    "cce_kahan_full_c_full_e",
)


@dataclass
class VocabParallelOptions:
    start: int
    stop: int
    group: Any = None
    reduce_e_grad: bool = True

    @classmethod
    def from_vocab(
        cls, vocab_size: int, group: Any = None, reduce_e_grad: bool = True
    ) -> "VocabParallelOptions":
        """Even shards, of which the first ones take the remainder."""
        rank = dist.get_rank(group)
        size, rest = divmod(vocab_size, dist.get_world_size(group))
        start = rank * size + min(rank, rest)
        return cls(start, start + size + (rank < rest), group, reduce_e_grad)


def _sharding(options: VocabParallelOptions, c: Tensor) -> dict[str, Any]:
    if not options.reduce_e_grad:
        refuse("vocab_parallel_options.reduce_e_grad=False")
    if options.stop - options.start != len(c):
        raise ValueError(
            f"softfuse: c has {len(c)} rows; vocab_parallel_options gives it "
            f"{options.start} to {options.stop}"
        )
    group = dist.group.WORLD if options.group is None else options.group
    return {"process_group": group, "vocab_start": options.start}


def linear_cross_entropy(
    e: Tensor,
    c: Tensor,
    targets: Tensor,
    bias: Tensor | None = None,
    ignore_index: int = -100,
    softcap: float | None = None,
    reduction: Literal["mean", "sum", "none"] = "mean",
    shift: bool | int = 0,
    return_lse: bool = False,
    filter_eps: float | Literal["auto"] | None = "auto",
    accum_e_fp32: bool = False,
    accum_c_fp32: bool = False,
    filter_e_grad: bool = True,
    filter_c_grad: bool = True,
    impl: Any = "cce",
    vocab_parallel_options: VocabParallelOptions | None = None,
) -> Any:
    """Gradients are filtered by default, as there, and always summed in float32."""
    method = getattr(impl, "name", impl).lower()
    if method != "cce" and method not in _UNFILTERED:
        refuse(f"impl={impl!r}")
    result = _loss.linear_cross_entropy(
        e, c, targets, bias=bias, ignore_index=ignore_index, softcap=softcap, reduction=reduction,
        shift=int(shift), return_stats=return_lse,
        filter_eps=filter_eps if method == "cce" and filter_e_grad and filter_c_grad else None,
        **({} if vocab_parallel_options is None else _sharding(vocab_parallel_options, c)),
    )  # fmt: skip
    return (result[0], result[1].lse) if return_lse else result


class LinearCrossEntropy(torch.nn.Module):
    def __init__(
        self,
        ignore_index: int = -100,
        softcap: float | None = None,
        reduction: Literal["mean", "sum", "none"] = "mean",
        shift: bool | int = 0,
        filter_eps: float | Literal["auto"] | None = "auto",
        accum_e_fp32: bool = False,
        accum_c_fp32: bool = False,
        filter_e_grad: bool = True,
        filter_c_grad: bool = True,
        impl: Any = "cce",
        return_lse: bool = False,
    ) -> None:
        super().__init__()
        self.ignore_index, self.softcap, self.reduction = ignore_index, softcap, reduction
        self.shift, self.return_lse, self.filter_eps = shift, return_lse, filter_eps
        self.accum_e_fp32, self.accum_c_fp32 = accum_e_fp32, accum_c_fp32
        self.filter_e_grad, self.filter_c_grad, self.impl = filter_e_grad, filter_c_grad, impl

    def forward(self, e: Tensor, c: Tensor, targets: Tensor, bias: Tensor | None = None) -> Any:
        return linear_cross_entropy(
            e, c, targets, bias, self.ignore_index, self.softcap, self.reduction, self.shift,
            self.return_lse, self.filter_eps, self.accum_e_fp32, self.accum_c_fp32,
            self.filter_e_grad, self.filter_c_grad, self.impl,
        )  # fmt: skip
