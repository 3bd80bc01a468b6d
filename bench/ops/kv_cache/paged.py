"""Paged attention, planning included, beside FlashAttention-3, FlashInfer and FlashMLA."""

from copy import copy
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

import softfuse
from bench.harness.case import LARGEST_ERROR, OURS, Case, Cycle
from bench.harness.timing import Call
from softfuse.compat._mla import latent_cache

# Calls cycle through this much of distinct caches, so that L2 holds none of the next one.
CYCLE_BYTES = 400e6
MOST_CACHES = 24
SAMPLED_QUERIES = 64
FP8_ERROR = 0.04  # Rounding P to FP8 leaves about 0.025.

# The caches of a call, and the arguments that go with them.
Stored = tuple[Tensor, Tensor, dict[str, Any]]


def with_token_scales(caches: tuple[Tensor, Tensor], layout: str) -> Stored:
    """The scales are 1. If `layout` is "inline", each follows its row, as in vLLM."""
    ones = caches[0].new_ones(*caches[0].shape[:3], 1, dtype=torch.float32)
    if layout != "inline":
        return *caches, {"k_scale": ones, "v_scale": ones.clone()}
    parts = [part.view(torch.uint8) for part in (caches[0], ones, caches[1], ones)]
    k, k_scale, v, v_scale = torch.cat(parts, -1).split([part.shape[-1] for part in parts], -1)
    scales = {"k_scale": k_scale.view(ones.dtype), "v_scale": v_scale.view(ones.dtype)}
    return k.view(caches[0].dtype), v.view(caches[1].dtype), scales


