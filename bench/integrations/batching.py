"""transformers' `generate_batch` on a 1B Llama, with `patch` and with its default attention."""

import copy
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from bench.harness.case import OURS
from bench.harness.report import markdown
from bench.integrations.model import LLAMA_3_2_1B

PEER = "default"
# A call takes seconds.
MAX_ROUNDS = 2


@dataclass(frozen=True)
class Result:
    name: str
    tokens_per_second: dict[str, float]


@dataclass(frozen=True)
class Case:
    """`requests` lists `[how many, tokens in a prompt]`, and each generates `new` tokens."""

    shape: dict[str, Any]

    def measure(self, rounds: int) -> Result:
        import transformers  # It is optional.

        from softfuse.integrations.transformers import patch

        device = self.shape.get("device", "cuda")
        with torch.device(device):
            config = transformers.AutoConfig.for_model(**self.shape.get("model", LLAMA_3_2_1B))
            theirs: Any = transformers.AutoModelForCausalLM.from_config(
                config, dtype=torch.bfloat16
            )
        models = {OURS: patch(copy.deepcopy(theirs.eval())), PEER: theirs}
        new: int = self.shape["new"]
        sampling = transformers.GenerationConfig(
            max_new_tokens=new, do_sample=False, eos_token_id=-1
        )

        def speed(model: Any) -> float:
            """A lasting manager keeps its cache and its graphs. New prompts share no prefix."""
            prompts = [
                prompt
                for sizes in self.shape["requests"]
                for prompt in torch.randint(config.vocab_size, sizes).tolist()
            ]
            batching = transformers.ContinuousBatchingConfig(**self.shape["batching"])
            start = time.perf_counter()
            results = model.generate_batch(
                prompts, sampling, batching, progress_bar=False, persistent_manager=True
            )
            seconds = time.perf_counter() - start
            if [len(result.generated_tokens) for result in results.values()] != [new] * len(
                prompts
            ):
                raise RuntimeError(f"requests failed on {self.shape['name']}")
            return new * len(prompts) / seconds

        laps = range(1 + min(rounds, MAX_ROUNDS))
        best = {name: max(speed(model) for _ in laps) for name, model in models.items()}
        for model in models.values():
            model.destroy_cached_continuous_batching_manager()
        return Result(self.shape["name"], best)


def table(results: Sequence[Result]) -> str:
    def row(result: Result) -> list[str]:
        ours, theirs = (result.tokens_per_second[who] for who in (OURS, PEER))
        return [result.name, f"{ours:,.0f}", f"{theirs:,.0f}", f"{ours / theirs:.2f}x"]

    heading = ["Shape", f"{OURS}, tokens a second", PEER, "Speed"]
    return "\n".join(markdown(heading, [*map(row, results)]))
