"""`softfuse.Mask`, and the boolean bias that becomes one."""

import dataclasses

import pytest
import torch
from torch.nn.attention.flex_attention import BlockMask, create_block_mask

import softfuse
from softfuse import Mask, _mask
from tests.helpers import inputs, masks
from tests.helpers.checks import assert_same_bits, capture, check_attention, peak_bytes
from tests.helpers.gradients import check_both_passes


def test_each_head_dim(backend, shape):
    tensors = inputs.dense(330, 500, batch=2, heads=(4, 2), **shape)
    check_both_passes(*tensors, mask=Mask.from_tensor(masks.patchy(330, 500, (2, 1))), **backend)


@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize(
    "block_size", [(64, 64), (16, 16), (100, 37), (128, 128), (7, 3), (999, 1)], ids=str
)
def test_any_block_size(backend, block_size, deterministic):
    mask = masks.random_blocks(block_size, 400, 610)
    tensors = inputs.dense(400, 610, heads=(2, 1), dims=(128, 128))
    check_both_passes(*tensors, mask=mask, deterministic=deterministic, **backend)


@pytest.mark.parametrize("lengths", [(257, 383), (383, 257)], ids=str)
@pytest.mark.parametrize("option", ["none", "scores", "causal"])
def test_a_short_last_block_beside_a_kept_one(backend, family_shape, lengths, option):
    """Its tile's other places lie over the block before, whose rows must not count twice."""
    options = {
        "none": {},
        "scores": {"alibi_slopes": torch.full((4,), 0.01), "sinks": torch.ones(4)},
        "causal": {"causal": True, "deterministic": True},
    }[option]
    keep = torch.tensor([[1, 0, 1], [0, 1, 1], [1, 1, 1]]).bool()
    # Very negative scores overflow P there. Float32 is judged more finely than they allow.
    kind = "normal" if family_shape["dtype"] == torch.float32 else "shifted"
    tensors = inputs.harden(kind, *inputs.dense(*lengths, heads=(4, 1), **family_shape))
    check_both_passes(
        *tensors, mask=Mask.from_blocks(keep, (128, 128), *lengths), **options, **backend
    )


@pytest.mark.parametrize("deterministic", [False, True])
def test_each_head_has_its_own(backend, family_shape, deterministic):
    tensors = inputs.dense(260, 400, batch=2, heads=(6, 2), **family_shape)
    mask = Mask.from_tensor(masks.patchy(260, 400, (2, 6)))
    check_both_passes(*tensors, mask=mask, deterministic=deterministic, **backend)


@pytest.mark.parametrize("block_size", [(32, 32), (200, 200)], ids=str)
def test_all_kinds_of_mask_at_once(backend, family_shape, block_size):
    check_both_passes(
        *inputs.dense(300, 500, batch=2, heads=(4, 2), **family_shape),
        mask=masks.random_blocks(block_size, 300, 500, (1, 4), density=0.8),
        bias=~masks.patchy(300, 500, (2, 1)),
        key_spans=masks.dense_spans("prefix", 2, 300, 500),
        window=(350, 40),
        dropout_p=0.2,
        dropout_seed=1,
        **backend,
    )


def test_long_rows_of_blocks(backend):
    """Most of each row is skipped without a look at its single blocks."""
    keep = torch.zeros(2, 1100, dtype=torch.bool)
    keep[0, [3, 700]] = keep[1, [255, 256, 1099]] = True
    check_both_passes(
        *inputs.dense(100, 17590), mask=Mask.from_blocks(keep, (64, 16), 100, 17590), **backend
    )


@pytest.mark.parametrize("form", ["blocks", "tensor", "bias"])
@pytest.mark.parametrize("deterministic", [False, True])
def test_keys_that_no_query_keeps_may_hold_nan(backend, family_shape, form, deterministic):
    q, k, v = inputs.dense(200, 650, heads=(2, 1), **family_shape)
    keep = torch.rand(3, 10) < 0.7
    keep[:, [0, 3, 6, 7]] = False
    mask = Mask.from_blocks(keep, (70, 65), 200, 650)
    dense = mask.to_tensor()
    is_dead = ~dense[0, 0].any(0)
    k[:, is_dead] = v[:, is_dead] = torch.nan
    options = {
        "blocks": {"mask": mask},
        "tensor": {"mask": Mask.from_tensor(dense)},
        "bias": {"bias": dense},
    }
    gradients = check_both_passes(q, k, v, **options[form], deterministic=deterministic, **backend)
    assert not gradients["k"][:, is_dead].any()


