"""The CPU converts float16 by vectors where rows are contiguous, and singly elsewhere."""

import pytest
import torch

import softfuse
from tests.helpers import inputs

pytestmark = [
    # Whole vectors, vectors and a remainder, and no vector.
    pytest.mark.parametrize("dim", [64, 45, 5]),
    pytest.mark.parametrize("layout", inputs.LAYOUTS),
]


def every_half():
    return torch.arange(-(2**15), 2**15).short().view(torch.float16)


def as_rows(values, dim, layout):
    values = torch.cat([values, values[: -len(values) % dim]])
    return inputs.relaid(values.view(-1, 1, dim), layout)


@pytest.mark.parametrize("shift", [1, 3, 1500, 2**15 + 7])
def test_a_merge_rounds_every_number_to_nearest_even(dim, layout, shift):
    a, b = (as_rows(every_half().roll(by), dim, layout) for by in (0, shift))
    lse = torch.zeros(1, len(a))
    out, _ = softfuse.merge_attention(a, lse, b, lse)
    expected = (a.float() / 2 + b.float() / 2).half()
    torch.testing.assert_close(out, expected, rtol=0, atol=0, equal_nan=True)


def test_an_empty_side_of_a_merge_may_hold_any_number(dim, layout):
    junk = as_rows(every_half(), dim, layout)
    out, lse = torch.randn_like(junk), torch.randn(1, len(junk))
    empty = junk, torch.full_like(lse, -torch.inf)
    assert torch.equal(softfuse.merge_attention(out, lse, *empty)[0], out)
    assert torch.equal(softfuse.merge_attention(*empty, out, lse)[0], out)


def test_attention_to_one_key_returns_every_finite_value(dim, layout):
    halves = every_half()
    v = as_rows(halves[halves.isfinite()], dim, layout)[:, None]
    q = torch.zeros_like(v)
    assert torch.equal(softfuse.attention(q, q, v), v)
