"""A pretrained model with and without softfuse: greedy text, perplexity, and a short fine-tune.

The text is Python's own language reference, which comes with the interpreter.
"""

import argparse
import copy
import time
from pydoc_data.topics import topics
from typing import Any

import torch
from measuring import ON_GPU, peak_mib
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

import softfuse
from softfuse.integrations.transformers import patch

PROMPT = "The softmax function turns"


def mixed_precision() -> torch.autocast:
    return torch.autocast("cuda", torch.bfloat16, enabled=ON_GPU)


@torch.no_grad()
def perplexity(model: Any, batch: Tensor) -> float:
    return float(model.eval()(batch, labels=batch).loss.exp())


def fine_tune(model: Any, batches: Tensor) -> tuple[float, float]:
    """Returns the seconds and the peak memory of a step."""
    optimiser = torch.optim.AdamW(model.train().parameters(), lr=1e-4, fused=True)

    def step(batch: Tensor) -> float:
        with mixed_precision():
            loss = model(batch, labels=batch, use_cache=False).loss
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()
        return float(loss.detach())

    step(batches[0])
    peak = peak_mib(lambda: step(batches[1]))
    start = time.perf_counter()
    for batch in batches[2:]:
        step(batch)
    return (time.perf_counter() - start) / len(batches[2:]), peak


def show_filter(model: Any, batch: Tensor) -> None:
    """What `filter_eps="auto"` leaves out of this model's gradients, in bfloat16."""
    with torch.no_grad():
        hidden = torch.cat([model.base_model(row[None])[0] for row in batch]).bfloat16()
    weight = model.get_output_embeddings().weight.bfloat16()

    def gradients(dtype: torch.dtype, **options: Any) -> tuple[Tensor, ...]:
        leaves = [tensor.detach().to(dtype).requires_grad_() for tensor in (hidden, weight)]
        loss = softfuse.linear_cross_entropy(leaves[0], leaves[1], batch, shift=1, **options)
        return torch.autograd.grad(loss, leaves)

    exact = gradients(torch.float32)
    for name, eps in (("exact", None), ("filtered", "auto")):
        ours = gradients(torch.bfloat16, filter_eps=eps)
        errors = [(a - b).norm() / b.norm() for a, b in zip(ours, exact, strict=True)]
        print(
            f"{name}: relative error of hidden's gradient {errors[0]:.4f}, weight's {errors[1]:.4f}"
        )

    # With 256 tokens, a word's gradient is 0 exactly where its one square was skipped.
    tokens, targets = hidden[:, :-1].flatten(0, 1).split(256), batch[:, 1:].flatten().split(256)
    skipped = []
    for block, words in zip(tokens, targets, strict=True):
        leaf = weight.detach().requires_grad_()
        softfuse.linear_cross_entropy(block, leaf, words, filter_eps="auto").backward()
        skipped.append(1 - leaf.grad.any(1).float().mean())
    print(f"the filter skips {torch.stack(skipped).mean():.0%} of the squares")


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--steps", type=int, default=10 if ON_GPU else 4, help="at least 3")
    parser.add_argument("--batch", type=int, default=4 if ON_GPU else 1)
    parser.add_argument("--length", type=int, default=2048 if ON_GPU else 513)
    options = parser.parse_args(arguments)

    device = "cuda" if ON_GPU else "cpu"
    tokenizer: Any = AutoTokenizer.from_pretrained(options.model)
    text = tokenizer(" ".join(" ".join(topics.values()).split()), verbose=False).input_ids
    shape = (options.steps + 1, options.batch, options.length)
    if options.steps < 3 or not 0 < (needed := torch.Size(shape).numel()) <= len(text):
        parser.error(f"take at least 3 steps, within the text's {len(text)} tokens")
    batches = torch.tensor(text[:needed], device=device).view(shape)
    held_out, batches = batches[0], batches[1:]
    prompt = tokenizer(PROMPT, return_tensors="pt").to(device)

    eager: Any = AutoModelForCausalLM.from_pretrained(
        options.model, dtype=torch.float32, attn_implementation="eager"
    )
    ours = patch(copy.deepcopy(eager.to(device)))
    show_filter(ours, held_out)
    for name, model in (("eager", eager), ("softfuse", ours)):
        written = model.generate(**prompt, max_new_tokens=24, do_sample=False)
        print(f"{name}\n  greedy text: {tokenizer.decode(written[0])!r}")
        print(f"  perplexity: {perplexity(model, held_out):.3f}")
        seconds, peak = fine_tune(model, batches)
        print(f"  a step of fine-tuning: {seconds:.3f} s, {peak:.0f} MiB at the peak")
        print(f"  perplexity afterwards: {perplexity(model, held_out):.3f}")


if __name__ == "__main__":
    main()
