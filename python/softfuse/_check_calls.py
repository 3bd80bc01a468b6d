"""Small calls that between them reach every kernel. Their tensors are on the CPU."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from typing import Any

import torch
from torch import Tensor

from softfuse._arguments import HALF_TYPES

FP8 = torch.float8_e4m3fn
# The largest that each tuned kernel takes, and some past them all.
USUAL_DIMS = ((64, 64), (128, 128), (192, 128), (256, 256))
DENSE_DIMS = (*USUAL_DIMS, (96, 96), (160, 160), (264, 72))
PAGED_DIMS = (*USUAL_DIMS, (96, 96), (576, 512), (584, 72))
ARITHMETICS = (
    *((half, None) for half in HALF_TYPES),
    (torch.float32, "tf32"),
    (torch.float32, "fp32"),
)


@dataclass(frozen=True)
class Call:
    operator: str
    arguments: dict[str, Any]
    # What the GEMMs round to
    arithmetic: torch.dtype | str
    differentiated: tuple[str, ...] = ()


def _normal(dtype: torch.dtype, *shape: int) -> Tensor:
    return torch.randn(shape).to(dtype)


def _score_kinds(bias_name: str, bias: Tensor, *query_shape: int) -> list[dict[str, Any]]:
    spans = {"key_spans": torch.tensor([[0, 9], [40, 140]]).expand(*query_shape, 2, 2)}
    capped, biased = {"softcap": 3.0}, {bias_name: bias}
    return [{}, spans, capped, spans | capped, biased, spans | capped | biased]


def _dense() -> Iterator[Call]:
    for (dim, dim_v), (dtype, precision) in product(DENSE_DIMS, ARITHMETICS):
        q, k, v = (
            _normal(dtype, 1, 70, 2, dim),
            _normal(dtype, 1, 150, 1, dim),
            _normal(dtype, 1, 150, 1, dim_v),
        )
        shared = {"q": q, "k": k, "v": v, "causal": True, "precision": precision}
        kinds = _score_kinds("bias", _normal(torch.float16, 70, 150), 1, 70)
        for scores, deterministic in product(kinds, (False, True)):
            yield Call(
                "attention",
                shared | scores | {"deterministic": deterministic},
                precision or dtype,
                ("q", "k", "v"),
            )
    narrow = {name: _normal(FP8, 1, 70, 1, 64) for name in "qkv"}
    yield Call("attention", narrow | {"q_scale": 0.5}, torch.bfloat16)


def _eight_bits() -> Iterator[Call]:
    for (dim, dim_v), dtype in product(USUAL_DIMS, (*HALF_TYPES, FP8)):
        widths = {"q": dim, "k": dim, "v": dim_v}
        tensors = {name: _normal(dtype, 1, 150, 1, width) for name, width in widths.items()}
        for scores in _score_kinds("bias", torch.empty(0), 1, 150)[:3]:
            yield Call("attention", tensors | scores | {"precision": "fp8"}, "fp8")
    for dim, dim_v in (*USUAL_DIMS, (512, 512)):
        keys = _normal(FP8, 10, 16, 1, dim)
        paged = {
            "q": _normal(FP8, 71, 2, dim),
            "k_cache": keys,
            "v_cache": keys if dim == dim_v else _normal(FP8, 10, 16, 1, dim_v),
            "block_table": torch.stack([torch.randperm(10), torch.randperm(10)]),
            "cu_seqlens_q": torch.tensor([0, 1, 71]),
            "seqlens_k": torch.tensor([150, 130]),
            "precision": "fp8",
        }
        yield Call("paged_attention", paged, "fp8")
        yield Call("paged_attention", paged | {"softcap": 3.0}, "fp8")


def _paged() -> Iterator[Call]:
    pages = 70
    for (dim, dim_v), half, queries in product(PAGED_DIMS, HALF_TYPES, (1, 140)):
        keys, values = (_normal(half, pages, 16, 1, size) for size in (dim, dim_v))
        plain = {
            "q": _normal(half, 1 + queries, 1, dim),
            "k_cache": keys,
            "v_cache": values,
            "block_table": torch.stack([torch.randperm(pages), torch.randperm(pages)]),
            "cu_seqlens_q": torch.tensor([0, 1, 1 + queries]),
            "seqlens_k": torch.tensor([1100, 150]),
        }
        narrow = plain | {"k_cache": keys.to(FP8), "v_cache": values.to(FP8)}
        kinds = _score_kinds("qq_bias", torch.randn(5, 5), 1 + queries)
        for caches, scores in product((plain, narrow), kinds):
            yield Call("paged_attention", caches | scores, half)
        for caches in (plain, narrow) if dim_v == 512 else ():
            latents = caches["k_cache"][..., :dim_v]
            shared = {"q": caches["q"][..., :dim_v], "k_cache": latents, "v_cache": latents}
            yield Call("paged_attention", caches | shared, half)
        scales = {name: torch.rand(pages, 16, 1) + 0.5 for name in ("k_scale", "v_scale")}
        for scores in kinds[0], kinds[-1]:
            yield Call("paged_attention", narrow | scales | scores, half)
        if dim_v == 512:
            latents = narrow["v_cache"]
            deepseek = {
                "k_cache": latents,
                "k_rope_cache": _normal(half, pages, 16, 1, dim - dim_v),
            }
            deepseek |= dict.fromkeys(scales, torch.rand(pages, 16, 1, 4) + 0.5)
            yield Call("paged_attention", narrow | deepseek, half)
        yield Call(
            "paged_attention", plain | {"key_indices": torch.randint(150, (1 + queries, 90))}, half
        )


def _rows() -> Iterator[Call]:
    for dtype in (*HALF_TYPES, torch.float32):
        sides = {f"out_{side}": _normal(dtype, 9, 3, 64) for side in "ab"}
        sides |= {f"lse_{side}": torch.randn(3, 9) for side in "ab"}
        yield Call("merge_attention", sides, dtype, tuple(sides))
    for half, kind in product(HALF_TYPES, ("plain", "fp8", "scaled")):
        write = {name: _normal(half, 9, 2, 64) for name in "kv"} | {"slots": torch.randperm(12)[:9]}
        write |= {
            f"{name}_cache": _normal(half if kind == "plain" else FP8, 3, 4, 2, 64) for name in "kv"
        }
        if kind == "scaled":
            write |= {f"{name}_scale": torch.ones(3, 4, 2) for name in "kv"}
        yield Call("write_kv_cache", write, half)


def _vocabulary() -> Iterator[Call]:
    tokens, vocab_size, width = 300, 900, 72
    for dtype, softcap in product((*HALF_TYPES, torch.float32), (None, 5.0)):
        hidden, teacher_hidden = _normal(dtype, 2, tokens, width)
        weight, teacher_weight = _normal(dtype, 2, vocab_size, width) / 8
        head = {"hidden": hidden, "weight": weight, "softcap": softcap}
        ids = torch.randint(vocab_size, (tokens, 3))
        teacher = {"teacher_hidden": teacher_hidden, "teacher_weight": teacher_weight}
        loss = {"targets": ids[:, 0], "reduction": "sum"}
        calls: list[tuple[str, dict[str, Any]]] = [
            ("linear_cross_entropy", loss),
            ("linear_cross_entropy", {**loss, "label_smoothing": 0.1}),
            ("linear_log_probs", {"ids": ids}),
            *(
                ("linear_kl_divergence", {**teacher, "beta": beta, "reduction": "sum"})
                for beta in (0.0, 0.5, 1.0)
            ),
        ]
        for operator, own in calls:
            yield Call(operator, head | own, dtype, ("hidden", "weight"))


def every_call() -> list[Call]:
    with torch.random.fork_rng(devices=[]), torch.device("cpu"):
        torch.default_generator.manual_seed(0)
        return [*_dense(), *_eight_bits(), *_paged(), *_rows(), *_vocabulary()]
