"""`plan`: what each stage would need and send, and the command that follows from that."""

import json
import math
import sys
from contextlib import redirect_stdout
from itertools import product
from pathlib import Path

from hydraspeed.cli.single_run import single_run
from hydraspeed.config.launch import SlurmSettings
from hydraspeed.config.schema import Settings
from hydraspeed.errors import ConfigError
from hydraspeed.plan.forecast import GPU_RUNTIME_MB, USABLE_MEMORY, PlannerFailed, Question, ask
from hydraspeed.plan.limit import cluster_of, have_bf16, limit_of
from hydraspeed.plan.summary import Summary
from hydraspeed.tracking.terminal import Terminal, complain
from hydraspeed.train.revision import with_stored_commit

_FRACTION = "backward.recompute_fraction"


def plan(words: list[str], memory_gb: float | None, as_json: bool) -> None:
    if memory_gb is not None and not 0 < memory_gb < math.inf:
        raise ConfigError(f"--memory-gb: must be a number above 0, not {memory_gb:g}.")
    command, settings = single_run(words, "plan")
    settings = with_stored_commit(settings)
    cluster = cluster_of(settings.launch)
    settings = settings.on_devices(have_bf16(settings.launch, cluster))
    settings.batch.plan(cluster.ranks)
    settings.for_engine().ranks_in_a_shard_group(cluster.ranks, cluster.ranks_per_node)
    limit = limit_of(settings.launch, cluster, memory_gb)
    usable = USABLE_MEMORY["cuda" if cluster.on_gpu else "cpu"]
    question = Question(
        _variants(settings),
        cluster,
        limit.mb * usable,
        GPU_RUNTIME_MB if cluster.on_gpu else None,
        finds_fraction=settings.backward.recompute_fraction == 1 and _FRACTION not in command.keys,
    )
    with redirect_stdout(sys.stderr if as_json else sys.stdout), Terminal() as terminal:
        try:
            answer = ask(question, terminal.show)
        except PlannerFailed as failure:
            complain(str(failure))
            raise SystemExit(1) from None
        summary = Summary(question, answer, limit, command, _sbatch(settings))
        for event in summary.caveats() if as_json else summary.events():
            terminal.show(event)
    if as_json:
        print(json.dumps(summary.fields(), indent=2))


def _variants(settings: Settings) -> list[Settings]:
    return [
        settings.with_values({"zero.stage": stage, "backward.recompute": recompute}).without_idle_keys()
        for stage, recompute in product(range(4), (False, True))
    ]


def _sbatch(settings: Settings) -> str | None:
    if not isinstance(settings.launch, SlurmSettings):
        return None
    from hydraspeed.launch.slurm.script import sbatch_script

    return sbatch_script(settings.launch, settings.data.workers, Path(settings.output_dir))
