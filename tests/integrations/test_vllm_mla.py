"""The back ends for latent attention under vLLM's own layer, against the expanded heads."""

import pytest
import torch
import transformers
import vllm.config
from vllm import _custom_ops
from vllm.model_executor.layers.attention import MLAAttention, mla_attention
from vllm.platforms.interface import DeviceCapability
from vllm.v1.attention.backends.mla.prefill.base import MLAPrefillBackend
from vllm.v1.attention.backends.registry import AttentionBackendEnum
from vllm.v1.kv_cache_interface import MLAAttentionSpec

import softfuse
import softfuse_vllm
from softfuse.integrations.vllm import MLABackend, SparseMLABackend
from tests.helpers.paging import FP8, deepseek_cache
from tests.helpers.serving import PAGE, PAGES, Requests, engine_config

HEADS, LATENT, ROPE, NOPE, DIM_V, SCALE, TOP_K = 4, 512, 64, 32, 48, 0.1, 12
STEPS = [(33, 1, 20, 2), (1, 4, 25, 40), (3, 3, 3, 3), (1, 1, 1, 1)]
TOTALS = [*map(sum, zip(*STEPS, strict=True))]


def stored(latents, cache_dtype, scale):
    """The rows of a cache, and the values that they hold."""
    if cache_dtype == "fp8_ds_mla":
        return deepseek_cache(latents)
    if cache_dtype == "auto":
        return latents, latents.double()
    narrow = (latents / scale).to(FP8[0])
    return narrow.view(torch.uint8), narrow.double() * scale


def write(latent, rope, cache, slots, kv_cache_dtype, scale, **_):
    """vLLM's own is a CUDA kernel."""
    rows, _ = stored(torch.cat([latent, rope], -1), kv_cache_dtype, scale)
    cache.flatten(0, 1)[slots[slots >= 0]] = rows[slots >= 0]


class NoLongPrefills(MLAPrefillBackend):
    """vLLM's own need a GPU, and these steps never reach one."""

    get_name = run_prefill_new_tokens = run_prefill_context_chunk = None


@pytest.fixture(params=["dense", "sparse"])
def config(request, tmp_path, monkeypatch, device):
    monkeypatch.setattr(mla_attention, "get_mla_prefill_backend", lambda _: NoLongPrefills)
    if device == "cpu":
        monkeypatch.setattr(_custom_ops, "concat_and_cache_mla", write)
    sparse = {"index_topk": TOP_K} if request.param == "sparse" else {}
    model = transformers.DeepseekV3Config(
        architectures=["DeepseekV3ForCausalLM"], num_hidden_layers=1, num_attention_heads=HEADS,
        num_key_value_heads=HEADS, max_position_embeddings=128, **sparse,
    )  # fmt: skip
    softfuse_vllm.register()
    with engine_config(model, tmp_path, monkeypatch, device) as config:
        yield config


def is_sparse(config):
    return hasattr(config.model_config.hf_config, "index_topk")


class Engine(Requests):
    def __init__(self, config, cache_dtype):
        super().__init__()
        self.config, self.chosen = config, torch.empty(200, TOP_K, dtype=torch.int32)
        self.expand = torch.nn.Linear(LATENT, HEADS * (NOPE + DIM_V), bias=False).requires_grad_(
            False
        )
        self.expand.quant_method = None
        backend = AttentionBackendEnum.CUSTOM.get_class()
        self.layer = layer = MLAAttention(
            HEADS, SCALE, NOPE, ROPE, DIM_V, None, LATENT, self.expand, prefix="layers.0.attn",
            cache_config=vllm.config.CacheConfig(block_size=PAGE, cache_dtype=cache_dtype),
            attn_backend=backend, use_sparse=is_sparse(config), topk_indices_buffer=self.chosen,
        )  # fmt: skip
        # Older versions are told the type.
        load = layer.process_weights_after_loading
        load(*[torch.bfloat16][: load.__code__.co_argcount - 1])
        layer.use_direct_call, layer.impl.dcp_world_size = True, 1
        layer._k_scale.fill_(0.3)
        layer.kv_cache, _ = stored(
            torch.full((PAGES, PAGE, LATENT + ROPE), torch.nan), cache_dtype, 1
        )
        spec = MLAAttentionSpec(
            block_size=PAGE, num_kv_heads=1, head_size=LATENT + ROPE, dtype=torch.bfloat16
        )
        self.builder = backend.get_builder_cls()(
            spec, [layer.layer_name], config, self.chosen.device
        )

    def run_layer(self, q, latents, chosen):
        self.chosen[: len(q)] = chosen
        latent, rope = latents.split(LATENT, dim=-1)
        return self.layer(q, latent, rope[:, None], (len(q), HEADS * DIM_V))


