"""Attention with `precision="fp8"`, beside our own 16-bit kernel and the peers' FP8."""

from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch

import softfuse
from bench.harness.case import OURS, Case, Cycle
from bench.ops.attention import cudnn_fp8
from bench.ops.attention.dense import count_work, make_inputs, sample

PEAK_FLOP_PER_US = 1550e6
# Against the result for the 16-bit inputs. Those that come as FP8 have lost more than ours.
LARGEST_ERROR = 0.06
LARGEST_ERROR_OF_PEERS = 0.065  # cuDNN's result is FP8 too.


def build(shape: dict[str, Any]) -> Case:
    q, k, v = wide = make_inputs(shape)
    narrow = [tensor.to(torch.float8_e4m3fn) for tensor in wide]
    causal = shape["causal"]
    ours = partial(softfuse.attention, causal=causal, backend=shape["backend"])
    contenders: dict[str, Cycle] = {
        OURS: [partial(ours, *narrow, precision="fp8")],
        f"{OURS}, quantising": [partial(ours, *wide, precision="fp8")],
        f"{OURS}, 16 bits": [partial(ours, *wide)],
    }
    if find_spec("flash_attn_interface"):
        flash = import_module("flash_attn_interface").flash_attn_func
        contenders["FA3"] = [partial(flash, *narrow, causal=causal)]
    checked = dict(contenders)
    if find_spec("cudnn"):
        cudnn = cudnn_fp8.prepare(narrow[0], narrow[1], narrow[2], causal)
        contenders["cuDNN"] = [cudnn]
        checked["cuDNN"] = [lambda: cudnn().float() / cudnn_fp8.OUT_SCALE]
    exact = softfuse.reference.attention(sample(q), k[-1:], v[-1:], causal=causal)
    return Case(
        *(shape, *count_work(q, k, v, causal), contenders, sample, exact, exact),
        peak_flop_per_us=PEAK_FLOP_PER_US,
        largest_error=LARGEST_ERROR,
        largest_error_of_peers=LARGEST_ERROR_OF_PEERS,
        checked=checked,
    )
