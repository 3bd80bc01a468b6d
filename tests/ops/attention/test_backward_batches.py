"""The backward pass over batches of many short sequences, and over bad offsets."""

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

import softfuse
from tests.helpers import inputs
from tests.helpers.checks import assert_same_bits, peak_bytes
from tests.helpers.gradients import differentiate, run_backward, upstream_for

# With these, some tens of sequences fill the room that padding may take.
MANY_HEADS = {"heads": (128, 4), "dims": (64, 8)}


@pytest.mark.parametrize("dtype", [*inputs.HALVES, torch.float32], ids=str)
@pytest.mark.parametrize("bias_shape", [(3, 5), (171, 1, 3, 5), (171, 1, 3, 1)], ids=str)
def test_a_dense_batch_in_chunks_equals_its_parts(backend, dtype, bias_shape):
    q, k, v = inputs.dense(3, 5, batch=171, dtype=dtype, **MANY_HEADS)
    q[100] *= 1000
    upstream = upstream_for(q, v, of_lse=True)
    bias, slopes = torch.randn(bias_shape), torch.rand(171, 128)
    options = {"sinks": torch.randn(128), "deterministic": True, **backend}

    def run(part):
        own = {"bias": bias if bias.dim() == 2 else bias[part], "alibi_slopes": slopes[part]}
        return run_backward(
            q[part], k[part], v[part], [t[part] for t in upstream], **own, **options
        )

    parts = [run(slice(first, first + 19)) for first in range(0, 171, 19)]
    for name, gradient in run(slice(None)).items():
        is_shared = name == "sinks" or (name == "bias" and bias.dim() == 2)
        expected = [part[name] for part in parts]
        expected = sum(expected) if is_shared else torch.cat(expected)
        assert (gradient - expected).float().norm() <= 1e-3 * expected.float().norm(), name


@pytest.mark.parametrize("dtype", [*inputs.HALVES, torch.float32], ids=str)
@pytest.mark.parametrize("deterministic", [False, True])
def test_a_packed_batch_in_chunks_is_right(backend, dtype, deterministic):
    queries, keys = torch.randint(4, (2, 200)).tolist()
    queries[150], keys[150] = 140, 270
    tensors, offsets = inputs.packed(queries, keys, padding=3, dtype=dtype, **MANY_HEADS)
    upstream = upstream_for(tensors[0], tensors[2])
    options = {"sinks": torch.randn(128), **offsets}
    ours = run_backward(*tensors, upstream, deterministic=deterministic, **options, **backend)
    reference = softfuse.reference.attention
    exact = differentiate(reference, *tensors, upstream, dtype=torch.float64, **options)
    for name, gradient in exact.items():
        error = (ours[name] - gradient).reshape(len(gradient), -1).norm(dim=1)
        size = gradient.reshape(len(gradient), -1).norm(dim=1)
        assert (error <= 4 * max(torch.finfo(dtype).eps, 1e-5) * (size + size.mean())).all(), name


def backward_peak(function, q, k, v, **options):
    leaves = [tensor.requires_grad_() for tensor in (q, k, v)]

    def step():
        out = function(*leaves, **options)
        torch.autograd.grad(out, leaves, out.detach())

    return peak_bytes(step)


@pytest.mark.slow
def test_many_keys_under_grouped_heads_take_little_workspace(gpu):
    q, k, v = inputs.dense(1 << 15, 1 << 18, heads=(8, 1), dims=(128, 128))
    assert backward_peak(softfuse.attention, q, k, v) < 2 * (q.nbytes + k.nbytes + v.nbytes) + (
        128 << 20
    )


@pytest.mark.slow
def test_short_sequences_take_about_what_pytorch_takes(gpu, backend_name):
    tensors = inputs.dense(4, 4, batch=60000, heads=(8, 8))
    ours = backward_peak(softfuse.attention, *tensors, backend=backend_name)
    heads_first = [tensor.detach().transpose(1, 2) for tensor in tensors]
    assert ours <= 1.5 * backward_peak(scaled_dot_product_attention, *heads_first)
    assert ours <= 5.5 * tensors[0].nbytes


@pytest.mark.parametrize("lengths", [[2, 0, 3, 1], [0] * 999 + [500]], ids=["short", "empty"])
def test_the_workspace_follows_the_real_tokens(backend, lengths):
    lengths = lengths * (
        100_000 // len(lengths) if torch.get_default_device().type == "cuda" else 2
    )
    lengths += [0] * (20_000 - len(lengths))
    tensors, offsets = inputs.packed(lengths, lengths, heads=(8, 8))
    peak = backward_peak(softfuse.attention, *tensors, **offsets, **backend)
    assert peak <= 7.5 * tensors[0].nbytes + (160 << 20)


# The wrong argument, and the sequences that it spoils.
BAD_OFFSETS = [
    ("cu_seqlens_q", [0, 10, 210, 215, -1], [3]),
    ("cu_seqlens_q", [0, -1, 210, 215, 220], [0, 1]),
    ("cu_seqlens_q", [3, 10, 210, 215, 220], [0]),
    ("cu_seqlens_k", [0, 10, 2**31 - 1, 215, 220], [1, 2]),
    ("cu_seqlens_k", [0, 10, 210, 2, 220], [2, 3]),
    ("max_seqlen_q", 199, [1]),
    ("max_seqlen_k", 199, [1]),
]


@pytest.mark.tiny
@pytest.mark.parametrize(("name", "value", "spoiled"), BAD_OFFSETS)
def test_a_bad_offset_spoils_only_its_own_sequences(
    gpu, family_shape, name, value, spoiled, backend_name
):
    lengths = [10, 200, 5, 5]
    (q, k, v), sound = inputs.packed(lengths, lengths, heads=(2, 1), **family_shape)
    sound |= {"sinks": torch.ones(2), "deterministic": True, "backend": backend_name}
    upstream = upstream_for(q, v)

    def run(options):
        out = softfuse.attention(q, k, v, **options)
        return {"out": out, **run_backward(q, k, v, upstream, **options)}

    expected = run(sound)
    expected["sinks"].fill_(torch.nan)
    for result in ("out", "q", "k", "v"):
        for sequence in spoiled:
            expected[result].split(lengths)[sequence].fill_(torch.nan)
    assert_same_bits(run(sound | {name: torch.tensor(value) if "cu_" in name else value}), expected)
