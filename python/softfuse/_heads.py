"""A language model's head and an operator on its vocabulary in one module, which FSDP can wrap."""

from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor

from softfuse._divergence import linear_kl_divergence
from softfuse._log_probs import linear_log_probs
from softfuse._loss import linear_cross_entropy
from softfuse._vocab_arguments import check_option_names


class _Uncast:
    """Hides a tensor from FSDP, which rounds a module's float arguments to the parameters' type."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor


class _Head(torch.nn.Linear):
    _operator: ClassVar[Callable[..., Any]]
    _never_cast = ("divisor", "class_weight", "teacher_hidden", "teacher_weight", "teacher_bias")

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        **options: Any,
    ) -> None:
        self._check_names(options)
        super().__init__(in_features, out_features, bias, device, dtype)
        self.options = options

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        for name in self._never_cast:
            if isinstance(kwargs.get(name), Tensor):
                kwargs[name] = _Uncast(kwargs[name])
        return super().__call__(*args, **kwargs)

    @classmethod
    def _check_names(cls, options: dict[str, Any]) -> None:
        check_option_names(cls._operator.__name__, options, cls._operator.__kwdefaults__ or ())

    def _run(self, input: Tensor, operands: tuple[Any, ...], options: dict[str, Any]) -> Any:
        """Without the operator's other operands, the logits after the scale and the softcap."""
        options = {name: _unwrapped(value) for name, value in (self.options | options).items()}
        if any(operand is not None for operand in operands):
            return type(self)._operator(input, self.weight, *operands, bias=self.bias, **options)
        self._check_names(options)
        logits = torch.nn.functional.linear(input, self.weight, self.bias)
        scale, softcap = options.get("logit_scale", 1), options.get("softcap")
        logits = logits if scale == 1 else logits * scale
        return logits if softcap is None else softcap * torch.tanh(logits / softcap)

    def extra_repr(self) -> str:
        options = (f"{name}={value!r}" for name, value in self.options.items())
        return ", ".join([super().extra_repr(), *options])


def _unwrapped(value: Any) -> Any:
    return value.tensor if isinstance(value, _Uncast) else value


class LinearCrossEntropy(_Head):
    """The parameters are those of `torch.nn.Linear`, so they can be tied or loaded from one.

    `options` are those of `linear_cross_entropy`, and a call may add to them or replace them.
    """

    _operator = linear_cross_entropy
    class_weight: Tensor | None

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        class_weight: Tensor | None = None,
        **options: Any,
    ) -> None:
        super().__init__(in_features, out_features, bias, device, dtype, **options)
        self.register_buffer("class_weight", class_weight, persistent=False)

    def forward(self, input: Tensor, targets: Tensor | None = None, **options: Any) -> Any:
        """The loss; or without targets the logits, after the scale and the softcap."""
        return self._run(
            input, (targets,), {"class_weight": self.class_weight, **self.options, **options}
        )


class LinearLogProbs(_Head):
    """Like `LinearCrossEntropy`, for `linear_log_probs`."""

    _operator = linear_log_probs

    def forward(self, input: Tensor, ids: Tensor | None = None, **options: Any) -> Any:
        """The `LogProbs`; or without ids the logits, after the scale and the softcap."""
        return self._run(input, (ids,), options)


class LinearKLDivergence(_Head):
    """Like `LinearCrossEntropy`, for the student's head in `linear_kl_divergence`."""

    _operator = linear_kl_divergence

    def __call__(self, input: Tensor, *teacher: Any, **kwargs: Any) -> Any:
        return super().__call__(input, *(_Uncast(t) for t in teacher), **kwargs)

    def forward(
        self,
        input: Tensor,
        teacher_hidden: Tensor | None = None,
        teacher_weight: Tensor | None = None,
        **options: Any,
    ) -> Any:
        """The loss; or without a teacher the logits, after the scale and the softcap."""
        return self._run(input, (_unwrapped(teacher_hidden), _unwrapped(teacher_weight)), options)
