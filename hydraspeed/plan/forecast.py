"""What is asked of the planner, and what it answers. It has a process of its own, since it patches torch."""

import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from hydraspeed.config.schema import Settings
from hydraspeed.errors import ConfigError
from hydraspeed.tracking.events import Event, Follower

# The rest is for fragmentation, longer samples and other programs.
USABLE_MEMORY = {"cuda": 0.92, "cpu": 0.8}
# The CUDA context, NCCL's buffers and the libraries' workspaces, which lie outside torch's allocator.
GPU_RUNTIME_MB = 1536


@dataclass(frozen=True)
class Cluster:
    ranks: int
    ranks_per_node: int
    on_gpu: bool


@dataclass(frozen=True)
class Question:
    """The variants differ only in how a step is executed."""

    variants: Sequence[Settings]
    cluster: Cluster
    # For a rank's tensors and its runtime together.
    usable_mb: float
    # None: the planner's own, which has loaded the same libraries and data sets as a rank on a CPU.
    runtime_mb: float | None
    # Whether, if nothing fits without recomputation, the variants that have it are to get the least that does.
    finds_fraction: bool = False


@dataclass
class Forecast:
    """Of one variant."""

    # A rank's peak of live tensors, by the number of samples in a pass.
    peaks_mb: dict[int, float] = field(default_factory=dict)
    # 0 if none fits, and None if that is not known.
    largest_mbs: int | None = None
    bytes_sent: int = 0
    host_mb: float = 0
    recompute_fraction: float = 1.0
    # Why the model's passes are left out, if they are.
    obstacle: str | None = None
    # Why `train` would refuse this variant, or it cannot be planned. Nothing else is filled in then.
    refusal: str | None = None


@dataclass
class Answer:
    forecasts: list[Forecast]
    runtime_mb: float
    parameters: int
    trainable_parameters: int
    # Why another mbs would give another result, if it would.
    coupling: str | None
    costs_are_known: bool
    # Whether sparse gradients were counted as dense.
    is_sparse: bool


class PlannerFailed(Exception):
    """What it had to say is on the standard error."""


def ask(question: Question, show: Callable[[Event], None], timeout_s: float | None = None) -> Answer:
    """`show` gets what the task has to say."""
    variables = {"CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": os.pathsep.join(sys.path)}
    with tempfile.TemporaryDirectory() as folder, Follower(Path(folder)).feeding(show):
        path = Path(folder, "plan")
        path.write_bytes(pickle.dumps(question))
        Path(folder, "logs").mkdir()
        planner = psutil.Popen(
            [sys.executable, "-m", "hydraspeed.plan.planner", path],
            stdin=subprocess.DEVNULL,
            stdout=2,  # What a task prints must not end up in the JSON.
            env=os.environ | question.variants[0].launch.env | variables,
        )
        try:
            status = planner.wait(timeout_s)
        except psutil.TimeoutExpired:
            raise PlannerFailed(f"The planner took more than {timeout_s:g} s.") from None
        finally:
            _end(planner)
        answer = pickle.loads(path.read_bytes())
    if isinstance(answer, ConfigError):
        raise answer
    if not isinstance(answer, Answer):
        raise PlannerFailed(f"The planner ended with status {status}.")
    return answer


def _end(planner: psutil.Popen) -> None:
    with suppress(psutil.NoSuchProcess):
        for process in (planner, *planner.children(recursive=True)):
            with suppress(psutil.NoSuchProcess):
                process.kill()
    planner.wait()
