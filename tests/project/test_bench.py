"""What the benchmark makes of its times."""

import json
from pathlib import Path
from xml.etree import ElementTree

import pytest

from bench import chart, sweep
from bench.arch import busy
from bench.harness.report import speed_over_best_peer
from bench.integrations import batching
from bench.ops.kv_cache import paged
from bench.ops.vocab import loss, post
from softfuse.compat import flash_mla
from tests.helpers.losses import relative_error


def test_our_own_settings_are_no_peers():
    times = {"softfuse": 10, "softfuse, filtered": 5, "cuDNN": 15, "FA3": 12}
    assert speed_over_best_peer(times) == 1.2
    assert speed_over_best_peer({"softfuse": 10}) is None


def test_charts_show_each_speed_and_their_mean(tmp_path):
    results = [
        {"name": "<a> & $b$", "microseconds": {"softfuse": 10, "FA3": 45}},
        {"name": "lost", "microseconds": {"softfuse": 10, "FA3": 5}},
        {"name": "alone", "microseconds": {"softfuse": 10}},
    ]
    chart.draw({"device": "GPU", "dense": results, "random-paged": results[1:]}, tmp_path)
    texts = {
        path.stem: {*ElementTree.parse(path).getroot().itertext()} for path in tmp_path.iterdir()
    }
    assert texts.keys() == {"dense", "headline"}
    assert {"<a> & $b$", "4.50x", "lost", "0.50x"} <= texts["dense"]
    assert "alone" not in texts["dense"]
    assert {"Attention, 2 tuned shapes", "1.50x"} <= texts["headline"]
    assert {"Paged attention, 1 random shapes", "0.50x"} <= texts["headline"]


def test_each_swept_shape_has_its_own_name():
    for shapes in (sweep.dense(), sweep.paged()):
        assert len({shape["name"] for shape in shapes}) == len(shapes)


def test_the_busy_suite_finds_its_shapes_and_reports_each_slowdown():
    workloads = json.loads(Path(sweep.__file__).with_name("workloads.json").read_text())
    assert [shape["name"] for shape in busy.shapes(workloads)] == [*busy.CASES]
    table = busy.table([busy.Result("loss", 2000, 2050), busy.Result("paged-decode", 300, None)])
    assert "| 2,000 | 2,050 | +2.5% |" in table
    assert "| 300 | waited for it |" in table


@pytest.mark.parametrize(
    "more", [{"ids": 3}, *({"teacher_dim": 24, "beta": b} for b in (0, 0.5, 1))], ids=str
)
def test_the_post_training_suite_races_one_and_the_same_loss(more):
    shape = {"name": "small", "tokens": 1100, "vocab": 300, "dim": 16, "device": "cpu"}
    case = post.Case(shape | more)
    ours = case.step(case.contenders["softfuse"], *case.inputs)
    assert max(map(relative_error, ours, case.in_float32())) < loss.LARGEST_ERROR


@pytest.mark.parametrize(
    "more", [{}, {"topk": 30}, {"topk": 30, "fp8": True, "deepseek": True}], ids=str
)
def test_the_mla_suite_gives_flash_mlas_interface_the_same_job(more, monkeypatch):
    monkeypatch.setattr(paged, "MOST_CACHES", 1)
    monkeypatch.setattr(paged, "find_spec", lambda name: name == "flash_mla")
    monkeypatch.setattr(paged, "import_module", lambda _: flash_mla)
    shape = {"heads": 2, "kv_heads": 1, "dim": 576, "dim_v": 512, "page": 64, "seqs": [[3, 2, 100]]}
    case = paged.build(shape | more | {"device": "cpu"})
    assert [*case.contenders] == ["softfuse", "FlashMLA"]
    for (call,) in case.contenders.values():
        assert relative_error(case.sample(call()), case.exact) < 0.005


def test_the_generating_suite_times_both_models():
    pytest.importorskip("transformers.generation.continuous_batching.cache_allocators")
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    model = {"model_type": "llama", "vocab_size": 99, "num_hidden_layers": 1, **sizes}
    cache = {"num_blocks": 32, "page_size": 16, "max_batch_tokens": 32}
    shape = {"requests": [[2, 5], [1, 40]], "new": 3, "batching": cache, "device": "cpu"}
    result = batching.Case(shape | {"name": "small", "model": model}).measure(1)
    assert len(result.tokens_per_second) == 2
    assert batching.table([result]).count("| small |") == 1
