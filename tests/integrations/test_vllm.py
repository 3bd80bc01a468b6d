"""The back end under vLLM's own attention layers, as its engine would drive them."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
import vllm.config
from vllm import envs
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.attention import Attention, EncoderOnlyAttention
from vllm.platforms import current_platform
from vllm.platforms.interface import DeviceCapability
from vllm.v1.attention.backends.registry import AttentionBackendEnum

import softfuse
import softfuse_vllm
from softfuse.integrations.vllm import Backend
from tests.helpers.checks import assert_accurate, assert_same_bits
from tests.helpers.losses import relative_error
from tests.helpers.paging import FP8
from tests.helpers.serving import PAGE, PAGES, Requests, engine_config

HEADS, KV_HEADS, DIM = 4, 2, 64
# For each step, how many tokens each of four requests adds: prefills, chunks, drafts and decodes.
STEPS = [(33, 1, 20, 0), (1, 0, 25, 40), (3, 3, 3, 3), (1, 1, 1, 1)]
TOTALS = [*map(sum, zip(*STEPS, strict=True))]


@pytest.fixture
def config(tmp_path, monkeypatch, device):
    model = transformers.LlamaConfig(architectures=["LlamaForCausalLM"], num_hidden_layers=1)
    # Without a GPU, vLLM has no platform that would look the name up.
    monkeypatch.setattr(
        current_platform,
        "get_attn_backend_cls",
        lambda *_, **__: "softfuse.integrations.vllm.BackendOfModel",
    )
    with engine_config(model, tmp_path, monkeypatch, device) as config:
        yield config


class Engine(Requests):
    def __init__(self, config, kind=Attention, cache_dtype="auto", head_major=False, **options):
        super().__init__()
        self.config = config
        name = f"layers.{len(config.compilation_config.static_forward_context)}.attn"
        cache_config = vllm.config.CacheConfig(block_size=PAGE, cache_dtype=cache_dtype)
        self.layer = kind(
            HEADS,
            DIM,
            0.2,
            num_kv_heads=KV_HEADS,
            cache_config=cache_config,
            prefix=name,
            **options,
        )
        self.layer.use_direct_call = True
        width = Backend.get_kv_cache_shape(PAGES, PAGE, KV_HEADS, DIM, cache_dtype)[-1]
        cache = torch.full((PAGES, PAGE, KV_HEADS, width), torch.nan).transpose(1, 2)
        cache = cache.contiguous() if head_major else cache
        self.layer.kv_cache = (
            cache if cache_dtype == "auto" else cache.to(torch.float8_e4m3fn).view(torch.uint8)
        )
        self.builder = self.layer.get_attn_backend().get_builder_cls()(
            None, [name], config, cache.device
        )

    def run_layer(self, *rows):
        return self.layer(*(tensor.flatten(1) for tensor in rows)).view(-1, HEADS, DIM)


def requests():
    return [[torch.randn(n, heads, DIM) for n in TOTALS] for heads in (HEADS, KV_HEADS, KV_HEADS)]


def check(outs, tensors, options_of=lambda _: {}, **options):
    for index, (out, *operands) in enumerate(zip(outs, *tensors, strict=True)):
        exact, plain = (
            softfuse.reference.attention(
                *(t[None] for t in operands),
                scale=0.2,
                **options,
                **options_of(index),
                compute_dtype=dtype,
            )[0]
            for dtype in (torch.float64, torch.bfloat16)
        )
        assert_accurate(out, exact, plain)


def serve(engine, tensors, steps=STEPS, **more):
    results = [engine.step(counts, tensors, **more) for counts in steps]
    return [torch.cat(parts) for parts in zip(*results, strict=True)]


@pytest.mark.parametrize("padding", [0, 3])
@pytest.mark.parametrize("head_major", [False, True])
@pytest.mark.parametrize("feature", [None, "window", "softcap", "alibi", "sinks"])
def test_mixed_steps_give_causal_attention(config, feature, head_major, padding):
    slopes, sinks = [0.5, 0.25, 0.1, 0.02], torch.randn(HEADS)
    theirs, ours = {
        None: ({}, {}),
        "window": ({"per_layer_sliding_window": 9}, {"window": (8, 0)}),
        "softcap": ({"logits_soft_cap": 2.0}, {"softcap": 2.0}),
        "alibi": (
            {"alibi_slopes": slopes},
            {"alibi_slopes": torch.tensor(slopes, dtype=torch.float32)},
        ),
        "sinks": ({"sinks": sinks}, {"sinks": sinks}),
    }[feature]
    tensors = requests()
    check(
        serve(Engine(config, head_major=head_major, **theirs), tensors, padding=padding),
        tensors,
        causal=True,
        **ours,
    )


@pytest.mark.parametrize(
    ("name", "dtype"), [("fp8", torch.float8_e4m3fn), ("fp8_e5m2", torch.float8_e5m2)]
)
@pytest.mark.parametrize("per_head", [False, True])
def test_an_fp8_cache(config, name, dtype, per_head):
    engine, tensors = Engine(config, cache_dtype=name), requests()
    scales = torch.tensor([[0.5, 2], [0.25, 4]], dtype=torch.float32)[
        :, slice(None) if per_head else 0
    ]
    engine.layer._k_scale, engine.layer._v_scale = scales
    outs = serve(engine, tensors)
    for parts, scale in zip(tensors[1:], scales.view(2, -1, 1), strict=True):
        parts[:] = [((part / scale).to(dtype).float() * scale).bfloat16() for part in parts]
    check(outs, tensors, causal=True)


@pytest.mark.parametrize("per_head", [False, True])
def test_queries_are_rounded_to_fp8_if_that_is_asked_for(config, per_head):
    config.additional_config = {"softfuse_precision": "fp8"}
    assert not Engine(config).layer.impl.supports_quant_query_input
    engine, tensors = Engine(config, cache_dtype="fp8"), requests()
    scale = torch.tensor([0.5, 2] if per_head else [0.25], dtype=torch.float32)

    def rounded(q):
        return (q.unflatten(1, (len(scale), -1)) / scale[:, None]).flatten(1).to(FP8[0])

    # vLLM's own is a CUDA kernel.
    del engine.layer.query_quant
    engine.layer.query_quant, engine.layer._q_scale = lambda q, _: (rounded(q), None), scale
    for out, q, k, v in zip(serve(engine, tensors), *tensors, strict=True):
        exact = softfuse.reference.attention(
            *(t.to(FP8[0])[None] for t in (rounded(q.flatten(1)).view_as(q), k, v)),
            q_scale=scale.repeat_interleave(HEADS // len(scale)), scale=0.2, causal=True,
        )  # fmt: skip
        # Hopper rounds P too.
        assert relative_error(out, exact[0]) <= (0.03 if out.is_cuda else 0.004)


def test_an_unknown_precision_raises(config):
    config.additional_config = {"softfuse_precision": "int4"}
    with pytest.raises(ValueError, match="softfuse_precision is 'int4'"):
        Engine(config)


@pytest.mark.parametrize("head_major", [False, True])
def test_scales_for_each_token(config, head_major):
    engine = Engine(config, cache_dtype="fp8_per_token_head", head_major=head_major)
    tensors = requests()
    outs = serve(engine, tensors, padding=2)
    for parts in tensors[1:]:
        scales = [part.float().abs().amax(-1, keepdim=True) / 448 for part in parts]
        pairs = zip(parts, scales, strict=True)
        parts[:] = [(part / scale).to(torch.float8_e4m3fn).float() * scale for part, scale in pairs]
    check(outs, tensors, causal=True)


def test_a_shared_prefix_is_read_from_another_requests_pages(config):
    engine, tensors = Engine(config), requests()
    engine.step((32, 0, 0, 0), tensors)
    engine.table[2, :2], engine.lengths[2] = engine.table[0, :2], 32
    for parts in tensors:
        parts[2] = parts[0].clone()
    first, _, third, _ = engine.step((6, 0, 6, 0), tensors)
    assert_same_bits(third, first)


@pytest.mark.parametrize(("window", "clamps"), [(None, False), (9, False), (9, True)])
def test_an_images_tokens_see_each_other(config, monkeypatch, window, clamps):
    monkeypatch.setattr(type(config.model_config), "is_mm_prefix_lm", property(lambda _: True))
    engine = Engine(config, per_layer_sliding_window=window, mm_prefix_clamp_sliding_window=clamps)
    ranges, tensors = {0: [(2, 20), (25, 30)], 2: [(22, 40)]}, requests()

    def mask_of(index):
        i, j = torch.arange(TOTALS[index])[:, None], torch.arange(TOTALS[index])
        is_near = i - j < (window or 1000)
        kept = (j <= i) & is_near
        for first, last in ranges.get(index, []):
            kept |= (first <= i.minimum(j)) & (i.maximum(j) <= last) & (is_near | (not clamps))
        return {"bias": kept[None, None]}

    parts = [
        serve(engine, tensors, STEPS[:2], padding=2, mm_req_doc_ranges=ranges),
        serve(engine, tensors, STEPS[2:]),
    ]
    check([torch.cat(own) for own in zip(*parts, strict=True)], tensors, mask_of)


@pytest.mark.parametrize("window", [None, 9])
def test_an_encoder(config, window):
    engine, tensors = (
        Engine(config, EncoderOnlyAttention, per_layer_sliding_window=window),
        requests(),
    )
    check(engine.step(TOTALS, tensors, padding=2), tensors, window=window and (window - 1,) * 2)


@pytest.mark.parametrize("window", [None, 9])
def test_batch_invariance_holds_however_prompts_are_cut(config, monkeypatch, window):
    monkeypatch.setattr(envs, "VLLM_BATCH_INVARIANT", True)
    cut, whole = (Engine(config, per_layer_sliding_window=window) for _ in range(2))
    tensors = requests()
    outs = serve(cut, tensors, padding=3)
    check(outs, tensors, causal=True, window=window and (window - 1, 0))
    assert_same_bits(outs, serve(whole, tensors, [TOTALS]))


def test_the_profiling_run_has_no_metadata(config):
    layer = Engine(config).layer
    with set_forward_context(None, config):
        assert not layer(*(parts[0].flatten(1) for parts in requests())).any()


@pytest.mark.skipif(not softfuse.built_with_cuda(), reason="needs the GPU kernels")
@pytest.mark.parametrize("major", [8, 9, 10])
def test_what_is_not_served_is_refused_at_start_up(major):
    def reasons(**changes):
        usual = {
            "head_size": 80,
            "dtype": torch.bfloat16,
            "kv_cache_dtype": "fp8",
            "block_size": 16,
            "attn_type": "decoder",
        }
        switches = dict.fromkeys(("has_sink", "use_mm_prefix", "use_per_head_quant_scales"), True)
        switches |= dict.fromkeys(("use_mla", "use_sparse"), False)
        return " ".join(
            Backend.validate_configuration(
                **usual | switches | changes, device_capability=DeviceCapability(major, 0)
            )
        )

    assert reasons() == reasons(kv_cache_dtype="fp8_per_token_head") == ""
    assert "softfuse: q has" in reasons(head_size=2048)
    assert "softfuse: k_cache is float16" in reasons(kv_cache_dtype="float16")
    assert "kv_cache_dtype" in reasons(kv_cache_dtype="int8_per_token_head")
    assert "MLA" in reasons(use_mla=True)


def test_the_plugin_registers_without_loading_the_kernels(config):
    softfuse_vllm.register()
    assert AttentionBackendEnum.CUSTOM.get_class() is Backend
    code = (
        "import sys, softfuse_vllm; softfuse_vllm.register(); assert 'softfuse' not in sys.modules"
    )
    subprocess.run(
        [sys.executable, "-c", code], check=True, cwd=Path(softfuse_vllm.__file__).parents[1]
    )
