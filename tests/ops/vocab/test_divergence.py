import math

import pytest
import torch

import softfuse
from tests.helpers.checks import assert_same_bits, peak_bytes
from tests.helpers.losses import TYPES, relative_error
from tests.helpers.post_training import (
    BETAS,
    assert_same_outcome,
    check,
    divergence_inputs,
    explain,
    least_scratch,
    random_upstream,
    run,
    run_exactly,
)

pytestmark = pytest.mark.parametrize("beta", BETAS)


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_matches_the_reference(backend, beta, dtype, reduction):
    inputs = divergence_inputs((3, 90), 1301, (72, 40), dtype) | backend
    check(inputs | {"beta": beta, "reduction": reduction})


def test_two_words_in_closed_form(backend, beta):
    s, t = (0.75, 0.25), (0.1, 0.9)
    m = [beta * b + (1 - beta) * a for a, b in zip(s, t, strict=True)]

    def kl(p, q):
        return sum(a * math.log(a / b) for a, b in zip(p, q, strict=True))

    expected = {0: kl(t, s), 1: kl(s, t)}.get(beta, beta * kl(t, m) + (1 - beta) * kl(s, m))
    weights = [2 * torch.tensor(p).log()[:, None] for p in (s, t)]
    one = torch.ones(1)
    for module in softfuse, softfuse.reference:
        loss = module.linear_kl_divergence(
            one, weights[0], one, weights[1], beta=beta, temperature=2, **backend
        )
        assert loss.item() == pytest.approx(expected, rel=1e-5)


OPTIONS = {
    "temperature": lambda: 2.5,
    "bias": lambda: torch.randn(515),
    "softcap": lambda: 3.0,
    "logit_scale": lambda: -0.7,
    "teacher_bias": lambda: torch.randn(515),
    "teacher_softcap": lambda: 2.0,
    "teacher_logit_scale": lambda: 1.7,
    "divisor": lambda: torch.tensor(37),
    "keep": lambda: None,
}


@pytest.mark.parametrize("names", [*([name] for name in OPTIONS), [*OPTIONS]], ids="-".join)
def test_each_option_applies(device, beta, names):
    plain = divergence_inputs(70, 515, (24, 40), torch.float32) | {"beta": beta}
    ours = check(plain | {name: OPTIONS[name]() for name in names})
    assert not torch.isclose(ours.results[0], run(plain).results[0], rtol=1e-4)


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("with_loss", [False, True])
def test_the_entropy_has_a_gradient(backend, beta, dtype, with_loss):
    inputs = divergence_inputs(70, 515, (24, 40), dtype) | backend
    inputs |= {"beta": beta, "return_entropy": True, "softcap": 9.0, "reduction": "none"}
    of_loss, of_entropy = random_upstream(inputs, True)
    check(inputs, [of_loss if with_loss else None, of_entropy])


@pytest.mark.parametrize(
    "frozen", [("hidden",), ("weight",), ("hidden", "weight"), ("weight", "bias")]
)
def test_frozen_inputs(device, beta, frozen):
    inputs = divergence_inputs(300, 3000, (24, 16)) | {"beta": beta, "bias": torch.randn(3000)}
    check(inputs | {"max_scratch_bytes": 2 * least_scratch(inputs, frozen)}, frozen=frozen)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize(
    ("times_least", "plan"),
    [
        (1, "lack of room for whole rows"),
        (4, "lack of room for whole rows"),
        (None, "256 tokens at a time"),
    ],
)
def test_little_scratch_costs_no_accuracy(backend, beta, dtype, times_least, plan):
    inputs = divergence_inputs(1100, 6000, (24, 16), dtype) | backend | {"beta": beta}
    inputs |= {"bias": torch.randn(6000), "teacher_bias": torch.randn(6000), "return_entropy": True}
    inputs["max_scratch_bytes"] = times_least * least_scratch(inputs) if times_least else 32 << 20
    assert plan in explain(inputs).reason
    check(inputs)


@pytest.mark.parametrize("tokens", [1, 8, 100, 257])
def test_few_tokens_are_stored_whole(backend, beta, tokens):
    inputs = divergence_inputs(tokens, 128_256, (8, 8)) | backend | {"beta": beta}
    assert "compares whole rows" in explain(inputs).reason


def test_more_tokens_than_are_stored_at_once(backend, beta):
    inputs = divergence_inputs(2700, 300, (16, 8), ignored=0.05) | backend
    inputs |= {"beta": beta, "return_entropy": True, "reduction": "none"}
    assert "up to 2816 tokens" in explain(inputs).reason
    for with_entropy in False, True:
        check(inputs, random_upstream(inputs, with_entropy))


