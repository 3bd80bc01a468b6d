"""Attention back ends for vLLM, which `--attention-backend CUSTOM` chooses."""

from typing import Any

from vllm.config import get_current_vllm_config_or_none

from softfuse.integrations.vllm._backend import Backend
from softfuse.integrations.vllm._mla import MLABackend
from softfuse.integrations.vllm._sparse_mla import SparseMLABackend

__all__ = ["Backend", "MLABackend", "SparseMLABackend"]


def __getattr__(name: str) -> Any:
    """vLLM has one name for all three, and asks for its class while it builds a model."""
    if name != "BackendOfModel":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    model = getattr(get_current_vllm_config_or_none(), "model_config", None)
    if model is None or not model.use_mla:
        return Backend
    return SparseMLABackend if hasattr(model.hf_text_config, "index_topk") else MLABackend
