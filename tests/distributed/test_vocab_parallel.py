from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import softfuse
from softfuse.compat import cut_cross_entropy
from tests.helpers.checks import assert_accurate
from tests.helpers.losses import (
    assert_float32_close,
    check_results,
    differentiate,
    loss_inputs,
    relative_error,
    run_exactly,
)

VOCAB_SIZE = 1100


def own_rows():
    """Uneven shards, one of a single id, and not in the order of the ranks."""
    ranks = dist.get_world_size()
    cuts = [0, *(700, 701, 1000)[: ranks - 1], VOCAB_SIZE]
    place = (dist.get_rank() + 1) % ranks
    return slice(cuts[place], cuts[place + 1])


def run_sharded(hidden, weight, targets, *, bias=None, function=None, **options):
    rows = own_rows()
    return differentiate(
        function or softfuse.linear_cross_entropy, hidden, weight[rows], targets,
        bias=None if bias is None else bias[rows],
        process_group=dist.group.WORLD, vocab_start=rows.start, **options,
    )  # fmt: skip


def check_sharded(hidden, weight, targets, *, function=None, **options):
    if options.get("reduction") == "none":
        shape = targets[..., options.get("shift", 0) :].shape
        options["upstream"] = [*torch.randn(4 if options.get("return_stats") else 1, *shape)]
    ours = run_sharded(hidden, weight, targets, function=function, **options)
    exact, plain = check_results(ours, hidden, weight, targets, **options)
    for name, gradient in ours.gradients.items():
        if name != "hidden":
            whole = torch.zeros_like(exact.gradients[name])
            whole[own_rows()] = gradient.double()
            dist.all_reduce(whole)
            gradient = whole.to(gradient.dtype)
        assert_accurate(gradient, exact.gradients[name], plain.gradients[name])
    return ours


def every_option(dtype):
    hidden, weight, targets = loss_inputs((3, 50), VOCAB_SIZE, 40, dtype)
    options = {
        "bias": torch.randn(VOCAB_SIZE).to(dtype),
        "class_weight": torch.rand(VOCAB_SIZE),
        "shift": 2,
        "softcap": 4.0,
        "logit_scale": 0.7,
        "label_smoothing": 0.2,
        "z_loss": 0.01,
        "return_stats": True,
        "max_scratch_bytes": 4 << 20,
    }
    for name, value in options.items():
        check_sharded(hidden, weight, targets, **{name: value})
    for reduction in ("mean", "sum", "none"):
        check_sharded(hidden, weight, targets, reduction=reduction, **options)
    for divisor in (77, torch.tensor([77])):
        check_sharded(hidden, weight, targets, divisor=divisor, **options)
    for frozen in ("hidden", "weight"):
        check_sharded(hidden, weight, targets, frozen=[frozen])
    check_sharded(hidden, weight, targets.clamp(min=0).int(), ignore_index=0, return_stats=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_every_option(ranks, dtype):
    ranks.run(every_option, dtype)


def edges():
    hidden, weight, targets = loss_inputs(60, VOCAB_SIZE, 32, torch.float32)
    for ignored in (torch.full_like(targets, -100), targets[:0]):
        outcome = run_sharded(hidden[: len(ignored)], weight, ignored, label_smoothing=0.1)
        assert outcome.loss == 0
        assert not any(gradient.any() for gradient in outcome.gradients.values())

    tied = weight[:100].repeat(11, 1)
    assert run_sharded(hidden, tied, targets, return_stats=True).stats.argmax.max() < 100

    masked = torch.zeros(VOCAB_SIZE).masked_fill(torch.arange(VOCAB_SIZE) >= 700, -torch.inf)
    for reduction in ("mean", "none"):
        options = {"bias": masked, "return_stats": True, "reduction": reduction}
        check_sharded(hidden, weight, targets.clamp(max=699), **options)

    # A loss near 1e-7 keeps its digits.
    certain = targets.clamp(min=0)
    confident = 50 * weight[certain] / weight[certain].square().sum(1, keepdim=True)
    ours, exact = (run(confident, weight, certain) for run in (run_sharded, run_exactly))
    assert 0 < exact.loss < 1e-2
    assert relative_error(ours.loss, exact.loss) < 1e-4

    filtered = run_sharded(hidden, weight, targets, filter_eps=2**-20)
    exact = run_exactly(hidden, weight, targets)
    assert relative_error(filtered.gradients["hidden"], exact.gradients["hidden"]) < 1e-3


def test_edges(ranks):
    ranks.run(edges)


def faults():
    hidden, weight, targets = loss_inputs(20, VOCAB_SIZE, 32, torch.float32)
    rows = own_rows()
    loss = partial(
        softfuse.linear_cross_entropy, hidden, weight[rows], process_group=dist.group.WORLD
    )
    stray = targets.index_fill(0, torch.tensor(3), VOCAB_SIZE)
    wrong = {
        f"targets holds {VOCAB_SIZE}": partial(loss, stray, vocab_start=rows.start),
        "must cover the vocabulary once": partial(loss, targets, vocab_start=rows.start + 1),
        # Enough for every rank but the last.
        f"class_weight has {VOCAB_SIZE - 1} entries": partial(
            loss, targets, vocab_start=rows.start, class_weight=torch.ones(VOCAB_SIZE - 1)
        ),
        "class_weight has 1101 entries": partial(
            loss, targets, vocab_start=rows.start, class_weight=torch.ones(VOCAB_SIZE + 1)
        ),
    }
    for message, call in wrong.items():
        if hidden.is_cuda:
            assert call().isnan()
        else:
            with pytest.raises(ValueError, match=message):
                call()
    with pytest.raises(ValueError, match="vocab_start is -1"):
        loss(targets, vocab_start=-1)
    with pytest.raises(ValueError, match="label_smoothing is 2"):
        loss(targets, vocab_start=rows.start, label_smoothing=2)


def test_faults_raise_on_every_rank(ranks):
    ranks.run(faults)


def compiled():
    function = torch.compile(softfuse.linear_cross_entropy, fullgraph=True, backend="aot_eager")
    inputs = loss_inputs(50, VOCAB_SIZE, 32, torch.float32)
    check_sharded(*inputs, function=function, label_smoothing=0.1, return_stats=True)


@pytest.mark.parametrize("ranks", [2], indirect=True)
def test_compiled(ranks):
    ranks.run(compiled)


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [2], indirect=True)
def test_ranks_that_share_a_gpu(ranks, gpu):
    ranks.run(every_option, torch.bfloat16)
    ranks.run(edges)
    ranks.run(faults)


