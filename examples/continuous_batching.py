"""One attention layer of a server: chunked prefill, cache writes, and decode under a CUDA graph.

Requests join as rows of the batch come free. Results are checked against dense attention.
"""

from collections import deque
from dataclasses import dataclass, field
from itertools import accumulate

import torch
from torch import Tensor

import softfuse

HEADS, KV_HEADS, DIM = 8, 2, 128
PAGES, PAGE_SIZE, MOST_PAGES = 256, 16, 48
MOST_REQUESTS, CHUNK = 4, 128


@dataclass
class Request:
    prompt: int
    # A model would make these token by token: [tokens, HEADS + 2 * KV_HEADS, DIM].
    qkv: Tensor
    done: int = 0
    pages: list[int] = field(default_factory=list)
    outs: list[Tensor] = field(default_factory=list)

    def next_count(self) -> int:
        return min(CHUNK, max(self.prompt - self.done, 1))


def split_heads(qkv: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    q, k, v = qkv.split([HEADS, KV_HEADS, KV_HEADS], dim=-2)
    return q, k, v


class Step:
    """Buffers for up to `tokens` tokens. On a GPU, a graph of the step reads them in place."""

    def __init__(self, caches: Tensor, tokens: int, captured: bool) -> None:
        self.k_cache, self.v_cache = caches
        self.qkv = caches.new_zeros(tokens, HEADS + 2 * KV_HEADS, DIM)
        self.out = caches.new_zeros(tokens, HEADS, DIM)
        self.slots = torch.full((tokens,), -1)
        self.table = torch.zeros(MOST_REQUESTS, MOST_PAGES, dtype=torch.int32)
        self.offsets = torch.zeros(MOST_REQUESTS + 1, dtype=torch.int32)
        self.lengths = torch.zeros(MOST_REQUESTS, dtype=torch.int32)
        self.run = self.attend
        if captured:
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                self.attend()
            self.run = graph.replay

    def attend(self) -> None:
        q, k, v = split_heads(self.qkv)
        softfuse.write_kv_cache(k, v, self.k_cache, self.v_cache, self.slots)
        indices = self.table, self.offsets, self.lengths
        softfuse.paged_attention(q, self.k_cache, self.v_cache, *indices, out=self.out)

    def serve(self, batch: list[Request], free_pages: list[int]) -> None:
        counts = [request.next_count() for request in batch]
        offsets = [0, *accumulate(counts + [0] * (MOST_REQUESTS - len(batch)))]
        self.offsets.copy_(torch.tensor(offsets))
        self.slots.fill_(-1)
        for row, (request, count) in enumerate(zip(batch, counts, strict=True)):
            places = torch.arange(request.done, request.done + count)
            request.done += count
            while len(request.pages) * PAGE_SIZE < request.done:
                request.pages.append(free_pages.pop())
            pages, tokens = torch.tensor(request.pages), slice(offsets[row], offsets[row + 1])
            self.table[row, : len(pages)], self.lengths[row] = pages, request.done
            self.slots[tokens] = pages[places // PAGE_SIZE] * PAGE_SIZE + places % PAGE_SIZE
            self.qkv[tokens] = request.qkv[places]
        self.run()
        for request, out in zip(batch, self.out[: offsets[-1]].split(counts), strict=True):
            request.outs.append(out.clone())


def check(request: Request) -> None:
    dense = softfuse.attention(*split_heads(request.qkv[None]), causal=True)[0].float()
    difference = float((torch.cat(request.outs) - dense).norm() / dense.norm())
    print(f"prompt {request.prompt:3}, {request.done:3} tokens in all: {difference:.1e} from dense")
    if not difference < 0.005:
        raise SystemExit("that is more than rounding explains")


def main() -> None:
    caches = torch.empty(2, PAGES, PAGE_SIZE, KV_HEADS, DIM, dtype=torch.bfloat16)
    free_pages = torch.randperm(PAGES).tolist()
    mixed_step = Step(caches, MOST_REQUESTS * CHUNK, captured=False)
    decode_step = Step(caches, MOST_REQUESTS, captured=caches.is_cuda)
    waiting = deque(
        Request(prompt, torch.randn(prompt + answer, HEADS + 2 * KV_HEADS, DIM).bfloat16())
        for prompt, answer in [(300, 20), (17, 40), (700, 9), (64, 25), (129, 30), (5, 12)]
    )
    batch: list[Request] = []
    while waiting or batch:
        while waiting and len(batch) < MOST_REQUESTS:
            batch.append(waiting.popleft())
        only_decodes = all(request.next_count() == 1 for request in batch)
        (decode_step if only_decodes else mixed_step).serve(batch, free_pages)
        for request in batch:
            if request.done == len(request.qkv):
                check(request)
                free_pages += request.pages
        batch = [request for request in batch if request.done < len(request.qkv)]


if __name__ == "__main__":
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        main()
