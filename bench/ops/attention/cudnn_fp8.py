"""cuDNN's FP8 attention, which PyTorch does not expose. It needs `nvidia-cudnn-frontend`."""

from collections.abc import Callable
from importlib import import_module

import torch
from torch import Tensor

# P is stored as this multiple of itself, as in our kernel.
P_SCALE = 256
# On Hopper its result must be FP8 too.
OUT_SCALE = 64


def prepare(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Callable[[], Tensor]:
    """The call is for the current stream. Its result is `OUT_SCALE` times the true one."""
    cudnn = import_module("cudnn")
    types, handle = cudnn.data_type, cudnn.create_handle()
    cudnn.set_stream(handle=handle, stream=torch.cuda.current_stream().cuda_stream)
    graph = cudnn.pygraph(
        io_data_type=types.FP8_E4M3,
        intermediate_data_type=types.FLOAT,
        compute_data_type=types.FLOAT,
        handle=handle,
    )

    def scalar(value: float) -> Tensor:
        return torch.full((1, 1, 1, 1), value, dtype=torch.float32, device=q.device)

    inputs = {"q": q.transpose(1, 2), "k": k.transpose(1, 2), "v": v.transpose(1, 2)}
    inputs |= {name: scalar(1) for name in ("descale_q", "descale_k", "descale_v")}
    inputs |= {"scale_s": scalar(P_SCALE), "descale_s": scalar(1 / P_SCALE)}
    inputs["scale_o"] = scalar(OUT_SCALE)
    nodes = {name: graph.tensor_like(tensor) for name, tensor in inputs.items()}
    result, _, *maxima = graph.sdpa_fp8(
        **nodes, attn_scale=q.shape[-1] ** -0.5, use_causal_mask=causal, generate_stats=False
    )

    out = q.new_empty(*q.shape[:3], v.shape[-1])
    outputs = {result: out.transpose(1, 2)} | {node: scalar(0) for node in maxima}
    for node, tensor in outputs.items():
        node.set_output(True).set_dim(tensor.shape).set_stride(tensor.stride())
        node.set_data_type(types.FP8_E4M3 if node is result else types.FLOAT)
    graph.build([cudnn.heur_mode.A, cudnn.heur_mode.FALLBACK])
    workspace = q.new_empty(graph.get_workspace_size(), dtype=torch.uint8)
    tensors = {nodes[name]: tensor for name, tensor in inputs.items()} | outputs

    def attend() -> Tensor:
        graph.execute(tensors, workspace, handle=handle)
        return out

    return attend
