"""What 8-bit attention does to a pretrained model: each layer's error, and the perplexity.

It runs the reference, which rounds as Hopper's kernel does, so it needs no GPU. The text is
Python's own language reference.
"""

import argparse
from pydoc_data.topics import topics
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AutoModelForCausalLM, AutoTokenizer

from softfuse import reference


@torch.no_grad()
def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M", help="a causal decoder")
    parser.add_argument("--length", type=int, default=1536)
    options = parser.parse_args(arguments)
    errors: list[float] = []

    def attend(
        _: Any, q: Tensor, k: Tensor, v: Tensor, mask: Any, scaling: float, **__: Any
    ) -> Any:
        q, k, v = (tensor.transpose(1, 2).bfloat16() for tensor in (q, k, v))
        exact = reference.attention(q, k, v, causal=True, scale=scaling)
        rounded = reference.attention(q, k, v, causal=True, scale=scaling, rounds_to_8_bits=True)
        errors.append(float((rounded - exact).norm() / exact.norm()))
        return rounded.float(), None

    AttentionInterface.register("8-bit", attend)
    tokenizer: Any = AutoTokenizer.from_pretrained(options.model)
    text = " ".join(" ".join(topics.values()).split())
    ids = torch.tensor([tokenizer(text, verbose=False).input_ids[: options.length]])
    model: Any = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    for name in "sdpa", "8-bit":
        model.set_attn_implementation(name)
        print(f"perplexity with {name} attention: {model(ids, labels=ids).loss.exp():.3f}")
    print("relative error of each layer:", *(f"{error:.3f}" for error in errors))


if __name__ == "__main__":
    main()