def choose(tokens):
    """As an indexer does: keys up to the query's own, and -1 where there are too few."""
    scores = torch.rand(tokens, max(tokens, TOP_K), dtype=torch.float32).add(1).tril()
    top = scores.topk(TOP_K)
    return top.indices.where(top.values > 0, -1).int()


@pytest.mark.parametrize("padding", [0, 3])
@pytest.mark.parametrize("cache_dtype", ["auto", "fp8", "fp8_ds_mla"])
def test_mixed_steps(config, cache_dtype, padding):
    if cache_dtype == "fp8_ds_mla" and not is_sparse(config):
        assert not MLABackend.supports_kv_cache_dtype(cache_dtype)
        return
    engine = Engine(config, cache_dtype)
    tensors = [
        [torch.randn(n, HEADS, NOPE + ROPE) for n in TOTALS],
        [torch.randn(n, LATENT + ROPE) for n in TOTALS],
        [*map(choose, TOTALS)],
    ]
    results = [engine.step(counts, tensors, padding) for counts in STEPS]
    for parts, q, latents, chosen in zip(zip(*results, strict=True), *tensors, strict=True):
        latent, rope = stored(latents, cache_dtype, engine.layer._k_scale)[1].split(LATENT, dim=-1)
        k, v = (
            (latent @ engine.expand.weight.double().T)
            .view(len(q), HEADS, -1)
            .split([NOPE, DIM_V], -1)
        )
        k = torch.cat([k, rope[:, None].expand(-1, HEADS, -1)], -1)
        kept = (chosen[..., None] == torch.arange(len(q))).any(1) if is_sparse(config) else None
        exact = softfuse.reference.attention(
            q[None], k[None], v[None], causal=True, scale=SCALE, bias=kept
        ).flatten()
        assert (torch.cat(parts).flatten() - exact).norm() < 0.006 * exact.norm()


@pytest.mark.parametrize("config", ["dense"], indirect=True)
def test_ranks_that_split_the_context_can_be_merged_by_their_lse(config):
    engine = Engine(config, "auto")
    q, cache = torch.randn(1, HEADS, LATENT + ROPE), torch.randn(3, PAGE, LATENT + ROPE)

    def attend(pages):
        decode = mla_attention.MLACommonDecodeMetadata(
            torch.tensor([[*pages, 0]]), torch.tensor([len(pages) * PAGE]), None
        )
        step = type(
            "Step", (), {"decode": decode, "query_start_loc": torch.arange(2), "num_decodes": 1}
        )
        out, lse = engine.layer.impl.forward_mqa(q, cache, step, engine.layer)
        assert lse.shape == (1, HEADS)
        return out, lse.T

    merged = softfuse.merge_attention(
        *softfuse.merge_attention(*attend([0]), *attend([])), *attend([1, 2])
    )
    torch.testing.assert_close(merged, attend([0, 1, 2]), rtol=0.01, atol=0.01)


@pytest.mark.skipif(not softfuse.built_with_cuda(), reason="needs the GPU kernels")
def test_the_model_chooses_its_back_end_which_refuses_at_start_up(config):
    backend = AttentionBackendEnum.CUSTOM.get_class()
    assert backend is (SparseMLABackend if is_sparse(config) else MLABackend)

    def reasons(**changes):
        usual = {
            "head_size": 576,
            "dtype": torch.bfloat16,
            "kv_cache_dtype": "fp8",
            "block_size": 64,
        }
        usual |= {"use_mla": True, "use_sparse": is_sparse(config), "attn_type": "decoder"}
        usual |= dict.fromkeys(("has_sink", "use_mm_prefix", "use_per_head_quant_scales"), False)
        return " ".join(
            backend.validate_configuration(
                **usual | changes, device_capability=DeviceCapability(9, 0)
            )
        )

    assert reasons() == ""
    assert "sinks" in reasons(has_sink=True)
    assert (reasons(kv_cache_dtype="fp8_ds_mla") == "") == is_sparse(config)
    if is_sparse(config):
        assert "k_rope_cache is bfloat16" in reasons(
            kv_cache_dtype="fp8_ds_mla", dtype=torch.float16
        )
