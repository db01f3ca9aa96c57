"""The peak of live tensors in a real run's steps, on all of a rank's threads."""

import contextlib
import gc
import io
import threading
import weakref
from unittest import mock

import torch
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from hydraspeed.cli.main import main
from hydraspeed.comm.exchange import Exchange
from hydraspeed.train import loop, meter
from hydraspeed.train.step import Stepper


class Census:
    """Asks every live storage for its size, after each operation that has made a new one."""

    def __init__(self) -> None:
        self._storages: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self._lock = threading.Lock()
        self.peak, self._older = 0, weakref.WeakSet()
        self.note(gc.get_objects())
        # What earlier runs in this process have left.
        self.peak, self._older, self._storages = 0, self._storages, weakref.WeakSet()

    def note(self, values: list) -> None:
        plain = (
            each for each in values if issubclass(type(each), torch.Tensor) and not isinstance(each, DTensor)
        )
        with self._lock, torch._C.DisableTorchFunction():
            storages = [
                each.untyped_storage() for each in plain if each.layout == torch.strided and each.is_cpu
            ]
            if new := [
                each
                for each in storages
                if not (each in self._storages or each in self._older or each.device.type == "meta")
            ]:
                self._storages.update(new)
                self.peak = max(self.peak, sum(each.nbytes() for each in self._storages))


class Watching(TorchDispatchMode):
    def __init__(self, census: Census) -> None:
        super().__init__()
        self._census = census

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        self._census.note(tree_leaves(result))
        return result


def peak_mb(*words: object) -> float:
    """Runs `train` on this rank."""
    census, run, submit = Census(), Stepper.run, Exchange.start

    def watched(work):
        def call(*args, **options):
            with Watching(census):
                return work(*args, **options)

        return call

    def step(*args, **options):
        gc.collect()
        census.note(gc.get_objects())
        return watched(run)(*args, **options)

    with (
        mock.patch.object(Stepper, "run", step),
        mock.patch.object(Exchange, "start", lambda self, work: submit(self, watched(work))),
        # As in a long run, where the wire is also audited when the optimizer has its state.
        mock.patch.object(meter, "_STEPS_BETWEEN_AUDITS", 1),
        mock.patch.object(loop, "show_a_sample", lambda *_: None),
        contextlib.redirect_stdout(io.StringIO()) as output,
    ):
        if main(list(map(str, words))):
            raise RuntimeError(output.getvalue())
    return census.peak / 2**20
