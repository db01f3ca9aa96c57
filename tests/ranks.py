"""Real gloo ranks that stay warm between tests."""

import gc
import multiprocessing
import os
import pickle
import tempfile
import traceback
from datetime import timedelta
from multiprocessing.connection import wait

import cloudpickle
import pytest

from tests import warm

# Forked from a process that has already paid for the imports, a new group takes a fraction of a second.
CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(warm.MODULES)


def _serve(rank, size, per_node, store_path, pipe, environment):
    os.environ.update(environment)
    # With these set, `main` takes this process for one that torchrun has started.
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(size), MASTER_ADDR="127.0.0.1")
    os.environ.update(LOCAL_RANK=str(rank % per_node), LOCAL_WORLD_SIZE=str(per_node))
    import torch
    import torch.distributed as dist

    from hydraspeed.comm.process_groups import init_world

    torch.set_num_threads(1)
    dist.init_process_group("gloo", rank=rank, world_size=size, store=dist.FileStore(store_path, size))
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
    def __init__(self, size, per_node=None):
        self.size = size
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
            ours, theirs = CONTEXT.Pipe()
            arguments = (
                rank,
                self.size,
                self._per_node,
                f"{self._folder.name}/store",
                theirs,
                dict(os.environ),
            )
            process = CONTEXT.Process(target=_serve, args=arguments)
            process.start()
            theirs.close()
            self._processes.append(process)
            self._pipes.append(ours)

    def close(self):
        for process in self._processes:
            process.kill()
            process.join()
        if self._processes:
            self._folder.cleanup()
        self._processes, self._pipes = [], []
