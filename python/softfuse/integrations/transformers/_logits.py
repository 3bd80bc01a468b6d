"""Logits that are not computed until something other than the loss reads them.

They have no memory of their own, so nothing can read them without asking. To autograd they are an
ordinary tensor, with the ordinary graph behind it.
"""

import copy
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from softfuse.integrations.transformers._calls import Call
from softfuse.integrations.transformers._checksum import Checksum, check_unchanged
from softfuse.integrations.transformers._formula import COMMUTATIVE, CONVERSIONS, Formula, Gemm

# These need no values.
_DESCRIPTIONS = {
    *("shape", "dtype", "device", "ndim", "layout", "is_cuda", "is_cpu", "is_meta", "is_sparse"),
    *("requires_grad", "grad_fn", "is_leaf", "is_nested", "_version", "_base", "grad", "output_nr"),
    *("size", "dim", "numel", "is_floating_point", "is_complex", "__len__", "__hash__"),
    *("stride", "is_contiguous", "element_size", "is_inference", "register_hook", "retain_grad"),
}
# These read a tensor's memory, and call no operator to do so.
_READERS = {
    *("numpy", "tolist", "__array__", "__dlpack__", "__cuda_array_interface__", "__repr__"),
    *("data_ptr", "const_data_ptr", "storage", "untyped_storage", "__format__", "is_shared"),
    *("share_memory_", "apply_", "map_", "map2_"),
}
# Their hooks on a module's outputs only wait for the backward pass to begin.
_SHARDERS = ("torch.distributed.", "deepspeed.")

_NO_MEMORY = "softfuse: deferred logits have no memory of their own; use logits.computed()"

_is_deferring = ContextVar("softfuse_is_deferring", default=False)


class _Value:
    """Shared by deferred logits that are views of each other."""

    def __init__(
        self, compute: Callable[[], Tensor], checksums: list[Checksum], call: Call
    ) -> None:
        self.compute, self.checksums, self.call = compute, checksums, call
        self.is_inference = torch.is_inference_mode_enabled()
        self.tensor: Tensor | None = None

    def get(self) -> Tensor:
        if self.tensor is None:
            check_unchanged(self.checksums)
            with torch.inference_mode(self.is_inference), torch.no_grad():
                self.tensor = self.compute().contiguous()
        return self.tensor


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, call: Call
    ) -> Tensor:
        device = hidden.device.type
        is_cast = torch.is_autocast_enabled(device)
        dtype = torch.get_autocast_dtype(device) if is_cast else hidden.dtype
        # Saving them would let a hook that offloads saved tensors copy the weight for nothing.
        ctx.hidden, ctx.weight = hidden, weight
        ctx.checksums = [Checksum(t) for t in (hidden, weight, bias) if t is not None]
        ctx.set_materialize_grads(False)

        def compute() -> Tensor:
            with torch.autocast(device, enabled=False):
                operands = hidden.to(dtype), weight.to(dtype)
                return torch.nn.functional.linear(
                    *operands, None if bias is None else bias.to(dtype)
                )

        shape = (*hidden.shape[:-1], len(weight))
        return DeferredLogits(_Value(compute, ctx.checksums, call), shape, dtype, hidden.device)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        (gradient,) = gradients
        if gradient is None:
            return None, None, None, None
        check_unchanged(ctx.checksums)
        rows, wants = gradient.reshape(-1, gradient.shape[-1]), ctx.needs_input_grad
        return (
            gradient @ ctx.weight.to(gradient.dtype) if wants[0] else None,
            rows.T @ ctx.hidden.reshape(len(rows), -1).to(gradient.dtype) if wants[1] else None,
            rows.sum(0) if wants[2] else None,
            None,
        )


