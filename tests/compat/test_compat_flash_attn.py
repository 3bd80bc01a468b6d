from functools import partial

import numpy as np
import pytest
import torch
from torch.utils.checkpoint import checkpoint

import softfuse
from softfuse.compat import flash_attn
from tests.helpers.checks import assert_same_bits
from tests.helpers.inputs import dense, offsets, packed
from tests.helpers.paging import MIXED, paged

HEADS = (4, 2)


def test_flash_dense_and_its_packed_forms(device):
    qkv = torch.stack(dense(70, 70, batch=2, heads=(4, 4)), 2).requires_grad_()
    q, k, v = qkv.unbind(2)
    slopes = torch.rand(4)
    theirs = 0.0, 0.2, True, (20, 5), 3.0, slopes, True
    expected, lse = softfuse.attention(
        q, k, v, scale=0.2, causal=True, window=(20, 5), softcap=3.0, alibi_slopes=slopes,
        deterministic=True, return_lse=True,
    )  # fmt: skip
    gradient = torch.autograd.grad(expected.sum(), qkv)
    for out in (
        flash_attn.flash_attn_func(q, k, v, *theirs),
        flash_attn.flash_attn_qkvpacked_func(qkv, *theirs),
        flash_attn.flash_attn_kvpacked_func(q, qkv[:, :, 1:], *theirs),
    ):
        assert_same_bits((out, *torch.autograd.grad(out.sum(), qkv)), (expected, *gradient))
    assert_same_bits(flash_attn.flash_attn_func(q, k, v, *theirs, True)[:2], (expected, lse))
    assert_same_bits(flash_attn.flash_attn_func(q, k, v), softfuse.attention(q, k, v))


def test_flash_varlen_and_its_packed_forms(device):
    (q, k, v), ends = packed([30, 0, 90], [30, 0, 90], heads=(2, 2))
    cuts, qkv = ends["cu_seqlens_q"], torch.stack([q, k, v], 1).requires_grad_()
    q, k, v = qkv.unbind(1)
    options = {"causal": True, "deterministic": True}
    expected = softfuse.attention(q, k, v, **options, **ends)
    gradient = torch.autograd.grad(expected.sum(), qkv)
    for out in (
        flash_attn.flash_attn_varlen_func(q, k, v, cuts, cuts, 90, 90, **options),
        flash_attn.flash_attn_varlen_qkvpacked_func(qkv, cuts, 90, **options),
        flash_attn.flash_attn_varlen_kvpacked_func(q, qkv[:, 1:], cuts, cuts, 90, 90, **options),
    ):
        assert_same_bits((out, *torch.autograd.grad(out.sum(), qkv)), (expected, *gradient))

    q, k, v, table, cuts, lengths = tensors = paged(MIXED, heads=HEADS)
    key_cuts = torch.cat([lengths.new_zeros(1), lengths.cumsum(0)])
    out = flash_attn.flash_attn_varlen_func(q, k, v, cuts, key_cuts, 150, 700, block_table=table)
    assert_same_bits(out, softfuse.paged_attention(*tensors, causal=False))


def test_a_missing_kv_is_named():
    q, cuts = torch.zeros(1, 4, 3, 2, 8), torch.tensor([0, 4])
    with pytest.raises(ValueError, match="softfuse: kv is None"):
        flash_attn.flash_attn_kvpacked_func(q, None)
    with pytest.raises(ValueError, match="softfuse: kv is None"):
        flash_attn.flash_attn_varlen_kvpacked_func(q[0], None, cuts, cuts, 4, 4)


JOINED = {
    "qkv": flash_attn.flash_attn_qkvpacked_func,
    "kv": lambda qkv, **rest: flash_attn.flash_attn_kvpacked_func(
        qkv[:, :, 0], qkv[:, :, 1:], **rest
    ),
}
WRAPPERS = {
    "autocast": lambda call, device: torch.autocast(device, torch.float16)(call),
    "checkpoint": lambda call, _: partial(checkpoint, call, use_reentrant=False),
    "compile": lambda call, _: torch.compile(call, fullgraph=True, backend="aot_eager"),
    "vmap": lambda call, _: lambda qkv: torch.vmap(call)(qkv[None])[0],
}


@pytest.mark.parametrize("form", JOINED)
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_flash_packed_forms_under_pytorchs_tools(device, form, wrapper):
    qkv = torch.stack(dense(20, 20, heads=(2, 2)), 2).requires_grad_()

    def results(call):
        wrapped = WRAPPERS[wrapper](call, device)
        out = wrapped(qkv)
        return wrapped(qkv.detach()), out, *torch.autograd.grad(out.square().sum(), qkv)

    assert_same_bits(
        results(lambda qkv: JOINED[form](qkv, deterministic=True)),
        results(lambda qkv: softfuse.attention(*qkv.unbind(2), deterministic=True)),
    )


@pytest.mark.parametrize("form", JOINED)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("axes", [(2, 0, 1, 3, 4), (0, 1, 3, 2, 4), (0, 1, 3, 4, 2)], ids=str)
def test_flash_packed_forms_take_any_strides(device, form, dtype, axes):
    qkv = torch.stack(dense(20, 20, batch=2, heads=(2, 2), dtype=dtype), 2)
    view = torch.empty_permuted(qkv.shape, axes, dtype=dtype).copy_(qkv)
    assert_same_bits(JOINED[form](view), softfuse.attention(*qkv.unbind(2)))
    assert JOINED[form](view[:0]).shape == (0, 20, 2, 64)


