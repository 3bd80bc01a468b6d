"""What the three back ends have in common."""

from typing import Any

import torch
from torch import Tensor
from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.v1.attention.backend import AttentionBackend, MultipleOf

from softfuse._explain import explain
from softfuse._paged import paged_attention


def yes(*_: Any) -> bool:
    return True


def method() -> dict[str, Any]:
    """KV splits would need a workspace for each token of a prompt."""
    return {"batch_invariant": True, "num_splits": 1} if envs.VLLM_BATCH_INVARIANT else {}


def wants_fp8_queries(cache_type: str) -> bool:
    """vLLM then rounds them. Only the user can ask for that, in `additional_config`."""
    options = get_current_vllm_config().additional_config
    precision = options.get("softfuse_precision") if isinstance(options, dict) else None
    if precision not in (None, "fp8"):
        raise ValueError(f'softfuse: softfuse_precision is {precision!r}; it can only be "fp8"')
    return precision == "fp8" and cache_type in ("fp8", "fp8_e4m3")


def query_arguments(layer: Any, q: Tensor) -> dict[str, Any]:
    """vLLM has a scale for all of an FP8 q, or for each KV head's part of it."""
    if q.itemsize > 1:
        return {}
    scale = layer._q_scale.view(-1)
    if len(scale) > 1:
        scale = scale[:, None].expand(-1, q.shape[1] // len(scale)).flatten()
    return {"q_scale": scale, "precision": "fp8"}


class PagedBackend(AttentionBackend):
    """What vLLM may ask before it builds a model."""

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"

    @staticmethod
    def get_supported_kernel_block_sizes(*_: Any, **__: Any) -> list[Any]:
        """Any size is right, and these are the fastest."""
        return [MultipleOf(16)]

    @classmethod
    def supports_compute_capability(cls, capability: Any) -> bool:
        return bool(capability.major >= 8)

    @classmethod
    def example_caches(cls, q: Tensor, page_size: int, cache_type: str) -> dict[str, Any]:
        """The arguments of `paged_attention` for one page that goes with `q`."""
        raise NotImplementedError

    @classmethod
    def supports_combination(
        cls,
        head_size: int,
        dtype: torch.dtype,
        kv_cache_dtype: str | None,
        block_size: int | None,
        use_mla: bool,
        has_sink: bool,
        use_sparse: bool,
        use_mm_prefix: bool,
        device_capability: Any,
    ) -> str | None:
        """Why a call of these shapes and types would be refused, if it would."""
        if not cls.supports_kv_cache_dtype(kv_cache_dtype):
            return None  # vLLM has said so already.
        if use_mm_prefix and envs.VLLM_BATCH_INVARIANT:
            return "a step with an image gives other bits to the requests beside it"
        q = torch.empty(1, 1, head_size, dtype=dtype, device="meta")
        shapes = {"block_table": (1, 1), "cu_seqlens_q": (2,), "seqlens_k": (1,)}
        indices = {name: q.new_empty(shape, dtype=torch.int32) for name, shape in shapes.items()}
        try:
            caches = cls.example_caches(q, block_size or 16, kv_cache_dtype or "auto")
            # Every card has these kernels, and they serve all that Hopper's own do.
            portable = "cdna" if torch.version.hip else "sm80"
            explain(paged_attention, q, **caches, **indices, backend=portable)
        except (ValueError, RuntimeError) as refusal:
            return str(refusal)
        return None
