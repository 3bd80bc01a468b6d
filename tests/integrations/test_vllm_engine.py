"""vLLM's own engine on our back end, against transformers in float32."""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from importlib.util import find_spec

import pytest
import torch
import transformers

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.slow,
    pytest.mark.skipif(not find_spec("vllm"), reason="needs vLLM"),
]

SIZES = {
    "vocab_size": 512,
    "hidden_size": 512,
    "intermediate_size": 512,
    "num_hidden_layers": 2,
    "num_attention_heads": 16,
    "max_position_embeddings": 2048,
    "initializer_range": 0.05,
}
LLAMA = {"model_type": "llama", "num_key_value_heads": 4, "head_dim": 128}
GEMMA = {
    **LLAMA,
    "model_type": "gemma2",
    "sliding_window": 100,
    "attn_logit_softcapping": 3.0,
    "query_pre_attn_scalar": 128,
}
DEEPSEEK = {
    "model_type": "deepseek_v3",
    "num_key_value_heads": 16,
    "first_k_dense_replace": 2,
    "q_lora_rank": 256,
}
FP8_QUERIES = {"kv_cache_dtype": "fp8", "additional_config": {"softfuse_precision": "fp8"}}
DRAFTS = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1}


def generate(folder, prompts, options):
    """Each prompt's new tokens and their log-probabilities. An engine needs its own process."""
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    from vllm import LLM, SamplingParams

    engine = LLM(
        str(folder), attention_backend="CUSTOM", skip_tokenizer_init=True, dtype="bfloat16",
        max_num_batched_tokens=256, max_num_seqs=8, gpu_memory_utilization=0.05,
        kv_cache_memory_bytes=1 << 28, compilation_config={"mode": 0, "cudagraph_mode": "FULL"},
        **options,
    )  # fmt: skip
    sampling = SamplingParams(temperature=2, max_tokens=24, ignore_eos=True, logprobs=0)
    results = engine.generate([{"prompt_token_ids": ids} for ids in prompts], sampling)
    assert any(result.num_cached_tokens for result in results)
    return [
        [
            (token, found[token].logprob)
            for token, found in zip(o.token_ids, o.logprobs, strict=True)
        ]
        for (o,) in (result.outputs for result in results)
    ]


@torch.no_grad()
def log_probs_of(model, prompts, answers):
    parts = []
    for prompt, answer in zip(prompts, answers, strict=True):
        ids = torch.tensor([*prompt, *(token for token, _ in answer)])
        logits = model(ids[None, :-1]).logits[0, -len(answer) :].float()
        parts.append(logits.log_softmax(-1).gather(1, ids[-len(answer) :, None]))
    return torch.cat(parts).flatten()


# The last number is how many times the error of transformers' own bfloat16 is allowed. An FP8 cache
# has 16 times the rounding.
@pytest.mark.parametrize(
    ("config", "options", "allowance"),
    [
        pytest.param(LLAMA, {}, 2, id="llama"),
        pytest.param(LLAMA, {"speculative_config": DRAFTS}, 2, id="drafts"),
        pytest.param(LLAMA, {"kv_cache_dtype": "fp8"}, 16, id="fp8-cache"),
        pytest.param(LLAMA, {"kv_cache_dtype": "fp8_per_token_head"}, 16, id="token-scales"),
        pytest.param(LLAMA, FP8_QUERIES, 16, id="fp8-queries"),
        pytest.param(GEMMA, {}, 2, id="window-and-softcap"),
        pytest.param(DEEPSEEK, {}, 2, id="mla"),
        pytest.param(DEEPSEEK, FP8_QUERIES, 16, id="mla-fp8-queries"),
    ],
)
def test_chunked_prompts_with_shared_prefixes_get_the_models_log_probs(
    config, options, allowance, tmp_path
):
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(**SIZES, **config), attn_implementation="eager"
    ).eval()
    model.bfloat16().save_pretrained(tmp_path)
    shared = torch.randint(512, (70,)).tolist()
    lengths = (600, 1, 33, 1500, 250, 5, 129, 64, 17, 300)
    prompts = [shared + torch.randint(512, (length,)).tolist() for length in lengths]

    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        answers = pool.submit(generate, tmp_path, prompts, options).result()

    actual = torch.tensor([log_prob for answer in answers for _, log_prob in answer])
    load = transformers.AutoModelForCausalLM.from_pretrained
    exact, rounded = (
        log_probs_of(load(tmp_path, dtype=dtype, attn_implementation="eager"), prompts, answers)
        for dtype in (torch.float32, torch.bfloat16)
    )
    assert (actual - exact).norm() <= allowance * (rounded - exact).norm()
