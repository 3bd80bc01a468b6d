"""Tells whether a tensor has changed. Its version misses `.data` and fused optimisers."""

import torch
from torch import Tensor

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def _sums(tensor: Tensor, may_widen: bool) -> tuple[Tensor, Tensor]:
    """Of the bits of each row and of each column. Integer sums are exact in any order."""
    rows, size = torch.atleast_2d(tensor.detach()), tensor.element_size()
    if (
        may_widen
        and rows.stride(-1) == 1
        and rows.data_ptr() % 8 == 0
        and all(
            n * size % 8 == 0 for n in (rows.shape[-1], rows.storage_offset(), *rows.stride()[:-1])
        )
    ):
        size = 8
    # A sum into a wider type would first copy the tensor.
    bits = rows.view(_INTEGERS[size]).flatten(0, -2)
    # An even number of flipped signs would cancel, so a column's sum has an odd number of terms.
    odd = (len(bits) - 1) | 1
    return bits.sum(1, dtype=bits.dtype), bits[:odd].sum(0, dtype=bits.dtype)


class Checksum:
    """Taking one does not wait for the device. Comparing does."""

    def __init__(self, tensor: Tensor) -> None:
        # A graph knows no addresses.
        self.may_widen = not torch.compiler.is_compiling()
        self.tensor, self.sums = tensor, _sums(tensor, self.may_widen)
        self.kind = tensor.shape, tensor.dtype, tensor.device

    def has_changed(self) -> bool:
        tensor = self.tensor
        # FSDP frees a weight by emptying its storage.
        is_freed = tensor.numel() > 0 and tensor.untyped_storage().size() == 0
        if is_freed or self.kind != (tensor.shape, tensor.dtype, tensor.device):
            return True
        return not all(map(torch.equal, self.sums, _sums(tensor, self.may_widen)))


def check_unchanged(checksums: list[Checksum]) -> None:
    if any(checksum.has_changed() for checksum in checksums):
        raise RuntimeError(
            "softfuse: the logits were deferred, and since then the head's weight or input has "
            "been changed or sharded; call logits.computed() before that"
        )
