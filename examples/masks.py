"""Four masks of real batches. Each is drawn, and its result is checked against float64."""

from typing import Any

import torch
from torch import Tensor

import softfuse
from softfuse import Mask

LENGTH = 1024


def spans(*edges: Tensor) -> dict[str, Any]:
    """From each query's first start and end, then its second."""
    return {"key_spans": torch.stack(edges, -1).view(1, LENGTH, -1, 2)}


def starts(lengths: list[int]) -> Tensor:
    """For each token, where its part of the row starts."""
    counts = torch.tensor(lengths)
    return (counts.cumsum(0) - counts).repeat_interleave(counts)


def documents(lengths: list[int]) -> dict[str, Any]:
    return spans(starts(lengths), torch.arange(LENGTH) + 1)


def prefix(length: int) -> dict[str, Any]:
    """The tokens of the prefix see each other, and the rest is causal."""
    end = torch.arange(LENGTH) + 1
    return spans(torch.zeros_like(end), end.clamp(min=length))


def shared_prompt(prompt: int, answers: list[int]) -> dict[str, Any]:
    """Each answer sees the prompt and itself, so the prompt is computed once."""
    end = torch.arange(LENGTH) + 1
    return spans(torch.zeros_like(end), end.clamp(max=prompt), starts([prompt, *answers]), end)


def video_neighbourhood(side: int, reach: int) -> dict[str, Any]:
    """A patch sees those near it, in its own frame and in the frames before and after."""

    def keep(_b: Tensor, _h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        frames = (i // side**2 - j // side**2).abs()
        rows = (i // side % side - j // side % side).abs()
        columns = (i % side - j % side).abs()
        return (frames <= 1) & (rows <= reach) & (columns <= reach)

    return {"mask": Mask.from_function(keep, None, None, LENGTH, LENGTH)}


def picture(options: dict[str, Any]) -> Mask:
    """A `Mask` prints as one. Attention itself needs none for spans."""
    if "mask" in options:
        mask: Mask = options["mask"]
        return mask
    start, end = options["key_spans"][0, :, None].unbind(-1)
    keys = torch.arange(LENGTH)[:, None]
    return Mask.from_tensor(((start <= keys) & (keys < end)).any(-1))


def main() -> None:
    q, k, v = torch.randn(3, 1, LENGTH, 4, 64, dtype=torch.bfloat16)
    masks = {
        "Packed documents": documents([320, 130, 574]),
        "A prefix": prefix(384),
        "A shared prompt": shared_prompt(320, [256, 192, 256]),
        "A video's neighbourhood": video_neighbourhood(side=16, reach=3),
    }
    for name, options in masks.items():
        out = softfuse.attention(q, k, v, **options)
        exact = softfuse.reference.attention(q, k, v, **options)
        error = float((out - exact).norm() / exact.norm())
        print(f"{name}, relative error {error:.4f}\n{picture(options)}\n")


if __name__ == "__main__":
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        main()
