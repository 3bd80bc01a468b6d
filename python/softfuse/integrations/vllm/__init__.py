"""An attention back end for vLLM, which `--attention-backend CUSTOM` chooses."""

from softfuse.integrations.vllm._backend import Backend

__all__ = ["Backend"]