@pytest.mark.parametrize("dtype", TYPES)
def test_a_teacher_of_another_type(backend, beta, dtype):
    inputs = divergence_inputs(300, 900, (24, 40), dtype) | backend | {"beta": beta}
    other = TYPES[TYPES.index(dtype) - 1]
    ours = run(
        inputs | {name: inputs[name].to(other) for name in ("teacher_hidden", "teacher_weight")},
        [torch.ones(())],
    )
    rounded = {
        name: inputs[name].to(other).double() for name in ("teacher_hidden", "teacher_weight")
    }
    exact = run_exactly(inputs | rounded, [torch.ones(())])
    assert relative_error(ours.results[0], exact.results[0]) < 2e-5
    assert relative_error(ours.gradients["weight"], exact.gradients["weight"]) < 4e-3


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("is_bounded", [False, True])
def test_a_teacher_equal_to_the_student_gives_exactly_zero(backend, beta, dtype, is_bounded):
    inputs = divergence_inputs(300, 2500, (40, 40), dtype, sharpness=6) | backend
    inputs |= {"beta": beta, "bias": torch.randn(2500), "softcap": 20.0, "temperature": 0.7}
    inputs |= {f"teacher_{name}": inputs[name] for name in ("hidden", "weight", "bias", "softcap")}
    inputs |= {
        "return_entropy": True,
        "max_scratch_bytes": least_scratch(inputs) * 2 if is_bounded else None,
    }
    ours = run(inputs, [torch.ones(())])
    assert ours.results[0] == 0
    assert not any(gradient.any() for gradient in ours.gradients.values())


def test_a_teacher_near_the_student_keeps_the_digits(backend, beta):
    inputs = divergence_inputs(50, 2000, (32, 32), torch.float32, ignored=0) | backend
    inputs |= {
        "teacher_hidden": inputs["hidden"] + 1e-3 * torch.randn(50, 32),
        "teacher_weight": inputs["weight"],
    }
    inputs |= {"beta": beta, "reduction": "none"}
    (ours,), (exact,) = run(inputs).results, run_exactly(inputs).results
    assert exact.max() < 2e-6
    torch.testing.assert_close(ours.double(), exact, rtol=2e-3, atol=0)


@pytest.mark.parametrize("shift", [1e5, -1e5])
def test_shifted_logits_change_nothing(backend, beta, shift):
    inputs = divergence_inputs(20, 700, (8, 8), torch.float32) | backend | {"beta": beta}
    # Whole numbers stay exact beside the shift.
    inputs |= {name: (2 * inputs[name]).round() for name in ("weight", "teacher_weight")}
    inputs |= {name: (inputs[name] / 2).round() for name in ("hidden", "teacher_hidden")}
    check(inputs | {"bias": torch.full((700,), shift), "teacher_bias": torch.full((700,), -shift)})


def test_a_confident_student_keeps_its_small_gradients(backend, beta):
    inputs = divergence_inputs(30, 500, (16, 16), torch.float32, sharpness=0.3) | backend
    inputs |= {"beta": beta, "bias": 25.0 * (torch.arange(500) == 7)}
    check(inputs, frozen=("bias",))


def test_distributions_that_are_far_apart(backend, beta):
    inputs = divergence_inputs(30, 500, (16, 16), sharpness=100) | backend
    check(inputs | {"beta": beta, "reduction": "none"})


@pytest.mark.parametrize(
    "masked", [["teacher_bias"], ["bias"], ["bias", "teacher_bias"]], ids="-".join
)
def test_masked_words(backend, beta, masked):
    inputs = divergence_inputs(20, 900, (16, 24), torch.float32) | backend | {"beta": beta}
    inputs |= dict.fromkeys(
        masked, torch.zeros(900).index_fill(0, torch.arange(10, 700), -torch.inf)
    )
    if (beta, masked) in ((0, ["bias"]), (1, ["teacher_bias"])):
        assert run(inputs).results[0].isposinf()
    else:
        assert all(gradient.isfinite().all() for gradient in check(inputs).gradients.values())


@pytest.mark.parametrize("tokens", [(0,), (5,), ()])
def test_no_kept_token_gives_zeros(backend, beta, tokens):
    inputs = divergence_inputs(tokens, 50, (16, 8), ignored=1) | backend | {"beta": beta}
    inputs["hidden"].fill_(torch.nan)
    ours = run(inputs, [torch.ones(())])
    assert len(ours.gradients) == 2
    assert not any(tensor.any() for tensor in (*ours.results, *ours.gradients.values()))


