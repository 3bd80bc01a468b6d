"""Many queries over few keys, whose tiles of keys are split along the queries."""

import pytest
import torch

from tests.helpers import inputs
from tests.helpers.checks import assert_same_bits
from tests.helpers.gradients import check_gradients, run_backward, upstream_for

QUERIES = 2500


@pytest.mark.tiny
@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("heads", [(1, 1), (4, 2)], ids=str)
def test_cross_attention(device, family_shape, heads, deterministic):
    tensors = inputs.dense(QUERIES, 77, heads=heads, **family_shape)
    check_gradients(*tensors, of_lse=True, deterministic=deterministic)


@pytest.mark.parametrize("dims", [(40, 40), (21, 13), (192, 128), (256, 256)], ids=str)
@pytest.mark.parametrize("dtype", [*inputs.HALVES, torch.float32], ids=str)
def test_head_dims_and_types(backend, dims, dtype):
    check_gradients(*inputs.dense(QUERIES, 50, batch=2, dims=dims, dtype=dtype), **backend)


@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("option", ["scores", "band", "spans", "boolean", "float", "dropout"])
def test_options(device, family_shape, option, deterministic):
    starts = torch.arange(QUERIES) // 20
    options = {
        "scores": {"softcap": 2.0, "alibi_slopes": torch.full((2,), 0.01), "sinks": torch.ones(2)},
        "band": {"window": (-1, 2000)},
        "spans": {"key_spans": torch.stack([starts, starts + 30], -1).view(1, -1, 1, 2)},
        "boolean": {"bias": torch.rand(2, QUERIES, 140) < 0.5},
        "float": {"bias": torch.randn(140)},
        "dropout": {"dropout_p": 0.2, "dropout_seed": 3},
    }[option]
    tensors = inputs.dense(QUERIES, 140, heads=(2, 1), **family_shape)
    check_gradients(*tensors, deterministic=deterministic, **options)


def test_a_packed_batch_with_padding_and_a_sequence_without_queries(device, family_shape):
    tensors, offsets = inputs.packed([6000, 0, 3], [30, 9, 20], padding=2, **family_shape)
    check_gradients(*tensors, **offsets)


def test_the_gradients_of_keys_repeat_bit_for_bit(device, family_shape):
    q, k, v = inputs.dense(QUERIES, 77, **family_shape)
    upstream = upstream_for(q, v)
    first, second = (run_backward(q, k, v, upstream) for _ in range(2))
    assert_same_bits([first["k"], first["v"]], [second["k"], second["v"]])


def test_the_splits_are_rounded_only_once_they_are_added(backend):
    """Each half of the queries gives dV a sum that bfloat16 lacks, and the two nearly cancel."""
    q, k, v = inputs.dense(8192, 1)
    upstream = torch.ones_like(q)
    upstream[:, 4096:] = -1
    upstream[:, 0] = 2
    gradients = run_backward(q, k, v, [upstream], **backend)
    assert_same_bits(gradients["v"], torch.ones_like(v))
