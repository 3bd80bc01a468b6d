from importlib.util import find_spec

_NEEDS = {
    "test_trl.py": ["trl"],
    "test_sharded_training.py": ["trl", "deepspeed"],
    "test_vllm.py": ["vllm"],
    "test_vllm_context_parallel.py": ["vllm"],
    "test_vllm_mla.py": ["vllm"],
}
# A machine that only runs the GPU tests need not have these, and vLLM has a make target of its own.
collect_ignore = [name for name, needs in _NEEDS.items() if not all(map(find_spec, needs))]
