"""Tells vLLM of softfuse. It lies outside that package, which loads its kernels when imported."""


def register() -> None:
    """vLLM calls this in each of its processes. A back end that another plugin has set stays."""
    from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

    if not AttentionBackendEnum.CUSTOM.is_overridden():
        register_backend(AttentionBackendEnum.CUSTOM, "softfuse.integrations.vllm.BackendOfModel")
