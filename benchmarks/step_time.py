"""Step time against DistributedDataParallel, FSDP2 and DeepSpeed, on two ranks, in interleaved rounds.

python -m benchmarks.step_time [CASE[:MBS] ...]
"""

import math
import random
import statistics
import sys
import time
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

if not __package__:
    sys.path[0] = str(Path(__file__).parents[1])

from benchmarks import contenders, harness
from benchmarks.contenders import bare_bytes, ddp, fsdp2, through_engine

ours, deepspeed = (
    partial(through_engine, "hydraspeed", overlap_gather=True),
    partial(through_engine, "deepspeed"),
)
# Work that is put off to the next step escapes a timer around one, so several are timed in a row.
_STEPS = 3


@dataclass(frozen=True)
class Case:
    ours: Any
    # For each peer, the speed ratio that is the target, and its settings. The fastest of those counts.
    peers: dict[str, tuple[float | None, list[Any]]]
    # 0: the loopback device as it is.
    link_mbit: int = 0
    rounds: int = 5
    mbs: int = 8
    # Like each peer, we get the best of our settings. 0 is the default, which is chosen from the model.
    bucket_mb: tuple[float, ...] = (0,)


def deepspeed_at(stage: int) -> list[Any]:
    """Its defaults, and settings that suit a model of this size."""
    tuned = {"reduce_bucket_size": 1_000_000, "overlap_comm": True}
    if stage == 3:
        tuned |= {"stage3_prefetch_bucket_size": 2_000_000, "stage3_param_persistence_threshold": 10_000}
    return [partial(deepspeed, stage=stage, bf16=True, **tuning) for tuning in ({}, tuned)[: 1 + (stage > 0)]]


def bytes_of(size: float, target: float | None = None) -> dict[str, tuple[float | None, list[Any]]]:
    return {"the bare bytes": (target, [partial(bare_bytes, bytes_per_value=size)])}


def ddp_with(hook: str | None) -> list[Any]:
    return [partial(ddp, bucket_mb=size, hook=hook) for size in (1, 4)]


CASES = {
    **{
        f"link{stage}": Case(
            partial(ours, stage=stage, bf16=True),
            {
                "DeepSpeed": (1.7, deepspeed_at(stage)),
                "DistributedDataParallel's bf16 hook": (1.3, ddp_with("bf16")),
                **bytes_of(2, 0.85),
            },
            link_mbit=1000,
        )
        for stage in (1, 2)
    },
    **{
        f"delta{rate}": Case(
            partial(ours, stage=2, bf16=True, delta_gather=True),
            {
                "DeepSpeed": (2.0 if rate == 100 else None, deepspeed_at(2)),
                "DistributedDataParallel's bf16 hook": (1.3 if rate == 100 else None, ddp_with("bf16")),
                "the same with whole weights": (1.0, [partial(ours, stage=2, bf16=True)]),
            },
            link_mbit=rate,
            rounds=3 if rate == 100 else 8,
        )
        for rate in (100, 1000)
    },
    "link3": Case(
        partial(ours, stage=3, bf16=True),
        {
            "DeepSpeed": (1.3, deepspeed_at(3)),
            "FSDP2": (1.1, [partial(fsdp2, prefetch=flag) for flag in (False, True)]),
        },
        link_mbit=1000,
    ),
    "link0": Case(
        partial(ours, wire="fp16"),
        {"DistributedDataParallel's fp16 hook": (1.2, ddp_with("fp16")), **bytes_of(2)},
        link_mbit=1000,
        mbs=2,
    ),
    **{
        f"loopback{stage}": Case(
            partial(ours, stage=stage, bf16=True), {"DeepSpeed": (1.1, deepspeed_at(stage))}, rounds=8
        )
        for stage in range(4)
    },
    "retained": Case(
        partial(ours, retained=True),
        {"DeepSpeed": (1.5, [partial(deepspeed, retained=True)]), **bytes_of(4)},
        link_mbit=1000,
        rounds=3,
        mbs=2,
    ),
    "int8": Case(
        partial(ours, wire="int8"),
        {"DistributedDataParallel in fp32": (2.5, ddp_with(None)), **bytes_of(1.0625)},
        link_mbit=1000,
        rounds=4,
        mbs=2,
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
    for number in range(-1, case.rounds):
        first, *timed = (
            harness.tokens((number + 1) * 10 + each, device, case.mbs) for each in range(1 + _STEPS)
        )
        for key in random.Random(number).sample(list(steps), len(steps)):
            # The untimed step warms the caches, and leaves as much under way as the last timed one will.
            losses[key] = steps[key](first).item()
            began = time.perf_counter()
            for batch in timed:
                steps[key](batch)
            times[key] += [harness.slowest(began) / _STEPS] * (number >= 0)
            time.sleep(0.2 * bool(case.link_mbit))  # So that the next contender finds the link idle.

    def fastest(name: str) -> Any:
        return min(
            (key for key in steps if key[0] == name),
            key=lambda key: statistics.median(times[key]),
            default=None,
        )

    mine = fastest("hydraspeed")
    own = times[mine]
    link = f"{case.link_mbit} Mbit/s" if case.link_mbit else "loopback"
    where = f"on {device.type}, {link}, mbs {case.mbs}" + (f", buckets of {mine[1]} MB" if mine[1] else "")
    harness.say(f"{name}, {where}: {1e3 * statistics.median(own):.0f} ms. Speed against")
    for peer, (target, _) in case.peers.items():
        if (best := fastest(peer)) is None:
            harness.say(f"  {peer}: skipped, because it is not installed")
            continue
        if peer != "the bare bytes" and not math.isclose(losses[best], losses[mine], rel_tol=2e-3):
            raise AssertionError(f"{peer} did not train the same: {losses}")
        label = f"{peer} ({1e3 * statistics.median(times[best]):.0f} ms)"
        harness.report(label, [a / b for a, b in zip(times[best], own, strict=True)], target)


def by_link(names: list[str], cases: dict[str, Case]) -> dict[int, list[str]]:
    groups: dict[int, list[str]] = {}
    for name in names:
        groups.setdefault(cases[name.partition(":")[0]].link_mbit, []).append(name)
    return groups


def main() -> None:
    names = sys.argv[1:] or list(CASES)
    if harness.is_rank():
        device = harness.join()
        for name in names:
            name, _, mbs = name.partition(":")
            run(name, replace(CASES[name], mbs=int(mbs or CASES[name].mbs)), device)
        return
    for rate, chosen in by_link(names, CASES).items():
        harness.launch("benchmarks.step_time", *chosen, link_mbit=rate)


if __name__ == "__main__":
    main()
