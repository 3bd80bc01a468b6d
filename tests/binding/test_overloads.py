"""The short overloads, which eager calls without rare options take."""

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.overrides import TorchFunctionMode

import softfuse
from tests.helpers import inputs
from tests.helpers.checks import assert_same_bits
from tests.helpers.paging import paged
from tests.helpers.recorder import Recorder


class Overloads(TorchFunctionMode):
    """Unlike a dispatch mode, it leaves the choice alone."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_function__(self, function, _, arguments=(), keywords=None):
        if getattr(function, "namespace", None) == "softfuse":
            self.names.append(function.name())
        return function(*arguments, **keywords or {})


def packed_call():
    tensors, offsets = inputs.packed([3, 9], [5, 9])
    return "attention", tensors, offsets | {"max_seqlen_q": 9, "max_seqlen_k": 9}


CALLS = {
    "dense": lambda: ("attention", inputs.dense(5, 9), {"causal": True, "scale": 0.3}),
    "packed": packed_call,
    "paged": lambda: ("paged_attention", paged([(1, 40), (3, 9)]), {}),
}


@pytest.mark.parametrize("form", CALLS)
def test_only_a_plain_eager_call_takes_it(device, form):
    name, tensors, options = CALLS[form]()
    function = getattr(softfuse, name)
    with Overloads() as seen:
        short = function(*tensors, **options, return_lse=True)
        function(*tensors, **options, softcap=5.0)
    assert seen.names == [f"softfuse::{name}.short", f"softfuse::{name}"]
    with Recorder() as recorder:
        assert_same_bits(function(*tensors, **options, return_lse=True), short)
    assert [operator.name() for operator, _ in recorder.calls] == [f"softfuse::{name}"]


def test_a_tracer_that_records_it_keeps_the_gradient(device):
    def attend(q, k, v):
        return softfuse.attention(q, k, v, causal=True)

    tensors = inputs.dense(5, 9)
    with torch.no_grad():
        traced = make_fx(attend, pre_dispatch=True)(*tensors)
    leaves = [tensor.requires_grad_() for tensor in tensors]
    assert_same_bits(*(torch.autograd.grad(f(*leaves).sum(), leaves) for f in (traced, attend)))
