"""Inputs for log-probabilities and divergences, and how their results are judged."""

from dataclasses import dataclass

import torch

import softfuse
from tests.helpers.checks import assert_accurate, assert_same_bits, poisoned_allocations
from tests.helpers.losses import assert_float32_close, loss_inputs

BETAS = [0.0, 1.0, 0.3]
_STUDENT = ("hidden", "weight", "bias")


def log_prob_inputs(tokens, vocab_size, hidden_size, ids, dtype=torch.bfloat16, **options):
    """Some ids are negative, and so are all those of some tokens."""
    hidden, weight, targets = loss_inputs(tokens, vocab_size, hidden_size, dtype, **options)
    chosen = torch.randint(vocab_size, (*targets.shape, ids))
    is_unused = (targets < 0)[..., None] | (torch.rand(chosen.shape) < 0.1)
    return {"hidden": hidden, "weight": weight, "ids": chosen.masked_fill(is_unused, -1)}


def divergence_inputs(tokens, vocab_size, sizes, dtype=torch.bfloat16, **options):
    hidden, weight, targets = loss_inputs(tokens, vocab_size, sizes[0], dtype, **options)
    teacher = loss_inputs(tokens, vocab_size, sizes[1], dtype, **options)
    return {
        "hidden": hidden, "weight": weight, "teacher_hidden": teacher[0],
        "teacher_weight": teacher[1], "keep": targets >= 0,
    }  # fmt: skip


def _function_for(inputs, module):
    return module.linear_log_probs if "ids" in inputs else module.linear_kl_divergence


@dataclass
class Outcome:
    results: tuple[torch.Tensor, ...]
    stats: tuple[torch.Tensor, ...]
    gradients: dict[str, torch.Tensor]


def _with_leaves(inputs, frozen):
    leaves = {
        n: inputs[n].detach().requires_grad_() for n in _STUDENT if n in inputs and n not in frozen
    }
    return inputs | leaves, leaves


def differentiate(function, inputs, upstream=(), frozen=()):
    """`upstream` has a gradient, or None, for each of the first results."""
    inputs, leaves = _with_leaves(inputs, frozen)
    results = function(**inputs)
    results, stats = results if inputs.get("return_stats") else (results, ())
    results = tuple(results) if isinstance(results, tuple) else (results,)
    used = [(r, g.to(r.dtype)) for r, g in zip(results, upstream, strict=False) if g is not None]
    if not used or not leaves:
        return Outcome(results, stats, {})
    outputs, given = zip(*used, strict=True)
    gradients = torch.autograd.grad(outputs, [*leaves.values()], given)
    return Outcome(results, stats, dict(zip(leaves, gradients, strict=True)))


def random_upstream(inputs, with_entropy=False):
    tokens = inputs["hidden"].shape[:-1]
    entropy = torch.randn(tokens) if with_entropy else None
    if "ids" in inputs:
        return torch.randn(inputs["ids"].shape), torch.randn(tokens), entropy
    return torch.randn(tokens if inputs.get("reduction") == "none" else ()), entropy


def run(inputs, upstream=(), frozen=()):
    with poisoned_allocations():
        return differentiate(_function_for(inputs, softfuse), inputs, upstream, frozen)


def run_exactly(inputs, upstream=(), frozen=()):
    wide = {name: inputs[name].double() for name in _STUDENT if name in inputs}
    return differentiate(_function_for(inputs, softfuse.reference), inputs | wide, upstream, frozen)


def judge(ours, inputs, upstream, frozen=()):
    """Results have float32's accuracy, whatever the inputs' type."""
    exact = run_exactly(inputs, upstream, frozen)
    dtype = inputs["hidden"].dtype
    reference = _function_for(inputs, softfuse.reference)
    plain = differentiate(reference, inputs | {"compute_dtype": dtype}, upstream, frozen)
    for actual, expected in zip(
        (*ours.results, *ours.stats), (*exact.results, *exact.stats), strict=True
    ):
        (assert_float32_close if actual.is_floating_point() else assert_same_bits)(actual, expected)
    assert ours.gradients.keys() == exact.gradients.keys()
    for name, gradient in exact.gradients.items():
        assert ours.gradients[name].dtype == inputs[name].dtype
        assert_accurate(ours.gradients[name].to(dtype), gradient, plain.gradients[name])


def check(inputs, upstream=None, frozen=()):
    upstream = random_upstream(inputs) if upstream is None else upstream
    ours = run(inputs, upstream, frozen)
    judge(ours, inputs, upstream, frozen)
    return ours


def assert_same_outcome(actual, expected):
    assert_same_bits(vars(actual), vars(expected))


def explain(inputs, frozen=()):
    return softfuse.explain(_function_for(inputs, softfuse), **_with_leaves(inputs, frozen)[0])


def least_scratch(inputs, frozen=()):
    try:
        explain(inputs | {"max_scratch_bytes": 0}, frozen)
    except ValueError as error:
        return int(str(error).split()[-1])
    raise AssertionError("no call can do without scratch")