@pytest.mark.parametrize(
    "axes", [(2, 1, 1, 300), (1, 4, 150, 1), (150, 300), (300,), (), (2, 4, 150, 300)], ids=str
)
@pytest.mark.parametrize("is_expanded", [False, True])
def test_a_boolean_bias_that_broadcasts(backend, axes, is_expanded):
    bias = torch.rand(axes) < 0.7 if axes else torch.tensor(True)
    bias = bias.expand(2, 4, 150, 300) if is_expanded else bias
    check_both_passes(*inputs.dense(150, 300, batch=2, heads=(4, 2)), bias=bias, **backend)


@pytest.mark.parametrize("options", [{}, {"causal": True}, {"softcap": 9.0}], ids=str)
@pytest.mark.parametrize("dims", [(64, 64), (128, 128), (256, 256)], ids=str)
def test_key_padding(backend, dims, options):
    kept = torch.tensor([[0, 400], [0, 0], [0, 273], [37, 400], [70, 90], [128, 256], [0, 1]])
    keys = torch.arange(400)
    bias = ((kept[:, :1] <= keys) & (keys < kept[:, 1:]))[:, None, None]
    bias[0, ..., 200] = False
    tensors = inputs.dense(400, 400, batch=len(kept), heads=(4, 2), dims=dims)
    check_both_passes(*tensors, bias=bias, **options, **backend)


@pytest.mark.parametrize("state", [-5, 2**31 - 1, 1000])
def test_no_state_leads_outside_the_bits(backend, state):
    mask = Mask.from_tensor(torch.rand(64, 64) < 0.5)
    spoiled = dataclasses.replace(mask, blocks=torch.full_like(mask.blocks, state))
    tensors = inputs.dense(64, 64)
    assert_same_bits(*(softfuse.attention(*tensors, mask=m, **backend) for m in (mask, spoiled)))


@pytest.mark.parametrize(("queries", "keys"), [(0, 5), (5, 0)])
def test_no_queries_or_no_keys(backend, queries, keys):
    keep = torch.ones(queries, keys, dtype=torch.bool)
    mask = Mask.from_tensor(keep)
    assert mask.to_tensor().shape == (1, 1, queries, keys)
    check_attention(*inputs.dense(queries, keys), mask=mask, bias=keep, **backend)


@pytest.mark.parametrize("layout", [None, "offset", "strided_columns", "head_major"])
@pytest.mark.parametrize("piece", [64 * 64, 64 * 64 * 7, 1 << 23])
def test_a_tensor_comes_back(device, monkeypatch, layout, piece):
    monkeypatch.setattr(_mask, "_PIECE_SCORES", piece)
    keep = masks.patchy(201, 320, (2, 3))
    assert torch.equal(
        Mask.from_tensor(inputs.relaid(keep, layout) if layout else keep).to_tensor(), keep
    )


def test_a_function_sees_plain_indices(device, monkeypatch):
    monkeypatch.setattr(_mask, "_PIECE_SCORES", 64 * 64 * 2)
    keep = masks.patchy(130, 200, (2, 3))
    mask = Mask.from_function(lambda b, h, i, j: keep[b, h, i, j], 2, 3, 130, 200)
    assert torch.equal(mask.to_tensor(), keep)
    shared = Mask.from_function(lambda b, h, i, j: j < 5, None, None, 3, 9)
    assert torch.equal(shared.to_tensor(), (torch.arange(9) < 5).expand(1, 1, 3, 9))


def test_blocks_count_from_the_top_left_and_are_copied(device):
    keep = torch.tensor([[True, False], [False, True]])
    mask = Mask.from_blocks(keep, (2, 3), 3, 4)
    keep.fill_(False)
    assert mask.to_tensor().int().tolist() == [[[[1, 1, 1, 0], [1, 1, 1, 0], [0, 0, 0, 1]]]]