@pytest.mark.parametrize("form", JOINED)
def test_flash_packed_forms_keep_autograds_guards(form):
    qkv = torch.stack(dense(5, 5), 2).requires_grad_().clone()
    (gradient,) = torch.autograd.grad(JOINED[form](qkv).sum(), qkv, create_graph=True)
    with pytest.raises(NotImplementedError, match="no second derivatives"):
        gradient.sum().backward()
    out = JOINED[form](qkv)
    qkv[:, :, 2] = 0
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()
    with pytest.raises(ValueError, match=rf"softfuse: {form} has shape .* must be \[B, S, "):
        JOINED[form](qkv[:, :, :2])
    with pytest.raises(ValueError, match="q is "):
        JOINED[form](qkv.cfloat())


WINDOWS = {
    "list": lambda: [7, 3],
    "tensor": lambda: torch.tensor([7, 3]),
    "tensors": lambda: (torch.tensor(7), torch.tensor(3, dtype=torch.int32)),
    "numpy ints": lambda: (np.int64(7), np.int32(3)),
    "array": lambda: np.array([7, 3]),
}


def every_function(qkv, **options):
    q, k, v = qkv.unbind(2)
    cuts = offsets([20])
    both = cuts, cuts, 20, 20
    table = torch.zeros(1, 1, dtype=torch.int32)
    return [
        flash_attn.flash_attn_func(q, k, v, **options),
        flash_attn.flash_attn_qkvpacked_func(qkv, **options),
        flash_attn.flash_attn_kvpacked_func(q, qkv[:, :, 1:], **options),
        flash_attn.flash_attn_varlen_func(q[0], k[0], v[0], *both, **options),
        flash_attn.flash_attn_varlen_func(q[0], k, v, *both, block_table=table, **options),
        flash_attn.flash_attn_varlen_qkvpacked_func(qkv[0], cuts, 20, **options),
        flash_attn.flash_attn_varlen_kvpacked_func(q[0], qkv[0, :, 1:], *both, **options),
        flash_attn.flash_attn_with_kvcache(q, k, v, **options),
    ]


@pytest.mark.parametrize("form", WINDOWS)
def test_a_window_is_any_two_integers(device, form):
    qkv = torch.stack(dense(20, 20), 2)
    outs = every_function(qkv, window_size=WINDOWS[form]())
    assert_same_bits(outs, every_function(qkv, window_size=(7, 3)))
    assert_same_bits(outs[0], softfuse.attention(*qkv.unbind(2), window=(7, 3)))


def test_numbers_may_be_tensors_and_any_negative_side_is_unbounded(device):
    qkv = torch.stack(dense(20, 20), 2)
    numbers = {"softmax_scale": 0.25, "softcap": 2.0}
    tensors = {name: torch.tensor(number) for name, number in numbers.items()}
    assert_same_bits(
        every_function(qkv, window_size=(-5, -2), **tensors), every_function(qkv, **numbers)
    )


def test_dropout(device):
    q, k, v = dense(50, 50)

    def seeded(function, *arguments, **options):
        torch.manual_seed(1)
        return function(*arguments, **options)

    expected = seeded(softfuse.attention, q, k, v, dropout_p=0.3)
    assert not torch.equal(expected, softfuse.attention(q, k, v))
    assert torch.equal(seeded(flash_attn.flash_attn_func, q, k, v, 0.3), expected)
    qkv, offsets = torch.stack([q, k, v], 2), torch.tensor([0, 50])
    packed = seeded(flash_attn.flash_attn_varlen_qkvpacked_func, qkv[0], offsets, 50, 0.3)
    torch.testing.assert_close(packed, expected[0])


def test_flash_refuses_by_name():
    q, k, v = dense(2, 2)
    with pytest.raises(NotImplementedError, match="dropout_p"):
        flash_attn.flash_attn_func(q, k, v, 0.1, return_attn_probs=True)
    for window in (3, (1, 2, 3), (1.5, 2), torch.ones(2), torch.tensor(3)):
        with pytest.raises(ValueError, match="window_size is"):
            flash_attn.flash_attn_func(q, k, v, window_size=window)
    with pytest.raises(ValueError, match="needs a gradient"):
        flash_attn.flash_attn_func(q, k, v, softmax_scale=torch.ones((), requires_grad=True))


@pytest.mark.parametrize("is_compiled", [False, True])
def test_a_block_table_runs_with_gradients_on_and_raises_for_them(device, is_compiled):
    q, k, v, table, cuts, lengths = tensors = paged(MIXED, heads=HEADS)
    expected = softfuse.paged_attention(*tensors, causal=False, return_lse=True)
    key_cuts = offsets(lengths.tolist())

    def attend(q):
        return flash_attn.flash_attn_varlen_func(
            q, k, v, cuts, key_cuts, 150, 700, block_table=table, return_attn_probs=True
        )[:2]

    call = WRAPPERS["compile"](attend, device) if is_compiled else attend
    for index in range(2):
        results = call(q.requires_grad_())
        assert_same_bits(results, expected)
        with pytest.raises(NotImplementedError, match="block_table has no gradient"):
            results[index].sum().backward()
