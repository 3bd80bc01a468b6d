"""Inputs for the loss, and how its results are judged."""

from dataclasses import dataclass

import torch

import softfuse
from tests.helpers.checks import assert_accurate, assert_same_bits, poisoned_allocations

TYPES = [torch.bfloat16, torch.float16, torch.float32]


OPTIONS = {
    "bias": lambda vocab_size: {"bias": torch.randn(vocab_size)},
    "softcap": lambda _: {"softcap": 3.0},
    "scale": lambda _: {"logit_scale": -0.7},
    "shift": lambda _: {"shift": 2},
    "ignore": lambda _: {"ignore_index": 7},
    "smoothing": lambda _: {"label_smoothing": 0.2},
    "z_loss": lambda _: {"z_loss": 0.05},
    "classes": lambda vocab_size: {"class_weight": 3 * torch.rand(vocab_size)},
    "stats": lambda _: {"return_stats": True},
    "sum": lambda _: {"reduction": "sum"},
    "none": lambda _: {"reduction": "none"},
    "divisor": lambda _: {"divisor": 37.5},
    "tensor_divisor": lambda _: {"divisor": torch.tensor(37)},
}
REDUCING = {"sum", "none", "divisor", "tensor_divisor"}


def with_options(names, inputs):
    hidden, weight, targets = inputs
    options = {key: value for name in names for key, value in OPTIONS[name](len(weight)).items()}
    if "ignore" in names:
        targets = targets.where(targets >= 0, 7)
    return (hidden, weight, targets), options


def loss_inputs(tokens, vocab_size, hidden_size, dtype=torch.bfloat16, *, ignored=0.2, sharpness=2):
    shape = tokens if isinstance(tokens, tuple) else (tokens,)
    hidden = (sharpness * torch.randn(*shape, hidden_size)).to(dtype)
    weight = (torch.randn(vocab_size, hidden_size) / hidden_size**0.5).to(dtype)
    targets = torch.randint(vocab_size, shape).masked_fill(torch.rand(shape) < ignored, -100)
    return hidden, weight, targets


@dataclass
class Outcome:
    loss: torch.Tensor
    stats: softfuse.LossStats | None
    gradients: dict[str, torch.Tensor]


def differentiate(function, hidden, weight, targets, *, frozen=(), upstream=None, **options):
    """`upstream` has the gradients of the loss and, with statistics, of up to three of them."""
    given = {"hidden": hidden, "weight": weight, "bias": options.pop("bias", None)}
    leaves = {name: t.detach() for name, t in given.items() if t is not None}
    wanted = {name: t.requires_grad_() for name, t in leaves.items() if name not in frozen}
    result = function(targets=targets, **leaves, **options)
    loss, stats = result if options.get("return_stats") else (result, None)
    outputs = [loss, *stats[: len(upstream) - 1]] if stats and upstream else [loss]
    upstream = upstream or [torch.ones_like(loss)]
    gradients = torch.autograd.grad(outputs, [*wanted.values()], upstream) if wanted else []
    return Outcome(loss, stats, dict(zip(wanted, gradients, strict=True)))


def run_loss(*arguments, **options):
    with poisoned_allocations():
        return differentiate(softfuse.linear_cross_entropy, *arguments, **options)


def run_exactly(hidden, weight, targets, *, bias=None, **options):
    bias = None if bias is None else bias.double()
    reference = softfuse.reference.linear_cross_entropy
    return differentiate(reference, hidden.double(), weight.double(), targets, bias=bias, **options)


def relative_error(actual, exact):
    return ((actual.double() - exact).norm() / exact.norm()).item()


def assert_float32_close(actual, exact):
    assert actual.dtype == torch.float32
    torch.testing.assert_close(actual.double(), exact, rtol=2e-5, atol=2e-5)


def check_results(ours, hidden, weight, targets, **options):
    """Returns the runs against which gradients are judged: in float64, and in the inputs' type."""
    exact = run_exactly(hidden, weight, targets, **options)
    reference = softfuse.reference.linear_cross_entropy
    plain = differentiate(reference, hidden, weight, targets, compute_dtype=hidden.dtype, **options)

    assert_float32_close(ours.loss, exact.loss)
    if exact.stats:
        for actual, expected in zip(ours.stats[:3], exact.stats[:3], strict=True):
            assert_float32_close(actual, expected)
        assert_same_bits(ours.stats.argmax, exact.stats.argmax)
    return exact, plain


def check_loss(hidden, weight, targets, **options):
    """The loss and statistics have float32's accuracy, whatever the inputs' type."""
    if options.get("reduction") == "none" or options.get("return_stats"):
        tokens = targets[..., options.get("shift", 0) :].shape
        of_loss = torch.randn(tokens if options.get("reduction") == "none" else ())
        of_stats = torch.randn(2, *tokens) / 100 if options.get("return_stats") else []
        options.setdefault("upstream", [of_loss, *of_stats])
    ours = run_loss(hidden, weight, targets, **options)
    exact, plain = check_results(ours, hidden, weight, targets, **options)
    for name, gradient in exact.gradients.items():
        assert ours.gradients[name].dtype == plain.gradients[name].dtype
        # A float32 bias beside 16-bit operands has a gradient of their accuracy.
        actual = ours.gradients[name].to(hidden.dtype)
        assert_accurate(actual, gradient, plain.gradients[name])
    return ours


def assert_same_outcome(actual, expected):
    assert_same_bits(actual.loss, expected.loss)
    assert_same_bits(actual.gradients, expected.gradients)
    assert_same_bits(actual.stats, expected.stats)


def explain_loss(hidden, weight, targets, *, frozen=(), **options):
    hidden = hidden.detach().requires_grad_("hidden" not in frozen)
    weight = weight.detach().requires_grad_("weight" not in frozen)
    if options.get("bias") is not None:
        options["bias"] = options["bias"].detach().requires_grad_("bias" not in frozen)
    return softfuse.explain(softfuse.linear_cross_entropy, hidden, weight, targets, **options)


def least_scratch(*arguments, **options):
    try:
        explain_loss(*arguments, **options, max_scratch_bytes=0)
    except ValueError as error:
        return int(str(error).split()[-1])
    raise AssertionError("no call can do without scratch")
