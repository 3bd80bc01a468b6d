"""`generate_batch` on a patched model."""

import copy
import os
from collections import Counter

import pytest
import torch
import transformers

from softfuse.integrations.transformers import _batching, patch
from tests.helpers.models import VOCAB_SIZE, build

pytest.importorskip("transformers.generation.continuous_batching.cache_allocators")

LENGTHS = [1, 5, 23, 70, 16, 33]
NEW_TOKENS = 12


def generate(model, prompts, **settings):
    """Each prompt's greedy tokens, and their log-probabilities."""
    config = transformers.GenerationConfig(
        max_new_tokens=NEW_TOKENS, do_sample=False, eos_token_id=-1
    )
    sizes = {"page_size": 16, "num_blocks": 64, "max_batch_tokens": 256, "return_logprobs": True}
    batching = transformers.ContinuousBatchingConfig(**sizes | settings)
    results = model.generate_batch(prompts, config, batching).values()
    assert [result.error for result in results] == [None] * len(prompts)
    return [(result.generated_tokens, result.logprobs) for result in results]


@pytest.fixture
def calls(monkeypatch):
    """Of our operators, which run on the manager's own thread."""
    counts = Counter()

    def count(name):
        function = getattr(_batching, name)
        monkeypatch.setattr(
            _batching, name, lambda *a, **k: counts.update([name]) or function(*a, **k)
        )

    for name in "paged_attention", "write_kv_cache":
        count(name)
    return counts


def check_against(exact, prompts, results):
    """Float32 on the same tokens, since rounding may break a near tie either way."""
    for prompt, (tokens, log_probs) in zip(prompts, results, strict=True):
        assert len(tokens) == NEW_TOKENS
        with torch.no_grad():
            logits = exact(torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 : -1]
        expected = logits.log_softmax(-1)
        chosen = expected[range(NEW_TOKENS), tokens]
        torch.testing.assert_close(torch.tensor(log_probs), chosen, rtol=0, atol=0.03)
        assert (expected.amax(-1) - chosen).max() < 0.03


@pytest.mark.parametrize("kind", ["llama", "mistral", "gemma2", "gpt_oss"])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"max_batch_tokens": 20},
        {"max_batch_tokens": 5, "page_size": 4, "max_requests_per_batch": 3},
    ],
    ids=["whole", "chunked", "small_chunks"],
)
def test_it_follows_the_eager_model(device, calls, kind, settings):
    exact = build(kind).half().float().eval()
    prompts = [torch.randint(2, VOCAB_SIZE, (length,)).tolist() for length in LENGTHS]
    prompts.append(prompts[3][:40])
    model = patch(copy.deepcopy(exact).half())
    # Eager experts read their routing on the host, which no graph can hold.
    settings = settings | ({"use_cuda_graph": False} if kind == "gpt_oss" else {})
    check_against(exact, prompts, generate(model, prompts, **settings))
    assert calls["write_kv_cache"] >= calls["paged_attention"] > 0
    assert model.config._attn_implementation == "softfuse"


@pytest.mark.parametrize("kind", ["llama", "gemma2"])
def test_padding_for_graphs_changes_nothing(monkeypatch, kind):
    from transformers.generation.continuous_batching.model_runner import ModelRunner

    # Without a GPU it would pad nothing.
    monkeypatch.setattr(
        ModelRunner, "pad_inputs", property(lambda _: True, lambda *_: None), raising=False
    )
    exact = build(kind).half().float().eval()
    prompts = [torch.randint(2, VOCAB_SIZE, (length,)).tolist() for length in LENGTHS]
    settings = {
        "max_batch_tokens": 48,
        "q_padding_interval_size": 16,
        "kv_padding_interval_size": 64,
    }
    check_against(exact, prompts, generate(patch(copy.deepcopy(exact).half()), prompts, **settings))


def test_latent_attention_reads_the_models_own_expansion(device):
    sizes = {
        "kv_lora_rank": 32,
        "q_lora_rank": 32,
        "qk_rope_head_dim": 16,
        "qk_nope_head_dim": 16,
        "v_head_dim": 16,
    }
    exact = build("deepseek_v3", num_key_value_heads=4, **sizes).half().float().eval()
    prompts = [torch.randint(2, VOCAB_SIZE, (length,)).tolist() for length in LENGTHS]
    check_against(
        exact, prompts, generate(patch(copy.deepcopy(exact).half()), prompts, max_batch_tokens=20)
    )


def test_float32_is_refused_at_once():
    with pytest.raises(ValueError, match="needs bfloat16 or float16"):
        generate(patch(build("llama")), [[2, 3]])


@pytest.mark.slow
@pytest.mark.skipif(os.environ.get("HF_HUB_OFFLINE") == "1", reason="downloads a model")
def test_a_pretrained_model_writes_the_eager_models_text(calls):
    name = "HuggingFaceTB/SmolLM2-135M"
    texts = "The", "The capital of France is", "def fibonacci(n):\n    if n < 2:\n" * 3
    prompts = transformers.AutoTokenizer.from_pretrained(name)(texts).input_ids
    eager = transformers.AutoModelForCausalLM.from_pretrained(
        name, dtype=torch.float32, attn_implementation="eager"
    )
    ours = generate(patch(copy.deepcopy(eager).half()), prompts, max_batch_tokens=32)
    for prompt, (tokens, _) in zip(prompts, ours, strict=True):
        expected = eager.generate(
            torch.tensor([prompt]), max_new_tokens=NEW_TOKENS, do_sample=False
        )
        assert tokens == expected[0, len(prompt) :].tolist()
    assert calls["paged_attention"] > 0
