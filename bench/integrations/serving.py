"""vLLM's engine with our back end and with FlashAttention's, on a model of Llama 3.1 8B's shape.

Run it as `python -m bench.integrations.serving`, where vLLM and softfuse are installed.
"""

import multiprocessing
import os
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import astuple, dataclass
from functools import cache
from importlib import import_module
from typing import Any

import torch
import transformers

from bench.harness.report import markdown

BACKENDS = {"softfuse": "CUSTOM", "FlashAttention": "FLASH_ATTN"}
MODEL: dict[str, Any] = {
    "architectures": ["LlamaForCausalLM"],
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 32768,
    "dtype": "bfloat16",
}
# Each entry is [how many requests, tokens in a prompt, tokens to generate].
LOADS = {
    "short": [(256, 128, 64)],
    "long-mix": [(24, 1000, 384), (4, 24000, 256)],
}
ROUNDS = 2


@dataclass(frozen=True)
class Timing:
    tokens_per_second: float
    ms_to_first_token: float
    ms_between_tokens: float


@torch.no_grad()
def _draw_weights(model: torch.nn.Module) -> None:
    """vLLM's dummy ones are so small that every softmax would be flat."""
    torch.manual_seed(0)
    for weight in model.parameters():
        weight.normal_(std=weight.shape[-1] ** -0.5) if weight.dim() > 1 else weight.fill_(1)


@cache
def _start(backend: str) -> Any:
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    with tempfile.TemporaryDirectory() as folder:
        transformers.LlamaConfig(**MODEL).save_pretrained(folder)
        llm = import_module("vllm").LLM(
            folder, attention_backend=backend, load_format="dummy", skip_tokenizer_init=True,
            gpu_memory_utilization=0.4, kv_cache_memory_bytes=17 << 30, max_num_seqs=256,
            max_num_batched_tokens=8192, enable_prefix_caching=False,
        )  # fmt: skip
    llm.apply_model(_draw_weights)
    return llm


def _prompt(length: int) -> dict[str, list[int]]:
    return {"prompt_token_ids": torch.randint(MODEL["vocab_size"], (length,)).tolist()}


def score(backend: str) -> list[float]:
    """The log-probabilities of one prompt's tokens."""
    llm = _start(backend)
    torch.manual_seed(0)
    sampling = import_module("vllm").SamplingParams(temperature=0, max_tokens=1, prompt_logprobs=0)
    (result,) = llm.generate(_prompt(1000), sampling, use_tqdm=False)
    pairs = zip(result.prompt_token_ids[1:], result.prompt_logprobs[1:], strict=True)
    return [found[token].logprob for token, found in pairs]


def serve(backend: str, load: str) -> Timing:
    """All the requests arrive at once."""
    engine, vllm = _start(backend).llm_engine, import_module("vllm")
    requests = [sizes for count, *sizes in LOADS[load] for _ in range(count)]
    torch.manual_seed(0)
    for index, (length, new) in enumerate(requests):
        sampling = vllm.SamplingParams(temperature=0, max_tokens=new, ignore_eos=True)
        engine.add_request(str(index), _prompt(length), sampling)

    first: dict[str, float] = {}
    gaps = []
    start = time.perf_counter()
    while engine.has_unfinished_requests():
        results = engine.step()
        now = time.perf_counter() - start
        for result in results:
            began = first.setdefault(result.request_id, now)
            if result.finished:
                gaps.append((now - began) / (len(result.outputs[0].token_ids) - 1))
    mean = statistics.mean
    return Timing(
        sum(new for _, new in requests) / now, 1e3 * mean(first.values()), 1e3 * mean(gaps)
    )


def main() -> None:
    """Both engines stay on the card, each in its process, and take turns."""
    spawn = multiprocessing.get_context("spawn")
    pools = {name: ProcessPoolExecutor(1, spawn) for name in BACKENDS}
    started = [pools[name].submit(score, backend) for name, backend in BACKENDS.items()]
    ours, theirs = (torch.tensor(future.result()) for future in started)
    difference = (ours - theirs).std() / theirs.std()
    print(f"The log-probabilities differ by {difference:.4f} of their spread.", flush=True)

    rows = []
    for load in LOADS:
        laps = [
            {name: pools[name].submit(serve, BACKENDS[name], load).result() for name in BACKENDS}
            for _ in range(ROUNDS)
        ]
        for name in BACKENDS:
            best = max(astuple(lap[name]) for lap in laps)
            rows.append([f"{load}, {name}", *(f"{figure:,.1f}" for figure in best)])
    print(*markdown(["Load", "Tokens a second", "ms to the first", "ms between"], rows), sep="\n")


if __name__ == "__main__":
    main()
