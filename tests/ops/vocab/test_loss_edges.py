"""The loss where libraries like it have failed: range, empty work, layouts and long sums."""

import math

import pytest
import torch

import softfuse
from tests.helpers.checks import assert_same_bits, capture
from tests.helpers.losses import (
    TYPES,
    assert_same_outcome,
    check_loss,
    explain_loss,
    loss_inputs,
    relative_error,
    run_exactly,
    run_loss,
)


@pytest.mark.tiny
@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize(
    ("tokens", "shift"), [(4, 0), (0, 0), ((3, 0), 1), ((2, 3), 3), ((2, 3), 9)]
)
def test_no_tokens_give_zeros(device, dtype, reduction, tokens, shift):
    hidden, weight, targets = loss_inputs(tokens, 8, 16, dtype, ignored=1)
    options = {"bias": torch.randn(8), "reduction": reduction, "shift": shift, "z_loss": 0.1}
    ours = run_loss(hidden.fill_(torch.nan), weight, targets, **options, filter_eps="auto")
    assert ours.loss.shape == (targets[..., shift:].shape if reduction == "none" else ())
    assert [g.shape for g in ours.gradients.values()] == [hidden.shape, weight.shape, (8,)]
    assert not any(t.any() for t in (ours.loss, *ours.gradients.values()))


@pytest.mark.parametrize("divisor", [0, "tensor"])
def test_no_tokens_over_a_divisor_of_zero(device, divisor):
    divisor = torch.tensor(0) if divisor == "tensor" else divisor
    ours = run_loss(*loss_inputs(4, 8, 16, ignored=1), divisor=divisor)
    assert not any(t.any() for t in (ours.loss, *ours.gradients.values()))


def test_ignored_positions_may_hold_anything(device):
    hidden, weight, targets = loss_inputs((3, 200), 500, 64, ignored=0.7)
    clean = run_loss(hidden, weight, targets, shift=1, return_stats=True)
    is_dead = torch.cat([targets[:, 1:] < 0, torch.ones(3, 1, dtype=torch.bool)], dim=1)
    hidden[is_dead] = torch.nan
    targets[:, 0] = 2**40
    assert_same_outcome(run_loss(hidden, weight, targets, shift=1, return_stats=True), clean)
    assert not clean.gradients["hidden"][is_dead].any()
    assert (clean.stats.argmax[is_dead[:, :-1]] == -1).all()


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("offset", [100, -100, 1e5, -1e5, 1e31, -1e31])
def test_shifted_logits(device, dtype, offset):
    """Small integers stay exact beside all but the largest offset, which leaves a flat softmax."""
    hidden = torch.randint(-1, 2, (70, 8)).to(dtype)
    weight = torch.randint(-1, 2, (193, 8)).to(dtype)
    targets = torch.randint(193, (70,))
    bias = torch.full((193,), float(offset))
    ours = run_loss(hidden, weight, targets, bias=bias, reduction="none")
    if abs(offset) > 1e30:
        assert ours.loss.tolist() == pytest.approx([math.log(193)] * 70, rel=1e-6)
        expected = weight.double().mean(dim=0) - weight[targets]
    else:
        exact = run_exactly(hidden, weight, targets, reduction="none")
        torch.testing.assert_close(ours.loss.double(), exact.loss, rtol=2e-6, atol=2e-6)
        expected = exact.gradients["hidden"]
    assert relative_error(ours.gradients["hidden"], expected) < 4 * torch.finfo(dtype).eps


def test_huge_products_that_are_all_alike(device):
    hidden = (torch.rand(5, 200) * 1e15).bfloat16()
    weight = (torch.rand(200) * -1e14).bfloat16().repeat(257, 1)
    loss = softfuse.linear_cross_entropy(hidden, weight, torch.arange(5) * 60, reduction="none")
    assert loss.tolist() == pytest.approx([math.log(257)] * 5, rel=1e-6)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("sharpness", [10, 100])
def test_losses_in_the_hundreds(device, dtype, sharpness):
    inputs = loss_inputs(300, 2000, 64, dtype, sharpness=sharpness)
    assert check_loss(*inputs, reduction="none").loss.max() > 4 * sharpness
    ours, exact = (run(*inputs).gradients for run in (run_loss, run_exactly))
    assert max(relative_error(ours[name], exact[name]) for name in exact) < 0.004


def test_small_losses_keep_their_digits(device):
    weight = torch.eye(64, dtype=torch.bfloat16)
    targets = torch.arange(64)
    ours = run_loss(30 * weight, weight, targets, reduction="none")
    others = 63 * math.exp(-30)
    assert ours.loss.tolist() == pytest.approx([others] * 64, rel=1e-5, abs=0)
    assert ours.gradients["hidden"].diag().tolist() == pytest.approx(
        [-others] * 64, rel=0.01, abs=0
    )


