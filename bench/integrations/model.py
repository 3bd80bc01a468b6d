"""A training step of a transformers model, with `patch` and with its own SDPA and loss.

For a policy or a distillation step, the peer's head is chunked and checkpointed.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from bench.harness.case import OURS
from bench.harness.report import markdown
from bench.harness.timing import race
from bench.ops.vocab import objectives

PEER = "sdpa"
LLAMA_3_2_1B: dict[str, Any] = {
    "model_type": "llama",
    "vocab_size": 128256,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "tie_word_embeddings": True,
    "max_position_embeddings": 8192,
}
# Both round every activation to bfloat16, in their own order.
LARGEST_LOSS_GAP = 0.005


@dataclass(frozen=True)
class Result:
    name: str
    microseconds: dict[str, float]
    peak_bytes: dict[str, int]


@dataclass(frozen=True)
class Case:
    shape: dict[str, Any]

    def _models(self) -> dict[str, Any]:
        # transformers is optional.
        from transformers import AutoConfig, AutoModelForCausalLM

        from softfuse.integrations.transformers import patch

        def build() -> Any:
            config = AutoConfig.for_model(**LLAMA_3_2_1B, use_cache=False)
            return AutoModelForCausalLM.from_config(
                config, dtype=torch.bfloat16, attn_implementation=PEER
            )

        with torch.device("cuda"):
            theirs = build()
        with torch.device("meta"):
            ours = build()
        ours.load_state_dict(theirs.state_dict(keep_vars=True), assign=True)
        ours.model.rotary_emb = theirs.model.rotary_emb
        return {OURS: patch(ours), PEER: theirs}

    def _inputs(self) -> dict[str, Tensor]:
        batch, length = self.shape["batch"], self.shape["seq"]
        ids = torch.randint(LLAMA_3_2_1B["vocab_size"], (batch, length), device="cuda")
        if "documents" in self.shape:
            return self._packed(ids)
        if not self.shape.get("padded"):
            return {"input_ids": ids, "labels": ids}
        lengths = torch.linspace(length / 2, length, batch, device="cuda")
        mask = torch.arange(length, device="cuda") < lengths[:, None]
        return {"input_ids": ids, "labels": ids.where(mask, -100), "attention_mask": mask}

    def _packed(self, ids: Tensor) -> dict[str, Tensor]:
        """What the documents leave of a row is padding, or else one more document."""
        lengths, length = self.shape["documents"], ids.shape[1]
        counts = [torch.arange(n, device="cuda") for n in (*lengths, length - sum(lengths))]
        positions = torch.cat(counts).expand_as(ids)
        mask = (torch.arange(length, device="cuda") < sum(lengths)).expand_as(ids)
        inputs = {"input_ids": ids, "labels": ids.where(mask, -100), "position_ids": positions}
        return inputs | ({"attention_mask": mask} if self.shape.get("padded") else {})

    def _losses(self, models: dict[str, Any]) -> dict[str, Callable[[], Tensor]]:
        inputs = self._inputs()
        if not {"ids", "beta"} & {*self.shape}:
            # With a mask, transformers' own attention does not look for documents.
            theirs = {
                name: t
                for name, t in inputs.items()
                if name != "attention_mask" or "position_ids" not in inputs
            }
            return {
                OURS: lambda: models[OURS](**inputs).loss,
                PEER: lambda: models[PEER](**theirs).loss,
            }
        ids = inputs["input_ids"]
        with ids.device:
            constants = objectives.constants(
                self.shape, ids.numel(), LLAMA_3_2_1B["vocab_size"], torch.bfloat16
            )

        def loss(model: Any, objective: objectives.Objective) -> Tensor:
            hidden = model.model(ids).last_hidden_state.flatten(0, 1)
            return objective(hidden, model.lm_head.weight, *constants) / len(hidden)

        return {
            OURS: partial(loss, models[OURS], objectives.ours(self.shape)),
            PEER: partial(loss, models[PEER], objectives.chunked(self.shape)),
        }

    def measure(self, rounds: int) -> Result:
        models = self._models()
        # The two share their parameters. A rate of 0 keeps their losses comparable.
        optimiser = torch.optim.AdamW(models[PEER].parameters(), lr=0, fused=True)

        def step(compute: Callable[[], Tensor]) -> Tensor:
            loss = compute()
            loss.backward()
            optimiser.step()
            optimiser.zero_grad()
            return loss.detach()

        steps = {name: partial(step, compute) for name, compute in self._losses(models).items()}
        losses = [float(own()) for own in steps.values()]
        if not abs(losses[0] - losses[1]) <= LARGEST_LOSS_GAP:
            raise RuntimeError(f"wrong result on {self.shape['name']}: the losses are {losses}")
        peaks = {}
        for name, own in steps.items():
            torch.cuda.reset_peak_memory_stats()
            own()
            peaks[name] = torch.cuda.max_memory_allocated()
        cycles = {name: [own] for name, own in steps.items()}
        return Result(self.shape["name"], race(cycles, rounds, is_eager=True), peaks)


def table(results: Sequence[Result]) -> str:
    rows = [
        [
            result.name,
            *(f"{result.microseconds[who] / 1e3:.0f}" for who in (OURS, PEER)),
            f"{result.microseconds[PEER] / result.microseconds[OURS]:.2f}x",
            *(f"{result.peak_bytes[who] / 1e9:.1f}" for who in (OURS, PEER)),
        ]
        for result in results
    ]
    heading = ["Shape", f"{OURS}, ms", f"{PEER}, ms", "Speed", f"{OURS}, GB", f"{PEER}, GB"]
    return "\n".join(markdown(heading, rows))
