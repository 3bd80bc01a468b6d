import math

import pytest
import torch

import softfuse
from tests.helpers.checks import assert_same_bits, peak_bytes
from tests.helpers.losses import TYPES, relative_error
from tests.helpers.post_training import (
    assert_same_outcome,
    check,
    explain,
    least_scratch,
    log_prob_inputs,
    random_upstream,
    run,
    run_exactly,
)


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("ids", [1, 2, 70])
@pytest.mark.parametrize("with_entropy", [False, True])
def test_matches_the_reference(backend, dtype, ids, with_entropy):
    inputs = log_prob_inputs((3, 90), 1001, 72, ids, dtype) | backend
    check(inputs, random_upstream(inputs, with_entropy))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("with_entropy", [False, True])
@pytest.mark.parametrize(
    "options", [{"softcap": 3.0}, {"logit_scale": -0.7}, {"softcap": 90.0, "logit_scale": 3}]
)
def test_each_option_applies(backend, dtype, with_entropy, options):
    inputs = log_prob_inputs(70, 515, 40, 9, dtype) | backend | options
    inputs |= {"bias": torch.randn(515).to(dtype), "return_stats": True}
    check(inputs, random_upstream(inputs, with_entropy))


@pytest.mark.parametrize("result", range(3))
@pytest.mark.parametrize("frozen", [(), ("hidden",), ("weight",), ("hidden", "weight")])
def test_each_result_has_its_gradient_alone(device, result, frozen):
    inputs = log_prob_inputs(40, 300, 24, 5, torch.float32) | {"bias": torch.randn(300)}
    upstream = [None] * result + [random_upstream(inputs, True)[result]]
    assert all(gradient.any() for gradient in check(inputs, upstream, frozen).gradients.values())


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("times_least", [1, 1.5, 3])
def test_little_scratch_changes_no_result(backend, dtype, times_least):
    inputs = log_prob_inputs(530, 9500, 24, 33, dtype) | backend
    bounded = inputs | {"max_scratch_bytes": int(times_least * least_scratch(inputs))}
    assert " 1 chunks" not in explain(bounded).reason
    assert_same_bits(check(bounded).results, run(inputs).results)


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("ids", [1, 6])
def test_a_token_does_not_depend_on_its_batch_mates(backend, dtype, ids):
    inputs = log_prob_inputs(700, 20_011, 40, ids, dtype) | backend | {"softcap": 30.0}
    with torch.no_grad():
        together = run(inputs).results
    for rows in (torch.tensor([5]), torch.arange(301, 340), torch.randperm(700)[:500]):
        some = inputs | {name: inputs[name][rows] for name in ("hidden", "ids")}
        for more in ({"return_stats": True}, {"max_scratch_bytes": least_scratch(some)}):
            apart = run(some | more, [torch.ones(len(rows), ids)]).results
            assert_same_bits(apart, tuple(result[rows] for result in together))


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize(("vocab_size", "ids"), [(7, 100), (300, 4096), (5000, 4096)])
def test_repeated_ids_add_their_gradients(backend, dtype, vocab_size, ids):
    inputs = log_prob_inputs(5, vocab_size, 16, ids, dtype) | backend
    upstream = random_upstream(inputs)
    assert_same_outcome(check(inputs, upstream), run(inputs, upstream))


@pytest.mark.parametrize("dtype", TYPES)
def test_renormalising_over_the_ids_leaves_the_other_rows_alone(backend, dtype):
    inputs = log_prob_inputs(30, 600, 32, 8, dtype, ignored=0) | backend
    inputs["ids"] = torch.rand(30, 50).argsort()[:, :8]
    upstream = torch.randint(-8, 8, (30, 8)) / 8
    upstream[:, 0] -= upstream.sum(1)
    assert not check(inputs, [upstream]).gradients["weight"][50:].any()


def test_an_older_call_gives_the_bits_of_one_that_kept_its_logits(device):
    inputs = log_prob_inputs(300, 700, 32, 5)
    upstream = random_upstream(inputs)
    hidden, weight = (inputs[name].clone().requires_grad_() for name in ("hidden", "weight"))
    older, _newer = (softfuse.linear_log_probs(hidden, weight, inputs["ids"]) for _ in range(2))
    gradients = torch.autograd.grad(older[:2], (hidden, weight), upstream[:2])
    assert_same_bits(gradients, tuple(run(inputs, upstream).gradients.values()))


@pytest.mark.parametrize("place", [0, 2])
def test_a_sure_id_keeps_the_digits_of_its_log_probability(backend, place):
    weight = torch.zeros(1000, 8)
    weight[7, 0] = 30
    ids = torch.tensor([[1, 2, 3]]).index_fill(1, torch.tensor(place), 7)
    ours = check({"hidden": torch.ones(1, 8), "weight": weight, "ids": ids} | backend)
    assert ours.results[0][0, place].item() == pytest.approx(-999 * math.exp(-30), rel=1e-5)


@pytest.mark.parametrize("sharpness", [100, 1e4])
def test_huge_logits_give_no_positive_log_probability(backend, sharpness):
    inputs = log_prob_inputs(50, 64, 96, 64, sharpness=sharpness, ignored=0) | backend
    inputs["ids"] = torch.arange(64).expand(50, 64)
    inputs["weight"][1::2] = inputs["weight"][::2]
    upstream = random_upstream(inputs)
    ours, exact = run(inputs, upstream), run_exactly(inputs, upstream)
    assert (ours.results[0] <= -math.log(2) + 1e-6).all()
    assert relative_error(ours.results[0], exact.results[0]) < 1e-6
    assert relative_error(ours.gradients["weight"], exact.gradients["weight"]) < 1e-2


