import peft
import pytest
import torch
from trl.kernels import ChunkedLogProbFunction
from trl.kernels.chunked_divergence import ChunkedDivergenceFunction

from softfuse.integrations import transformers
from softfuse.integrations.trl import _kernels, patch
from tests.helpers.losses import loss_inputs, relative_error
from tests.helpers.models import Seen, tokens
from tests.helpers.trainers import logs_of, make_trainer

# Three steps of two batches each.
BATCHES = 6


def train(trainer):
    """What it did, and how each weight changed."""
    before = [parameter.detach().clone() for parameter in trainer.model.parameters()]
    with Seen() as seen:
        trainer.train()
    changes = [
        (p.detach() - old).flatten()
        for p, old in zip(trainer.model.parameters(), before, strict=True)
    ]
    return seen, torch.cat(changes)


def forbid_their_kernels(monkeypatch):
    for function in ChunkedLogProbFunction, ChunkedDivergenceFunction:
        monkeypatch.setattr(function, "apply", lambda *_: pytest.fail("TRL's own kernel ran"))


@pytest.mark.parametrize(
    ("name", "calls", "changes"),
    [
        ("SFT", BATCHES, {}),
        ("SFT", BATCHES, {"kind": "gemma2", "loss_type": "dft", "gradient_checkpointing": True}),
        (
            "SFT",
            BATCHES,
            {"kind": "granite", "peft_config": peft.LoraConfig(target_modules=["v_proj"])},
        ),
        ("DPO", 2 * BATCHES, {"kind": "cohere"}),
        ("DPO", 3 * BATCHES, {"kind": "gemma2", "use_weighting": True}),
        ("KTO", 4 * BATCHES, {}),
        ("GRPO", 2 * BATCHES, {}),
        ("GRPO", 2 * BATCHES, {"kind": "gemma2", "entropy_coef": 0.1}),
        ("RLOO", 3 * BATCHES, {}),
        ("Distillation", BATCHES, {"beta": 0.0}),
        ("Distillation", BATCHES, {"beta": 0.4, "kind": "gemma2"}),
        ("Distillation", BATCHES, {"beta": 1.0, "kind": "cohere"}),
    ],
    ids=lambda value: "-".join(value) if isinstance(value, dict) else None,
)
def test_a_patched_trainer_trains_and_logs_like_the_original(
    tmp_path, monkeypatch, name, calls, changes
):
    original = make_trainer(name, tmp_path, **changes)
    _, expected = train(original)
    ours = patch(make_trainer(name, tmp_path, **changes))
    forbid_their_kernels(monkeypatch)
    seen, actual = train(ours)

    assert (
        seen.calls("linear_kl_divergence" if name == "Distillation" else "linear_log_probs")
        == calls
    )
    assert seen.calls("attention") >= 2 * BATCHES
    assert (2, "entropy") in logs_of(ours)
    assert logs_of(ours) == pytest.approx(logs_of(original), rel=1e-3, abs=2e-5)
    assert relative_error(actual, expected) < 1e-3


def test_under_mixed_precision_the_reference_model_is_served_and_still_cast(tmp_path, monkeypatch):
    original = make_trainer("DPO", tmp_path, bf16=True)
    _, expected = train(original)
    ours = patch(patch(make_trainer("DPO", tmp_path, bf16=True)))
    forbid_their_kernels(monkeypatch)
    seen, actual = train(ours)
    assert seen.calls("linear_log_probs") == 2 * BATCHES
    # At first the two models are one, so the same arithmetic gives the same bits.
    assert logs_of(ours)[0, "rewards/chosen"] == 0
    assert relative_error(actual, expected) < 0.1


def test_only_that_trainer_changes(tmp_path):
    ours, other = (make_trainer("SFT", tmp_path) for _ in range(2))
    patch(ours)
    assert not any(name.startswith("softfuse") for name in train(other)[0].operators)


@pytest.mark.parametrize("part", ["attention", "loss"])
def test_a_part_may_be_left_alone(tmp_path, part):
    seen, _ = train(patch(make_trainer("SFT", tmp_path), **{part: False}))
    assert (seen.calls("attention") > 0) == (part != "attention")
    assert (seen.calls("linear_log_probs") > 0) == (part != "loss")


@pytest.mark.parametrize("name", ["SFT", "Distillation"])
def test_options_reach_the_operators(tmp_path, name):
    with pytest.raises(ValueError, match="max_scratch_bytes is 5"):
        patch(patch(make_trainer(name, tmp_path)), max_scratch_bytes=5).train()


def test_the_models_own_loss_still_works(tmp_path):
    trainer = make_trainer("SFT", tmp_path)
    ids = tokens().to(trainer.model.device)
    expected = trainer.model(ids, labels=ids).loss
    transformers.patch(patch(trainer).model)
    assert relative_error(trainer.model(ids, labels=ids).loss, expected) < 1e-5
    assert train(trainer)[0].calls("linear_log_probs") == BATCHES


@pytest.mark.parametrize("support", [None, 6, 4200])
@pytest.mark.parametrize("has_scores", [False, True])
def test_the_kernel_gives_what_trls_does(support, has_scores):
    hidden, weight, _ = loss_inputs(9, 5000, 16, torch.float32)
    leaves = [tensor.requires_grad_() for tensor in (hidden, weight, torch.randn(5000))]
    ids = torch.rand(9, 5000).argsort()[:, : support or 6]
    ids[::2, -2:] = -1
    arguments = (
        *leaves, ids[:, 1], 0.7, 1024, 9.0, 1.5, _kernels.LogProbs.OUTPUTS,
        ids if support else None, ids[:, -3:] if has_scores else None,
    )  # fmt: skip

    def results(kernel):
        given = [result for result in kernel.apply(*arguments) if result is not None]
        total = sum(result.sin().sum() for result in given if result.requires_grad)
        return *given, *torch.autograd.grad(total, leaves)

    torch.testing.assert_close(
        results(_kernels.LogProbs({})), results(ChunkedLogProbFunction), rtol=1e-4, atol=1e-4
    )


def test_what_is_not_recognised_raises(tmp_path, monkeypatch):
    trainer = make_trainer("SFT", tmp_path)
    with pytest.raises(TypeError, match="trainer is a LlamaForCausalLM"):
        patch(trainer.model)
    with pytest.raises(TypeError, match="no option 'z_loss'"):
        patch(trainer, z_loss=0.1)
    with monkeypatch.context() as newer:
        newer.setattr(ChunkedLogProbFunction, "forward", lambda ctx, hidden, top_p: None)
        with pytest.raises(
            NotImplementedError, match=r"takes hidden, top_p\. TRL is .* loss=False"
        ):
            patch(trainer)
    del trainer.model.forward
    with pytest.raises(NotImplementedError, match="does not use _ChunkedLogProbFunction"):
        patch(trainer)
    assert trainer.model.config._attn_implementation == "eager"
    trainer.model.lm_head.weight = torch.nn.Parameter(torch.zeros(9, 9, dtype=torch.uint8), False)
    with pytest.raises(NotImplementedError, match=r"quantised.*loss=False"):
        patch(trainer)
