"""`verify`: whether the configured way of training gives plain PyTorch's gradients and updates."""

import shutil
import tempfile
import uuid
from pathlib import Path

from hydraspeed.cli.execute import Execution, launcher_for
from hydraspeed.cli.single_run import single_run
from hydraspeed.cli.train import check_classes
from hydraspeed.config.batch import ceil_div
from hydraspeed.config.launch import SlurmSettings
from hydraspeed.errors import ConfigError
from hydraspeed.tracking.terminal import say
from hydraspeed.train.revision import pinned
from hydraspeed.verify.job import VerifyJob


def verify(words: list[str]) -> None:
    _, settings = single_run(words, "verify")
    on_cluster = isinstance(settings.launch, SlurmSettings)
    if isinstance(settings.launch, SlurmSettings) and not settings.launch.wait:
        raise ConfigError("launch.wait=false would leave nobody to tell verify's answer.")
    launcher = launcher_for(settings)
    settings.for_engine().ranks_in_a_shard_group(launcher.ranks, launcher.ranks_per_node)
    check_classes(settings, set())
    settings = pinned(settings, launcher.once, {})
    plan = settings.batch.plan(launcher.ranks)
    if settings.batch.mbs == "auto":
        settings = settings.with_batch(plan.size, ceil_div(plan.largest_share, 2))
        if launcher.speaks:
            say(f"batch.mbs=auto may choose any size, so {settings.batch.mbs} stands for them.")
    # A cluster's nodes must see it too.
    folder = launcher.once(
        lambda: (Path.cwd() if on_cluster else Path(tempfile.gettempdir())) / f".verify-{uuid.uuid4().hex}"
    )
    job = VerifyJob(settings.model_copy(update={"output_dir": str(folder)}))
    try:
        execution = Execution(job, launcher, keeps_logs=False)
        execution.begin()
        execution.finish()
        matches = launcher.once(lambda: job.verdict.get("matches"))
    finally:
        if launcher.speaks:
            shutil.rmtree(folder, ignore_errors=True)
    if not matches:
        raise SystemExit(1)
