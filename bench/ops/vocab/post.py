"""Log-probabilities and distillation, beside PyTorch and Liger."""

from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from bench.harness.case import OURS
from bench.ops.vocab import loss, objectives


class Case(loss.Measured):
    def __init__(self, shape: dict[str, Any]) -> None:
        self.name, self.shape = shape["name"], shape
        sizes = shape["tokens"], shape["vocab"]
        with torch.device(shape.get("device", "cuda")):
            head = objectives.head(*sizes, shape["dim"], torch.bfloat16)
            self.inputs = *head, *objectives.constants(shape, *sizes, torch.bfloat16)
        self.wanted = [] if shape.get("frozen") else [0, 1]
        self.scale = 1 / shape["tokens"]
        torch.compiler.reset()
        self.contenders = {
            OURS: objectives.ours(shape),
            "chunked": objectives.chunked(shape),
            loss.COMPILED: torch.compile(objectives.plain(shape), dynamic=False),
        }
        if "beta" in shape and find_spec("liger_kernel"):
            liger = import_module("liger_kernel.transformers.functional").liger_fused_linear_jsd
            self.contenders["Liger"] = lambda *tensors: (
                shape["tokens"] * liger(*tensors, jsd_beta=shape["beta"])
            )

    def in_float32(self) -> list[Tensor]:
        wide = (t.float() if t.is_floating_point() else t for t in self.inputs)
        return [*self.step(objectives.chunked(self.shape), *wide)]
