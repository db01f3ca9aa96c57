"""Step time against DistributedDataParallel and DeepSpeed, on two ranks, in interleaved rounds.

python -m benchmarks.step_time [CASE ...]
"""

import math
import random
import statistics
import sys
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

if not __package__:
    sys.path[0] = str(Path(__file__).parents[1])

from benchmarks import contenders, harness
from benchmarks.contenders import bare_bytes, ddp, plain, through_engine

ours, deepspeed = partial(through_engine, "hydraspeed"), partial(through_engine, "deepspeed")


@dataclass(frozen=True)
class Case:
    ours: Any
    # For each peer, the speed ratio that is the target, and its settings. The fastest of those counts.
    peers: dict[str, tuple[float | None, list[Any]]]
    slow_link: bool = False
    rounds: int = 20
    # Like each peer, we get the better of two settings. 8 is the default.
    bucket_mb: tuple[int, ...] = (8,)


# Its defaults, and buckets that suit a model of this size.
_ZERO_TUNINGS = ({}, {"reduce_bucket_size": 2_000_000, "overlap_comm": True})

CASES = {
    "stage0": Case(
        ours,
        {
            "DistributedDataParallel": (1.1, [partial(ddp, bucket_mb=size) for size in (4, 25)]),
            "DeepSpeed": (1.2, [deepspeed]),
            "no exchange at all": (None, [plain]),
        },
        rounds=40,
        bucket_mb=(8, 32),
    ),
    **{
        f"stage{stage}": Case(
            partial(ours, stage=stage),
            {"DeepSpeed": (target, [partial(deepspeed, stage=stage, **tuning) for tuning in _ZERO_TUNINGS])},
        )
        for stage, target in ((1, 1.2), (2, 1.1), (3, 1.3))
    },
    "retained": Case(
        partial(ours, retained=True),
        {
            "DeepSpeed": (1.5, [partial(deepspeed, retained=True)]),
            "the bare bytes": (None, [partial(bare_bytes, bytes_per_value=4)]),
        },
        slow_link=True,
        rounds=8,
    ),
    "fp16": Case(
        partial(ours, wire="fp16"),
        {
            "DistributedDataParallel's fp16 hook": (
                1.0,
                [partial(ddp, bucket_mb=size, fp16_hook=True) for size in (1, 4)],
            ),
            "the bare bytes": (None, [partial(bare_bytes, bytes_per_value=2)]),
        },
        slow_link=True,
        rounds=12,
        bucket_mb=(1, 2),
    ),
    "int8": Case(
        partial(ours, wire="int8"),
        {
            "DistributedDataParallel in fp32": (2.5, [partial(ddp, bucket_mb=size) for size in (1, 4)]),
            "the bare bytes": (None, [partial(bare_bytes, bytes_per_value=1.0625)]),
        },
        slow_link=True,
        rounds=12,
        bucket_mb=(2, 4),
    ),
}


def run(name: str, case: Case, device: Any) -> None:
    builders = {("hydraspeed", size): partial(case.ours, bucket_mb=size) for size in case.bucket_mb} | {
        (peer, number): build
        for peer, (_, settings) in case.peers.items()
        for number, build in enumerate(settings)
        if contenders.HAS_DEEPSPEED or "DeepSpeed" not in peer
    }
    steps = {key: build(harness.transformer(device)) for key, build in builders.items()}
    times: dict[Any, list[float]] = {key: [] for key in steps}
    losses = {}
    for number in range(-3, case.rounds):
        batches = [harness.tokens(2 * (number + 3) + offset, device) for offset in (0, 1)]
        for key in random.Random(number).sample(list(steps), len(steps)):
            # The untimed step brings this contender's memory back into the caches, as in real training.
            losses[key] = steps[key](batches[0]).item()
            seconds = harness.timed(partial(steps[key], batches[1]))
            times[key] += [seconds] * (number >= 0)

    def fastest(name: str) -> Any:
        return min(
            (key for key in steps if key[0] == name),
            key=lambda key: statistics.median(times[key]),
            default=None,
        )

    mine = fastest("hydraspeed")
    own = times[mine]
    link = "1 Gbit/s" if case.slow_link else "loopback"
    where = f"on {device.type}, {link}, buckets of {mine[1]} MB"
    harness.say(f"{name}, {where}: {1e3 * statistics.median(own):.0f} ms. Speed against")
    for peer, (target, _) in case.peers.items():
        if (best := fastest(peer)) is None:
            harness.say(f"  {peer}: skipped, because it is not installed")
            continue
        if target and not math.isclose(losses[best], losses[mine], rel_tol=2e-3):
            raise AssertionError(f"{peer} did not train the same: {losses}")
        label = f"{peer} ({1e3 * statistics.median(times[best]):.0f} ms)"
        harness.report(label, [a / b for a, b in zip(times[best], own, strict=True)], target)


def main() -> None:
    names = sys.argv[1:] or list(CASES)
    if harness.is_rank():
        device = harness.join()
        for name in names:
            run(name, CASES[name], device)
        return
    for slow_link in (False, True):
        if chosen := [name for name in names if CASES[name].slow_link == slow_link]:
            harness.launch("benchmarks.step_time", *chosen, slow_link=slow_link)


if __name__ == "__main__":
    main()
