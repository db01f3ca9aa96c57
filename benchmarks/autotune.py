"""What tuning costs, and how good its winners are.

python -m benchmarks.autotune [cost] [quality] [knees] [memory] [cache]
"""

import json
import operator
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

if not __package__:
    sys.path[0] = str(Path(__file__).parents[1])

import hydra

from benchmarks import contenders, harness
from benchmarks.release import check_out_release
from benchmarks.tasks import Knee
from hydraspeed.autotune.candidates import balanced_candidates
from hydraspeed.cli.arguments import CONF
from hydraspeed.cli.compose import settings_from
from hydraspeed.comm.process_groups import init_world
from hydraspeed.config.batch import BatchPlan
from hydraspeed.data.batches import training_requests
from hydraspeed.data.order import Order
from hydraspeed.files import read_json, read_lines
from hydraspeed.launch.heartbeat import Heartbeat
from hydraspeed.launch.rank import Rank
from hydraspeed.launch.signals import StopRequest
from hydraspeed.tracking.events import Events
from hydraspeed.train.step import Stepper
from hydraspeed.train.workload import Workload

RELEASE = "81a32c3"
OWN_CONF = Path(__file__).parent / "conf"
SCRIPT = [str(Path(__file__).with_name("deepspeed_script.py")), "--deepspeed_config", "config.json"]
# Each task with its global batch, on two ranks.
TASKS = {"lm": 32, "word2vec": 128, "crowded": 1024}
KNEES = (8, 15, 21, 31, 62, 200)
# Each task with its global batch, and the limit in MB.
TOO_LARGE = {"Broad": (4, 560), "Bulky": (12, 1000)}


def seconds_of(command: list[str], scratch: Path) -> float:
    variables = os.environ | harness.ENVIRONMENT | {"XDG_CACHE_HOME": str(scratch), "WANDB_MODE": "offline"}
    began = time.perf_counter()
    subprocess.run(command, env=variables, cwd=scratch, check=True, capture_output=True, timeout=3600)
    return time.perf_counter() - began


def train(scratch: Path, *overrides: str) -> tuple[float, Path]:
    folder = Path(tempfile.mkdtemp(dir=scratch))
    command = [sys.executable, "-m", "hydraspeed", "--config-dir", str(OWN_CONF), "launch.ranks_per_node=2"]
    return seconds_of([*command, *overrides, f"output_dir={folder}"], scratch), folder


def trials_run(folder: Path) -> int:
    return sum(line["status"] != "skipped" for line in read_lines(folder / "trials.jsonl"))


def cost(scratch: Path) -> None:
    small, colds, sweeps = ["task=small", "batch.size=32"], [], []
    for _ in range(3):
        colds.append(train(scratch, *small, "trainer.steps=5")[0])
        seconds, folder = train(scratch, *small, "autotune=grid")
        sweeps.append(seconds)
    harness.say(f"A sweep of {trials_run(folder)} trials takes {statistics.median(sweeps):.1f} s. Against")
    label = f"one cold launch of 5 steps ({statistics.median(colds):.1f} s)"
    harness.report(label, [sweep / cold for sweep, cold in zip(sweeps, colds, strict=True)], at_most=1.8)
    if not contenders.HAS_DEEPSPEED:
        harness.say("  DeepSpeed's tuner: skipped, because it is not installed")
        return
    seconds, launches = deepspeed_tuner(scratch)
    label = f"DeepSpeed's tuner ({seconds:.0f} s for {launches} launches)"
    harness.report(label, [sweep / seconds for sweep in sweeps], at_most=0.1)
    # The same script. We keep the global batch, so the config has to name it.
    (scratch / "config.json").write_text(
        json.dumps(read_json(scratch / "config.json") | {"train_batch_size": 32})
    )
    command = [sys.executable, "-m", "hydraspeed", "exec", "--autotuning=tune", "--num_gpus=2", *SCRIPT]
    ours = [seconds_of(command, scratch) for _ in range(3)]
    sizes = trials_run(scratch / "autotuning_results")
    harness.say(f"exec --autotuning takes {statistics.median(ours):.1f} s for {sizes} sizes. Against")
    harness.report(label, [each / seconds for each in ours])