def test_from_flex(device):
    documents = torch.arange(300) // 70

    def keep(b, h, i, j):
        return (documents[i] == documents[j]) | ((j < 140) & (h == 1)) | (b.new_ones(()) == 0)

    flex = create_block_mask(keep, None, 2, 290, 300, device=device)
    assert torch.equal(
        Mask.from_flex(flex).to_tensor(), Mask.from_function(keep, None, 2, 290, 300).to_tensor()
    )
    counts, indices = torch.tensor([[[1, 2]]]).int(), torch.tensor([[[[1, 0], [0, 1]]]]).int()
    listed = Mask.from_flex(BlockMask.from_kv_blocks(counts, indices, BLOCK_SIZE=32)).to_tensor()
    assert listed[0, 0, ::32, ::32].tolist() == [[False, True], [True, True]]


def test_building_never_holds_the_matrix(device):
    length, built = 1 << 17 if device == "cuda" else 1 << 14, []

    def build():
        dilated = Mask.from_function(
            lambda b, h, i, j: (j <= i) & (j % 2 == i % 2), None, None, length, length
        )
        built.append(dilated)

    assert peak_bytes(build) < length**2 // 8 + (32 << 20)
    assert built[0].nbytes < length**2 // 500


def test_from_blocks_is_captured_and_follows_its_input(gpu):
    tensors, keep = inputs.dense(256, 256), torch.eye(4, dtype=torch.bool)

    def step():
        return softfuse.attention(*tensors, mask=Mask.from_blocks(keep, (64, 64), 256, 256))

    graph, out = capture(step)
    keep[:, 0] = True
    graph.replay()
    assert_same_bits(out, step())


def test_a_mask_moves_between_devices(gpu):
    keep = masks.patchy(100, 200)
    mask = Mask.from_tensor(keep).to("cpu")
    assert torch.equal(mask.to_tensor(), keep.cpu())
    with pytest.raises(ValueError, match="mask is on cpu"):
        softfuse.attention(*inputs.dense(100, 200), mask=mask)


def test_repr_draws_the_blocks():
    mask = Mask.from_function(lambda b, h, i, j: j <= i, None, None, 128, 128)
    assert repr(mask).splitlines()[1:] == ["▒▒· ", "██▒▒"]


def ones(*shape):
    return torch.ones(shape, dtype=torch.bool)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Mask.from_tensor(ones(5, 8)), "mask is for 5 queries and 8 keys"),
        (lambda: Mask.from_tensor(ones(3, 1, 5, 7)), "mask has shape"),
        (lambda: Mask.from_tensor(ones(1, 3, 5, 7)), "mask has shape"),
        (lambda: ones(5, 7), "mask is a Tensor"),
        (lambda: Mask.from_tensor(torch.ones(5, 7)), "keep is torch.float32"),
        (lambda: Mask.from_tensor(ones(1, 5, 7)), "keep has shape"),
        (lambda: Mask.from_blocks(ones(2, 2), (4, 2), 5, 7), r"keep has \(2, 2\) blocks"),
        (lambda: Mask.from_blocks(ones(2, 2), (4, 0), 5, 7), "block_size"),
        (lambda: Mask.from_blocks(ones(2, 2), 4, 5, 7), "block_size"),
        (lambda: Mask.from_function(lambda b, h, i, j: i - j, 1, 1, 5, 7), "result of keep"),
        (lambda: Mask.from_function(lambda b, h, i, j: i < j, 1, 1, -5, 7), "seqlen_q"),
        (lambda: Mask.from_flex(ones(5, 7)), "block_mask"),
    ],
)
def test_wrong_masks(build, message):
    with pytest.raises(ValueError, match=message):
        softfuse.attention(*inputs.dense(5, 7, batch=2, heads=(2, 2)), mask=build())


def test_a_packed_call_takes_no_mask():
    tensors, offsets = inputs.packed([5], [7])
    with pytest.raises(ValueError, match="mask is given with cu_seqlens_q"):
        softfuse.attention(*tensors, **offsets, mask=Mask.from_tensor(ones(5, 7)))
