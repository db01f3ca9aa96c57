"""Keys that the user has left out: a stored run keeps its values, and a new one gets those that suit it."""

from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hydraspeed.config.schema import Settings
from hydraspeed.errors import ConfigError
from hydraspeed.migrations import read_config
from hydraspeed.private.transformers import came_from_pretrained
from hydraspeed.stored import flatten
from hydraspeed.train import folder as folders
from hydraspeed.train.saved import runs_around

if TYPE_CHECKING:
    from hydraspeed.launch.rank import Rank
    from hydraspeed.train.workload import Workload

# With their defaults. A resume that forgets one must neither lose a checkpoint nor be refused for it.
KEPT: dict[str, Any] = {
    "checkpoint.keep": 2,
    "checkpoint.best": False,
    "trainer.monitor": "val/loss",
    "trainer.monitor_mode": "min",
    "batch.group_size": None,
}
_PRETRAINED_RATE, _LORA_RATE = 2e-5, 2e-4
_WARM_UP_SHARE = 5


def with_stored_settings(settings: Settings) -> Settings:
    """Faults in the folder are left to the checks that follow."""
    folder = Path(settings.output_dir)
    with suppress(OSError, LookupError, ConfigError):
        if not folders.has_results(folder):
            return settings
        record, stored = folders.read_record(folder), dict(flatten(read_config(folder)))
        keys = _kept_precision(settings, record, stored)
        if record["kind"] == "run":
            keys |= _kept_of_a_run(settings, record, stored)
        return settings.with_values({key: stored[key] for key in keys})
    return settings


def _kept_precision(settings: Settings, record: dict[str, Any], stored: dict[str, Any]) -> set[str]:
    """What `precision=auto` came to, whatever the devices are now."""
    is_swept = any("precision=" in each for each in record["identity"].get("swept", ()))
    if settings.precision != "auto" or stored["precision"] == "auto" or is_swept:
        return set()
    follows = "half_weights" in settings.left_out or stored["precision"] == "fp32"
    return {"precision", "half_weights"} if follows else {"precision"}


def _kept_of_a_run(settings: Settings, record: dict[str, Any], stored: dict[str, Any]) -> set[str]:
    # A config file's value is meant, unless the command line had overridden it.
    keys = {
        key
        for key, value in settings.left_out.items()
        if key in stored and (value == KEPT.get(key, value) or key in record.get("overridden", ()))
    }
    if "trainer.monitor" not in keys and settings.trainer.monitor != stored["trainer.monitor"]:
        keys.discard("trainer.monitor_mode")
    return keys - {"half_weights"}


def settled(settings: Settings, workload: "Workload", steps: int, rank: "Rank") -> Settings:
    """With what depends on the model, the run's length and the devices. Every rank calls this."""
    world, folder = rank.world, Path(settings.output_dir)
    if world.broadcast_object(folders.has_results(folder)):
        settings = world.broadcast_object(with_stored_settings(settings))
        now = dict(flatten(settings.model_dump()))
        for key in KEPT.keys() & settings.left_out.keys():
            if now[key] != settings.left_out[key]:
                value = "null" if now[key] is None else now[key]
                rank.events.note(f"{key} stays {value}, as this run had it.")
        return settings.on_devices(world.have_bf16())
    suited = {
        "optim.lr": _default_lr(workload),
        "schedule.warmup_steps": min(settings.schedule.warmup_steps, steps // _WARM_UP_SHARE),
    }
    values: dict[str, Any] = {
        key: each for key, each in suited.items() if each not in (None, settings.left_out.get(key, each))
    }
    if values and settings.init.load == "all":
        # It goes on from another run of this task, and what suited that one stays.
        then = world.broadcast_object(_of_the_run_at(Path(str(settings.init.path))))
        if all(
            then.get(f"{key}._target_") == getattr(settings, key)["_target_"] for key in ("optim", "task")
        ):
            values = {key: then.get(key, each) for key, each in values.items()}
    values |= _monitor_for(settings, workload)
    suited_settings = settings.with_values(values).on_devices(world.have_bf16())
    return settings if suited_settings is settings else stored(suited_settings, rank)


def with_default_lr(settings: Settings, workload: "Workload") -> Settings:
    """As a new run would have it."""
    rate = _default_lr(workload) if "optim.lr" in settings.left_out else None
    return settings if rate is None else settings.with_values({"optim.lr": rate})


def stored(settings: Settings, rank: "Rank") -> Settings:
    if rank.world.rank == 0:
        folders.amend(Path(settings.output_dir), folders.experiment_of(settings, rank.world.size), settings)
    return settings


def _of_the_run_at(path: Path) -> dict[str, Any]:
    for run in runs_around(path):
        if folders.read_record(run):
            return dict(flatten(read_config(run)))
    return {}


def _monitor_for(settings: Settings, workload: "Workload") -> dict[str, str]:
    """The task's own, where its validation loss says little."""
    keys, monitor = ("trainer.monitor", "trainer.monitor_mode"), workload.task.task_defaults()[1]
    is_open = (
        settings.left_out.get(keys[0]) == KEPT[keys[0]]
        and workload.scored
        and settings.trainer.eval_samples != 0
    )
    own = dict(zip(keys, monitor, strict=True)) if monitor and is_open else {}
    return {key: each for key, each in own.items() if each != settings.left_out.get(key, each)}


def _default_lr(workload: "Workload") -> float | None:
    rate = _pretrained_lr(workload)
    return rate and float(f"{rate * workload.task.task_defaults()[0]:.6g}")


def _pretrained_lr(workload: "Workload") -> float | None:
    """None unless pretrained weights are trained or adapted. A new head on a frozen body keeps the usual rate."""
    model = workload.model
    if any("lora_" in name and each.requires_grad for name, each in model.named_parameters()):
        return _LORA_RATE
    if workload.task.starts_pretrained:
        return _PRETRAINED_RATE
    loaded = [module for module in model.modules() if came_from_pretrained(module)]
    bodies = [getattr(module, "base_model", module) for module in loaded]
    return (
        _PRETRAINED_RATE if any(each.requires_grad for body in bodies for each in body.parameters()) else None
    )