def test_a_saturated_softcap(device):
    hidden = torch.full((1, 1), 100, dtype=torch.bfloat16)
    weight = torch.tensor([[50], [-50]], dtype=torch.bfloat16)
    ours = run_loss(hidden, weight, torch.tensor([1]), softcap=50.0)
    assert ours.loss.item() == 100
    assert all(gradient.abs().max() < 1e-4 for gradient in ours.gradients.values())


def test_a_wide_softcap_changes_nothing(device):
    check_loss(*loss_inputs(50, 300, 64, torch.float32), softcap=1e6, reduction="none")


@pytest.mark.parametrize("dtype", TYPES)
def test_ids_that_a_bias_masks(device, dtype):
    hidden, weight, targets = loss_inputs(100, 1000, 32, dtype, ignored=0)
    bias = torch.zeros(1000)
    bias[:600] = -torch.inf
    ours = check_loss(hidden, weight, 600 + targets % 400, bias=bias, return_stats=True)
    assert not ours.gradients["weight"][:600].any()
    assert softfuse.linear_cross_entropy(hidden, weight, targets % 600, bias=bias) == torch.inf


@pytest.mark.parametrize("vocab_size", [63, 64, 65, 127, 128, 129, 191, 192, 193, 255, 256, 257])
@pytest.mark.parametrize("softcap", [None, 300.0])
def test_padding_is_not_in_the_vocabulary(device, vocab_size, softcap):
    hidden = torch.full((3, 8), 4, dtype=torch.bfloat16)
    weight = torch.full((vocab_size, 8), -4, dtype=torch.bfloat16)
    targets = torch.tensor([0, vocab_size // 2, vocab_size - 1])
    ours = run_loss(hidden, weight, targets, softcap=softcap, return_stats=True)
    assert ours.loss.item() == pytest.approx(math.log(vocab_size), rel=1e-6)
    assert ours.stats.entropy.tolist() == pytest.approx([math.log(vocab_size)] * 3, rel=1e-6)
    assert ours.stats.argmax.tolist() == [0, 0, 0]
    assert ours.gradients["hidden"].abs().max() < 0.01


@pytest.mark.parametrize("dtype", TYPES)
def test_a_flat_softmax_over_128k_ids(device, dtype):
    vocab_size = 2**17
    hidden, targets = torch.ones(128, 8, dtype=dtype), torch.zeros(128, dtype=torch.int64)
    weight = torch.zeros(vocab_size, 8, dtype=dtype)
    weight[1:, 0], hidden[:, 0] = 1, 0
    ours = run_loss(hidden, weight, targets, reduction="sum")
    assert ours.loss.item() == pytest.approx(128 * math.log(vocab_size), rel=1e-6)
    close = {"rtol": torch.finfo(dtype).eps * 4, "atol": 0}
    rare_rows = ours.gradients["weight"][1:, 1:]
    torch.testing.assert_close(rare_rows, torch.full_like(rare_rows, 2**-10), **close)
    same_sign_sums = ours.gradients["hidden"][:, 0]
    torch.testing.assert_close(same_sign_sums, torch.full_like(same_sign_sums, 1 - 2**-17), **close)


@pytest.mark.parametrize("dtype", TYPES)
def test_a_same_sign_sum_over_128k_tokens(device, dtype):
    hidden, weight = (1 + torch.rand(2**17, 8)).to(dtype), torch.zeros(4, 8, dtype=dtype)
    inputs = hidden, weight, torch.zeros(2**17, dtype=torch.int64)
    ours, exact = (run(*inputs, bias=torch.zeros(4)).gradients for run in (run_loss, run_exactly))
    for name in ("weight", "bias"):
        assert relative_error(ours[name], exact[name]) < max(torch.finfo(dtype).eps, 2e-5)


def test_float32_is_not_rounded_to_tf32(device):
    hidden, weight = torch.ones(1, 1), torch.tensor([[1 + 2**-12 + 2**-21], [-50]])
    _, stats = softfuse.linear_cross_entropy(hidden, weight, torch.tensor([0]), return_stats=True)
    assert stats.lse.item() == 1 + 2**-12 + 2**-21


def test_an_upstream_gradient_of_zero_leaves_a_token_out(device):
    hidden, weight, targets = loss_inputs(2, 8, 16, ignored=0)
    both = run_loss(hidden, weight, targets, reduction="none", upstream=[torch.tensor([0.0, 1.0])])
    alone = run_loss(hidden[1:], weight, targets[1:])
    assert_same_bits(both.gradients["weight"], alone.gradients["weight"])
    assert_same_bits(both.gradients["hidden"][1:], alone.gradients["hidden"])
    assert not both.gradients["hidden"][0].any()


def test_a_gradient_that_reaches_only_the_targets_logit(device):
    ones = torch.ones(300)
    upstream = [torch.tensor(0.0), ones, ones]
    check_loss(*loss_inputs(300, 500, 64), return_stats=True, upstream=upstream)


@pytest.mark.parametrize("scale", [2.0**-60, 2.0**60])
def test_gradients_scale_exactly(device, scale):
    inputs = loss_inputs(300, 500, 64)
    scaled = run_loss(*inputs, upstream=[torch.tensor(scale)]).gradients
    assert_same_bits({name: g / scale for name, g in scaled.items()}, run_loss(*inputs).gradients)


def test_float16_loss_scaling(device):
    """The gradient of a rare id's logit is far below float16's least number."""
    hidden, weight, targets = loss_inputs(300, 30000, 32, torch.float16, sharpness=1)
    inputs = 1000 * hidden, weight / 1000, targets % 10
    options = {"divisor": 2.0**24, "upstream": [torch.tensor(2.0**16)]}
    ours, exact = (run(*inputs, **options).gradients["weight"] for run in (run_loss, run_exactly))
    assert relative_error(ours[10:], exact[10:]) < 0.001
    overflowed = run_loss(*inputs, upstream=[torch.tensor(torch.inf)]).gradients
    assert not any(gradient.isfinite().all() for gradient in overflowed.values())


def test_ties_take_the_lowest_id(device):
    hidden, weight, _ = loss_inputs(50, 100, 32)
    options = {"return_stats": True, "filter_eps": "auto"}
    ours = run_loss(hidden, weight.repeat(30, 1), torch.randint(3000, (50,)), **options)
    assert_same_bits(ours.stats.argmax, (hidden.double() @ weight.double().T).argmax(dim=1))


def shifted(tensor):
    return torch.cat([tensor.new_zeros(1), tensor.flatten()])[1:].view(tensor.shape)


def spaced(tensor):
    return torch.stack([tensor, torch.full_like(tensor, 99)], dim=-1)[..., 0]


def reversed_in_memory(tensor):
    axes = tuple(reversed(range(tensor.dim())))
    return tensor.permute(axes).contiguous().permute(axes)


def padded(tensor):
    return torch.nn.functional.pad(tensor, (0, 8), value=99)[..., :-8]


@pytest.mark.tiny
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("layout", [shifted, spaced, reversed_in_memory, padded])
def test_layouts_change_no_bit(device, dtype, layout):
    inputs = loss_inputs((2, 3, 50), 300, 72, dtype)
    tensors = {"bias": torch.randn(300).to(dtype), "class_weight": torch.rand(300).double()}
    options = {"shift": 1, "reduction": "none"}
    upstream = torch.randn(2, 3, 49)
    clean = run_loss(*inputs, **tensors, **options, upstream=[upstream])
    hidden, weight, targets = inputs
    tensors = {name: layout(tensor) for name, tensor in tensors.items()}
    inputs = layout(hidden), layout(weight), layout(targets.int())
    assert_same_outcome(run_loss(*inputs, **tensors, **options, upstream=[layout(upstream)]), clean)


def test_broadcast_inputs_and_a_single_token(device):
    hidden, weight, targets = loss_inputs(1, 300, 64, ignored=0)
    check_loss(hidden.expand(4, 9, 64), weight, targets.expand(4, 9))
    check_loss(hidden[0], weight, targets[0])
    loss = softfuse.linear_cross_entropy(hidden, weight[:1].expand(300, 64), targets)
    assert loss.item() == pytest.approx(math.log(300), rel=1e-6)


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("options", [{}, {"max_scratch_bytes": 8 << 20}, {"filter_eps": 1e-3}])
def test_results_repeat_bit_for_bit(device, dtype, options):
    inputs = loss_inputs(1000, 6000, 264, dtype, sharpness=1)
    options = {"bias": torch.randn(6000) * 3, **options}
    first = run_loss(*inputs, **options)
    for _ in range(50 if device == "cuda" else 1):
        assert_same_outcome(run_loss(*inputs, **options), first)


def test_threads_change_no_bit():
    inputs = loss_inputs(600, 5000, 72)
    threads = torch.get_num_threads()
    expected = run_loss(*inputs)
    torch.set_num_threads(threads + 1)
    try:
        assert_same_outcome(run_loss(*inputs), expected)
    finally:
        torch.set_num_threads(threads)


@pytest.mark.parametrize("options", [{}, {"max_scratch_bytes": 3 << 20}, {"filter_eps": 1e-3}])
def test_a_graph_follows_its_targets_and_divisor(gpu, options):
    hidden, weight, targets = loss_inputs(900, 5000, 128, ignored=0.9)
    options = {"divisor": torch.tensor(5.0), **options}
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda.synchronize()
        graph, replayed = capture(lambda: run_loss(hidden, weight, targets, **options))
    for ignored in (0, 1, 0.5):
        targets.copy_(loss_inputs(900, 5000, 1, ignored=ignored)[2])
        options["divisor"] += 1
        graph.replay()
        assert_same_outcome(replayed, run_loss(hidden, weight, targets, **options))


def test_nothing_waits_for_the_gpu(gpu):
    inputs = loss_inputs(300, 500, 64)
    options = {"divisor": torch.tensor(3), "filter_eps": "auto", "return_stats": True}
    run_loss(*inputs, **options)
    torch.cuda._sleep(10**9)
    run_loss(*inputs, **options)
    assert not torch.cuda.current_stream().query()


@pytest.mark.parametrize("limit", [16 << 20, 64 << 20, None])
@pytest.mark.parametrize("frozen", [(), ("weight",), ("hidden", "weight")])
@pytest.mark.parametrize("tokens", [4096, 40960])
def test_peak_memory_stays_within_the_limit(gpu, limit, frozen, tokens):
    inputs = loss_inputs(tokens, 50257, 768)
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    ours = run_loss(*inputs, frozen=frozen, max_scratch_bytes=limit)
    gradients = sum(gradient.nbytes for gradient in ours.gradients.values())
    limit = limit or 1 << 30
    limit = limit if gradients else min(limit, 128 << 20)
    assert torch.cuda.max_memory_allocated() - before - gradients <= limit


def test_plans_stay_within_the_limit_at_the_largest_sizes(device):
    for tokens, vocab_size, hidden_size in (
        (2**24, 2**24, 64),
        (2**20, 300_000, 2**16),
        (5, 2**24, 2**16),
    ):
        hidden = torch.zeros(1, dtype=torch.bfloat16).expand(tokens, hidden_size)
        inputs = hidden, hidden[:1].expand(vocab_size, hidden_size), torch.tensor(0).expand(tokens)
        assert explain_loss(*inputs).workspace_bytes <= 1 << 30


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"max_scratch_bytes": 96 << 20}, {"filter_eps": 1e-9}])
def test_a_weight_of_more_than_2_to_the_31_elements(gpu, options):
    vocab_size, hidden_size = 2**19 + 300, 4096
    if torch.cuda.mem_get_info()[0] < 12 << 30:
        pytest.skip("needs 12 GB of GPU memory")
    hidden, tail, targets = loss_inputs(256, 300, hidden_size, ignored=0)
    weight = torch.zeros(vocab_size, hidden_size, dtype=torch.bfloat16)
    weight[-300:] = tail
    bias = torch.full((vocab_size,), -50.0)
    bias[-300:] = 0
    ours = run_loss(hidden, weight, targets + vocab_size - 300, bias=bias, **options)
    exact = run_exactly(hidden, tail, targets)
    assert ours.loss.item() == pytest.approx(exact.loss.item(), rel=2e-5)
    assert relative_error(ours.gradients["hidden"], exact.gradients["hidden"]) < 0.004
    assert relative_error(ours.gradients["weight"][-300:], exact.gradients["weight"]) < 0.004
    assert max(part.abs().max() for part in ours.gradients["weight"][:-300].split(2**15)) < 1e-15


@pytest.mark.slow
def test_hidden_states_past_2_to_the_32_bytes(gpu):
    tokens, hidden_size = 2**19 + 300, 4096
    if torch.cuda.mem_get_info()[0] < 12 << 30:
        pytest.skip("needs 12 GB of GPU memory")
    tail, weight, tail_targets = loss_inputs(300, 64, hidden_size, ignored=0)
    hidden, targets = tail.new_zeros(tokens, hidden_size), torch.zeros(tokens, dtype=torch.int64)
    hidden[-300:], targets[-300:] = tail, tail_targets
    ours = run_loss(hidden, weight, targets, reduction="sum", max_scratch_bytes=16 << 30)
    exact = run_exactly(tail, weight, tail_targets, reduction="sum").gradients
    assert relative_error(ours.gradients["hidden"][-300:], exact["hidden"]) < 0.004
    assert relative_error(ours.gradients["weight"], exact["weight"]) < 0.004
