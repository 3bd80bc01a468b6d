"""Trains one small transformer twice, with softfuse and in plain PyTorch, and compares the two."""

import argparse
import copy
import time
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, gelu, scaled_dot_product_attention

import softfuse

ON_GPU = torch.cuda.is_available()
BATCH, LENGTH, WORDS = (8, 2048, 32_768) if ON_GPU else (4, 64, 512)
LAYERS, HEADS, KV_HEADS, DIM = (4, 4, 2, 128) if ON_GPU else (2, 2, 1, 16)
WIDTH = HEADS * DIM


class Layer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norms = nn.ModuleList(nn.RMSNorm(WIDTH) for _ in range(2))
        self.qkv = nn.Linear(WIDTH, (HEADS + 2 * KV_HEADS) * DIM)
        self.mix = nn.Linear(WIDTH, WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)

    def forward(self, x: Tensor, is_fused: bool) -> Tensor:
        heads = self.qkv(self.norms[0](x)).unflatten(-1, (-1, DIM))
        q, k, v = heads.split([HEADS, KV_HEADS, KV_HEADS], dim=2)
        if is_fused:
            out = softfuse.attention(q, k, v, causal=True)
        else:
            q, k, v = (t.transpose(1, 2) for t in (q, k, v))
            out = scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True).transpose(
                1, 2
            )
        x = x.add(self.mix(out.flatten(2)))
        return x.add(self.down(gelu(self.up(self.norms[1](x)))))


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(WORDS, WIDTH)
        self.layers = nn.ModuleList(Layer() for _ in range(LAYERS))
        self.norm = nn.RMSNorm(WIDTH)
        self.head = softfuse.LinearCrossEntropy(WIDTH, WORDS, shift=1)

    def forward(self, tokens: Tensor, is_fused: bool) -> Tensor:
        x = self.embedding(tokens)
        for layer in self.layers:
            x = layer(x, is_fused)
        if is_fused:
            loss: Tensor = self.head(self.norm(x), tokens)
            return loss
        return cross_entropy(self.head(self.norm(x[:, :-1])).flatten(0, 1), tokens[:, 1:].flatten())


def make_batches(steps: int) -> Tensor:
    """Each text has a few favourite words, which only attention to its past can tell."""
    topics = torch.randint(WORDS, (32, 8))
    chosen = topics[torch.randint(len(topics), (steps, BATCH))]
    favourites = chosen.gather(-1, torch.randint(8, (steps, BATCH, LENGTH)))
    return favourites.where(
        torch.rand(favourites.shape) < 0.5, torch.randint(WORDS // 128, favourites.shape)
    )


@dataclass
class Run:
    losses: Tensor
    tokens_per_second: float
    peak_mib: int | None


def train(model: Model, batches: Tensor, is_fused: bool) -> Run:
    optimiser = torch.optim.AdamW(model.parameters(), lr=3e-4 if ON_GPU else 1e-2, fused=True)
    losses, seconds = [], []
    if ON_GPU:
        torch.cuda.reset_peak_memory_stats()
    for tokens in batches:
        start = time.perf_counter()
        with torch.autocast(tokens.device.type, torch.bfloat16, enabled=ON_GPU):
            loss = model(tokens, is_fused)
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()
        losses.append(loss.item())
        seconds.append(time.perf_counter() - start)
    peak_mib = torch.cuda.max_memory_allocated() >> 20 if ON_GPU else None
    return Run(torch.tensor(losses), BATCH * LENGTH / sorted(seconds)[len(seconds) // 2], peak_mib)


def main(steps: int) -> dict[str, Run]:
    torch.manual_seed(0)
    with torch.device("cuda" if ON_GPU else "cpu"):
        model, batches = Model(), make_batches(steps)
    runs = {
        name: train(copy.deepcopy(model), batches, name == "softfuse")
        for name in ("softfuse", "PyTorch")
    }
    for name, run in runs.items():
        curve = " ".join(f"{part.mean():.3f}" for part in run.losses.chunk(6))
        memory = f", {run.peak_mib} MiB at the peak" if run.peak_mib else ""
        print(f"{name:9} loss {curve}; {run.tokens_per_second:,.0f} tokens/s{memory}")
    return runs


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=300)
    main(parser.parse_args().steps)
