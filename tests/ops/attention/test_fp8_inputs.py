"""FP8 q, k and v give 16-bit attention over what they stand for."""

import re
from functools import partial

import pytest
import torch

import softfuse
from tests.helpers import inputs
from tests.helpers.checks import (
    assert_same_bits,
    capture,
    check_fp8_inputs,
)
from tests.helpers.paging import MIXED, paged, random_indices

FP8 = torch.float8_e4m3fn
HEADS = (4, 2)


def narrow(tensors):
    return [tensor.to(FP8) for tensor in tensors]


def scales_by_head():
    sizes = {"q_scale": 4, "k_scale": 2, "v_scale": 2}
    return {name: torch.rand(size) + 0.5 for name, size in sizes.items()}


@pytest.mark.parametrize("half", inputs.HALVES, ids=str)
@pytest.mark.parametrize("dims", [(64, 64), (192, 128), (21, 13), (264, 520)], ids=str)
def test_dense(backend, dims, half):
    tensors = narrow(inputs.dense(150, 300, batch=2, heads=HEADS, dims=dims))
    check_fp8_inputs("attention", tensors, half, **scales_by_head(), **backend)
    check_fp8_inputs(
        "attention", tensors, half, q_scale=0.7, v_scale=torch.full((1,), -3.0), **backend
    )


def test_packed_with_every_option(backend):
    tensors, offsets = inputs.packed([70, 0, 3, 1], [300, 5, 0, 900], padding=2, heads=HEADS)
    for tensor in tensors[1:]:
        tensor[-2:] = torch.nan
    dropout = {"dropout_p": 0.2, "dropout_seed": 5}
    check_fp8_inputs(
        "attention",
        narrow(tensors),
        **offsets,
        **inputs.features(4),
        **dropout,
        **scales_by_head(),
        **backend,
    )


@pytest.mark.parametrize("half", inputs.HALVES, ids=str)
@pytest.mark.parametrize("is_sparse", [False, True])
def test_paged(backend, half, is_sparse):
    q, *rest = paged(MIXED, heads=HEADS, padding=2, cache_dtype=FP8)
    indices = random_indices(MIXED, 90, 2) if is_sparse else None
    check_fp8_inputs(
        "paged_attention",
        [q.to(FP8), *rest],
        half,
        key_indices=indices,
        **scales_by_head(),
        **backend,
    )


@pytest.mark.parametrize("layout", [*inputs.LAYOUTS, "broadcast"])
def test_any_layout_gives_the_same_bits(device, layout):
    tensors = narrow(inputs.dense(40, 90, batch=2, heads=HEADS))
    if layout == "broadcast":
        views = [tensor[:1, :, :1].expand_as(tensor) for tensor in tensors]
    else:
        views = [inputs.relaid(tensor, layout) for tensor in tensors]
    attend = partial(softfuse.attention, **scales_by_head())
    assert_same_bits(attend(*views), attend(*(view.contiguous() for view in views)))


def test_no_keys_and_no_queries(device):
    assert not softfuse.attention(*narrow(inputs.dense(3, 0))).any()
    assert softfuse.attention(*narrow(inputs.dense(0, 3))).shape == (1, 0, 1, 64)


def test_a_graph_follows_the_scales(gpu):
    scales = scales_by_head()
    call = partial(softfuse.attention, *narrow(inputs.dense(150, 300, heads=HEADS)), **scales)
    graph, out = capture(call)
    for scale in scales.values():
        scale.mul_(1.5)
    graph.replay()
    assert_same_bits(out, call())


def test_compiled_and_under_autocast(device):
    def both(dense, cached):
        return softfuse.attention(*dense, q_scale=0.5), softfuse.paged_attention(
            *cached, precision="fp8"
        )

    q, *rest = paged(MIXED, cache_dtype=FP8)
    tensors = narrow(inputs.dense(9, 20)), [q.to(FP8), *rest]
    torch.compiler.reset()
    assert_same_bits(
        torch.compile(both, fullgraph=True, backend="aot_eager")(*tensors), both(*tensors)
    )
    with torch.autocast(device, dtype=torch.float16):
        assert softfuse.attention(*inputs.dense(9, 9), precision="fp8").dtype == torch.float16


def test_explain_says_what_is_done(device):
    tensors = inputs.dense(100, 50)
    plain = softfuse.explain(softfuse.attention, *tensors)
    narrowed = softfuse.explain(softfuse.attention, *narrow(tensors), precision="fp8")
    assert "nothing is rounded to 8 bits" in narrowed.reason
    assert "dequantised first" in narrowed.reason
    assert narrowed.workspace_bytes >= plain.workspace_bytes + tensors[0].nbytes


def test_nothing_with_8_bits_has_a_gradient(device):
    q, k, v = inputs.dense(5, 5)
    sinks = torch.ones(1, requires_grad=True)
    cached = paged([(1, 5)], cache_dtype=FP8)
    calls = {
        "q is FP8": [
            partial(softfuse.attention, *narrow([q, k, v])),
            partial(softfuse.paged_attention, cached[0].to(FP8), *cached[1:]),
        ],
        "precision is fp8": [
            partial(softfuse.attention, q, k, v, precision="fp8"),
            partial(softfuse.paged_attention, *cached, precision="fp8"),
        ],
    }
    for words, both in calls.items():
        for call in both:
            with pytest.raises(ValueError, match=words):
                call(sinks=sinks)
            with torch.no_grad():
                assert call(sinks=sinks).isfinite().all()


WRONG = {
    "k is bfloat16; it must be float8_e4m3fn": lambda q, k, v: {"k": k.bfloat16()},
    "q is float8_e5m2": lambda q, k, v: {"q": q.to(torch.float8_e5m2)},
    "q_scale has shape [2]; it must broadcast to [Hq]": lambda *_: {"q_scale": torch.ones(2)},
    "v_scale has shape [4]": lambda *_: {"v_scale": torch.ones(4)},
    "k_scale is 0": lambda *_: {"k_scale": 0.0},
    "q_scale is given, but q is bfloat16": lambda *given: {
        **{n: t.bfloat16() for n, t in zip("qkv", given, strict=True)},
        "q_scale": 2.0,
    },
    "out is float32": lambda q, *_: {"out": q.float()},
    "precision is given, but q is float8_e4m3fn": lambda *_: {"precision": "tf32"},
    "precision is given, but q is float32": lambda *given: {
        **{n: t.float() for n, t in zip("qkv", given, strict=True)},
        "precision": "fp8",
    },
}


@pytest.mark.parametrize("words", WRONG)
def test_wrong_arguments_are_named(words):
    tensors = narrow(inputs.dense(5, 5, heads=HEADS))
    with pytest.raises(ValueError, match=re.escape(words)):
        softfuse.attention(**dict(zip("qkv", tensors, strict=True)) | WRONG[words](*tensors))


def test_fp8_queries_need_an_fp8_cache():
    q, *rest = paged([(1, 5)])
    with pytest.raises(ValueError, match="k_cache is bfloat16; it must be float8_e4m3fn, like q"):
        softfuse.paged_attention(q.to(FP8), *rest)
