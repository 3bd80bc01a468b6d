"""The judge must catch wrong results, and the reference must agree with another source."""

import pytest
import torch

from softfuse import reference
from tests.helpers import inputs
from tests.helpers.checks import assert_accurate

OPTIONS = {"window": (200, 0), "softcap": 5.0, "sinks": torch.tensor([3.0])}
FAULTS = {
    "zeros": lambda q, k, v: reference.attention(q, k, 0 * v, **OPTIONS),
    "dropped tile": lambda *t: reference.attention(*t, **OPTIONS, bias=torch.arange(512) >= 64),
    "window off by one": lambda *t: reference.attention(*t, **OPTIONS | {"window": (199, 0)}),
    "missing softcap": lambda *t: reference.attention(*t, **OPTIONS | {"softcap": None}),
    "doubled sink": lambda *t: reference.attention(*t, **OPTIONS | {"sinks": torch.tensor([3.69])}),
    "one NaN": lambda *t: reference.attention(*t, **OPTIONS).index_fill(
        1, torch.tensor(9), torch.nan
    ),
}


@pytest.mark.parametrize("dtype", [*inputs.HALVES, torch.float32], ids=str)
@pytest.mark.parametrize("fault", FAULTS)
def test_the_judge_catches(fault, dtype):
    tensors = inputs.dense(512, 512, dtype=dtype)
    exact = reference.attention(*tensors, **OPTIONS)
    plain = reference.attention(*tensors, **OPTIONS, compute_dtype=dtype)
    assert_accurate(exact.to(dtype), exact, plain)
    with pytest.raises(AssertionError):
        assert_accurate(FAULTS[fault](*tensors).to(dtype), exact, plain)


def test_the_reference_agrees_with_pytorch():
    tensors = inputs.dense(33, 33, batch=2, heads=(6, 2), dims=(16, 8), dtype=torch.float64)
    expected = torch.nn.functional.scaled_dot_product_attention(
        *(t.transpose(1, 2) for t in tensors), is_causal=True, enable_gqa=True
    )
    torch.testing.assert_close(reference.attention(*tensors, causal=True), expected.transpose(1, 2))
