"""A compatibility wrapper for Apple's `cut_cross_entropy`."""

from dataclasses import dataclass
from enum import IntEnum, auto
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import Tensor

from softfuse import _loss
from softfuse.compat._conventions import refuse

# "unset" tells a caller's choice from none: only a choice can turn the filter on.
FilterEps = float | Literal["auto", "high", "unset"] | None


class LinearCrossEntropyImpl(IntEnum):
    CCE = auto()
    TORCH_COMPILE = auto()
    CCE_KAHAN_FULL_C = auto()
    CCE_KAHAN_FULL_E = auto()
    CCE_EXACT = auto()
    CCE_KAHAN_FULL_C_FULL_E = auto()
    CCE_KAHAN_FULL = auto()


_METHODS = tuple(method.name for method in LinearCrossEntropyImpl)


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


def _threshold(filter_eps: FilterEps, impl: str | IntEnum | None) -> Any:
    method = "CCE" if impl is None else str(getattr(impl, "name", impl)).upper()
    if method not in _METHODS:
        refuse(f"impl={impl!r}")
    # No other method filters both gradients, and ours are filtered together or not at all.
    if method != "CCE" or (filter_eps == "unset" and impl is None):
        return None
    return "auto" if filter_eps in ("unset", "high") else filter_eps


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
    filter_eps: FilterEps = "unset",
    accum_e_fp32: bool = False,
    accum_c_fp32: bool = False,
    filter_e_grad: bool = True,
    filter_c_grad: bool = True,
    impl: str | IntEnum | None = None,
    vocab_parallel_options: VocabParallelOptions | None = None,
) -> Any:
    """Gradients are exact, unless `filter_eps` or `impl="cce"` asks for the filter."""
    threshold = _threshold(filter_eps, impl)
    result = _loss.linear_cross_entropy(
        e, c, targets, bias=bias, ignore_index=ignore_index, softcap=softcap, reduction=reduction,
        shift=int(shift), return_stats=return_lse,
        filter_eps=threshold if filter_e_grad and filter_c_grad else None,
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
        filter_eps: FilterEps = "unset",
        accum_e_fp32: bool = False,
        accum_c_fp32: bool = False,
        filter_e_grad: bool = True,
        filter_c_grad: bool = True,
        impl: str | IntEnum | None = None,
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
