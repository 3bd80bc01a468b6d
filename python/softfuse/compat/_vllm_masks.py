"""vLLM's masks as key spans. They are made on the device, so a graph may replay them."""

import torch
from torch import Tensor


class Queries:
    """Where each row of q stands. Rows past the last sequence count as part of it."""

    def __init__(self, tokens: int, cu_seqlens_q: Tensor, seqlens_k: Tensor) -> None:
        self._rows = torch.arange(tokens, dtype=cu_seqlens_q.dtype, device=cu_seqlens_q.device)
        self._offsets = cu_seqlens_q
        self.sequences = torch.bucketize(self._rows, cu_seqlens_q[1:-1], right=True)
        self.lengths = seqlens_k[self.sequences]
        self.positions = self.lengths - (cu_seqlens_q[self.sequences + 1] - self._rows)

    @property
    def indices(self) -> Tensor:
        """Among the queries of each row's sequence."""
        return self._rows - self._offsets[self.sequences]

    def window(self, causal: bool | Tensor, reach: int) -> Tensor:
        """`[Tq, 2]`. A negative reach is unbounded, and `causal` may be one for each sequence."""
        positions = self.positions
        starts = torch.zeros_like(positions) if reach < 0 else positions - reach
        ends = self.lengths if reach < 0 else positions + (reach + 1)
        if isinstance(causal, Tensor):
            return torch.stack([starts, ends.where(causal[self.sequences] == 0, positions + 1)], -1)
        return torch.stack([starts, positions + 1 if causal else ends], -1)

    def chunks(self, causal: bool | Tensor, size: int, lookback: int) -> Tensor:
        spans = self.window(causal, -1)
        spans[:, 0] = (self.positions // size - lookback) * size
        return spans

    def images(self, ranges: Tensor) -> Tensor:
        """The span of each row's own image, or an empty one.

        `ranges` is `[B, n, 2]`, with the first and the last token of each, and they do not overlap.
        """
        own = ranges[self.sequences]
        firsts, lasts = own.unbind(-1)
        positions = self.positions[:, None]
        is_inside = (firsts < lasts) & (firsts <= positions) & (positions <= lasts)
        return torch.stack([(firsts * is_inside).sum(1), ((lasts + 1) * is_inside).sum(1)], -1).to(
            positions.dtype
        )

    def with_images(self, spans: Tensor, images: Tensor, reach: int) -> Tensor:
        """`[Tq, 2, 2]`. Unless it is negative, `reach` bounds how far back an image is seen."""
        if reach >= 0:
            images = torch.stack([images[:, 0].maximum(self.positions - reach), images[:, 1]], -1)
        return torch.stack([spans, images.to(spans.dtype)], 1)
