"""Calls of every operator, drawn at random: shapes, types, options and layouts."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch

import softfuse
from tests.helpers import inputs, masks
from tests.helpers.checks import assert_accurate, assert_lse, check_attention
from tests.helpers.gradients import check_gradients
from tests.helpers.losses import (
    OPTIONS,
    REDUCING,
    TYPES,
    check_loss,
    least_scratch,
    loss_inputs,
    with_options,
)
from tests.helpers.paging import (
    FP8,
    check_paged,
    check_write,
    paged,
    random_indices,
    with_token_scales,
)


@dataclass
class Call:
    function: Callable
    check: Callable  # Runs it, and judges it against float64
    tensors: list
    options: dict


def _some(random, options):
    return {name: value for name, value in options.items() if random.random() < 0.3}


def _relaid(random, tensor):
    if not tensor.is_floating_point():
        return tensor.to(random.choice([torch.int32, torch.int64]))
    if random.random() < 0.7 or tensor.itemsize == 1:
        return tensor
    return inputs.relaid(tensor, random.choice(inputs.LAYOUTS[tensor.dim() < 3 :]))


def _shape(random, types):
    kv_heads, group = random.randint(1, 3), random.choice([1, 1, 2, 3, 4, 7, 8])
    widest = random.choice([64, 128, 256, 256, 1024])
    any_dims = random.randint(16, widest), random.randint(16, widest)
    dims = random.choice([random.choice(inputs.TUNED_HEADS), any_dims])
    return {"heads": (kv_heads * group, kv_heads), "dims": dims, "dtype": random.choice(types)}


def _score_options(random, shape):
    window = random.choice([-1, random.randint(8, 300)]), random.randint(-1, 300)
    scale = random.uniform(0.5, 2) * shape["dims"][0] ** -0.5
    return _some(random, inputs.features(shape["heads"][0]) | {"window": window, "scale": scale})


def _attention_inputs(random, least):
    shape = _shape(random, [*inputs.HALVES, *inputs.HALVES, torch.float32])
    options = _score_options(random, shape)
    count = random.randint(1, 3)
    queries, keys = ([random.randint(least, most) for _ in range(count)] for most in (280, 600))
    kind = random.choice(masks.SPAN_KINDS)
    if random.random() < 0.5:
        tensors, offsets = inputs.packed(queries, keys, padding=random.randint(0, 3), **shape)
        options |= {name: _relaid(random, tensor) for name, tensor in offsets.items()}
        spans = masks.packed_spans(kind, queries, keys, len(tensors[0]) - sum(queries))
    else:
        tensors = inputs.dense(queries[0], keys[0], batch=count, **shape)
        bias = torch.randn(random.choice([1, count]), 1, queries[0], keys[0])
        options |= _some(random, {"bias": random.choice([bias.to(shape["dtype"]), bias > -1])})
        spans = masks.dense_spans(kind, count, queries[0], keys[0])
        sides = random.choice([16, 64, 100]), random.choice([37, 64, 128])
        outer = random.choice([1, count]), random.choice([1, shape["heads"][0]])
        options |= _some(
            random, {"mask": masks.random_blocks(sides, queries[0], keys[0], outer, 0.8)}
        )
    options |= _some(random, {"key_spans": spans})
    if random.random() < 0.3:
        options |= {"dropout_p": random.uniform(0.05, 0.5), "dropout_seed": random.getrandbits(64)}
    return [_relaid(random, tensor) for tensor in tensors], options


def attention(random, backend):
    tensors, options = _attention_inputs(random, 0)
    return Call(softfuse.attention, check_attention, tensors, options | backend)


def gradients(random, backend):
    tensors, options = _attention_inputs(random, 16)
    # Its gradient has too few elements for a judge that compares largest errors.
    options.pop("sinks", None)
    options |= _some(random, {"deterministic": True})
    check = partial(check_gradients, of_lse=random.random() < 0.3)
    return Call(softfuse.attention, check, tensors, options | backend)


def paged_attention(random, backend):
    shape = _shape(random, inputs.HALVES)
    cache_dtype = random.choice([None, None, *FP8])
    sequences = [
        (random.randint(0, random.choice([1, 5, 150])), random.randint(0, 1200))
        for _ in range(random.randint(1, 4))
    ]
    page = random.choice([1, 16, 32, 256, random.randint(2, 70)])
    tensors = paged(
        sequences, page=page, padding=random.randint(0, 3), cache_dtype=cache_dtype, **shape
    )
    extras = {"causal": False, "qq_bias": torch.randn(*random.choice([[], [len(sequences)]]), 5, 7)}
    extras |= random.choice([{"num_splits": random.randint(1, 5)}, {"batch_invariant": True}])
    padding = len(tensors[0]) - sum(queries for queries, _ in sequences)
    kind = random.choice(masks.SPAN_KINDS)
    extras["key_spans"] = masks.packed_spans(kind, *zip(*sequences, strict=True), padding)
    if cache_dtype:
        extras |= {"k_scale": 0.5, "v_scale": torch.rand(shape["heads"][1]) + 0.5}
    extras["key_indices"] = random_indices(sequences, random.randint(0, 400), padding)
    extras["max_sms"] = random.randint(1, 140)
    options = _score_options(random, shape) | _some(random, extras)
    if not cache_dtype and random.random() < 0.3:
        tensors, scales = with_token_scales(tensors, random.choice(FP8))
        options |= scales
    tensors = [_relaid(random, tensor) for tensor in tensors]
    return Call(softfuse.paged_attention, check_paged, tensors, options | backend)


def write(random, _):
    shape = _shape(random, inputs.HALVES)
    tokens, page = random.randint(0, 90), random.randint(1, 40)
    _, k, v = (t[0] for t in inputs.dense(0, tokens, **shape))
    cache_dtype = random.choice([shape["dtype"], *FP8])
    caches = [torch.ones(90 // page + 1, page, *t.shape[1:]).to(cache_dtype) for t in (k, v)]
    slots = torch.randperm(90)[:tokens] - 5
    scales = _some(random, {"k_scale": 0.25, "v_scale": 4.0}) if cache_dtype in FP8 else {}
    tensors = [_relaid(random, tensor) for tensor in (k, v, *caches, slots)]
    return Call(softfuse.write_kv_cache, check_write, tensors, scales)


def _check_merge(*sides):
    out, lse = softfuse.merge_attention(*sides)
    exact, exact_lse = softfuse.reference.merge_attention(*sides)
    assert_accurate(out, exact, exact.to(out.dtype))
    assert_lse(lse, exact_lse)


def merge(random, _):
    shape = _shape(random, TYPES)
    batch, tokens = random.choice([[], [2]]), random.randint(0, 70)
    heads, dim = shape["heads"][0], shape["dims"][1]
    sides = [
        _relaid(random, tensor)
        for _ in "ab"
        for tensor in (
            torch.randn(*batch, tokens, heads, dim).to(shape["dtype"]),
            5 * torch.randn(*batch, heads, tokens),
        )
    ]
    return Call(softfuse.merge_attention, _check_merge, sides, {})


def loss(random, backend):
    sizes = random.randint(16, 700), random.randint(16, 2500), random.randint(8, 300)
    names = [name for name in OPTIONS if name not in REDUCING and random.random() < 0.3]
    names += random.sample(sorted(REDUCING), random.randint(0, 1))
    tensors, options = with_options(names, loss_inputs(*sizes, random.choice(TYPES)))
    tensors = [_relaid(random, tensor) for tensor in tensors]
    options |= backend
    options["max_scratch_bytes"] = int(random.uniform(1, 4) * least_scratch(*tensors, **options))
    return Call(softfuse.linear_cross_entropy, check_loss, tensors, options)


KINDS = [*[attention, gradients, paged_attention, loss] * 2, write, merge]


def draw(random, device):
    forces_sm80 = device == "cuda" and random.random() < 0.5
    return random.choice(KINDS)(random, {"backend": "sm80"} if forces_sm80 else {})
