"""Seeded random calls, sound and malformed. `--cases` says how many of each."""

from random import Random

import pytest
import torch

import softfuse
from tests.helpers import calls
from tests.helpers.checks import assert_same_bits

pytestmark = pytest.mark.slow


def pytest_generate_tests(metafunc):
    metafunc.parametrize("seed", range(metafunc.config.getoption("--cases")))


@pytest.fixture
def random(seed):
    torch.manual_seed(seed)
    return Random(seed)


def test_against_float64(device, random):
    call = calls.draw(random, device)
    if device == "cuda" and call.function is softfuse.attention and random.random() < 0.5:
        torch.set_float32_matmul_precision("high")
    try:
        call.check(*call.tensors, **call.options)
    finally:
        torch.set_float32_matmul_precision("highest")


def with_a_wrong_index(random, tensor):
    bits = torch.iinfo(tensor.dtype)
    spoiled = tensor.clone(memory_format=torch.contiguous_format)
    wrong = [bits.min, bits.max, -7, 2**30, min(2**32 + 1, bits.max)]
    spoiled.view(-1)[random.randrange(tensor.numel())] = random.choice(wrong)
    return spoiled


def with_a_wrong_form(random, tensor):
    return random.choice([tensor.to(torch.int8), tensor[(None,) * 5]])


def results_of(call, tensors, options):
    tensors = [tensor.clone() for tensor in tensors]
    results = call.function(*tensors, **options)
    if results is None:
        return None
    while isinstance(results, tuple):
        results = results[0]
    return results.float()


def test_malformed(device, random):
    """A call raises, or each of its numbers is NaN or is what the sound call gives."""
    call = calls.draw(random, device)
    # An invalid sequence changes the others' KV splits, and so could tip an FP8 result a step.
    if "out_scale" in call.options and "num_splits" not in call.options:
        call.options["batch_invariant"] = True
    expected = results_of(call, call.tensors, call.options)
    given = dict(enumerate(call.tensors)) | call.options
    tensors = {key: t for key, t in given.items() if isinstance(t, torch.Tensor)}
    for name in ("divisor", "key_spans", "key_indices"):
        tensors.pop(name, None)  # Any number is sound.
    index_types = torch.int32, torch.int64
    indices = [key for key, t in tensors.items() if t.dtype in index_types and t.numel()]
    indices = [key for key in indices if key != "ids"]  # A negative one is sound.
    spoils_index = indices and random.random() < 0.7
    key = random.choice(indices if spoils_index else [*tensors])
    given[key] = (with_a_wrong_index if spoils_index else with_a_wrong_form)(random, given[key])
    arguments = [given.pop(place) for place in range(len(call.tensors))]
    try:
        actual = results_of(call, arguments, given)
    except ValueError as error:
        if not str(error).startswith("softfuse: "):
            raise
    else:
        assert spoils_index
        if actual is not None:
            is_number = ~actual.isnan()
            torch.testing.assert_close(actual[is_number], expected[is_number], rtol=0.01, atol=0.01)
    assert_same_bits(results_of(call, call.tensors, call.options), expected)
