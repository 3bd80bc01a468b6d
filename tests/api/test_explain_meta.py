"""`explain` from shapes and types alone."""

import pytest
import torch

import softfuse

BACKENDS = ["cpu", *(["sm80", "sm90"] if softfuse.built_with_cuda() else [])]


def paged(dim=128, value_dim=None, pages=40, dtype=torch.bfloat16):
    q, k_cache = torch.empty(8, 16, dim, dtype=dtype), torch.empty(pages, 16, 1, dim, dtype=dtype)
    v_cache = torch.empty_like(k_cache) if value_dim is None else k_cache[..., :value_dim]
    indices = (torch.empty(shape, dtype=torch.int32) for shape in ((8, 5), 9, 8))
    return softfuse.paged_attention, q, k_cache, v_cache, *indices


def dense(dim=64):
    return softfuse.attention, *torch.empty(3, 2, 300, 4, dim, dtype=torch.float16)


def log_probs():
    head = torch.empty(300, 64), torch.empty(9000, 64)
    return softfuse.linear_log_probs, *head, torch.empty(300, 4, dtype=torch.int64)


def loss_with_gradients():
    head = torch.empty(300, 64, requires_grad=True), torch.empty(9000, 64, requires_grad=True)
    return softfuse.linear_cross_entropy, *head, torch.empty(300, dtype=torch.int64)


CALLS = [paged, lambda: paged(576, 512), dense, lambda: dense(512), log_probs, loss_with_gradients]


@pytest.mark.parametrize("call", CALLS)
def test_it_says_what_it_says_of_real_tensors(backend, call):
    expected = softfuse.explain(*call(), **backend)
    with torch.device("meta"):
        actual = softfuse.explain(*call(), backend=expected.backend)
    assert actual.kernel == expected.kernel
    if expected.backend == "cpu":
        assert actual == expected


@pytest.mark.parametrize("name", BACKENDS)
@pytest.mark.parametrize("call", [*CALLS, lambda: paged(pages=1 << 26)])
def test_it_needs_neither_the_device_nor_the_memory(name, call):
    with torch.device("meta"):
        assert softfuse.explain(*call(), backend=name).backend == name


@pytest.mark.parametrize("name", BACKENDS)
def test_what_is_not_served_raises_with_the_reason(name):
    with torch.device("meta"), pytest.raises(ValueError, match="q is float32"):
        softfuse.explain(*paged(dtype=torch.float32), backend=name)


def test_the_back_end_must_be_named_and_every_tensor_be_meta():
    with torch.device("meta"):
        call = paged()
    with pytest.raises(ValueError, match="backend must be named"):
        softfuse.explain(*call)
    with pytest.raises(ValueError, match="on cpu and meta"):
        softfuse.explain(*call, sinks=torch.zeros(16), backend="cpu")