def test_a_token_without_an_upstream_gradient_spreads_no_nan(device, beta):
    inputs = divergence_inputs(4, 50, (16, 8), ignored=0) | {"beta": beta, "reduction": "none"}
    inputs["teacher_hidden"][1] = torch.nan
    ours = run(inputs, [torch.tensor([1.0, 0, 1, 1])])
    assert ours.results[0].isnan().tolist() == [False, True, False, False]
    assert all(gradient.isfinite().all() for gradient in ours.gradients.values())


def test_the_teacher_gets_no_gradient(device, beta):
    inputs = divergence_inputs(4, 50, (16, 8)) | {"beta": beta}
    teacher = [inputs[name].requires_grad_() for name in ("teacher_hidden", "teacher_weight")]
    assert not softfuse.linear_kl_divergence(**inputs).requires_grad
    inputs["hidden"].requires_grad_()
    softfuse.linear_kl_divergence(**inputs).backward()
    assert [tensor.grad for tensor in teacher] == [None, None]


def test_a_second_backward_pass_gives_the_same_bits(backend, beta):
    inputs = divergence_inputs(300, 2000, (24, 16)) | backend | {"beta": beta}
    leaves = [inputs[name].requires_grad_() for name in ("hidden", "weight")]
    loss = softfuse.linear_kl_divergence(**inputs)
    assert_same_bits(*(torch.autograd.grad(loss, leaves, retain_graph=True) for _ in range(2)))


def test_views_give_the_same_bits(backend, beta):
    inputs = divergence_inputs((4, 9), 333, (24, 16)) | backend | {"beta": beta}
    awkward = {name: t.mT.contiguous().mT for name, t in inputs.items() if torch.is_tensor(t)}
    assert_same_outcome(*(run(given, [torch.ones(())]) for given in (inputs | awkward, inputs)))


@pytest.mark.parametrize("scale", [2.0**-20, 2.0**12])
def test_float16_gradients_follow_the_upstream_scale(backend, beta, scale):
    inputs = divergence_inputs(64, 900, (32, 16), torch.float16) | backend
    inputs |= {"beta": beta, "bias": torch.zeros(900)}
    ours, exact = (function(inputs, [torch.tensor(scale)]) for function in (run, run_exactly))
    assert relative_error(ours.gradients["bias"], exact.gradients["bias"]) < 1e-3


def test_memory_stays_within_the_bound(device, beta):
    bound = 16 << 20
    inputs = divergence_inputs(600, 10_000, (16, 8)) | {"beta": beta, "max_scratch_bytes": bound}
    gradient_bytes = inputs["hidden"].nbytes + inputs["weight"].nbytes
    assert peak_bytes(lambda: run(inputs, [torch.ones(())])) <= bound + gradient_bytes


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            lambda i: {"teacher_weight": i["teacher_weight"][1:]},
            "teacher_weight has a vocabulary of 49",
        ),
        (lambda i: {"teacher_weight": i["weight"]}, "teacher_weight has shape"),
        (lambda i: {"teacher_weight": i["teacher_weight"].float()}, "teacher_weight is float32"),
        (lambda i: {"teacher_hidden": i["teacher_hidden"][1:]}, "teacher_hidden has shape"),
        (lambda i: {"teacher_bias": torch.zeros(49)}, "teacher_bias has shape"),
        (lambda i: {"keep": i["keep"].long()}, "keep is int64"),
        (lambda i: {"keep": i["keep"][1:]}, "keep has shape"),
        (lambda i: {"beta": i["beta"] - 1.01}, "beta is -"),
        (lambda i: {"beta": i["beta"] + 1.01}, "beta is .* from 0 to 1"),
        (lambda i: {"beta": math.nan}, "beta is nan"),
        (lambda i: {"temperature": 0}, "temperature is 0"),
        (lambda i: {"temperature": -1}, "temperature is -1"),
        (lambda i: {"temperature": 1e-60}, "over temperature"),
        (lambda i: {"temperature": torch.ones(())}, "temperature is a tensor"),
        (lambda i: {"teacher_softcap": 0}, "teacher_softcap is 0"),
        (lambda i: {"teacher_logit_scale": math.inf}, "teacher_logit_scale is inf"),
        (lambda i: {"reduction": "sum", "divisor": 2}, "divisor is given"),
    ],
)
def test_bad_arguments_raise(device, beta, change, message):
    inputs = divergence_inputs(4, 50, (16, 8)) | {"beta": beta}
    with pytest.raises(ValueError, match=message):
        run(inputs | change(inputs))
