"""Log-probabilities over a split vocabulary, and the modules under FSDP2."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import softfuse
from tests.distributed.test_vocab_parallel import VOCAB_SIZE, own_rows
from tests.helpers.checks import assert_same_bits
from tests.helpers.post_training import (
    divergence_inputs,
    judge,
    log_prob_inputs,
    random_upstream,
    run,
)


def run_sharded(inputs, upstream=(), shift=0):
    rows = own_rows()
    shard = {name: inputs[name][rows] for name in ("weight", "bias") if name in inputs}
    split = {"process_group": dist.group.WORLD, "vocab_start": rows.start + shift}
    ours = run(inputs | shard | split, upstream)
    for name in [name for name in shard if name in ours.gradients]:
        whole = torch.zeros_like(inputs[name], dtype=torch.float64)
        whole[rows] = ours.gradients[name].double()
        dist.all_reduce(whole)
        ours.gradients[name] = whole.to(inputs[name].dtype)
    return ours


def every_option(dtype, ids):
    inputs = log_prob_inputs((3, 20), VOCAB_SIZE, 40, ids, dtype)
    inputs |= {"bias": torch.randn(VOCAB_SIZE).to(dtype), "softcap": 9.0, "return_stats": True}
    upstream = random_upstream(inputs, True)
    ours = run_sharded(inputs, upstream)
    judge(ours, inputs, upstream)
    alone = run_sharded(inputs | {name: inputs[name][1, 4:5] for name in ("hidden", "ids")})
    assert_same_bits(alone.results, tuple(result[1, 4:5] for result in ours.results))


@pytest.mark.parametrize(
    ("dtype", "ids"), [(torch.float32, 1), (torch.float32, 6), (torch.bfloat16, 6)]
)
def test_a_split_vocabulary_matches_the_whole(ranks, dtype, ids):
    ranks.run(every_option, dtype, ids)


def masked_shards():
    inputs = log_prob_inputs(40, VOCAB_SIZE, 16, 4, torch.float32)
    inputs["bias"] = torch.zeros(VOCAB_SIZE).index_fill(
        0, torch.arange(700, VOCAB_SIZE), -torch.inf
    )
    of_ids, *others = random_upstream(inputs, True)
    upstream = [of_ids * (inputs["ids"] < 700), *others]
    judge(run_sharded(inputs, upstream), inputs, upstream)


def test_a_shard_may_be_masked_whole(ranks):
    ranks.run(masked_shards)


def bad_indices():
    inputs = log_prob_inputs(4, VOCAB_SIZE, 16, 2)
    with pytest.raises(ValueError, match="must cover the vocabulary once"):
        run_sharded(inputs, shift=dist.get_rank())
    inputs["ids"][1, 1] = VOCAB_SIZE
    with pytest.raises(ValueError, match=f"ids holds {VOCAB_SIZE}"):
        run_sharded(inputs)


def test_bad_indices_raise_on_every_rank(ranks):
    ranks.run(bad_indices)


def under_fsdp(kind):
    inputs = divergence_inputs((dist.get_world_size(), 10), 301, (16, 24), torch.float32)
    hidden, ids = inputs["hidden"], torch.randint(301, (*inputs["keep"].shape, 3))
    whole = kind(16, 301, bias=True)
    sharded, plain = copy.deepcopy(whole), whole.bfloat16()
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    fully_shard(
        sharded,
        mesh=init_device_mesh("cpu", (dist.get_world_size(),)),
        mp_policy=policy,
        reshard_after_forward=True,
    )

    def loss(head, states, rank):
        if kind is softfuse.LinearLogProbs:
            return sum(result.mean() for result in head(states[rank], ids[rank]))
        # The teacher stays in float32.
        return head(
            states[rank], inputs["teacher_hidden"][rank], inputs["teacher_weight"], beta=0.5
        )

    ours = loss(sharded, hidden, dist.get_rank())
    ours.backward()
    losses = [loss(plain, hidden.bfloat16(), rank) for rank in range(len(hidden))]
    assert_same_bits(ours, losses[dist.get_rank()])
    expected = torch.stack([torch.autograd.grad(each, plain.weight)[0].float() for each in losses])
    torch.testing.assert_close(sharded.weight.grad.full_tensor(), expected.mean(0))


@pytest.mark.parametrize("kind", [softfuse.LinearLogProbs, softfuse.LinearKLDivergence])
def test_fsdp_wraps_the_modules(ranks, kind):
    ranks.run(under_fsdp, kind)