@pytest.mark.parametrize("scale", [2.0**-20, 2.0**8])
def test_float16_gradients_follow_the_upstream_scale(backend, scale):
    inputs = log_prob_inputs(64, 900, 32, 4, torch.float16) | backend | {"bias": torch.zeros(900)}
    upstream = [scale * torch.randn(64, 4)]
    ours, exact = run(inputs, upstream), run_exactly(inputs, upstream)
    assert relative_error(ours.gradients["bias"], exact.gradients["bias"]) < 1e-3


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_token_whose_gradient_underflows_adds_nothing(backend, dtype):
    weight = torch.randn(100, 8) / 10
    weight[50, 0] = 35
    inputs = {
        "hidden": torch.ones(2, 8, dtype=dtype),
        "weight": weight.to(dtype),
        "ids": torch.tensor([[50, 2], [1, 2]]),
    }
    check(inputs | backend, [torch.tensor([[1, 1], [1e-32, 1e-32]])])


def test_masked_words_have_no_probability(backend):
    inputs = log_prob_inputs(20, 700, 16, 3, torch.float32) | backend
    inputs["bias"] = torch.zeros(700).index_fill(0, torch.arange(100, 600), -torch.inf)
    is_masked = (inputs["ids"] >= 100) & (inputs["ids"] < 600)
    assert is_masked.all(-1).any()
    of_ids, *others = random_upstream(inputs, True)
    ours = check(inputs | {"return_stats": True}, [of_ids * ~is_masked, *others])
    assert ours.results[0][is_masked].isneginf().all()


@pytest.mark.parametrize(("tokens", "ids"), [((0,), 3), ((4,), 0), ((), 2), ((2, 3), 2)])
def test_tokens_without_ids_give_zeros(backend, tokens, ids):
    inputs = log_prob_inputs(tokens, 50, 16, ids) | backend
    inputs["ids"].fill_(-5)
    inputs["hidden"].fill_(torch.nan)
    ours = run(inputs, [torch.full_like(g, torch.nan) for g in random_upstream(inputs, True)])
    assert ours.results[0].shape == (*tokens, ids)
    assert len(ours.gradients) == 2
    assert not any(tensor.any() for tensor in (*ours.results, *ours.gradients.values()))


def test_views_and_either_index_type_give_the_same_bits(backend):
    inputs = log_prob_inputs((4, 9), 333, 24, 5) | backend
    upstream = random_upstream(inputs)
    awkward = {
        "hidden": inputs["hidden"].permute(2, 1, 0).contiguous().permute(2, 1, 0),
        "weight": torch.cat([inputs["weight"]] * 2, 1)[:, 1:25].copy_(inputs["weight"]),
        "ids": inputs["ids"].int().repeat_interleave(2, -1).mT.contiguous().mT[..., ::2],
    }
    strided = [upstream[0].double().mT.contiguous().mT, *upstream[1:]]
    assert_same_outcome(run(inputs | awkward, strided), run(inputs, upstream))


@pytest.mark.parametrize("bound", [12 << 20, 24 << 20])
def test_memory_stays_within_the_bound(device, bound):
    inputs = log_prob_inputs(1500, 20_000, 32, 16) | {"max_scratch_bytes": bound}
    upstream = random_upstream(inputs, True)
    gradient_bytes = inputs["hidden"].nbytes + inputs["weight"].nbytes
    assert peak_bytes(lambda: run(inputs, upstream)) <= bound + gradient_bytes


@pytest.mark.parametrize(
    ("ids", "message"),
    [
        (lambda: torch.zeros(4, 4097, dtype=torch.int32), "ids has shape .* the limit is 4096"),
        (lambda: torch.zeros(4, dtype=torch.int32), "ids has"),
        (lambda: torch.zeros(5, 2, dtype=torch.int32), "ids has shape"),
        (lambda: torch.zeros(4, 2), "ids is float32"),
    ],
)
def test_bad_ids_raise(device, ids, message):
    with pytest.raises(ValueError, match=message):
        run(log_prob_inputs(4, 50, 16, 2) | {"ids": ids()})


@pytest.mark.parametrize("bad", [50, 2**32 + 1])
def test_an_id_past_the_vocabulary_raises_where_it_may_be_read(device, monkeypatch, bad):
    monkeypatch.setenv("SOFTFUSE_CHECK", "1")
    inputs = log_prob_inputs(4, 50, 16, 3)
    inputs["ids"][2, 1] = bad
    with pytest.raises(ValueError, match=f"ids holds {bad}, at position 2"):
        run(inputs)


@pytest.mark.parametrize("ids", [1, 3])
def test_on_the_gpu_an_id_past_the_vocabulary_spoils_its_token_alone(gpu, ids):
    inputs = log_prob_inputs(4, 50, 16, ids, ignored=0)
    inputs["ids"] = inputs["ids"].clamp(min=0)
    inputs["ids"][2, -1] = 50
    ours = run(inputs, random_upstream(inputs))
    for result in (*ours.results, ours.gradients["hidden"]):
        assert result[2].isnan().all()
        assert result[[0, 1, 3]].isfinite().all()
