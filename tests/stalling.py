"""A task of which one rank stalls in one phase, in one of several ways. Once, if `once` names a file."""

import ctypes
import os
import re
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

from tests.toy import Toy


class Device:
    """As with CUDA, a wait for it spins in native code until the work that was queued before has finished."""

    def __init__(self):
        self.unfinished = []

    def queue(self, seconds):
        lock, libc = ctypes.c_int(), ctypes.CDLL(None)
        libc.pthread_spin_init(ctypes.byref(lock), 0)
        libc.pthread_spin_lock(ctypes.byref(lock))
        self.unfinished = [lock]
        timer = threading.Timer(seconds, libc.pthread_spin_unlock, [ctypes.byref(lock)])
        timer.daemon = True
        timer.start()

    def synchronize(self, device=None, library=ctypes.CDLL):
        for lock in self.unfinished:
            library(None).pthread_spin_lock(ctypes.byref(lock))
            library(None).pthread_spin_unlock(ctypes.byref(lock))


def read_a_device(busy_for_s):
    device = Device()
    torch.cpu.synchronize = device.synchronize
    device.queue(busy_for_s)
    device.synchronize()


def stall(how, seconds):
    end = time.monotonic() + seconds
    match how:
        case "sleep":
            time.sleep(seconds)
        case "compute":
            while time.monotonic() < end:
                pass
        case "one_long_call":  # It spins too, but not for the rank's device.
            other = Device()
            other.queue(seconds)
            other.synchronize()
        case "slow_device":
            while time.monotonic() < end:
                read_a_device(1)
        case "stuck_device":
            read_a_device(seconds)
        case "child":
            script = f"import time\nwhile time.monotonic() < {end}: pass"
            subprocess.run([sys.executable, "-c", script], check=True)
        case "read":
            while time.monotonic() < end:
                Path(__file__).read_bytes()
                time.sleep(0.3)
        case "hold_the_lock":
            re.match(r"(a+)+$", "a" * 60 + "b")
        case "suspend":
            os.kill(os.getpid(), signal.SIGSTOP)
            time.sleep(seconds)  # The supervisor wakes it for its stack.


class Stalling(Toy):
    """`stalls` maps a phase to its way. Each attempt meets the first that is left.

    `peers` is the way in which the other ranks wait there.
    """

    def __init__(self, stalls, marks, rank=1, stall_s=600, peers=None, **arguments):
        super().__init__(**arguments)
        self.stalls, self.marks, self.stall_s = stalls, Path(marks), stall_s
        self.peers, self.earlier = peers, {phase for phase in stalls if (self.marks / phase).exists()}
        self.stalling = os.environ.get("RANK") == str(rank)

    def reach(self, phase):
        if phase not in self.stalls or phase in self.earlier:
            return
        self.earlier.add(phase)
        if self.stalling:
            (self.marks / phase).touch()
            stall(self.stalls[phase], self.stall_s)
        elif self.peers:
            stall(self.peers, self.stall_s)

    def before(self, module, name, phase):
        def late(*args, **kwargs):
            self.reach(phase)
            return original(*args, **kwargs)

        original = getattr(module, name)
        setattr(module, name, late)

    def build_dataset(self, split):
        self.reach("data")
        return super().build_dataset(split)

    def build_model(self):
        self.before(dist, "broadcast", "broadcast")
        self.before(dcp, "save", "save")
        model = super().build_model()
        model.blocks[0][0].register_forward_hook(lambda *_: self.reach("block" if self.passes == 4 else None))
        return model

    def losses(self, model, batch):
        if model.training:
            self.reach({0: "first_step", 4: "step"}.get(self.passes))
        elif self.passes > 4:  # Not the trial validation before the first step.
            self.reach("validation")
        return super().losses(model, batch)
