"""Runs a function on several local processes, joined by gloo over loopback."""

import os
import pickle
import tempfile
import traceback
from datetime import timedelta
from multiprocessing import get_context
from multiprocessing.connection import wait

import pytest
import torch
import torch.distributed as dist


def _serve(rank, size, store, pipe):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group(
        "gloo", f"file://{store}", timedelta(seconds=120), world_size=size, rank=rank
    )
    while True:
        try:
            function, device, arguments = pickle.loads(pipe.recv_bytes())
            torch.manual_seed(0)
            with torch.device(device):
                function(*arguments)
            pipe.send(None)
        except (Exception, pytest.fail.Exception):
            pipe.send(traceback.format_exc())


class Ranks:
    """The processes last from test to test, since each takes seconds to start."""

    def __init__(self, size):
        self.size, self.processes, self.pipes = size, [], []

    def start(self):
        self.folder = tempfile.TemporaryDirectory()
        context = get_context("spawn")
        for rank in range(self.size):
            ours, theirs = context.Pipe()
            arguments = rank, self.size, f"{self.folder.name}/store", theirs
            self.processes.append(context.Process(target=_serve, args=arguments, daemon=True))
            self.processes[-1].start()
            self.pipes.append(ours)
            theirs.close()

    def run(self, function, *arguments):
        if not self.processes:
            self.start()
        for pipe in self.pipes:
            pipe.send_bytes(pickle.dumps((function, str(torch.get_default_device()), arguments)))
        # In the order of finishing: the others may be waiting for one that has failed.
        busy = {pipe: rank for rank, pipe in enumerate(self.pipes)}
        while busy:
            pipe = wait(busy)[0]
            rank = busy.pop(pipe)
            if failure := pipe.recv():
                self.stop()
                pytest.fail(f"rank {rank} of {self.size}:\n{failure}", pytrace=False)

    def stop(self):
        for process in self.processes:
            process.kill()
        if self.processes:
            self.folder.cleanup()
        self.processes, self.pipes = [], []
