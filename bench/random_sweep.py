"""Shapes that nobody picked: real models' heads, at lengths and batches drawn from a seed."""

import csv
import math
from collections.abc import Callable
from pathlib import Path
from random import Random
from typing import Any

Shape = dict[str, Any]

# These keep a call within milliseconds, and its float64 check and its peers within memory.
MOST_TOKENS = 40_000
MOST_FLOP = 4e12
MOST_KEYS_OF_ALL_HEADS = 1 << 20
MOST_CACHE_BYTES = 4e9
MOST_LOGITS = 1 << 31
LONGEST_MASK = 20_000
USUAL_PAGES = (1, 16, 16, 32, 64, 128, 256)


def read_models() -> list[Shape]:
    """`longest` is about the most tokens that a model meets, and `text_keys` its prompt's."""
    with Path(__file__).with_name("models.csv").open() as file:
        return [
            {key: int(cell) if cell.isdigit() else cell for key, cell in row.items() if cell}
            for row in csv.DictReader(file)
        ]


def _between(random: Random, least: float, most: float) -> int:
    """Each factor of two is as likely as any other."""
    return max(int(least * (max(most + 1, least) / least) ** random.random()), 1)


def _heads(model: Shape) -> Shape:
    return {key: model[key] for key in ("heads", "kv_heads", "dim", "dim_v") if key in model}


def _longest(model: Shape) -> int:
    return int(min(model["longest"], MOST_KEYS_OF_ALL_HEADS // model["heads"]))


def _most_scores(model: Shape) -> float:
    return float(MOST_FLOP / (4 * model["heads"] * model["dim"]))


def _dense(random: Random, model: Shape) -> Shape:
    length = _between(random, 64, min(_longest(model), math.sqrt(_most_scores(model))))
    keys = random.choice([length, model.get("text_keys", length)])
    batch = _between(random, 1, min(MOST_TOKENS, _most_scores(model) / keys) // length)
    name = f"{batch}x{length}" + (f"-over-{keys}" if keys != length else "")
    sizes = {"name": name, "batch": batch, "seq": length, "keys": keys}
    return _heads(model) | sizes | {"causal": model["field"] == "language"}


def _paged(random: Random, model: Shape) -> Shape:
    longest = _between(random, 256, _longest(model))
    kind = random.choice(["decodes", "decodes", "drafts", "prefills", "mixed"])
    room = MOST_CACHE_BYTES / (4 * model["kv_heads"] * model["dim"] * longest)
    steps, chunks = (_between(random, 1, min(most, room / 2)) for most in (256, 16))
    longest_chunk = min(8192, _most_scores(model) / (chunks * longest))
    queries: list[int] = []
    if kind != "prefills":
        queries += [random.randint(2, 8) if kind == "drafts" else 1] * steps
    if kind in ("prefills", "mixed"):
        queries += [_between(random, 16, min(longest_chunk, longest)) for _ in range(chunks)]
    sequences = [
        [1, count, max(count, _between(random, longest / 8, longest))] for count in queries
    ]
    page = random.choice([*USUAL_PAGES, random.randint(2, 100)])
    name = f"{kind}-{len(queries)}x{longest}-page-{page}"
    window = {"window": model["window"]} if "window" in model else {}
    return _heads(model) | window | {"name": name, "page": page, "seqs": sequences}


def _mask(random: Random, model: Shape) -> Shape:
    length = _between(random, 1024, min(_longest(model), LONGEST_MASK))
    pattern: Shape
    kinds = ["documents", "prefix", "window"] if "vocab" in model else ["neighbourhood", "blocks"]
    match kind := random.choice(kinds):
        case "documents":
            cuts = sorted(random.sample(range(1, length), _between(random, 1, length / 100)))
            pattern = {"lengths": [b - a for a, b in zip([0, *cuts], [*cuts, length], strict=True)]}
        case "prefix":
            pattern = {"prefix": _between(random, 16, length / 2)}
        case "window":
            window = min(model.get("window") or _between(random, 64, length), length // 2)
            pattern = {"window": window, "first": random.choice([0, 4])}
        case "neighbourhood":
            pattern = {"side": math.isqrt(length), "reach": _between(random, 2, 12)}
            length = pattern["side"] ** 2
        case _:
            pattern = {"block": random.choice([64, 128]), "density": random.uniform(0.1, 0.5)}
    return _heads(model) | pattern | {"name": f"{kind}-{length}", "kind": kind, "seq": length}


def _loss(random: Random, model: Shape) -> Shape:
    tokens = _between(random, 256, min(MOST_TOKENS, MOST_LOGITS / model["vocab"]))
    head = {"vocab": model["vocab"], "dim": model["width"], "peers": "exact"}
    softcap = {"softcap": float(model["softcap"])} if "softcap" in model else {}
    return head | softcap | {"name": str(tokens), "tokens": tokens}


# What draws each family's shapes, and which models it applies to.
FAMILIES: dict[str, tuple[Callable[[Random, Shape], Shape], Callable[[Shape], bool]]] = {
    "dense": (_dense, lambda model: True),
    # A server keeps latents for a model whose values are narrower. The suite "mla" has those.
    "paged": (_paged, lambda model: "vocab" in model and "dim_v" not in model),
    "masks": (_mask, lambda model: model["longest"] >= 4096),
    "loss": (_loss, lambda model: "vocab" in model),
}


def draw(family: str, seed: int, count: int) -> list[Shape]:
    """A larger count only adds shapes."""
    random = Random(f"{family} {seed}")
    draw_shape, applies = FAMILIES[family]
    models = [*filter(applies, read_models())]
    shapes = []
    for index in range(count):
        model = random.choice(models)
        shape = draw_shape(random, model)
        shapes.append(shape | {"name": f"{index}-{model['name']}-{shape['name']}"})
    return shapes