def deepspeed_tuner(scratch: Path) -> tuple[float, int]:
    tuning = {
        "enabled": True,
        "fast": True,
        "max_train_batch_size": 32,
        "max_train_micro_batch_size_per_gpu": 16,
    }
    tuning["arg_mappings"] = {
        "train_micro_batch_size_per_gpu": "--mbs",
        "gradient_accumulation_steps": "--gas",
    }
    config = {
        "train_micro_batch_size_per_gpu": "auto",
        "zero_optimization": {"stage": 0},
        "autotuning": tuning,
    }
    (scratch / "config.json").write_text(json.dumps(config))
    launcher = [
        str(Path(sys.executable).with_name("deepspeed")),
        "--autotuning=tune",
        "--num_nodes=1",
        "--num_gpus=2",
    ]
    os.environ["LOCAL_SIZE"] = "2"  # How many devices DeepSpeed takes a CPU for.
    seconds = seconds_of([*launcher, *SCRIPT], scratch)
    if not list(scratch.glob("autotuning_results/*/metrics.json")):
        raise RuntimeError("DeepSpeed's tuner measured nothing.")
    return seconds, len(list(scratch.glob("autotuning_results/*/exp.json")))


def quality(scratch: Path) -> None:
    for task, size in TASKS.items():
        overrides = [f"task={task}", f"batch.size={size}"]
        folders = {search: train(scratch, *overrides, f"autotune={search}")[1] for search in ("grid", "fast")}
        winners = {
            search: read_json(folder / "summary.json")["best"]["mbs"] for search, folder in folders.items()
        }
        harness.launch(
            "benchmarks.autotune",
            str(scratch / "speeds.json"),
            json.dumps(list(winners.values())),
            *overrides,
        )
        speeds = {int(mbs): speed for mbs, speed in read_json(scratch / "speeds.json").items()}
        best = max(speeds, key=speeds.__getitem__)
        harness.say(f"{task}, {size // 2} samples a rank: in long runs, mbs {best} is fastest. Against it")
        for search, mbs in winners.items():
            label = f"{search}'s winner, mbs {mbs}, after {trials_run(folders[search])} trials"
            harness.report(label, [speeds[mbs] / speeds[best]], at_least=0.95)


def exhaustive(out: Path, winners: list[int], overrides: list[str]) -> None:
    """Whole steps of every size in turns, without the tuner. All that come near the best then run long."""
    with hydra.initialize_config_dir(str(CONF), version_base="1.3"):
        config = hydra.compose(
            "config", [*overrides, f"hydra.searchpath=[file://{OWN_CONF}]", "output_dir=unused"]
        )
    settings, world = settings_from(config), init_world()
    workload, size = (
        Workload(
            settings,
            Rank(world, Heartbeat(out.parent, world.rank), StopRequest(), Events(out.parent, enabled=False)),
        ),
        settings.batch.size,
    )
    stepper = Stepper(workload.task, workload.build_engine(settings), world, settings)
    order = Order(workload.training.length, 0)

    def step(mbs: int, number: int) -> None:
        plan = settings.with_batch(size, mbs).batch.plan(world.size)
        stepper.run(workload.training[training_requests(order, plan, world.rank, number)])

    sizes, speeds = [each.mbs for each in balanced_candidates(size, world.size)], {}
    for rounds in (3, 40):
        times: dict[int, list[float]] = {mbs: [] for mbs in sizes}
        for number in range(1, rounds + 1):
            for mbs in random.Random(number).sample(sizes, len(sizes)):
                times[mbs].append(harness.timed(partial(step, mbs, number)))
        # Each against its own round, since the machine's speed drifts by more than the sizes differ.
        usual = [statistics.geometric_mean(row) for row in zip(*times.values(), strict=True)]
        speeds = {mbs: statistics.median(map(operator.truediv, usual, each)) for mbs, each in times.items()}
        sizes = [mbs for mbs in sizes if speeds[mbs] > 0.85 * max(speeds.values()) or mbs in winners]
    if world.rank == 0:
        out.write_text(json.dumps(speeds))


