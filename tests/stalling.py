"""A task of which one rank stalls in one phase, in one of several ways. Once, if `once` names a file."""

import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import torch.distributed as dist
import torch.distributed.checkpoint as dcp

from tests.toy import Toy


def stall(how, seconds):
    end = time.monotonic() + seconds
    match how:
        case "sleep":
            time.sleep(seconds)
        case "compute":
            while time.monotonic() < end:
                pass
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
    """`stalls` maps a phase to its way. Each attempt meets the first that is left."""

    def __init__(self, stalls, marks, rank=1, stall_s=600, **arguments):
        super().__init__(**arguments)
        self.stalls, self.marks, self.stall_s = stalls, Path(marks), stall_s
        self.stalling = os.environ.get("RANK") == str(rank)

    def reach(self, phase):
        if self.stalling and phase in self.stalls and not (self.marks / phase).exists():
            (self.marks / phase).touch()
            stall(self.stalls[phase], self.stall_s)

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