class DeferredLogits(Tensor):
    _value: _Value
    _formula: Formula | None
    _is_from_function: bool  # A custom autograd function has passed it on.

    @staticmethod
    def __new__(
        cls: Any, value: _Value, shape: Any, dtype: torch.dtype, device: torch.device
    ) -> "DeferredLogits":
        logits: DeferredLogits = Tensor._make_wrapper_subclass(
            cls, shape, dtype=dtype, device=device
        )
        # Native code that takes the pointer then raises, and does not read from address 0.
        with torch._C.DisableTorchFunction():
            storage = logits.untyped_storage()
        torch._C._set_storage_data_ptr_access_error_msg(storage._cdata, _NO_MEMORY)
        logits._value, logits._formula, logits._is_from_function = value, None, False
        return logits

    @staticmethod
    def of_linear(hidden: Tensor, weight: Tensor, bias: Tensor | None, call: Call) -> Tensor:
        logits: DeferredLogits = _Linear.apply(hidden, weight, bias, call)
        logits._formula = Formula((Gemm(hidden, weight, bias),))
        return logits

    @property
    def call(self) -> Call:
        return self._value.call

    @property
    def formula(self) -> Formula | None:
        """None once they are computed, since they may then be changed."""
        formula = self._formula if self._value.tensor is None else None
        if formula is None or not self._is_from_function:
            return formula
        # A sharder's function leaves the gradient as it is. Of any other, nothing is known.
        function = getattr(self.grad_fn, "_forward_cls", None)
        if function is None or not function.__module__.startswith(_SHARDERS):
            return None
        return replace(formula, marks=(*formula.marks, function))

    def check_inputs(self) -> None:
        check_unchanged(self._value.checksums)

    @torch.compiler.disable
    def computed(self) -> Tensor:
        """The logits as a plain tensor, which later changes to the weights leave as it is."""
        self._value.get()
        return self.view(self.shape)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.computed().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        copied: Tensor = copy.deepcopy(self.computed(), memo)
        return copied

    @classmethod
    @torch.compiler.disable
    def __torch_function__(cls, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        name = getattr(func.__self__, "__name__", "") if name == "__get__" else name
        if name in ("register_hook", "retain_grad"):
            hook = [*args, *kwargs.values()][-1]
            module = getattr(hook, "__module__", None) or ""
            args[0].call.logits_have_hooks |= not module.startswith(_SHARDERS)
        if name == "__set__" and func.__self__.__name__ == "data":
            raise NotImplementedError(_NO_MEMORY)
        if name in _READERS:
            args, kwargs = tree_map_only(cls, cls.computed, (args, kwargs))
        with torch._C.DisableTorchFunctionSubclass():
            if name in _DESCRIPTIONS:
                return func(*args, **kwargs)
            is_swapped = name in COMMUTATIVE and len(args) == 2 and not isinstance(args[0], cls)
            own, *others = (args[::-1] if is_swapped else args) or [None]
            if isinstance(own, cls):
                result = own._follow(name, others, kwargs, lambda: func(*args, **kwargs))
                if result is not None:
                    return result
            for logits in tree_leaves((args, kwargs)):
                if isinstance(logits, cls):
                    logits._value.get()
            return func(*args, **kwargs)

    def _follow(
        self, name: str, others: Any, kwargs: Any, run: Callable[[], Tensor]
    ) -> Tensor | None:
        """The operation's result, if that can be deferred too."""
        if self._value.tensor is not None:
            return None
        # The formula knows nothing of a custom autograd function's backward, or of `no_grad`.
        is_detached = self.requires_grad and not torch.is_grad_enabled()
        formula = None if is_detached else self.formula
        operand = others[0] if len(others) == 1 else None
        # DeepSpeed's hooks pass each module's output on in this way.
        is_passed_on = name == "detach" and _is_in_autograd_function()
        if is_passed_on:
            formula = self.formula
        elif name in CONVERSIONS:
            # DDP clones a model's outputs. Whoever else clones them afterwards wants to keep them.
            is_copy = name == "clone" or kwargs.get("copy")
            if is_copy and self.call.is_over and not _is_in_autograd_function():
                return None
        else:
            if isinstance(operand, DeferredLogits):
                is_alike = operand.shape == self.shape and operand.call is self.call
                operand = operand.formula if is_alike else None
            if formula is None or kwargs or self.call.is_over:
                return None
            if (formula := formula.after(name, operand)) is None:
                return None

        token = _is_deferring.set(True)
        try:
            # A dispatch mode, or a hook on the tensor that tanh saves, might read the result.
            with _disable_current_modes(), saved_tensors_hooks(_unlinked_copy, lambda t: t):
                result = run()
        finally:
            _is_deferring.reset(token)
        if isinstance(result, DeferredLogits) and result is not self:
            result._formula, result._is_from_function = formula, is_passed_on and is_detached
        return result

    @classmethod
    @torch.compiler.disable
    def __torch_dispatch__(cls, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        def run(read: Callable[[DeferredLogits], Tensor]) -> Any:
            return func(*tree_map_only(cls, read, args), **tree_map_only(cls, read, kwargs or {}))

        if torch.Tag.inplace_view in func.tags:
            raise NotImplementedError(
                f"softfuse: deferred logits cannot take {func}; use logits.computed()"
            )
        first, aten = next((a for a in args[:2] if isinstance(a, cls)), None), torch.ops.aten
        if first is not None and first._value.tensor is None:
            is_same_view = func is aten.view.default and first.shape == tuple(args[1])
            if func is aten.detach.default or is_same_view:
                with torch.inference_mode(first.is_inference()):
                    return cls(first._value, first.shape, first.dtype, first.device)
            if _is_deferring.get():
                like = run(lambda t: torch.empty(0, t.shape[-1], dtype=t.dtype, device=t.device))
                return cls(_after(func, args, kwargs or {}), first.shape, like.dtype, like.device)
        return run(lambda logits: logits._value.get())


def _is_in_autograd_function() -> bool:
    """Unlike `no_grad`, its `forward` turns forward-mode derivatives off too."""
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


def _unlinked_copy(tensor: Tensor) -> Tensor:
    return tensor.detach().clone()


def _after(func: Any, args: Any, kwargs: Any) -> _Value:
    """It computes its operands afresh, since they may be read and changed in the meantime."""
    values = [a._value for a in args if isinstance(a, DeferredLogits)]
    operands = [a._value.compute if isinstance(a, DeferredLogits) else a for a in args]

    def compute() -> Tensor:
        result: Tensor = func(*(a() if callable(a) else a for a in operands), **kwargs)
        return result

    checksums = [c for value in values for c in value.checksums]
    checksums += [Checksum(operand) for operand in operands if isinstance(operand, Tensor)]
    return _Value(compute, checksums, values[0].call)
