"""The benchmark's random shapes: they repeat, they are served, and their checks are right."""

import pytest
from transformers import AutoConfig

import softfuse
from bench import random_sweep
from bench.harness import report
from bench.harness.case import LARGEST_ERROR, OURS, Result
from bench.ops.attention import backward, dense, masks
from bench.ops.kv_cache import paged
from bench.ops.vocab import loss
from tests.helpers.losses import relative_error

every_family = pytest.mark.parametrize("family", random_sweep.FAMILIES)
# The models that are the default of their configuration in transformers.
DEFAULTS = {
    "gpt2": "gpt2", "gpt-neox-20b": "gpt_neox", "gpt-j-6b": "gptj", "starcoder2-3b": "starcoder2",
    "llama-2-7b": "llama", "mistral-7b": "mistral", "phi-1.5": "phi", "phi-3-mini": "phi3",
    "qwen3-30b-a3b": "qwen3_moe", "qwen3-next-80b": "qwen3_next", "gemma-2-2b": "gemma2",
    "gpt-oss-120b": "gpt_oss", "glm-4-9b": "glm", "deepseek-v3": "deepseek_v3",
}  # fmt: skip


def test_the_table_agrees_with_transformers():
    models = {model["name"]: model for model in random_sweep.read_models()}
    for name, kind in DEFAULTS.items():
        config = AutoConfig.for_model(kind)
        heads = config.num_attention_heads
        kv_heads = getattr(config, "num_key_value_heads", heads)
        listed = [models[name][key] for key in ("heads", "kv_heads", "vocab", "width")]
        assert listed == [heads, kv_heads, config.vocab_size, config.hidden_size], name


@every_family
def test_a_seed_gives_its_own_shapes_and_a_larger_count_only_adds(family):
    shapes = random_sweep.draw(family, 1, 40)
    assert random_sweep.draw(family, 1, 50)[:40] == shapes
    assert not any(shape in shapes for shape in random_sweep.draw(family, 2, 40))


@pytest.mark.skipif(not softfuse.built_with_cuda(), reason="needs a build for GPUs")
def test_hopper_serves_every_dense_shape_within_its_budget():
    for shape in random_sweep.draw("dense", 3, 300):
        q, k, v = dense.make_inputs(shape | {"device": "meta"})
        assert dense.count_work(q, k, v, causal=False)[0] <= random_sweep.MOST_FLOP
        assert softfuse.explain(softfuse.attention, q, k, v, backend="sm90").backend == "sm90"


def test_every_cache_fits_and_holds_its_queries():
    for shape in random_sweep.draw("paged", 3, 300):
        keys = sum(keys for _, _, keys in shape["seqs"])
        assert 4 * keys * shape["kv_heads"] * shape["dim"] <= random_sweep.MOST_CACHE_BYTES
        assert all(1 <= queries <= keys for _, queries, keys in shape["seqs"])


def small(family, size, has=lambda shape: True):
    """The least of many shapes, with narrow heads, on the CPU."""
    shape = min(filter(has, random_sweep.draw(family, 4, 200)), key=size)
    return shape | {"heads": 2, "kv_heads": 1, "dim": 16, "device": "cpu", "backend": None}


def assert_ours_passes(case):
    assert relative_error(case.sample(case.contenders[OURS][0]()), case.exact) < LARGEST_ERROR


@pytest.mark.parametrize("build", [dense.build, backward.build], ids=["forward", "backward"])
def test_cross_attention_is_checked(build):
    case = build(small("dense", lambda s: s["batch"] * s["seq"], lambda s: s["keys"] != s["seq"]))
    assert_ours_passes(case)


@pytest.mark.parametrize("kind", ["decodes", "drafts", "prefills", "mixed"])
def test_each_mix_is_checked(kind, monkeypatch):
    monkeypatch.setattr(paged, "MOST_CACHES", 1)
    monkeypatch.setattr(paged, "find_spec", lambda _: None)
    shape = small(
        "paged", lambda s: sum(q * k for _, q, k in s["seqs"]), lambda s: kind in s["name"]
    )
    assert_ours_passes(paged.build(shape))


@pytest.mark.parametrize("kind", ["documents", "prefix", "window", "neighbourhood", "blocks"])
def test_each_mask_is_the_same_for_us_and_for_the_peers(kind, monkeypatch):
    monkeypatch.setattr(masks, "_flex", lambda *_: [])
    assert_ours_passes(masks.build(small("masks", lambda s: s["seq"], lambda s: s["kind"] == kind)))


def test_the_loss_races_only_exact_peers(monkeypatch):
    monkeypatch.setattr(loss, "find_spec", lambda name: name == "cut_cross_entropy")
    monkeypatch.setattr(loss, "import_module", lambda _: softfuse)
    case = loss.Case(small("loss", lambda s: s["vocab"]))
    assert [*case.contenders] == [OURS, loss.COMPILED, "Apple, exact"]


def test_the_worst_ratio_comes_first():
    peers = {"won": {"FA3": 20}, "alone": {}, "lost": {"FA3": 20, "cuDNN": 5}}
    results = [Result(name, {OURS: 10} | own, {}, {}, 1, 1, 1, None) for name, own in peers.items()]
    rows = report.worst_first(report.table)(results).splitlines()[2:5]
    assert [row.split()[1] for row in rows] == ["lost", "won", "alone"]