class Batch:
    def __init__(self, shape: dict[str, Any]) -> None:
        device = shape.get("device", "cuda")
        self.int32 = partial(torch.tensor, dtype=torch.int32, device=device)
        self.shape, page = shape, shape["page"]
        self.queries = [queries for count, queries, _ in shape["seqs"] for _ in range(count)]
        self.keys = [keys for count, _, keys in shape["seqs"] for _ in range(count)]
        self.offsets, self.lengths = (
            self.int32([0, *accumulate(self.queries)]),
            self.int32(self.keys),
        )
        self.page_counts = [-(-keys // page) for keys in self.keys]
        self.page_ids = torch.randperm(sum(self.page_counts), dtype=torch.int32, device=device)
        rows = list(self.page_ids.split(self.page_counts))
        self.table = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)

        normal = partial(torch.randn, dtype=torch.bfloat16, device=device)
        self.q = normal(sum(self.queries), shape["heads"], shape["dim"])
        dtype = torch.float8_e4m3fn if shape.get("fp8") else torch.bfloat16
        if shape.get("precision") == "fp8":
            self.q = self.q.to(dtype)
        self.window = shape.get("window", max(self.keys))
        live_keys = sum(
            min(k, self.window + q - 1) for q, k in zip(self.queries, self.keys, strict=True)
        )
        self.key_indices = self.choose_keys(shape["topk"]) if "topk" in shape else None
        if self.key_indices is not None:
            live_keys = min(live_keys, self.key_indices.numel())
        # With `dim_v`, the values are the keys' first columns.
        self.dim_v, stored = shape.get("dim_v", shape["dim"]), 1 if "dim_v" in shape else 2
        size = (stored, len(self.page_ids), page, shape["kv_heads"], shape["dim"])
        self.live_bytes = live_keys * stored * shape["kv_heads"] * shape["dim"] * dtype.itemsize
        count = min(MOST_CACHES, int(-(-CYCLE_BYTES // self.live_bytes)))
        buffers = (normal(size).to(dtype) for _ in range(count))
        self.caches = [(buffer[0], buffer[-1, ..., : self.dim_v]) for buffer in buffers]
        self.options: dict[str, Any] = {
            "window": (self.window - 1, 0) if "window" in shape else None,
            "sinks": normal(shape["heads"]).float() if shape.get("sinks") else None,
        }

    def choose_keys(self, count: int) -> Tensor:
        """For each query, any of the keys before its sequence's first query."""
        draw = partial(torch.rand, device=self.q.device)
        parts = [
            draw(q, k - q).topk(count).indices for q, k in zip(self.queries, self.keys, strict=True)
        ]
        return torch.cat(parts).int()

    def count_scores(self) -> int:
        if self.key_indices is not None:
            return self.key_indices.numel()
        spans = zip(self.queries, self.keys, strict=True)
        return sum(min(seen, self.window) for q, k in spans for seen in range(k - q + 1, k + 1))

    def ours(self, **options: Any) -> Cycle:
        indices = self.table, self.offsets, self.lengths
        call = partial(softfuse.paged_attention, **self.options, backend=self.shape.get("backend"))
        call = partial(call, key_indices=self.key_indices, **options)
        call = partial(call, precision=self.shape.get("precision"))
        return [
            partial(call, self.q, k, v, *indices, **scales)
            for k, v, scales in map(self.as_stored, self.caches)
        ]

    def rows_of(self, keys: Tensor, latents: Tensor) -> Tensor:
        """With `deepseek`, that model's 656 bytes for each key. Their scales are 1."""
        if not self.shape.get("deepseek"):
            return keys
        scales = keys.new_ones(*keys.shape[:3], 4, dtype=torch.float32)
        parts = latents, scales, keys[..., self.dim_v :].bfloat16()
        return torch.cat([part.view(torch.uint8) for part in parts], -1)

    def as_stored(self, caches: tuple[Tensor, Tensor]) -> Stored:
        if layout := self.shape.get("token_scales"):
            return with_token_scales(caches, layout)
        if not self.shape.get("deepseek"):
            return *caches, {}
        views: dict[str, Any] = latent_cache(self.rows_of(*caches), self.dim_v)
        return views.pop("k_cache"), views.pop("v_cache"), views

    def flash_attention_3(self, num_splits: int) -> Cycle:
        flash = import_module("flash_attn_interface")
        heads, dim = self.q.shape[1:]
        shared = {
            "cache_seqlens": self.lengths,
            "cu_seqlens_q": self.offsets,
            "max_seqlen_q": max(self.queries),
            "causal": True,
            "window_size": self.options["window"] or (-1, -1),
            "num_splits": num_splits,
        }
        plan = flash.get_scheduler_metadata(
            batch_size=len(self.keys),
            max_seqlen_k=self.table.shape[1] * self.shape["page"],
            num_heads_q=heads,
            num_heads_kv=self.shape["kv_heads"],
            headdim=dim,
            page_size=self.shape["page"],
            qkv_dtype=self.q.dtype,
            **shared,
        )
        call = partial(
            flash.flash_attn_with_kvcache, page_table=self.table, scheduler_metadata=plan
        )
        return [partial(call, self.q, *caches, **shared) for caches in self.caches]

    def flashinfer(self, backend: str) -> Cycle:
        page, module = self.shape["page"], import_module("flashinfer")
        workspace = torch.zeros(512 << 20, dtype=torch.uint8, device="cuda")
        pages = [self.int32([0, *accumulate(self.page_counts)]), self.page_ids]
        sizes = (self.lengths - 1) % page + 1, self.shape["heads"], self.shape["kv_heads"]
        if backend == "decode":
            wrapper = module.BatchDecodeWithPagedKVCacheWrapper(
                workspace, "NHD", use_tensor_cores=True, backend="fa2"
            )
            plan = wrapper.plan
        else:
            wrapper = module.BatchPrefillWithPagedKVCacheWrapper(workspace, "NHD", backend=backend)
            plan = partial(wrapper.plan, self.offsets, causal=True)
        plan(
            *(*pages, *sizes, self.shape["dim"], page),
            window_left=(self.options["window"] or (-1,))[0],
            q_data_type=self.q.dtype,
            kv_data_type=self.caches[0][0].dtype,
        )
        run = partial(wrapper.run, self.q, out=torch.empty_like(self.q))
        return [partial(run, caches) for caches in self.caches]

    def flash_mla(self, flash: Any) -> Cycle:
        """Its sparse call takes slots, which are found ahead. Its dense one plans once."""
        q, page = self.q.unflatten(0, (len(self.keys), -1)), self.shape["page"]
        plan, slots = flash.get_mla_metadata(), None
        if self.key_indices is not None:
            keys = self.key_indices.view(len(q), -1)
            slots = self.table.gather(1, keys.long() // page) * page + keys % page
            slots = slots.view(len(self.q), 1, -1)

        def attend(cache: Tensor) -> Any:
            if slots is not None and cache.itemsize == 1:
                named = slots.view(*q.shape[:2], -1)
                out, _ = flash.flash_mla_with_kvcache(
                    q, cache, None, None, self.dim_v, *plan, is_fp8_kvcache=True, indices=named
                )
                return out.flatten(0, 1)
            if slots is not None:
                return flash.flash_mla_sparse_fwd(
                    self.q, cache.flatten(0, 1), slots, q.shape[-1] ** -0.5
                )[0]
            out, _ = flash.flash_mla_with_kvcache(
                q, cache, self.table, self.lengths, self.dim_v, *plan, causal=True
            )
            return out.flatten(0, 1)

        return [partial(attend, self.rows_of(*caches)) for caches in self.caches]

    def flash_mla_fp8(self, flash: Any) -> Cycle:
        """Only vLLM's build of FlashMLA takes FP8 queries."""
        q, one = self.q.unflatten(0, (len(self.keys), -1)), self.lengths.new_ones(1).float()
        plan = flash.get_mla_metadata_dense_fp8(self.lengths, q.shape[1] * q.shape[2], 1)

        def attend(cache: Tensor) -> Any:
            out, _ = flash.flash_mla_with_kvcache_fp8(
                q, cache, self.table, self.lengths, self.dim_v, *plan, descale_q=one, descale_k=one
            )
            return out.flatten(0, 1)

        return [partial(attend, keys) for keys, _ in self.caches]

    def fp8_peers(self) -> dict[str, Cycle]:
        """For FP8 queries. The first is our default kernel, under the same queries in 16 bits."""
        wide = copy(self)
        wide.q, wide.shape = self.q.bfloat16(), self.shape | {"precision": None, "backend": None}
        found = {f"{OURS}, 16 bits": wide.ours()}
        if self.shape["dim"] <= 256 and find_spec("flash_attn_interface"):
            found["FA3"] = self.flash_attention_3(0)
        if self.shape["dim"] == 576 and find_spec("vllm"):
            found["FlashMLA"] = self.flash_mla_fp8(import_module("vllm.v1.attention.ops.flashmla"))
        return found

    def peers(self) -> dict[str, Cycle]:
        """Their plans are made ahead and not timed. Neither is given sinks."""
        shape = self.shape
        found: dict[str, Cycle] = {}
        if "precision" in shape:
            return self.fp8_peers()
        if "token_scales" in shape:
            plain = copy(self)
            plain.shape = shape | {"token_scales": None}
            return {f"{OURS}, one scale": plain.ours()}
        is_mla = (shape["dim"], self.dim_v, shape["page"]) == (576, 512, 64)
        if is_mla and find_spec("flash_mla") and (shape.get("deepseek") or not shape.get("fp8")):
            return {"FlashMLA": self.flash_mla(import_module("flash_mla"))}
        if shape["dim"] > 256:
            return {}
        if find_spec("flash_attn_interface") and not shape.get("fp8"):
            found |= {
                f"FA3: num_splits={splits}": self.flash_attention_3(splits) for splits in (0, 1)
            }
        if find_spec("flashinfer") and shape["dim"] in (64, 128, 256):
            is_decode = max(self.queries) == 1 and shape["heads"] <= 16 * shape["kv_heads"]
            backends = ["decode" if is_decode else "fa2", *([] if shape.get("fp8") else ["fa3"])]
            found |= {f"FlashInfer: {backend}": self.flashinfer(backend) for backend in backends}
        return found


def build(shape: dict[str, Any]) -> Case:
    batch = Batch(shape)
    contenders = {OURS: batch.ours()}
    if sms := shape.get("max_sms"):
        contenders[f"{OURS}, limited"] = batch.ours(max_sms=sms)
    else:
        contenders |= batch.peers()

    # The first sequence's last query, and the last queries of the last sequence.
    ends, tail = batch.offsets[[1, -1]].tolist(), min(batch.queries[-1], SAMPLED_QUERIES)

    def sample(out: Tensor) -> Tensor:
        return out[[ends[0] - 1, *range(ends[1] - tail, ends[1])]]

    k_cache, v_cache = batch.caches[0]
    table, lengths = batch.table[[0, -1]], batch.lengths[[0, -1]]
    offsets = batch.int32([0, 1, 1 + tail])
    named = None if batch.key_indices is None else sample(batch.key_indices)

    def exact(**options: Any) -> Tensor:
        """The reference copies the keys for each head, which for all of MLA's would not fit."""
        parts = sample(batch.q).split(shape["heads"] if shape["dim"] <= 512 else 16, dim=1)
        tensors = k_cache, v_cache, table, offsets, lengths
        results: list[Any] = [
            softfuse.reference.paged_attention(q, *tensors, key_indices=named, **options)
            for q in parts
        ]
        return torch.cat(results, dim=1)

    flop = 2 * batch.count_scores() * shape["heads"] * (shape["dim"] + batch.dim_v)
    return Case(
        *(shape, flop, batch.live_bytes + 2 * batch.q.nbytes, contenders, sample),
        exact=exact(**batch.options),
        exact_for_peers=exact(window=batch.options["window"]),
        largest_error=FP8_ERROR if "precision" in shape else LARGEST_ERROR,
    )


def small_calls() -> dict[str, Call]:
    """Calls whose cost is all on the host."""
    batch = Batch({"heads": 32, "kv_heads": 8, "dim": 128, "page": 16, "seqs": [[2, 1, 1024]]})
    return {"paged_attention": batch.ours()[0]}
