"""Real gloo ranks that stay warm between tests."""

import gc
import os
import pickle
import signal
import tempfile
import time
import traceback
from datetime import timedelta
from functools import partial
from multiprocessing.connection import Client, Listener, wait

import cloudpickle
import pytest

from tests import warm


def _serve(rank, size, per_node, on_gpus, folder):
    pipe = Client(f"{folder}/{rank}")
    # With these set, `main` takes this process for one that torchrun has started.
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(size), MASTER_ADDR="127.0.0.1")
    os.environ.update(LOCAL_RANK=str(rank % per_node), LOCAL_WORLD_SIZE=str(per_node))
    import torch
    import torch.distributed as dist

    from hydraspeed.comm.process_groups import init_world
    from tests import accelerator

    torch.set_num_threads(1)
    if on_gpus:
        accelerator.install()
    backend, store = "cpu:gloo,cuda:nccl" if on_gpus else "gloo", dist.FileStore(f"{folder}/store", size)
    dist.init_process_group(backend, rank=rank, world_size=size, store=store)
    init_world(timedelta(seconds=100))
    while True:
        # Walking all that torch has imported would otherwise take half the time of a short run.
        gc.collect()
        gc.freeze()
        function, args, kwargs = pickle.loads(pipe.recv_bytes())
        try:
            answer = True, function(*args, **kwargs)
        except BaseException:
            answer = False, traceback.format_exc()
        pipe.send_bytes(cloudpickle.dumps(answer))


class Ranks:
    def __init__(self, size, per_node=None, on_gpus=False):
        """The GPUs are simulated."""
        self.size, self._on_gpus = size, on_gpus
        self._per_node = per_node or size
        self._processes, self._pipes = [], []

    def run(self, function, *args, **kwargs):
        """Each rank's result of `function`. After a failure, the next call gets new ranks."""
        if not self._processes:
            self._start()
        try:
            for pipe in self._pipes:
                pipe.send_bytes(cloudpickle.dumps((function, args, kwargs)))
            return self._collect()
        except BaseException:
            self.close()
            raise

    def _collect(self):
        results = {}
        while len(results) < self.size:
            ready = wait(
                [pipe for pipe in self._pipes if pipe not in results], timeout=60 if results else 300
            )
            if not ready:
                pytest.fail(f"The ranks hung. Those that ended returned {list(results.values())}")
            for pipe in ready:
                succeeded, results[pipe] = pickle.loads(pipe.recv_bytes())
                if not succeeded:
                    pytest.fail(f"Rank {self._pipes.index(pipe)}:\n{results[pipe]}", pytrace=False)
        return [results[pipe] for pipe in self._pipes]

    def _start(self):
        self._folder = tempfile.TemporaryDirectory()
        for rank in range(self.size):
            with Listener(f"{self._folder.name}/{rank}") as listener:
                self._processes.append(
                    warm.fork(
                        partial(_serve, rank, self.size, self._per_node, self._on_gpus, self._folder.name)
                    )
                )
                self._pipes.append(listener.accept())

    def close(self):
        for poll, pid in self._processes:
            os.killpg(pid, signal.SIGKILL)
            while poll() is None:
                time.sleep(0.005)
        for pipe in self._pipes:
            pipe.close()
        if self._processes:
            self._folder.cleanup()
        self._processes, self._pipes = [], []
