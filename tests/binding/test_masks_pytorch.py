"""Masks and dropout under the compiler, export and checkpointing."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import softfuse
from softfuse import Mask
from tests.helpers import inputs, masks
from tests.helpers.checks import assert_same_bits

BUILDERS = {
    "function": lambda keep: Mask.from_function(
        lambda b, h, i, j: keep[i, j], None, None, 100, 150, device=keep.device
    ),
    "tensor": Mask.from_tensor,
    "blocks": lambda keep: Mask.from_blocks(keep[:4, :5], (32, 32), 100, 150),
}


def step(attend, *others):
    torch.manual_seed(1)
    leaves = [tensor.requires_grad_() for tensor in inputs.dense(100, 150)]
    out = attend(*leaves, *others)
    return out, *torch.autograd.grad(out.sum(), leaves)


def under_mask(q, k, v, mask, spans):
    return softfuse.attention(q, k, v, mask=mask, key_spans=spans, deterministic=True)


@pytest.mark.parametrize("kind", BUILDERS)
@pytest.mark.parametrize("is_built_inside", [False, True])
def test_compiled_as_one_graph(device, kind, is_built_inside):
    torch.compiler.reset()
    build = BUILDERS[kind]

    def attend(q, k, v, given, spans):
        mask = build(given) if is_built_inside else given
        return checkpoint(under_mask, q, k, v, mask, spans, use_reentrant=False)

    compiled = torch.compile(attend, fullgraph=True, backend="aot_eager")
    for seed, pattern in enumerate(("prefix", "first_tokens")):
        torch.manual_seed(seed)
        keep, spans = torch.rand(100, 150) < 0.6, masks.spans(pattern, 100, 150)[None]
        actual = step(compiled, keep if is_built_inside else build(keep), spans)
        assert_same_bits(actual, step(under_mask, build(keep), spans))


@pytest.mark.parametrize("is_checkpointed", [False, True])
def test_compiled_dropout_draws_a_seed_for_both_passes(device, is_checkpointed):
    torch.compiler.reset()

    def attend(v):
        return softfuse.attention(v * 0, v * 0, v, dropout_p=0.5)

    compiled = torch.compile(
        (lambda v: checkpoint(attend, v, use_reentrant=False)) if is_checkpointed else attend,
        fullgraph=True, backend="aot_eager",
    )  # fmt: skip
    identity = torch.eye(64)[None, :, None].requires_grad_()
    probs = compiled(identity)
    (gradient,) = torch.autograd.grad(probs, identity, identity)
    assert torch.equal(gradient.transpose(1, 3) != 0, probs != 0)
    assert not torch.equal(compiled(identity), probs)


def test_a_mask_is_an_input_of_an_exported_model():
    class Model(torch.nn.Module):
        forward = staticmethod(under_mask)

    tensors, spans = inputs.dense(100, 150), masks.spans("prefix", 100, 150)[None]
    first, second = (BUILDERS["blocks"](torch.rand(4, 5) < 0.6) for _ in range(2))
    exported = torch.export.export(Model(), (*tensors, first, spans)).module()
    assert_same_bits(exported(*tensors, second, spans), under_mask(*tensors, second, spans))
