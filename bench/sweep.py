"""Shapes that nothing was tuned for. Each changes a thing or two about a usual one."""

from typing import Any

Shape = dict[str, Any]

TOKENS = 16384
USUAL = {"heads": 32, "kv_heads": 8, "dim": 128}
UNGROUPED = {"heads": 16, "kv_heads": 16}
GROUPS = ((32, 32), (32, 16), (24, 8), (28, 4), (64, 4), (32, 1))
HEAD_DIMS = (32, 64, 80, 96, 128, 160, 256)


def _dense(name: str, seq: int = 2000, batch: int | None = None, **changes: Any) -> Shape:
    sizes = {"batch": batch or max(TOKENS // seq, 1), "seq": seq, "causal": True}
    return {"name": name} | USUAL | sizes | changes


def dense() -> list[Shape]:
    lengths = (128, 197, 333, 512, 1025, 3001)
    return [
        *(_dense(f"causal-{seq}", seq) for seq in lengths),
        *(_dense(f"full-d64-{seq}", seq, causal=False, dim=64, **UNGROUPED) for seq in lengths),
        *(_dense(f"alone-{seq}", seq, 1) for seq in (512, 2000, 20000)),
        *(_dense(f"heads-{h}-{kv}", heads=h, kv_heads=kv) for h, kv in GROUPS),
        *(_dense(f"d{dim}", dim=dim, **UNGROUPED) for dim in HEAD_DIMS),
    ]


def _paged(name: str, count: int, queries: int, keys: int, **changes: Any) -> Shape:
    return {"name": name, "page": 16, "seqs": [[count, queries, keys]]} | USUAL | changes


def paged() -> list[Shape]:
    decodes = ((1, 300), (1, 2049), (4, 777), (2, 33333), (17, 409), (17, 4099), (256, 300))
    chunks = ((32, 8, 2049), (8, 30, 4099), (1, 64, 8192), (1, 333, 333), (1, 333, 9999))
    prompts = ((1, 2049, 2049), (40, 200, 200))
    changes: dict[str, dict[str, int]] = {
        **{f"heads-{h}-{kv}": {"heads": h, "kv_heads": kv} for h, kv in GROUPS},
        **{f"d{dim}": {"dim": dim} for dim in (64, 96, 256)},
        **{f"page-{page}": {"page": page} for page in (1, 8, 24, 64)},
    }
    return [
        *(_paged(f"decode-{count}x{keys}", count, 1, keys) for count, keys in decodes),
        *(_paged("prefill-{}x{}-over-{}".format(*sizes), *sizes) for sizes in chunks + prompts),
        *(_paged(f"decode-{name}", 48, 1, 2049, **change) for name, change in changes.items()),
        *(_paged(f"prefill-{name}", 2, 2049, 2049, **change) for name, change in changes.items()),
    ]
