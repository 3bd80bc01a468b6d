"""Each wrong argument of the loss is refused by name."""

import pytest
import torch

import softfuse
from tests.helpers.losses import check_loss, least_scratch, loss_inputs, run_loss


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(1, dtype=dtype).expand(shape)


def ids(*shape):
    return torch.tensor(0).expand(shape)


WRONG = {
    "hidden is float64": lambda: {"hidden": empty(4, 16, dtype=torch.float64)},
    r"hidden has shape \[\]": lambda: {"hidden": torch.tensor(0).bfloat16()},
    "weight is float32; it must be bfloat16": lambda: {"weight": empty(8, 16).float()},
    r"weight has shape \[8, 15\]": lambda: {"weight": empty(8, 15)},
    r"weight has shape \[128\]": lambda: {"weight": empty(128)},
    r"weight has shape \[0\]; it must not be empty": lambda: {"weight": empty(0)},
    r"weight has shape \[0, 16\]; it must not be empty": lambda: {"weight": empty(0, 16)},
    "vocabulary is 16777217": lambda: {"weight": empty(2**24 + 1, 16)},
    "hidden size is 65537": lambda: {"hidden": empty(4, 65537), "weight": empty(8, 65537)},
    "limit for a call is 2147483647": lambda: {"hidden": empty(2**31, 16), "targets": ids(2**31)},
    "targets is float32": lambda: {"targets": torch.zeros(4)},
    r"targets has shape \[5\]": lambda: {"targets": ids(5)},
    r"bias has shape \[7\]": lambda: {"bias": empty(7)},
    "bias is int64": lambda: {"bias": ids(8)},
    r"class_weight has shape \[8, 1\]": lambda: {"class_weight": empty(8, 1)},
    "class_weight needs a gradient": lambda: {"class_weight": torch.ones(8, requires_grad=True)},
    "reduction is 'max'": lambda: {"reduction": "max"},
    "shift is -1": lambda: {"shift": -1},
    "no axis to shift": lambda: {"hidden": empty(16), "targets": torch.tensor(0), "shift": 1},
    "softcap is 0": lambda: {"softcap": 0.0},
    "softcap is a tensor": lambda: {"softcap": torch.ones(())},
    "logit_scale is nan": lambda: {"logit_scale": torch.nan},
    "label_smoothing is 1.5": lambda: {"label_smoothing": 1.5},
    "z_loss is -1": lambda: {"z_loss": -1.0},
    "divisor is given, but reduction": lambda: {"divisor": 2, "reduction": "sum"},
    "divisor is -2": lambda: {"divisor": -2},
    r"divisor has shape \[2\]": lambda: {"divisor": torch.ones(2)},
    "filter_eps is -1": lambda: {"filter_eps": -1.0},
    "filter_eps is 'high'": lambda: {"filter_eps": "high"},
    "max_scratch_bytes is -1": lambda: {"max_scratch_bytes": -1},
    "backend is 'tpu'": lambda: {"backend": "tpu"},
}


@pytest.mark.parametrize("message", WRONG)
def test_wrong_arguments(device, message):
    arguments = {"hidden": empty(4, 16), "weight": empty(8, 16), "targets": ids(4)}
    with pytest.raises(ValueError, match=message):
        softfuse.linear_cross_entropy(**arguments | WRONG[message]())


@pytest.mark.parametrize("name", ["weight", "targets", "bias", "class_weight", "divisor"])
def test_a_tensor_on_another_device(gpu, name):
    arguments = {"hidden": empty(4, 16), "weight": empty(8, 16), "targets": ids(4)}
    arguments |= {"bias": empty(8), "class_weight": empty(8), "divisor": torch.ones(())}
    with pytest.raises(ValueError, match=f"{name} is on cpu"):
        softfuse.linear_cross_entropy(**arguments | {name: arguments[name].cpu()})


def test_a_split_vocabulary_is_not_built_yet():
    with pytest.raises(ValueError, match="no process_group"):
        softfuse.linear_cross_entropy(*loss_inputs(4, 8, 16), vocab_start=8)


def test_too_little_scratch_names_the_least_that_works(device):
    inputs = loss_inputs(300, 700, 64)
    least = least_scratch(*inputs)
    check_loss(*inputs, max_scratch_bytes=least)
    with pytest.raises(ValueError, match=f"is {least - 1}; this call needs at least {least}"):
        run_loss(*inputs, max_scratch_bytes=least - 1)


BAD_TARGETS = [-1, 8, 2**31, 2**32, -(2**40)]


@pytest.mark.parametrize("bad", BAD_TARGETS)
def test_a_bad_target_raises_where_it_is_checked(device, monkeypatch, bad):
    monkeypatch.setenv("SOFTFUSE_CHECK", "1" if device == "cuda" else "0")
    hidden, weight, _ = loss_inputs(2, 8, 16)
    with pytest.raises(ValueError, match=f"targets holds {bad}, at position 1.*from 0 to 7"):
        softfuse.linear_cross_entropy(hidden, weight, torch.tensor([0, bad]))


@pytest.mark.tiny
@pytest.mark.parametrize("bad", BAD_TARGETS)
@pytest.mark.parametrize("filter_eps", [None, 0.5])
def test_a_bad_target_gives_nan_on_the_gpu(gpu, bad, filter_eps):
    hidden, weight, _ = loss_inputs(2, 8, 16)
    inputs = hidden, weight, torch.tensor([0, bad])
    options = {"class_weight": torch.ones(8), "filter_eps": filter_eps, "return_stats": True}
    assert run_loss(*inputs, **options).loss.isnan()
    ours = run_loss(*inputs, **options, reduction="none")
    for per_token in ours.loss, *ours.stats[:3], ours.gradients["hidden"][:, 0]:
        assert per_token.isnan().tolist() == [False, True]
    assert ours.gradients["weight"].isnan().all()
