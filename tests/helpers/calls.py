"""Calls of every operator, drawn at random: shapes, types, options and layouts."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch

import softfuse
from softfuse.compat._mla import latent_cache
from tests.helpers import inputs, masks, post_training
from tests.helpers.checks import assert_accurate, assert_lse, check_attention, check_fp8_inputs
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
    FP8_CACHES,
    check_paged,
    check_write,
    deepseek_cache,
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


def _scale(random, heads):
    return random.choice([random.uniform(0.5, 1.5), torch.rand(random.choice([1, heads])) + 0.5])


def _scales(random, **heads):
    return {name: _scale(random, count) for name, count in heads.items() if random.random() < 0.6}


def _bounds(queries, keys):
    return {"max_seqlen_q": max(queries), "max_seqlen_k": max(keys)}


def _attention_inputs(random, least, types=(*inputs.HALVES, *inputs.HALVES, torch.float32)):
    shape = _shape(random, types)
    options = _score_options(random, shape)
    count = random.randint(1, 3)
    longest = (2500, 100) if random.random() < 0.1 else (280, 600)
    queries, keys = ([random.randint(least, most) for _ in range(count)] for most in longest)
    kind = random.choice(masks.SPAN_KINDS)
    if random.random() < 0.5:
        tensors, offsets = inputs.packed(queries, keys, padding=random.randint(0, 3), **shape)
        options |= {name: _relaid(random, tensor) for name, tensor in offsets.items()}
        options |= _some(random, _bounds(queries, keys))
        spans = masks.packed_spans(kind, queries, keys, len(tensors[0]) - sum(queries))
    else:
        tensors = inputs.dense(queries[0], keys[0], batch=count, **shape)
        whole = count, shape["heads"][0], queries[0]
        bias = torch.randn(*(random.choice([1, size]) for size in whole), keys[0])
        options |= _some(random, {"bias": random.choice([bias.to(shape["dtype"]), bias > -1])})
        spans = masks.dense_spans(kind, count, queries[0], keys[0])
        sides = random.choice([16, 64, 100]), random.choice([37, 64, 128])
        outer = random.choice([1, count]), random.choice([1, shape["heads"][0]])
        if random.random() < 0.15:
            options["mask"] = masks.random_blocks(sides, queries[0], keys[0], outer, 0.8)
        elif random.random() < 0.15:
            options["mask"] = softfuse.Mask.from_tensor(
                torch.rand(*outer, queries[0], keys[0]) < 0.8
            )
    options |= _some(random, {"key_spans": spans, "max_sms": random.randint(1, 140)})
    if random.random() < 0.3:
        options |= {"dropout_p": random.uniform(0.05, 0.5), "dropout_seed": random.getrandbits(64)}
    return [_relaid(random, tensor) for tensor in tensors], options


def attention(random, backend):
    tensors, options = _attention_inputs(random, 0)
    return Call(softfuse.attention, check_attention, tensors, options | backend)


def _fp8_call(random, function, tensors, options):
    heads, kv_heads = (tensor.shape[-2] for tensor in tensors[:2])
    options |= _scales(random, q_scale=heads, k_scale=kv_heads, v_scale=kv_heads)
    narrow = [*(tensor.to(FP8[0]) for tensor in tensors[:3]), *tensors[3:]]

    def check(*tensors, **options):
        check_fp8_inputs(function.__name__, tensors, **options)

    return Call(function, check, narrow, options)


def fp8_attention(random, backend):
    tensors, options = _attention_inputs(random, 1, [torch.bfloat16])
    return _fp8_call(random, softfuse.attention, tensors, options | backend)


def _check_rounded(function, otherwise, *tensors, **options):
    """A kernel with 8-bit GEMMs may err as the model of its rounding does, and any other not."""
    if "8bit" not in softfuse.explain(function, *tensors, **options).kernel:
        otherwise(*tensors, **options)
        return
    reference = partial(getattr(softfuse.reference, function.__name__), *tensors, **options)
    exact = reference()
    allowed = 1.5 * (reference(rounds_to_8_bits=True) - exact).norm() + 2**-8 * exact.norm()
    assert (function(*tensors, **options) - exact).norm() <= allowed


def rounded_attention(random, backend):
    tensors, options = _attention_inputs(random, 1, inputs.HALVES)
    # Left to itself, Hopper takes 16 bits for such short sequences.
    best = softfuse.explain(softfuse.attention, *inputs.dense(1, 1)).backend
    options |= {"precision": "fp8", "backend": best} | backend
    if options.get("max_sms") == 1:
        del options["max_sms"]  # Hopper's own clusters need two.
    check = partial(_check_rounded, softfuse.attention, check_attention)
    return Call(softfuse.attention, check, tensors, options)


def gradients(random, backend):
    tensors, options = _attention_inputs(random, 16)
    # Its gradient has too few elements for a judge that compares largest errors.
    options.pop("sinks", None)
    options |= _some(random, {"deterministic": True})
    check = partial(check_gradients, of_lse=random.random() < 0.3)
    return Call(softfuse.attention, check, tensors, options | backend)


def _paged_inputs(random, shape, cache_dtype=None):
    sequences = [
        (random.randint(0, random.choice([1, 5, 150])), random.randint(0, 1200))
        for _ in range(random.randint(1, 4))
    ]
    page = random.choice([1, 16, 32, 256, random.randint(2, 70)])
    padding = random.randint(0, 3)
    tensors = paged(sequences, page=page, padding=padding, cache_dtype=cache_dtype, **shape)
    queries, keys = zip(*sequences, strict=True)
    extras = {
        "causal": False,
        "qq_bias": torch.randn(*random.choice([[], [len(sequences)]]), 5, 7),
        "key_spans": masks.packed_spans(random.choice(masks.SPAN_KINDS), queries, keys, padding),
        "key_indices": random_indices(sequences, random.randint(0, 400), padding),
        "max_sms": random.randint(1, 140),
        **random.choice([{"num_splits": random.randint(1, 5)}, {"batch_invariant": True}]),
        **_bounds(queries, keys),
    }
    return tensors, _score_options(random, shape) | _some(random, extras)


def paged_attention(random, backend):
    shape = _shape(random, inputs.HALVES)
    cache_dtype = random.choice([None, None, None, *FP8_CACHES])
    tensors, options = _paged_inputs(random, shape, cache_dtype)
    if cache_dtype:
        options |= _scales(random, k_scale=shape["heads"][1], v_scale=shape["heads"][1])
    elif random.random() < 0.3:
        groups = random.choice([None, 2]) if all(dim % 16 == 0 for dim in shape["dims"]) else None
        tensors, scales = with_token_scales(tensors, random.choice(FP8), groups)
        options |= scales
    tensors = [_relaid(random, tensor) for tensor in tensors]
    return Call(softfuse.paged_attention, check_paged, tensors, options | backend)


def fp8_paged_attention(random, backend):
    tensors, options = _paged_inputs(random, _shape(random, [torch.bfloat16]))
    return _fp8_call(random, softfuse.paged_attention, tensors, options | backend)


def rounded_paged_attention(random, backend):
    tensors, options = _paged_inputs(random, _shape(random, [torch.bfloat16]))
    options |= {"precision": "fp8"} | backend
    call = _fp8_call(random, softfuse.paged_attention, tensors, options)
    return replace(call, check=partial(_check_rounded, call.function, call.check))


def _check_fp8_output(*tensors, out, out_scale, **options):
    """It is within half a step of FP8 from a result that is as good as a 16-bit one."""
    reference = partial(softfuse.reference.paged_attention, *tensors, **options)
    exact, plain = reference(), reference(compute_dtype=tensors[0].dtype)
    softfuse.paged_attention(*tensors, out=out, out_scale=out_scale, **options)
    limits = torch.finfo(out.dtype)
    allowed = limits.eps / 2 * (exact.abs() + limits.smallest_normal * out_scale)
    if exact.numel():
        allowed += 2 * (plain - exact).abs().max()
    assert ((out.double() * out_scale - exact).abs() <= allowed).all()


def paged_fp8_output(random, backend):
    tensors, options = _paged_inputs(random, _shape(random, inputs.HALVES))
    out = torch.full((*tensors[0].shape[:-1], tensors[2].shape[-1]), torch.nan)
    options |= {"out": out.to(random.choice(FP8)), "out_scale": random.uniform(0.02, 2)}
    return Call(softfuse.paged_attention, _check_fp8_output, tensors, options | backend)


def latent_attention(random, backend):
    shape = {"heads": (random.choice([3, 8, 16]), 1), "dims": (576, 8), "dtype": torch.bfloat16}
    (q, latents, _, *indices), options = _paged_inputs(random, shape)
    stored = random.choice([latents, latents.to(FP8[0]), deepseek_cache(latents)[0]])
    options |= latent_cache(stored, 512)
    tensors = [q, options.pop("k_cache"), options.pop("v_cache"), *indices]
    return Call(softfuse.paged_attention, check_paged, tensors, options | backend)


def write(random, _):
    shape = _shape(random, inputs.HALVES)
    tokens, page = random.randint(0, 90), random.randint(1, 40)
    _, k, v = (t[0] for t in inputs.dense(0, tokens, **shape))
    cache_dtype = random.choice([shape["dtype"], *FP8_CACHES])
    caches = [torch.ones(90 // page + 1, page, *t.shape[1:]).to(cache_dtype) for t in (k, v)]
    slots = torch.randperm(90)[:tokens] - 5
    scales = {}
    if cache_dtype in FP8_CACHES:
        for_tokens = {name: torch.ones(caches[0].shape[:3]) for name in ("k_scale", "v_scale")}
        scales = random.choice([for_tokens, _some(random, {"k_scale": 0.25, "v_scale": 4.0})])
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


def _head_sizes(random):
    return random.randint(16, 700), random.randint(16, 2500), random.randint(8, 300)


def _frozen(random):
    return random.choice([(), (), ("hidden",), ("weight",)])


def loss(random, backend):
    names = [name for name in OPTIONS if name not in REDUCING and random.random() < 0.3]
    names += random.sample(sorted(REDUCING), random.randint(0, 1))
    tensors, options = with_options(names, loss_inputs(*_head_sizes(random), random.choice(TYPES)))
    tensors = [_relaid(random, tensor) for tensor in tensors]
    # So small that the filter sorts the vocabulary, and what it leaves out does not show.
    options |= backend | _some(random, {"filter_eps": 2.0**-40})
    options["max_scratch_bytes"] = int(random.uniform(1, 4) * least_scratch(*tensors, **options))
    check = partial(check_loss, frozen=_frozen(random))
    return Call(softfuse.linear_cross_entropy, check, tensors, options)


def _logit_options(random, vocab_size, prefix=""):
    options = {"bias": torch.randn(vocab_size), "softcap": 3.0, "logit_scale": -0.7}
    return {prefix + name: value for name, value in _some(random, options).items()}


def _post_training_call(random, function, tensors, options, has_entropy):
    frozen, with_entropy = _frozen(random), has_entropy and random.random() < 0.5
    given = {
        name: t if t.dtype == torch.bool else _relaid(random, t) for name, t in tensors.items()
    }
    given |= options
    given["max_scratch_bytes"] = int(random.uniform(1, 4) * post_training.least_scratch(given))

    def check(**given):
        post_training.check(given, post_training.random_upstream(given, with_entropy), frozen)

    return Call(function, check, [], given)


def log_probs(random, backend):
    sizes, ids = _head_sizes(random), random.choice([1, 1, 2, random.randint(3, 200)])
    tensors = post_training.log_prob_inputs(*sizes, ids, random.choice(TYPES))
    options = _logit_options(random, sizes[1]) | _some(random, {"return_stats": True})
    return _post_training_call(random, softfuse.linear_log_probs, tensors, options | backend, True)


def divergence(random, backend):
    tokens, vocab_size, dim = _head_sizes(random)
    dims = dim, random.randint(8, 300)
    tensors = post_training.divergence_inputs(tokens, vocab_size, dims, random.choice(TYPES))
    options = _logit_options(random, vocab_size) | _logit_options(random, vocab_size, "teacher_")
    options |= _some(random, {"temperature": random.uniform(0.5, 3), "return_entropy": True})
    options |= random.choice([{}, {"reduction": "sum"}, {"reduction": "none"}, {"divisor": 37.5}])
    options["beta"] = random.choice([0.0, 1.0, random.random()])
    return _post_training_call(
        random,
        softfuse.linear_kl_divergence,
        tensors,
        options | backend,
        "return_entropy" in options,
    )


KINDS = [
    *[attention, gradients, paged_attention, loss] * 2,
    *[fp8_attention, fp8_paged_attention, latent_attention, write, merge, log_probs, divergence],
    *[rounded_attention, rounded_paged_attention, paged_fp8_output],
]


def draw(random, device):
    forces_sm80 = device == "cuda" and random.random() < 0.5
    return random.choice(KINDS)(random, {"backend": "sm80"} if forces_sm80 else {})
