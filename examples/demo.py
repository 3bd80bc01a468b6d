"""Runs each operator at a model's shape: error against float64, and speed beside PyTorch."""

import os
import time
from collections.abc import Callable
from functools import partial
from itertools import accumulate
from statistics import median

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, scaled_dot_product_attention
from torch.profiler import ProfilerActivity, profile

import softfuse

ON_GPU = torch.cuda.is_available()
DTYPE = torch.bfloat16 if ON_GPU else torch.float32
# The attention of Llama 3 8B.
HEADS, KV_HEADS, DIM = 32, 8, 128
TOKENS = 4096 if ON_GPU else 512


def seconds_per_call(call: Callable[[], Tensor]) -> float:
    """The median of rounds that are long enough to hide the wait for the GPU."""
    wait = torch.cuda.synchronize if ON_GPU else torch.cpu.synchronize

    def timed(calls: int) -> float:
        wait()
        start = time.perf_counter()
        for _ in range(calls):
            call()
        wait()
        return (time.perf_counter() - start) / calls

    first = timed(1)
    return median(timed(1 + int(0.05 / first)) for _ in range(3 if first > 0.05 else 7))


def compare(
    name: str, ours: Callable[[], Tensor], theirs: Callable[[], Tensor], exact: Tensor
) -> None:
    print(name)
    for who, call in (("softfuse", ours), ("PyTorch", theirs)):
        error = (call() - exact).norm() / exact.norm()
        seconds = seconds_per_call(call)
        print(f"  {who:9}{1e3 * seconds:9.3f} ms   relative error {error:.1e}")


def sdpa(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Tensor:
    q, k, v = (t.transpose(1, 2) for t in (q, k, v))
    return scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=True).transpose(1, 2)


def show_attention() -> None:
    q = torch.randn(1, TOKENS, HEADS, DIM, dtype=DTYPE)
    k, v = torch.randn(2, 1, TOKENS, KV_HEADS, DIM, dtype=DTYPE)
    # Head by head, since the reference stores every score.
    groups = zip(q.chunk(KV_HEADS, 2), k.split(1, 2), v.split(1, 2), strict=True)
    exact = torch.cat([softfuse.reference.attention(*group, causal=True) for group in groups], 2)
    compare(
        f"attention: {TOKENS} tokens, causal",
        lambda: softfuse.attention(q, k, v, causal=True),
        lambda: sdpa(q, k, v, causal=True),
        exact,
    )


def show_paged() -> None:
    batch, page_size = 16, 16
    pages = batch * TOKENS // page_size
    q = torch.randn(batch, HEADS, DIM, dtype=torch.bfloat16)
    k, v = torch.randn(2, batch * TOKENS, KV_HEADS, DIM, dtype=torch.bfloat16)
    k_cache, v_cache = q.new_empty(2, pages, page_size, KV_HEADS, DIM)
    table = torch.randperm(pages).view(batch, -1)
    slots = (table[..., None] * page_size + torch.arange(page_size)).flatten()
    softfuse.write_kv_cache(k, v, k_cache, v_cache, slots)
    arguments = q, k_cache, v_cache, table, torch.arange(batch + 1), torch.full((batch,), TOKENS)

    def gather_and_attend() -> Tensor:
        keys, values = (cache[table].flatten(1, 2) for cache in (k_cache, v_cache))
        return sdpa(q[:, None], keys, values, causal=False)[:, 0]

    compare(
        f"write_kv_cache, then paged_attention: {batch} decodes over {TOKENS} keys, bfloat16",
        lambda: softfuse.paged_attention(*arguments),
        gather_and_attend,
        softfuse.reference.paged_attention(*arguments),
    )


def show_merge() -> None:
    out_a, out_b = torch.randn(2, 1, TOKENS, HEADS, DIM, dtype=DTYPE)
    lse_a, lse_b = torch.randn(2, 1, HEADS, TOKENS)
    compare(
        f"merge_attention: {TOKENS} tokens",
        lambda: softfuse.merge_attention(out_a, lse_a, out_b, lse_b)[0],
        lambda: out_a.lerp(out_b, (lse_b - lse_a).sigmoid().mT[..., None].to(DTYPE)),
        softfuse.reference.merge_attention(out_a, lse_a, out_b, lse_b)[0],
    )


def peak_bytes(call: Callable[[], Tensor]) -> int:
    if ON_GPU:
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        call()
        return torch.cuda.max_memory_allocated() - before
    # Only the profiler counts the CPU's allocations. This level is above all of its messages.
    os.environ["KINETO_LOG_LEVEL"] = "6"
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True, acc_events=True) as run:
        call()
    events = run.profiler.kineto_results.events()
    changes = sorted((e.start_ns(), e.nbytes()) for e in events if e.name() == "[memory]")
    return max(accumulate(int(change) for _, change in changes))


def show_loss() -> None:
    # The head of Llama 3.2 1B, or a small one.
    tokens, vocab_size, dim = (TOKENS, 128_256, 2048) if ON_GPU else (2048, 16_000, 128)
    hidden = torch.randn(tokens, dim, dtype=DTYPE)
    weight = torch.randn(vocab_size, dim, dtype=DTYPE) / dim**0.5
    targets = torch.randint(vocab_size, (tokens,))

    def step(loss: Callable[..., Tensor], dtype: torch.dtype = DTYPE) -> Callable[[], Tensor]:
        leaves = [tensor.detach().to(dtype).requires_grad_() for tensor in (hidden, weight)]
        return lambda: torch.autograd.grad(loss(*leaves, targets), leaves)[1]

    scratch_bytes = (1024 if ON_GPU else 64) << 20
    ours = step(partial(softfuse.linear_cross_entropy, max_scratch_bytes=scratch_bytes))
    theirs = step(
        lambda hidden, weight, targets: cross_entropy((hidden @ weight.T).float(), targets)
    )
    compare(
        f"linear_cross_entropy and its gradients: {tokens} tokens, vocabulary {vocab_size} x {dim}",
        ours,
        theirs,
        step(softfuse.reference.linear_cross_entropy, torch.float64)(),
    )
    print(
        f"  peak memory: {peak_bytes(ours) >> 20} MiB, and PyTorch's {peak_bytes(theirs) >> 20} MiB"
    )


if __name__ == "__main__":
    torch.manual_seed(0)
    place = torch.cuda.get_device_name() if ON_GPU else f"CPU, {torch.get_num_threads()} threads"
    print(f"{place}; {DTYPE}; {HEADS} heads of {DIM} over {KV_HEADS} KV heads")
    with torch.device("cuda" if ON_GPU else "cpu"):
        show_attention()
        show_paged()
        show_merge()
        show_loss()