def at_huge_logits():
    hidden, weight, targets = loss_inputs(20, VOCAB_SIZE, 32, torch.float32)
    for logit in (1e6, 1e9, -1e12):
        options = {"bias": torch.full((VOCAB_SIZE,), logit), "return_stats": True}
        ours = run_sharded(0 * hidden, weight, targets, **options)
        exact = run_exactly(0 * hidden, weight, targets, return_stats=True)
        assert_float32_close(ours.loss, exact.loss)
        assert_float32_close(ours.stats.entropy, exact.stats.entropy)
        assert relative_error(ours.gradients["hidden"], exact.gradients["hidden"]) < 2e-5


def test_huge_logits(ranks):
    ranks.run(at_huge_logits)


class ShardedLoss(torch.nn.Module):
    def forward(self, *tensors):
        return softfuse.linear_cross_entropy(
            *tensors, process_group=dist.group.WORLD, vocab_start=self.start
        )


def exported(strict):
    hidden, weight, targets = loss_inputs(20, VOCAB_SIZE, 32, torch.float32)
    module = ShardedLoss()
    module.start = own_rows().start
    with torch.no_grad():
        program = torch.export.export(module, (hidden, weight[own_rows()], targets), strict=strict)
    graph = program.module()

    def function(hidden, weight, targets, **_):
        return graph(hidden, weight, targets)

    check_sharded(hidden, weight, targets, function=function)


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("ranks", [2], indirect=True)
def test_exported(ranks, strict):
    ranks.run(exported, strict)


def test_one_rank(one_rank):
    check_sharded(*loss_inputs(300, VOCAB_SIZE, 64), z_loss=0.01, return_stats=True)


def with_apples_options():
    hidden, weight, targets = loss_inputs(20, VOCAB_SIZE + 1, 32, torch.float32)
    options = cut_cross_entropy.VocabParallelOptions.from_vocab(VOCAB_SIZE + 1)
    loss = cut_cross_entropy.linear_cross_entropy(
        hidden, weight[options.start : options.stop], targets, vocab_parallel_options=options
    )
    assert_float32_close(loss, run_exactly(hidden, weight, targets).loss)


def test_with_apples_options(ranks):
    ranks.run(with_apples_options)


def under_fsdp():
    head = softfuse.LinearCrossEntropy(32, VOCAB_SIZE, bias=True, shift=1)
    model = torch.nn.Sequential(torch.nn.Linear(32, 32), head)
    model.forward = lambda hidden, targets: head(model[0](hidden), targets)
    hidden, _, targets = loss_inputs(
        (dist.get_world_size(), 40), VOCAB_SIZE, 32, torch.float32, ignored=0
    )
    logits = head(model[0](hidden))[:, :-1]
    loss = torch.nn.functional.cross_entropy(logits.mT, targets[:, 1:])
    expected = torch.autograd.grad(loss, [*model.parameters()])

    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    fully_shard(head, mesh=mesh)
    fully_shard(model, mesh=mesh)
    for _ in range(2):
        model(hidden[dist.get_rank()], targets[dist.get_rank()]).backward()
    for parameter, gradient in zip(model.parameters(), expected, strict=True):
        assert relative_error(parameter.grad.full_tensor() / 2, gradient) < 2e-5


def test_the_module_under_fsdp(ranks):
    ranks.run(under_fsdp)
