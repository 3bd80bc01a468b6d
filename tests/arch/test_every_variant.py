"""One small call for each compiled kernel, which `make sanitize` runs.

The inputs and the expected results come from the CPU, so that a sanitizer sees only our kernels.
The cases come from the families' tables, so a new row is tested with no edit here. `explain` names
the forward kernels. A backward kernel follows from the forced back end, the head dims and the type.
"""

from functools import partial
from itertools import product

import pytest
import torch

import softfuse
from softfuse.compat._mla import latent_cache
from softfuse.compat.flash_attn import flash_attn_with_kvcache
from tests.helpers import inputs, post_training, variants
from tests.helpers.checks import require_backend
from tests.helpers.losses import differentiate, explain_loss, loss_inputs, relative_error
from tests.helpers.paging import FP8, deepseek_cache, paged, random_indices, with_token_scales
from tests.helpers.variants import SCORES

pytestmark = [pytest.mark.gpu, pytest.mark.tiny]
each_half = pytest.mark.parametrize("dtype", inputs.HALVES, ids=str)
HALVES = ("bfloat16", "float16")
ARITHMETICS = (*HALVES, "tf32", "fp32")
PREFILL, DECODE = [(1, 150), (140, 140)], [(1, 1100)]
# Past the limit of every kernel for tensors but the wide ones.
WIDE = max(dim for dim, _ in inputs.TUNED_HEADS) + 8, 72


def case(*values):
    return pytest.param(*values, id="-".join(map(str, values)).replace(" ", ""))


def arithmetic_of(row):
    return row[0].removeprefix("k").lower()


