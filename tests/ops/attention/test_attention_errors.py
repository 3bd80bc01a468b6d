"""Bad input gets an error that names it, and corrupts nothing."""

import re

import pytest
import torch

import softfuse
from tests.helpers import inputs
from tests.helpers.checks import assert_same_bits, automatic_backend, run_guarded


def zeros(*shape, dtype=torch.bfloat16):
    return torch.zeros(shape, dtype=dtype)


def cuts(*values):
    return {"cu_seqlens_q": torch.tensor(values), "cu_seqlens_k": torch.tensor(values)}


def flat():
    return {"q": zeros(5, 4, 16), "k": zeros(7, 2, 16), "v": zeros(7, 2, 8)}


WRONG = {
    "q is float64; it must be bfloat16, float16, float32 or": lambda: {"q": zeros(1).double()},
    "q is of another type": lambda: {"q": zeros(2, 5, 4, 16, dtype=torch.complex64)},
    "k is float16; it must be bfloat16, like q": lambda: {"k": zeros(2, 7, 2, 16).half()},
    "q has shape [5, 4, 16]; it must be [B, Sq, Hq, D]": lambda: {"q": zeros(5, 4, 16)},
    "k has shape [2, 7, 2, 8]; it must be [B, Sk, Hkv, D]": lambda: {"k": zeros(2, 7, 2, 8)},
    "k has shape [1, 7, 2, 16]": lambda: {"k": zeros(1, 7, 2, 16)},
    "v has shape [2, 6, 2, 8]": lambda: {"v": zeros(2, 6, 2, 8)},
    "q has 3 heads and k has 2": lambda: {"q": zeros(2, 5, 3, 16)},
    "head dim is 1025; it must be from 1 to 1024": lambda: {"q": zeros(2, 5, 4, 1025)},
    "head dim is 0": lambda: {"v": zeros(2, 7, 2, 0)},
    "length is 2147483648": lambda: {"q": zeros(1).expand(2, 2**31, 4, 16)},
    "the limit for a call is 2147483647": lambda: {"q": zeros(1).expand(2, 2**30, 4, 16)},
    "k is None; it must be a tensor": lambda: {"k": None},
    "v is None; it must be a tensor": lambda: {"v": None},
    "scale is a tensor; it must be a number": lambda: {"scale": torch.tensor(0.5)},
    "window is (None, 0)": lambda: {"window": (None, 0)},
    "scale is nan": lambda: {"scale": float("nan")},
    "softcap is 0; it must be positive": lambda: {"softcap": 0.0},
    "softcap is 1e+21": lambda: {"softcap": 1e21},
    "window is (-2, 0)": lambda: {"window": (-2, 0)},
    "window is 4; it must be None or (left, right)": lambda: {"window": 4},
    "alibi_slopes has shape [2]": lambda: {"alibi_slopes": torch.ones(2)},
    "sinks is int64": lambda: {"sinks": torch.arange(4)},
    "sinks has shape [2, 4]": lambda: {"sinks": torch.ones(2, 4)},
    "bias has shape [5, 6]; it must broadcast": lambda: {"bias": torch.ones(5, 6)},
    "bias is uint8": lambda: {"bias": zeros(5, 7, dtype=torch.uint8)},
    "bias has 9 axes": lambda: {"bias": zeros(*[1] * 9)},
    "bias is given with cu_seqlens_q": lambda: flat() | cuts(0, 5) | {"bias": torch.ones(1)},
    "only cu_seqlens_q is given": lambda: {"cu_seqlens_q": torch.tensor([0, 5])},
    "cu_seqlens_q is float32": lambda: flat() | cuts(0.0, 5.0),
    "cu_seqlens_k has shape [3]": lambda: flat() | cuts(0, 5) | {"cu_seqlens_k": torch.arange(3)},
    "max_seqlen_q is given without": lambda: {"max_seqlen_q": 5},
    "max_seqlen_k is -1": lambda: flat() | cuts(0, 5) | {"max_seqlen_k": -1},
    "precision is given, but q is bfloat16": lambda: {"precision": "tf32"},
    "precision is 'high'": lambda: {"precision": "high"},
    "backend is 'rocm'": lambda: {"backend": "rocm"},
    "deterministic is 'yes'": lambda: {"deterministic": "yes"},
    "out has shape [2, 5, 4, 16]": lambda: {"out": zeros(2, 5, 4, 16)},
    "out is float32": lambda: {"out": zeros(2, 5, 4, 8).float()},
    "of an output must not overlap": lambda: {"out": zeros(8).expand(2, 5, 4, 8)},
    "out overlaps q": lambda: {"q": (q := zeros(2, 5, 4, 16)), "out": q[..., 8:]},
    "a tensor needs a gradient": lambda: {"sinks": torch.ones(4, requires_grad=True)},
}


