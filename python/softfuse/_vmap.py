"""How the operators run under `torch.vmap`."""

from collections.abc import Collection, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from softfuse._library import Operator

Dims = Sequence[int | None]


def _in_turn(operator: Operator, size: int, dims: Dims, arguments: Sequence[Any]) -> Any:
    def sample(index: int) -> list[Any]:
        pairs = zip(arguments, dims, strict=True)
        return [value if dim is None else value.select(dim, index) for value, dim in pairs]

    if size == 0:
        raise ValueError("softfuse: this call cannot be mapped over an empty axis")
    samples = [operator.dispatch(sample(index)) for index in range(size)]
    results = [None if r[0] is None else torch.stack(r) for r in zip(*samples, strict=True)]
    return tuple(results), tuple(None if result is None else 0 for result in results)


def _as_one_batch(operator: Operator, size: int, dims: Dims, arguments: Sequence[Any]) -> Any:
    def stacked(value: Any, dim: int | None) -> Any:
        if not isinstance(value, Tensor):
            return value
        return value.expand(size, *value.shape) if dim is None else value.movedim(dim, 0)

    stacks = [*map(stacked, arguments, dims)]
    results = operator.dispatch([s.flatten(0, 1) if isinstance(s, Tensor) else s for s in stacks])
    joined = [None if r is None else r.unflatten(0, stacks[0].shape[:2]) for r in results]
    return tuple(joined), tuple(None if result is None else 0 for result in results)


def _rule(operator: Operator, others: Sequence[int], info: Any, dims: Dims, *arguments: Any) -> Any:
    can_join = all(arguments[place] is None for place in others if place < len(arguments))
    return (_as_one_batch if can_join else _in_turn)(operator, info.batch_size, dims, arguments)


def register_vmap(operator: Operator, batched: Collection[str] = ()) -> None:
    """If a call's tensors are all among `batched`, whose first axis is a batch, its samples join
    that batch. Otherwise they run in turn.
    """
    # What dropout drops depends on a sequence's place in its batch.
    names = [name for name in operator.names if name in (*operator.tensor_names, "dropout_p")]
    others = [operator.names.index(name) for name in names if name not in batched]
    for overload in operator.overloads:
        torch.library.register_vmap(overload, partial(_rule, operator, others))