def sm80_forward_rows(*uses):
    """Each row's use, the head dims that select it, their name, and its budgets."""
    table = [row for row in variants.rows("sm80", "attention") if row[0] in uses]
    widest = max(shape[0] for _, shape, _ in table) // 2
    for use, (key_bytes, value_bytes, *_), budgets in table:
        dims = (key_bytes // 2, value_bytes // 2) if key_bytes else (widest + 8, 72)
        yield use, dims, "d{}v{}".format(*dims) if key_bytes else "wide", budgets


def suffix(scores, budgets):
    """The general kernel serves each kind that has none of its own."""
    return "general" if budgets[SCORES.index(scores)] == "kNone" else scores


def eight_bit_shapes(source):
    return [shape for of, shape, _ in variants.rows("sm90", "attention_8bit") if of == source]


def forward_cases(scores):
    for source, shape, budgets in variants.rows("sm90", "attention"):
        if source == "kTensor" and variants.serves(budgets, scores):
            for arithmetic in ["tf32"] if variants.is_tf32(shape) else HALVES:
                dtype = arithmetic.replace("tf32", "float32")
                kernel = (
                    f"attention_forward_{dtype}_d{shape[0]}v{shape[1]}_{suffix(scores, budgets)}"
                )
                yield case("sm90", tuple(shape[:2]), arithmetic, scores, kernel)
    for row in variants.rows("sm90", "attention_wide"):
        arithmetic = arithmetic_of(row)
        kernel = f"attention_wide_{arithmetic}_{suffix(scores, row[-1])}"
        yield case("sm90", WIDE, arithmetic, scores, kernel)
    for _, dims, name, budgets in sm80_forward_rows("kTensor"):
        for arithmetic in ARITHMETICS if name == "wide" else HALVES:
            kernel = f"attention_forward_sm80_{arithmetic}_{name}_{suffix(scores, budgets)}"
            yield case("sm80", dims, arithmetic, scores, kernel)


def paged_cases(scores):
    for half in HALVES:
        for source, (dim, dim_v, *_), budgets in variants.rows("sm90", "attention"):
            if source in ("kPages", "kFp8Pages") and variants.serves(budgets, scores):
                is_fp8 = source == "kFp8Pages"
                kind = "masked_modified" if scores == "masked" else scores
                kernel = f"{'paged_fp8' if is_fp8 else 'paged'}_{half}_d{dim}v{dim_v}_{kind}"
                for is_decode in (False, True):
                    yield case("sm90", (dim, dim_v), half, is_fp8, is_decode, scores, kernel)
        for use, dims, name, budgets in sm80_forward_rows("kPages", "kPagesForFewQueries"):
            for is_fp8 in (False, True):
                kind = suffix("modified" if is_fp8 and scores == "plain" else scores, budgets)
                kernel = f"paged_sm80_{half}_{name}_{kind}"
                yield case("sm80", dims, half, is_fp8, use != "kPages", scores, kernel)


def backward_cases():
    for shape, _ in variants.rows("sm90", "attention_backward"):
        yield from (case("sm90", tuple(shape[:2]), half, False) for half in HALVES)
    for arithmetic in map(arithmetic_of, variants.rows("sm90", "attention_backward_wide")):
        for dims in [WIDE] if arithmetic in HALVES else [WIDE, (64, 64)]:
            yield case("sm90", dims, arithmetic, False)
    # On sm80, deterministic gradients have kernels of their own. The wide ones always are.
    row_bytes = sorted({shapes[1][0] for shapes, _ in variants.rows("sm80", "attention_backward")})
    for size, half, deterministic in product(filter(None, row_bytes), HALVES, (False, True)):
        yield case("sm80", (size // 2, size // 2), half, deterministic)
    for arithmetic in ARITHMETICS:
        yield case("sm80", (max(row_bytes) // 2 + 8, 72), arithmetic, False)


def moved(value, device):
    return value.detach().to(device, copy=True) if isinstance(value, torch.Tensor) else value


def assert_like_on_the_cpu(run, *tensors, backend=None, **options):
    def results(device, **extra):
        placed = {name: moved(value, device) for name, value in options.items()}
        return run(*(moved(tensor, device) for tensor in tensors), **placed, **extra)

    forced = {"backend": backend} if backend else {}
    for actual, expected in zip(results("cuda", **forced), results("cpu"), strict=True):
        # The lse of a row without keys.
        is_empty = expected.float().isneginf()
        assert torch.equal(actual.cpu().float().isneginf(), is_empty)
        assert relative_error(actual.cpu().float()[~is_empty], expected.float()[~is_empty]) < 0.02


def score_options(scores, name, bias_shape, query_shape):
    spans = {"key_spans": torch.tensor([[0, 9], [40, 140]]).expand(*query_shape, 2, 2)}
    dropout = {"dropout_p": 0.2, "dropout_seed": 1} if name == "bias" else {}
    bias = {name: torch.randn(bias_shape).half()}
    return {
        "plain": {},
        "masked": spans | dropout,
        "modified": {"softcap": 3.0},
        "masked_modified": spans | {"softcap": 3.0},
        "biased": bias,
        "general": spans | dropout | bias | {"softcap": 3.0},
    }[scores]


def attend_and_differentiate(q, k, v, d_out, **options):
    # Only the general kernel has the gradient of a bias.
    names = ["sinks", "bias"] if "softcap" in options else ["sinks"]
    leaves = q, k, v, *(options[name] for name in names if name in options)
    for leaf in leaves:
        leaf.requires_grad_()
    out = softfuse.attention(q, k, v, **options)
    return out.detach(), *torch.autograd.grad(out, leaves, d_out)


def assert_kernel(kernel, backend, function, tensors, options):
    require_backend(backend)
    placed = {name: moved(value, "cuda") for name, value in options.items()}
    choice = softfuse.explain(function, *(t.cuda() for t in tensors), **placed, backend=backend)
    assert (choice.backend, choice.kernel) == (backend, kernel)


def dense_call(dims, arithmetic, scores, keys=150):
    dtype = getattr(torch, arithmetic, torch.float32)
    options = {"causal": True, "precision": None if arithmetic in HALVES else arithmetic}
    tensors = inputs.dense(70, keys, heads=(2, 1), dims=dims, dtype=dtype)
    return tensors, options | score_options(scores, "bias", (70, keys), (1, 70))


@pytest.mark.parametrize(
    ("name", "dims", "arithmetic", "scores", "kernel"),
    [each for scores in SCORES for each in forward_cases(scores)],
)
def test_attention(name, dims, arithmetic, scores, kernel):
    def attend(*tensors, **options):
        return [softfuse.attention(*tensors, **options)]

    tensors, options = dense_call(dims, arithmetic, scores)
    assert_kernel(kernel, name, softfuse.attention, tensors, options)
    assert_like_on_the_cpu(attend, *tensors, backend=name, **options)


@each_half
@pytest.mark.parametrize("is_fp8", [False, True])
@pytest.mark.parametrize("scores", ["plain", "masked", "general"])
@pytest.mark.parametrize("shape", eight_bit_shapes("kTensor"), ids=str)
def test_8_bit_attention(shape, scores, is_fp8, dtype):
    tensors, options = inputs.packed([70, 3], [150, 9], heads=(2, 1), dims=shape[:2], dtype=dtype)
    tensors = [tensor.to(FP8[0] if is_fp8 else dtype) for tensor in tensors]
    options |= score_options(
        scores.replace("general", "masked_modified"), "qq_bias", (1, 1), (73,)
    ) | {"precision": "fp8"}
    stored = str(tensors[0].dtype).removeprefix("torch.")
    kernel = f"attention_8bit_{stored}_d{shape[0]}v{shape[1]}_{scores}"
    assert_kernel(kernel, "sm90", softfuse.attention, tensors, options)
    out = torch.empty(73, 2, shape[1], dtype=dtype, device="cuda")
    placed = {name: moved(value, "cuda") for name, value in options.items()}
    softfuse.attention(*(tensor.cuda() for tensor in tensors), **placed, out=out, backend="sm90")
    assert relative_error(out.cpu(), softfuse.reference.attention(*tensors, **options)) < 0.06


@each_half
@pytest.mark.parametrize("scores", ["plain", "general"])
@pytest.mark.parametrize("shape", eight_bit_shapes("kFp8Pages"), ids=str)
def test_paged_8_bit_attention(shape, scores, dtype):
    q, k, v, *rest = paged(PREFILL, heads=(2, 1), dims=shape[:2], cache_dtype=FP8[0])
    options = score_options(scores, "qq_bias", (5, 5), (len(q),)) | {"precision": "fp8"}

    def on(device):
        keys = k.to(device)
        values = keys[..., : shape[1]] if shape[0] > 256 else v.to(device)
        return [q.to(device, FP8[0]), keys, values, *(tensor.to(device) for tensor in rest)]

    out = torch.empty(len(q), 2, shape[1], dtype=dtype, device="cuda")
    placed = {name: moved(value, "cuda") for name, value in options.items()} | {"backend": "sm90"}
    kernel = softfuse.explain(softfuse.paged_attention, *on("cuda"), **placed).kernel
    assert kernel == f"paged_8bit_float8_e4m3fn_d{shape[0]}v{shape[1]}_{scores}"
    softfuse.paged_attention(*on("cuda"), **placed, out=out)
    exact = softfuse.reference.paged_attention(*on("cpu"), **options)
    assert relative_error(out.cpu(), exact) < 0.03


@pytest.mark.parametrize(("scores", "keys"), [*product(SCORES, [150]), ("plain", 90)])
@pytest.mark.parametrize(("name", "dims", "arithmetic", "deterministic"), [*backward_cases()])
def test_gradients(name, dims, arithmetic, deterministic, scores, keys):
    require_backend(name)
    tensors, options = dense_call(dims, arithmetic, scores, keys)
    options |= {"deterministic": deterministic, "backend": name}
    d_out = torch.randn(1, 70, 2, dims[1]).to(tensors[0].dtype)
    assert_like_on_the_cpu(attend_and_differentiate, *tensors, d_out, **options)


@pytest.mark.parametrize("deterministic", [False, True])
def test_packed_attention_with_awkward_rows(backend_name, deterministic):
    tensors, options = inputs.packed([70, 3], [300, 9], padding=2, dims=(21, 21))
    options |= {"sinks": torch.ones(1), "deterministic": deterministic, "backend": backend_name}
    assert_like_on_the_cpu(attend_and_differentiate, *tensors, tensors[0].cos(), **options)


@pytest.mark.parametrize("dim", [64, 256, 264])
def test_sorted_tiles_under_a_boolean_bias(backend_name, dim):
    q, k, v = inputs.dense(4200, 4200, dims=(dim, dim))
    key = torch.arange(4200)
    bias = ((key[:, None] - key).abs() < 70) | (key < 4)
    assert_like_on_the_cpu(
        attend_and_differentiate, q, k, v, q.cos(), bias=bias, backend=backend_name
    )


# On Hopper, only the largest batch is enough for the fused kernel to use its counter.
@pytest.mark.parametrize(("dim", "batch"), [(64, 300), (64, 1100), (256, 300), (264, 300)])
def test_more_tiles_than_ctas(backend_name, dim, batch):
    q, k, v = inputs.dense(9, 9, batch=batch, heads=(1, 1), dims=(dim, dim))
    assert_like_on_the_cpu(attend_and_differentiate, q, k, v, q.cos(), backend=backend_name)


@pytest.mark.parametrize("cache_dtype", [None, FP8[0]], ids=str)
@pytest.mark.parametrize("page", [5, 8, 16])
def test_more_paged_tiles_than_ctas(backend_name, cache_dtype, page):
    tensors = paged([(2, 20)] * 300 + [(9, 700)], page=page, cache_dtype=cache_dtype)
    assert_like_on_the_cpu(
        softfuse.paged_attention, *tensors, return_lse=True, backend=backend_name
    )


@pytest.mark.parametrize("half", HALVES)
@pytest.mark.parametrize(
    ("dims", "name"), [row[1:3] for row in sm80_forward_rows("kScaledPages")], ids=str
)
def test_pages_with_scales_for_each_token(dims, name, half):
    tensors, options = with_token_scales(paged(PREFILL, dims=dims, dtype=getattr(torch, half)))
    options["return_lse"] = True
    kernel = f"paged_scaled_sm80_{half}_{name}_general"
    assert_kernel(kernel, "sm80", softfuse.paged_attention, tensors, options)
    assert_like_on_the_cpu(softfuse.paged_attention, *tensors, **options, backend="sm80")


@pytest.mark.parametrize("half", HALVES)
@pytest.mark.parametrize("scores", ["plain", "general"])
@pytest.mark.parametrize("dims", variants.fused_head_dims("kScaledPages"), ids=str)
def test_scales_for_each_token_on_hopper(dims, scores, half):
    tensors, options = with_token_scales(paged(PREFILL, dims=dims, dtype=getattr(torch, half)))
    options |= score_options(scores, "qq_bias", (5, 5), tensors[0].shape[:1]) | {"return_lse": True}
    kernel = f"paged_scaled_{half}_d{dims[0]}v{dims[1]}_{scores}"
    assert_kernel(kernel, "sm90", softfuse.paged_attention, tensors, options)
    assert_like_on_the_cpu(softfuse.paged_attention, *tensors, **options, backend="sm90")


def test_key_indices(backend_name):
    options = {"key_indices": random_indices(PREFILL, 200), "alibi_slopes": torch.ones(2, 1) / 8}
    assert_like_on_the_cpu(
        softfuse.paged_attention, *paged(PREFILL), **options, return_lse=True, backend=backend_name
    )


@pytest.mark.parametrize(
    ("name", "dims", "half", "is_fp8", "is_decode", "scores", "kernel"),
    [each for scores in SCORES if scores != "biased" for each in paged_cases(scores)],
)
def test_paged_attention(name, dims, half, is_fp8, is_decode, scores, kernel):
    shape = {"dims": dims, "dtype": getattr(torch, half), "cache_dtype": FP8[0] if is_fp8 else None}
    tensors = paged(DECODE if is_decode else PREFILL, **shape)
    options = score_options(scores, "qq_bias", (5, 5), tensors[0].shape[:1])
    assert_kernel(kernel, name, softfuse.paged_attention, tensors, options)
    attend = partial(softfuse.paged_attention, return_lse=True)
    assert_like_on_the_cpu(attend, *tensors, backend=name, **options)


@each_half
@pytest.mark.parametrize("source", [row[0] for row in variants.rows("sm90", "attention_mla")])
@pytest.mark.parametrize("page", [1, 16])
def test_mla(dtype, source, page):
    def attend(q, cache, *indices, **options):
        if source == "kScaledPages":
            views = latent_cache(cache, 512)
            views["k_rope_cache"] = views["k_rope_cache"].view(dtype)
            caches = views.pop("k_cache"), views.pop("v_cache")
            return softfuse.paged_attention(q, *caches, *indices, **views, **options)
        return softfuse.paged_attention(q, cache, cache[..., :512], *indices, **options)

    require_backend("sm90")
    cache_dtype = FP8[0] if source == "kFp8Pages" else None
    q, cache, _, *rest = paged(
        PREFILL, page=page, dims=(576, 8), dtype=dtype, cache_dtype=cache_dtype
    )
    cache = deepseek_cache(cache)[0] if source == "kScaledPages" else cache
    assert_like_on_the_cpu(attend, q, cache, *rest, backend="sm90", return_lse=True)


@each_half
@pytest.mark.parametrize("cache_dtype", [None, *FP8], ids=str)
def test_writing_a_cache(dtype, cache_dtype):
    def write(k, v, k_cache, v_cache, slots):
        softfuse.write_kv_cache(k, v, k_cache, v_cache, slots)
        return k_cache, v_cache

    _, k, v = (tensor[0] for tensor in inputs.dense(0, 20, dtype=dtype))
    caches = torch.zeros(2, 2, 16, 1, 64).to(cache_dtype or dtype)
    assert_like_on_the_cpu(write, k, v, *caches, torch.randperm(32)[:20])


def test_appending_to_a_cache():
    def step(q, k_cache, v_cache, lengths):
        return [flash_attn_with_kvcache(q, k_cache, v_cache, q, q, cache_seqlens=lengths)]

    assert_like_on_the_cpu(step, *inputs.dense(2, 64, batch=2), torch.tensor([9, 40]))


def test_merging():
    def merge(upstream, *sides):
        out, _ = softfuse.merge_attention(*(side.requires_grad_() for side in sides))
        return out.detach(), *torch.autograd.grad(out, sides, upstream)

    upstream, a, b = torch.randn(3, 20, 2, 64)
    assert_like_on_the_cpu(merge, upstream, a, torch.randn(2, 20), b, torch.randn(2, 20))


@pytest.mark.parametrize("dtype", [*inputs.HALVES, torch.float32], ids=str)
@pytest.mark.parametrize("options", [{}, {"label_smoothing": 0.1, "filter_eps": 1e-9}], ids=str)
@pytest.mark.parametrize("hidden_size", [72, 200, 256])
def test_the_loss(backend_name, dtype, options, hidden_size):
    def step(*tensors, **options):
        outcome = differentiate(softfuse.linear_cross_entropy, *tensors, **options)
        return outcome.loss.detach(), *outcome.gradients.values()

    tensors = loss_inputs(70, 300, hidden_size, dtype)
    options = options | {"backend": backend_name}
    assert explain_loss(*(t.cuda() for t in tensors), **options).backend == backend_name
    assert_like_on_the_cpu(step, *tensors, bias=torch.randn(300), **options)


@pytest.mark.parametrize("dtype", [*inputs.HALVES, torch.float32], ids=str)
@pytest.mark.parametrize("beta", [None, 0.0, 0.5])
def test_log_probabilities_and_divergences(backend_name, dtype, beta):
    if beta is None:
        given, options = post_training.log_prob_inputs(70, 300, 72, 5, dtype), {}
    else:
        given, options = post_training.divergence_inputs(70, 300, (72, 40), dtype), {"beta": beta}
    upstream = post_training.random_upstream(given)[0]

    def step(of_result, *tensors, **options):
        outcome = post_training.run(dict(zip(given, tensors, strict=True)) | options, [of_result])
        return outcome.results[0].detach(), *outcome.gradients.values()

    assert_like_on_the_cpu(step, upstream, *given.values(), backend=backend_name, **options)
