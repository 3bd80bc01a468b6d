"""The steps of vLLM's engine, for one layer."""

import contextlib
from itertools import accumulate

import torch
import vllm.config
from vllm.forward_context import set_forward_context
from vllm.platforms import current_platform
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.attention.backend import CommonAttentionMetadata

PAGE, PAGES = 16, 40


@contextlib.contextmanager
def engine_config(model_config, folder, monkeypatch, device):
    if not current_platform.device_type:
        monkeypatch.setattr(type(current_platform), "device_type", device, raising=False)
        monkeypatch.setattr(type(current_platform), "dispatch_key", device.upper(), raising=False)
    model_config.save_pretrained(folder)
    config = vllm.config.VllmConfig(device_config=vllm.config.DeviceConfig(device))
    config.model_config = vllm.config.ModelConfig(
        str(folder), dtype="bfloat16", skip_tokenizer_init=True
    )
    with vllm.config.set_current_vllm_config(config), set_default_torch_dtype(torch.bfloat16):
        yield config


class Requests:
    """Four of them, whose pages lie anywhere. A subclass gives `config`, `layer` and `builder`."""

    def __init__(self):
        # Page 0 is the engine's null page.
        self.table = (torch.randperm(PAGES - 1)[:32] + 1).view(4, 8).int()
        self.lengths = [0] * 4

    def run_layer(self, *rows):
        raise NotImplementedError

    def slots_of(self, pages, positions):
        return pages[positions // PAGE].long() * PAGE + positions % PAGE

    def step(self, counts, tensors, padding=0, **more):
        """Spare requests and tokens are filled as for a graph. Returns each request's new rows."""
        places = [torch.arange(n, n + count) for n, count in zip(self.lengths, counts, strict=True)]
        self.lengths = [n + count for n, count in zip(self.lengths, counts, strict=True)]
        slots = torch.cat([*map(self.slots_of, self.table, places), torch.full((padding,), -1)])
        offsets = torch.tensor([*accumulate([0, *counts, *[0] * padding])], dtype=torch.int32)
        common = CommonAttentionMetadata(
            query_start_loc=offsets, query_start_loc_cpu=offsets.cpu(),
            seq_lens=torch.tensor([*self.lengths, *[0] * padding], dtype=torch.int32),
            num_reqs=4 + padding, num_actual_tokens=len(slots), max_query_len=max(counts),
            max_seq_len=1,
            block_table_tensor=torch.cat([self.table, self.table.new_zeros(padding, 8)]),
            slot_mapping=slots, **more,
        )  # fmt: skip
        name = self.layer.layer_name
        metadata = {name: self.builder.build(0, common)}

        def rows(parts):
            spare = torch.full((padding, *parts[0].shape[1:]), torch.nan).to(parts[0].dtype)
            return torch.cat([*(part[own] for part, own in zip(parts, places, strict=True)), spare])

        with set_forward_context(metadata, self.config, slot_mapping={name: slots}):
            out = self.run_layer(*map(rows, tensors))
        return out[: sum(counts)].split(counts)
