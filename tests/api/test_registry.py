"""The automatic choice of a kernel, and the reason that `explain` gives against each other one."""

import re

import pytest
import torch

import softfuse
from tests.helpers import inputs
from tests.helpers.checks import require_backend
from tests.helpers.losses import explain_loss, loss_inputs
from tests.helpers.paging import FP8, paged

FUSED, WIDE, SM80 = "fused sm90 kernel", "wide sm90 kernel", "sm80 kernel"
SLOWER = "an earlier one is faster"
NO_PAGES = "the wide kernel reads no paged cache"


@pytest.fixture
def hopper(gpu):
    require_backend("sm90")


def choice(explanation):
    """The back end, and the reason against each kernel that was passed over."""
    sentence = r"The ([\w -]+) was passed over, since (.+?)\.(?= The |$)"
    return explanation.backend, dict(re.findall(sentence, explanation.reason))


def dense_choice(backend=None, precision=None, **shape):
    tensors, options = inputs.dense(4, 4, **shape), {"backend": backend, "precision": precision}
    return choice(softfuse.explain(softfuse.attention, *tensors, **options))


def decode_choice(backend=None, **shape):
    tensors = paged([(1, 500)], **shape)
    return choice(softfuse.explain(softfuse.paged_attention, *tensors, backend=backend))


def test_the_cpu_passes_over_no_gpu_kernel():
    assert dense_choice() == decode_choice() == ("cpu", {})
    assert choice(explain_loss(*loss_inputs(9, 20, 8))) == ("cpu", {})


def test_the_first_kernel_that_fits_is_chosen(hopper):
    assert dense_choice() == ("sm90", {WIDE: SLOWER, SM80: SLOWER})
    assert decode_choice(cache_dtype=FP8[0]) == ("sm90", {WIDE: NO_PAGES, SM80: SLOWER})
    assert choice(explain_loss(*loss_inputs(9, 20, 8))) == ("sm90", {SM80: SLOWER})


def test_the_fused_kernel_names_its_limits(hopper):
    limits = "the head dims are 1024 and 72, and the fused kernel's limits are {} and {}"
    against = {FUSED: limits.format(*inputs.TUNED_HEADS[-1]), SM80: SLOWER}
    assert dense_choice(dims=(1024, 72)) == ("sm90", against)
    against = {FUSED: "it has no full float32", SM80: SLOWER}
    assert dense_choice(dtype=torch.float32, precision="fp32") == ("sm90", against)


@pytest.mark.parametrize(
    ("shape", "drawback"),
    [
        ({}, "several small CTAs start a short decode sooner"),
        ({"page": 5}, "several small CTAs gather a decode's short or odd pages better"),
        ({"page": 37}, "several small CTAs gather a decode's short or odd pages better"),
        ({"dims": (256, 256)}, "several small CTAs keep more of a decode's wide rows in flight"),
    ],
    ids=["short", "short_pages", "odd_pages", "wide_rows"],
)
def test_a_small_decode_goes_to_sm80_unless_sm90_is_forced(hopper, shape, drawback):
    assert decode_choice(**shape) == ("sm80", {FUSED: drawback, WIDE: NO_PAGES})
    assert decode_choice("sm90", **shape) == ("sm90", {WIDE: NO_PAGES, SM80: "backend is sm90"})


@pytest.mark.parametrize(
    ("queries", "group", "keys", "expected"),
    [(8, 4, 500, "sm80"), (9, 1, 500, "sm90"), (5, 8, 500, "sm90"), (4, 4, 40_000, "sm90")],
)
def test_only_short_drafts_of_few_rows_go_to_sm80(hopper, queries, group, keys, expected):
    tensors = paged([(queries, keys)], heads=(group, 1))
    assert softfuse.explain(softfuse.paged_attention, *tensors).backend == expected


@pytest.mark.parametrize(
    ("tokens", "dim", "dtype", "drawback"),
    [
        (8192, 128, torch.bfloat16, None),
        (1024, 128, FP8[0], None),
        (8191, 128, torch.bfloat16, "quantising would cost more than it saves"),
        (8192, 64, FP8[0], "its longer softmax bounds small head dims"),
    ],
    ids=str,
)
def test_8_bits_are_chosen_where_they_gain(hopper, tokens, dim, dtype, drawback):
    tensors = inputs.dense(tokens, tokens, dims=(dim, dim), dtype=dtype)
    explanation = softfuse.explain(softfuse.attention, *tensors, precision="fp8")
    assert choice(explanation)[1].get("8-bit sm90 kernel") == drawback
    assert explanation.kernel.startswith("attention_8bit") == (drawback is None)


@pytest.mark.skipif(not softfuse.built_with_cuda(), reason="needs the GPU kernels")
def test_the_8_bit_kernel_counts_only_if_it_is_asked_for():
    with torch.device("meta"):
        assert dense_choice("sm90") == ("sm90", {WIDE: SLOWER, SM80: "backend is sm90"})
        assert "8-bit sm90 kernel" in dense_choice("sm90", precision="fp8")[1]


def test_a_forced_back_end_is_the_reason_against_the_others(hopper):
    forced = "backend is sm80"
    assert dense_choice("sm80") == ("sm80", {FUSED: forced, WIDE: forced})
    explanation = explain_loss(*loss_inputs(9, 20, 8), backend="sm80")
    assert choice(explanation) == ("sm80", {"sm90 kernel": forced})


def test_an_older_gpu_is_the_reason_against_hoppers_kernels(gpu, monkeypatch):
    monkeypatch.setenv("SOFTFUSE_CAPABILITY", "8.6")
    needs = "it needs compute capability 9.0 (H100, H200)"
    assert dense_choice() == ("sm80", {FUSED: needs, WIDE: needs})