def knees(scratch: Path) -> None:
    """The task's time is known, so each winner is held against the best size by arithmetic."""
    sizes, speeds, counts = balanced_candidates(1024, 2), [], []
    for knee in KNEES:
        task = ["task=small", "task._target_=benchmarks.tasks.Knee", f"+task.knee={knee}", "batch.size=1024"]
        folder = train(scratch, *task, "autotune=fast")[1]
        plans = (BatchPlan(1024, each.mbs, each.gas, 2) for each in sizes)
        times = {
            plan.mbs: sum(Knee(knee).milliseconds(len(each)) for each in plan.micro_batches(0))
            for plan in plans
        }
        speeds.append(min(times.values()) / times[read_json(folder / "summary.json")["best"]["mbs"]])
        counts.append(trials_run(folder))
    harness.say(
        f"fast's winners against the best size, at the knees {KNEES}: {' '.join(f'{each:.3f}' for each in speeds)}"
    )
    harness.report("the worst", [min(speeds)], at_least=0.97)
    harness.report("the most trials", [max(counts)], at_most=12)


def memory(scratch: Path) -> None:
    # The working directory comes first on Python's path, so there the command is the release's.
    if not check_out_release(released := scratch / "release", RELEASE):
        harness.say(f"Skipped: this is not a git clone that has the commit {RELEASE}.")
        return
    for name, (size, limit_mb) in TOO_LARGE.items():
        failed_trials(scratch, released, name, size, limit_mb)


def failed_trials(scratch: Path, released: Path, name: str, size: int, limit_mb: int) -> None:
    task = ["task=small", f"task._target_=benchmarks.tasks.{name}", f"batch.size={size}"]
    folders = [
        train(each, *task, "autotune=full", f"autotune.memory_limit_mb={limit_mb}")[1]
        for each in (scratch, released)
    ]
    lines = [list(read_lines(each / "trials.jsonl")) for each in folders]
    failed = [sum(line["status"] not in ("ok", "skipped") for line in own) for own in lines]
    too_large = sum(line["status"] == "oom" or "above" in (line["reason"] or "") for line in lines[0])
    winners = [read_json(each / "summary.json")["best"] for each in folders]
    harness.say(
        f"autotune=full on {name}, where {too_large} of {len(lines[0])} candidates do not fit. Against {RELEASE}"
    )
    harness.report(f"failed trials, {failed[0]} against {failed[1]}", [failed[0] / failed[1]], at_most=0.5)
    # Both by one sweep's figures, since the two versions' steps differ too.
    theirs = next(line for line in lines[0] if line["overrides"] == winners[1]["overrides"])
    harness.say(f"  the winners are {' '.join(winners[0]['overrides'])} and {' '.join(theirs['overrides'])}")
    harness.report(
        "the winner's speed",
        [winners[0]["samples_per_s"] / theirs.get("samples_per_s", winners[1]["samples_per_s"])],
        at_least=0.97,
    )


def cache(scratch: Path) -> None:
    short = ["trainer.steps=2", "trainer.eval_samples=0", "task=word2vec"]
    mbs = read_json(train(scratch, *short, "batch.mbs=auto")[1] / "summary.json")["mbs"]
    extra = [
        train(scratch, *short, "batch.mbs=auto")[0] - train(scratch, *short, f"batch.mbs={mbs}")[0]
        for _ in range(3)
    ]
    harness.say("A cached batch.mbs=auto, against a fixed size")
    harness.report("seconds added", extra, at_most=1)


if __name__ == "__main__":
    if harness.is_rank():
        exhaustive(Path(sys.argv[1]), json.loads(sys.argv[2]), sys.argv[3:])
    else:
        parts = {each.__name__: each for each in (cost, quality, knees, memory, cache)}
        for part in sys.argv[1:] or parts:
            with tempfile.TemporaryDirectory() as scratch:
                parts[part](Path(scratch))
