"""A float bias, which Hopper loads through a pipeline where it can."""

import pytest
import torch

import softfuse
from tests.helpers import inputs, masks
from tests.helpers.gradients import check_both_passes

each_type = pytest.mark.parametrize("dtype", [*inputs.HALVES, torch.float32], ids=str)


def check(*tensors, **options):
    """With a gradient for the bias, another backward kernel runs."""
    return check_both_passes(*tensors, frozen=["bias"], **options)


@each_type
@pytest.mark.parametrize("dim", [64, 128])
@pytest.mark.parametrize(
    ("queries", "keys"), [(400, 512), (197, 197), (49, 49), (3, 1001), (300, 5)]
)
def test_any_lengths(backend, dtype, dim, queries, keys):
    tensors = inputs.dense(queries, keys, batch=2, heads=(4, 2), dims=(dim, dim))
    check(*tensors, bias=torch.randn(2, 4, queries, keys).to(dtype), **backend)


@each_type
@pytest.mark.parametrize("heads", [(4, 4), (4, 1), (6, 1)], ids=str)
@pytest.mark.parametrize("real_axes", ["h", "q", "b", "hq", "bq", ""])
def test_broadcasting(backend, dtype, heads, real_axes):
    sizes = {"b": 2, "h": heads[0], "q": 210}
    bias = torch.randn(*(size if axis in real_axes else 1 for axis, size in sizes.items()), 264)
    check(*inputs.dense(210, 264, batch=2, heads=heads), bias=bias.to(dtype), **backend)


@each_type
@pytest.mark.parametrize("kind", ["window", "documents", "scattered", "dropout"])
def test_with_a_mask_or_dropout(backend, dtype, kind):
    options = {"window": {"window": (77, 5)}, "dropout": {"dropout_p": 0.3, "dropout_seed": 2}}
    chosen = options.get(kind) or {"key_spans": masks.spans(kind, 300, 421)[None]}
    tensors = inputs.dense(300, 421, heads=(2, 2), dtype=torch.float16)
    check(*tensors, bias=torch.randn(2, 300, 421).to(dtype), **chosen, **backend)


def test_it_reads_no_key_past_a_span(backend):
    q, k, v = inputs.dense(100, 203)
    k[:, 131:] = v[:, 131:] = torch.nan
    bias = torch.randn(100, 203).bfloat16()
    bias[:, 131:] = torch.nan
    check(q, k, v, bias=bias, key_spans=torch.tensor([3, 131]).expand(1, 100, 1, 2), **backend)


def test_minus_infinity_drops_keys(backend):
    bias = torch.randn(200, 256).where(masks.patchy(200, 256)[0, 0], -torch.inf)
    check(*inputs.dense(200, 256), bias=bias.bfloat16(), **backend)


def test_a_bias_with_its_heads_innermost(backend):
    bias = torch.randn(130, 150, 4).bfloat16().permute(2, 0, 1)
    check(*inputs.dense(130, 150, heads=(4, 4)), bias=bias, **backend)


def test_a_toeplitz_view_is_not_copied(backend):
    bias = torch.randn(4000).bfloat16().as_strided((2000, 2000), (1, 1))
    tensors = inputs.dense(2000, 2000)
    assert (
        softfuse.explain(softfuse.attention, *tensors, bias=bias, **backend).workspace_bytes
        < 1 << 20
    )
    check(*tensors, bias=bias, **backend)
