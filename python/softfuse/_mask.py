"""Any mask for dense attention, as a grid of blocks."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree

from softfuse import _arguments
from softfuse._autograd import without_gradient
from softfuse._library import Arguments

# As `BlockMask` in include/softfuse/mask.h.
_SIDE, _WORDS = 64, 68
_EMPTY, _FULL, _FIRST_PARTIAL = range(3)
# A function is evaluated for this many scores at a time.
_PIECE_SCORES = 1 << 23

Keep = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]
Piece = tuple[slice, slice, slice, slice]

_pack = without_gradient("pack_mask")


def _count_blocks(length: int, side: int = _SIDE) -> int:
    return (length + side - 1) // side


@_pack.register_fake
def _fake_pack(call: Any) -> tuple[Tensor, Tensor]:
    batch, heads, queries, keys = call.keep.shape
    blocks = call.keep.new_empty(
        batch, heads, _count_blocks(queries), _count_blocks(keys), dtype=torch.int32
    )
    return blocks, call.keep.new_empty(blocks.numel(), _WORDS, dtype=torch.int64)


@dataclass(frozen=True, eq=False, repr=False)
class Mask:
    """Which keys each query keeps. It is built once, by a `from_` method, for every layer."""

    blocks: Tensor  # `[B or 1, Hq or 1, block rows, block columns]`
    bits: Tensor | None  # Of the blocks that are partly kept
    block_size: tuple[int, int]
    seqlen_q: int
    seqlen_k: int

    @staticmethod
    def from_function(
        keep: Keep,
        batch: int | None,
        heads: int | None,
        seqlen_q: int,
        seqlen_k: int,
        *,
        device: torch.device | str | None = None,
    ) -> "Mask":
        """`keep(b, h, i, j)` gets index tensors that broadcast, a piece of the matrix at a time.

        `batch` or `heads` of None means that all share the mask.
        """
        shape = (1 if batch is None else batch, 1 if heads is None else heads, seqlen_q, seqlen_k)
        for name, size in zip(("batch", "heads", "seqlen_q", "seqlen_k"), shape, strict=True):
            _check_size(name, size, 0)
        axes = [
            torch.arange(size, device=device).view(size, *[1] * (3 - axis))
            for axis, size in enumerate(shape)
        ]

        def evaluate(piece: Piece) -> Tensor:
            b, h, i, j = (axis[part] for axis, part in zip(axes, piece, strict=True))
            kept = _checked(
                "the result of keep", keep(b, h[None], i[None, None], j[None, None, None])
            )
            return kept.to(b.device).expand(len(b), len(h), len(i), len(j))

        return _from_pieces(evaluate, shape, axes[0])

    @staticmethod
    def from_tensor(keep: Tensor) -> "Mask":
        """`keep` is bool, `[Sq, Sk]` or `[B or 1, Hq or 1, Sq, Sk]`."""
        keep = _with_four_axes(keep)
        batch, heads, queries, keys = keep.shape
        return _from_pieces(lambda piece: keep[piece], (batch, heads, queries, keys), keep)

    @staticmethod
    def from_blocks(
        keep: Tensor, block_size: tuple[int, int], seqlen_q: int, seqlen_k: int
    ) -> "Mask":
        """`keep` is as for `from_tensor`, with one element for each `(queries, keys)` block.

        Blocks count from the top left, and the last may be short. It does not wait for the device.
        """
        keep = _with_four_axes(keep)
        if not isinstance(block_size, (tuple, list)) or len(block_size) != 2:
            raise ValueError(f"softfuse: block_size is {block_size!r}; it must be (queries, keys)")
        for side in block_size:
            _check_size("a side of block_size", side, 1)
        _check_size("seqlen_q", seqlen_q, 0)
        _check_size("seqlen_k", seqlen_k, 0)
        grid = _count_blocks(seqlen_q, block_size[0]), _count_blocks(seqlen_k, block_size[1])
        if keep.shape[2:] != grid:
            raise ValueError(
                f"softfuse: keep has {tuple(keep.shape[2:])} blocks; with a block_size of "
                f"{block_size}, {seqlen_q} queries and {seqlen_k} keys have {grid}"
            )
        blocks = keep.clone(memory_format=torch.contiguous_format)
        return Mask(blocks, None, (block_size[0], block_size[1]), seqlen_q, seqlen_k)

    @staticmethod
    def from_flex(block_mask: Any) -> "Mask":
        """From FlexAttention's `BlockMask`, whose `mask_mod` decides within its partial blocks."""
        if not hasattr(block_mask, "kv_num_blocks"):
            raise ValueError(
                f"softfuse: block_mask is a {type(block_mask).__name__}, not a BlockMask"
            )
        (queries, keys), (height, width) = block_mask.seq_lengths, block_mask.BLOCK_SIZE
        grid = _count_blocks(queries, height), _count_blocks(keys, width)
        partial = _listed(block_mask.kv_num_blocks, block_mask.kv_indices, grid)
        full = torch.zeros_like(partial)
        if block_mask.full_kv_num_blocks is not None:
            full = _listed(block_mask.full_kv_num_blocks, block_mask.full_kv_indices, grid)
        # FlexAttention calls it with scalars.
        decide = block_mask.mask_mod
        for axis in reversed(range(4)):
            decide = torch.vmap(decide, tuple(0 if i == axis else None for i in range(4)))

        def keep(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
            block = b, h, i // height, j // width
            is_kept: Tensor = decide(b.flatten(), h.flatten(), i.flatten(), j.flatten())
            return full[block] | (partial[block] & is_kept)

        return Mask.from_function(keep, len(full), full.shape[1], queries, keys, device=full.device)

    @property
    def shape(self) -> tuple[int, int, int, int]:
        return len(self.blocks), self.blocks.shape[1], self.seqlen_q, self.seqlen_k

    @property
    def device(self) -> torch.device:
        return self.blocks.device

    @property
    def nbytes(self) -> int:
        return self.blocks.nbytes + (0 if self.bits is None else self.bits.nbytes)

    def to(self, device: torch.device | str | int) -> "Mask":
        bits = None if self.bits is None else self.bits.to(device=device)
        return replace(self, blocks=self.blocks.to(device=device), bits=bits)

    def to_tensor(self) -> Tensor:
        """bool `[B or 1, Hq or 1, Sq, Sk]`."""
        queries = torch.arange(self.seqlen_q, device=self.device)
        keys = torch.arange(self.seqlen_k, device=self.device)
        rows = self.blocks[:, :, queries // self.block_size[0]]
        if self.bits is None:
            return rows[..., keys // self.block_size[1]]
        whole = self.bits.new_tensor([0, -1])[:, None].expand(-1, _WORDS)
        words = torch.cat([whole, self.bits])[rows, queries[:, None] % _SIDE]
        octets = words.flatten().view(torch.uint8).view(*rows.shape[:3], rows.shape[3] * 8)
        return octets[..., keys // 8] & (1 << keys % 8).to(torch.uint8) != 0

    def __repr__(self) -> str:
        """Draws the first matrix: █ is kept, ▒ partly kept and · dropped."""
        title = f"Mask(shape={self.shape}, block_size={self.block_size}, device={self.device})"
        if self.blocks.numel() == 0 or not _arguments.has_values(self.blocks):
            return title
        grid = self.blocks[0, 0].cpu()
        size = min(len(grid), 32), min(grid.shape[1], 32)
        pool = torch.nn.functional.adaptive_max_pool2d
        keeps, drops = pool(torch.stack([grid != _EMPTY, grid != _FULL]).float(), size).long()
        cells = (keeps + keeps * drops).tolist()
        return "\n".join([title, *("".join(("· ", "██", "▒▒")[c] for c in row) for row in cells)])


def add_mask(arguments: Arguments, mask: Mask) -> None:
    """The library checks all but the lengths, of which it sees only the counts of blocks."""
    if not isinstance(mask, Mask):
        raise ValueError(
            f"softfuse: mask is a {type(mask).__name__}; it must be a softfuse.Mask. Pass a tensor "
            "as bias, or to Mask.from_tensor"
        )
    q, k = arguments["q"], arguments["k"]
    if getattr(q, "ndim", 0) == getattr(k, "ndim", 0) == 4 and mask.shape[2:] != (
        q.shape[1],
        k.shape[1],
    ):
        raise ValueError(
            f"softfuse: mask is for {mask.seqlen_q} queries and {mask.seqlen_k} keys; q has "
            f"{q.shape[1]} and k has {k.shape[1]}"
        )
    arguments["mask_blocks"], arguments["mask_bits"] = mask.blocks, mask.bits
    arguments["mask_block_queries"], arguments["mask_block_keys"] = mask.block_size


def _check_size(name: str, size: int, least: int) -> None:
    if not isinstance(size, _arguments.INTEGERS) or size < least:
        raise ValueError(f"softfuse: {name} is {size!r}; it must be an integer of at least {least}")


def _checked(name: str, keep: Tensor) -> Tensor:
    if not isinstance(keep, Tensor) or keep.dtype != torch.bool:
        kind = keep.dtype if isinstance(keep, Tensor) else f"a {type(keep).__name__}"
        raise ValueError(f"softfuse: {name} is {kind}; it must be a bool tensor")
    return keep


def _with_four_axes(keep: Tensor) -> Tensor:
    """An axis of sequences or heads that was expanded is held once."""
    if _checked("keep", keep).dim() == 2:
        return keep[None, None]
    if keep.dim() != 4:
        raise ValueError(f"softfuse: keep has shape {[*keep.shape]}; it must have two axes or four")
    return keep[: 1 if keep.stride(0) == 0 else None, : 1 if keep.stride(1) == 0 else None]


def _listed(counts: Tensor, indices: Tensor, grid: tuple[int, int]) -> Tensor:
    """FlexAttention's lists of blocks, as a grid."""
    rows, columns = grid
    is_listed = torch.arange(indices.shape[-1], device=indices.device) < counts[..., None]
    places = indices.long().where(is_listed, columns).clamp(0, columns)
    listed = is_listed.new_zeros(*counts.shape, columns + 1).scatter_(-1, places, True)
    return listed[..., :rows, :columns].reshape(*(1, 1, *counts.shape[:-1])[-2:], rows, columns)


def _pieces(shape: tuple[int, int, int, int]) -> Iterator[Piece]:
    """Each is whole blocks."""
    steps, room = [1, 1, 1, 1], _PIECE_SCORES // _SIDE**2
    for axis in reversed(range(4)):
        unit = _SIDE if axis >= 2 else 1
        count = max(min(_count_blocks(shape[axis], unit), room), 1)
        steps[axis], room = count * unit, room // count
    parts = (
        [slice(i, i + step) for i in range(0, size, step)]
        for size, step in zip(shape, steps, strict=True)
    )
    return product(*parts)


def _from_pieces(
    evaluate: Callable[[Piece], Tensor], shape: tuple[int, int, int, int], like: Tensor
) -> Mask:
    batch, heads, queries, keys = shape
    if not _arguments.runs_for_real(like) or (
        like.is_cuda and torch.cuda.is_current_stream_capturing()
    ):
        # Sizes cannot depend on values here, so every block has bits.
        blocks, bits = _pack.call(
            {"keep": evaluate((slice(None), slice(None), slice(None), slice(None)))}
        )
        return Mask(blocks, bits, (_SIDE, _SIDE), queries, keys)

    blocks = like.new_empty(
        batch, heads, _count_blocks(queries), _count_blocks(keys), dtype=torch.int32
    )
    patterns, count = [like.new_empty(0, _WORDS, dtype=torch.int64)], 0
    for piece in _pieces(shape):
        states, bits = _pack.call({"keep": evaluate(piece)})
        is_partial = states >= _FIRST_PARTIAL
        if len(bits := bits[is_partial.flatten()]):
            # Blocks along a diagonal are often alike.
            bits, places = bits.unique(dim=0, return_inverse=True)
            states.masked_scatter_(is_partial, (places + _FIRST_PARTIAL + count).int())
            patterns.append(bits)
            count += len(bits)
        rows, columns = (slice(part.start // _SIDE, part.stop // _SIDE) for part in piece[2:])
        blocks[piece[0], piece[1], rows, columns] = states
    return Mask(blocks, torch.cat(patterns), (_SIDE, _SIDE), queries, keys)


def _sizes(mask: Mask) -> tuple[tuple[int, int], int, int]:
    return mask.block_size, mask.seqlen_q, mask.seqlen_k


# It can then be an input of an exported model, or pass through `torch.func`.
_pytree.register_pytree_node(
    Mask,
    lambda mask: ([mask.blocks, mask.bits], _sizes(mask)),
    lambda tensors, sizes: Mask(*tensors, *sizes),
    serialized_type_name="softfuse.Mask",
    flatten_with_keys_fn=lambda mask: (
        [(_pytree.GetAttrKey(name), getattr(mask, name)) for name in ("blocks", "bits")],
        _sizes(mask),
    ),
)
