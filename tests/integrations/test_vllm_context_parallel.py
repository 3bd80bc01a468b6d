"""Decode context parallelism under vLLM's attention layer, on local processes."""

import tempfile
from functools import partial

import pytest
import torch
import torch.distributed as dist
import transformers
import vllm.config
from vllm.distributed import parallel_state
from vllm.model_executor.layers.attention import Attention
from vllm.v1.attention.backend import AttentionCGSupport
from vllm.v1.worker.cp_utils import check_attention_cp_compatibility

import softfuse
from softfuse.integrations.vllm import Backend
from tests.helpers.checks import assert_accurate
from tests.helpers.serving import PAGE, PAGES, Requests, engine_config

HEADS, DIM = 2, 80
STEPS = [(33, 1, 20, 0), (1, 0, 25, 40), (3, 3, 3, 3), (1, 1, 1, 1)]
TOTALS = [*map(sum, zip(*STEPS, strict=True))]


class Group:
    """What the back end uses of vLLM's own, which needs a GPU."""

    def __init__(self):
        self.world_size, self.rank_in_group = dist.get_world_size(), dist.get_rank()

    def all_gather(self, tensor, dim):
        parts = [torch.empty_like(tensor) for _ in range(self.world_size)]
        dist.all_gather(parts, tensor)
        return torch.cat(parts, dim)

    def reduce_scatter(self, tensor, dim):
        dist.all_reduce(total := tensor.contiguous())
        return total.chunk(self.world_size, dim)[self.rank_in_group]


class Rank(Requests):
    def __init__(self, config, **options):
        super().__init__()
        self.config = config
        cache_config = vllm.config.CacheConfig(block_size=PAGE)
        self.layer = Attention(
            HEADS, DIM, 0.2, num_kv_heads=1, cache_config=cache_config, prefix="layers.0.attn",
            attn_backend=Backend, **options,
        )  # fmt: skip
        self.layer.use_direct_call = True
        self.layer.kv_cache = torch.full((PAGES, 1, PAGE, 2 * DIM), torch.nan)
        self.builder = Backend.get_builder_cls()(None, ["layers.0.attn"], config, "cpu")

    def slots_of(self, pages, positions):
        interleave = self.config.parallel_config.cp_kv_cache_interleave_size
        is_own = torch.arange(100) // interleave % dist.get_world_size() == dist.get_rank()
        slots = super().slots_of(pages, is_own.cumsum(0)[positions] - 1)
        return slots.where(is_own[positions], -1)

    def run_layer(self, *rows):
        return self.layer(*(tensor.flatten(1) for tensor in rows)).view(-1, HEADS, DIM)


def on_this_rank(check, interleave, *arguments):
    model = transformers.LlamaConfig(architectures=["LlamaForCausalLM"], num_hidden_layers=1)
    with (
        tempfile.TemporaryDirectory() as folder,
        pytest.MonkeyPatch.context() as monkeypatch,
        engine_config(model, folder, monkeypatch, "cpu") as config,
    ):
        monkeypatch.setattr(parallel_state, "_DCP", Group())
        config.parallel_config.decode_context_parallel_size = dist.get_world_size()
        config.parallel_config.cp_kv_cache_interleave_size = interleave
        check(config, *arguments)


def check_steps(config, feature):
    ranks, rank = dist.get_world_size(), dist.get_rank()
    sinks = torch.randn(ranks, HEADS)[rank]
    theirs, ours = {
        None: ({}, {}),
        "window": ({"per_layer_sliding_window": 9}, {"window": (8, 0)}),
        "sinks": ({"sinks": sinks, "logits_soft_cap": 2.0}, {"sinks": sinks, "softcap": 2.0}),
    }[feature]
    engine = Rank(config, **theirs)
    check_attention_cp_compatibility(config)
    assert engine.builder.get_cudagraph_support(config, None) == AttentionCGSupport.UNIFORM_BATCH

    queries = [torch.randn(ranks, n, HEADS, DIM)[rank] for n in TOTALS]
    tensors = [queries, *([torch.randn(n, 1, DIM) for n in TOTALS] for _ in "kv")]
    steps = [engine.step(counts, tensors, padding=2) for counts in STEPS]
    for parts, *operands in zip(zip(*steps, strict=True), *tensors, strict=True):
        batch = [tensor[None] for tensor in operands]
        reference = partial(softfuse.reference.attention, *batch, causal=True, scale=0.2, **ours)
        assert_accurate(
            torch.cat(parts)[None], reference(), reference(compute_dtype=torch.bfloat16)
        )


@pytest.mark.parametrize("interleave", [1, PAGE])
@pytest.mark.parametrize("feature", [None, "window", "sinks"])
def test_each_rank_gets_its_heads_attention_over_all_keys(ranks, interleave, feature):
    ranks.run(on_this_rank, check_steps, interleave, feature)


def check_alibi(config):
    with pytest.raises(ValueError, match="context parallelism cannot go with ALiBi"):
        Rank(config, alibi_slopes=[0.5, 0.25])


def test_alibi_is_refused(ranks):
    ranks.run(on_this_rank, check_alibi, 1)