@pytest.mark.parametrize("message", WRONG)
def test_wrong_arguments(device, message):
    q, k, v = inputs.dense(5, 7, batch=2, heads=(4, 2), dims=(16, 8))
    out = zeros(2, 5, 4, 8)
    with pytest.raises(ValueError, match=re.escape(message)):
        softfuse.attention(**{"q": q, "k": k, "v": v, "out": out} | WRONG[message]())
    assert (out == 0).all()


def test_a_forced_backend_must_fit(device):
    tensors = inputs.dense(4, 4)
    own, other = ("cpu", "sm90") if device == "cpu" else (automatic_backend(device), "cpu")
    assert softfuse.explain(softfuse.attention, *tensors, backend=own).backend == own
    with pytest.raises(ValueError, match=f'backend is "{other}", which needs'):
        softfuse.attention(*tensors, backend=other)


def test_tensors_on_two_devices(gpu):
    with pytest.raises(ValueError, match="sinks is on cpu; it must be on cuda:0"):
        softfuse.attention(*inputs.dense(4, 4), sinks=torch.ones(1, device="cpu"))


# The argument, its wrong value, and the rows that must turn NaN on a GPU.
BAD_OFFSETS = [
    ("cu_seqlens_k", [0, 10, 210, 221], slice(210, 220)),
    ("cu_seqlens_k", [0, 10, -5, 220], slice(10, 220)),
    ("cu_seqlens_k", [0, 10, 2**32 + 210, 220], slice(10, 220)),
    ("cu_seqlens_k", [1, 10, 210, 220], slice(0, 10)),
    ("cu_seqlens_q", [0, 10, 210, 2**31 - 1], slice(210, 220)),
    ("cu_seqlens_q", [0, 10, 210, 100], slice(10, 220)),
    ("cu_seqlens_q", [-1, 10, 210, 220], slice(0, 10)),
    ("cu_seqlens_q", [0, -1, 210, 220], slice(0, 210)),
    ("max_seqlen_q", 199, slice(10, 210)),
    ("max_seqlen_k", 199, slice(10, 210)),
]


def spoil(name, value, **shape):
    tensors, options = inputs.packed([10, 200, 10], [10, 200, 10], **shape)
    return tensors, options, options | {name: torch.tensor(value) if "cu_" in name else value}


@pytest.mark.parametrize(("name", "value"), [case[:2] for case in BAD_OFFSETS])
def test_bad_offsets_raise_where_they_are_checked(device, monkeypatch, name, value):
    if device == "cuda":
        monkeypatch.setenv("SOFTFUSE_CHECK", "1")
    tensors, sound, spoiled = spoil(name, value)
    softfuse.attention(*tensors, **sound)
    with pytest.raises(ValueError, match=name):
        softfuse.attention(*tensors, **spoiled)


@pytest.mark.tiny
@pytest.mark.parametrize(("name", "value", "rows"), BAD_OFFSETS)
def test_bad_offsets_give_nan_where_they_are_not(gpu, family_shape, name, value, rows):
    tensors, sound, spoiled = spoil(name, value, **family_shape)
    out, lse = softfuse.attention(*tensors, **sound, return_lse=True)
    out[rows] = lse[:, rows] = torch.nan
    assert_same_bits(run_guarded(softfuse.attention, *tensors, **spoiled), (out, lse))
    assert_same_bits(softfuse.attention(*tensors, **spoiled, out=torch.zeros_like(out)), out)
