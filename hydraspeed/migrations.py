"""Reads what any release has stored, as today's format. No other module asks how old a folder is.

Files stay as they are on disk: a resumed run writes today's format, beside its older checkpoints and lines. To
change a format, add a step to `_STEPS`. Format 1 had two releases, and the later one added keys under the same
number, so its steps have to go by what is missing.
"""

import math
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import yaml

from hydraspeed.errors import ConfigError
from hydraspeed.files import read_json, read_lines
from hydraspeed.stored import CHOICE, CONFIG, FORMAT, MANIFEST, METRICS, RECORD, SUMMARY

Values = dict[str, Any]


def read_stored(path: Path) -> Values:
    """One of a folder's JSON files; empty if it is missing."""
    values = read_json(path)
    return values and upgraded(path.name, values, values.get("format", FORMAT), path) | {"format": FORMAT}


def read_config(folder: Path) -> Values:
    """With secrets still hidden; empty if it is missing. It has the format of the folder's record."""
    path = folder / CONFIG
    try:
        config = yaml.load(path.read_bytes(), yaml.CSafeLoader)
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except (OSError, yaml.YAMLError) as error:
        raise ConfigError(f"{path} is damaged: {error}") from None
    if not isinstance(config, dict):
        return {}
    return upgraded(CONFIG, config, read_json(folder / RECORD).get("format", FORMAT), folder / RECORD)


def read_metrics(run: Path) -> Iterator[Values]:
    """Several releases may have added to one file. The first had no monitor, and gets the default."""
    best: Values = {}
    for line in read_lines(run / METRICS):
        if "val/loss" in line and "monitor/value" not in line:
            loss = line["val/loss"]
            if isinstance(loss, int | float) and loss < best.get("monitor/best_value", math.inf):
                best = {"monitor/best_step": line.get("step"), "monitor/best_value": loss}
            line |= {"monitor/value": loss, **best}
        yield line


def upgraded(name: str, values: Values, version: object, path: Path) -> Values:
    """`name` is the kind of file; a checkpoint's values go by that of its manifest."""
    require_known(version, path)
    for number, steps in _STEPS.items():
        if isinstance(version, int) and number >= version and name in steps:
            try:
                values = steps[name](values, path)
            except (LookupError, TypeError, AttributeError) as error:
                raise ConfigError(f"{path} is damaged: {type(error).__name__}: {error}") from None
    return values


def require_known(version: object, path: Path) -> None:
    if not isinstance(version, int) or version > FORMAT:
        raise ConfigError(f"{path} has format {version}, which needs a newer hydraspeed.")


def as_in_cache_keys(conditions: Values) -> Values:
    """An entry of the tuning cache is named by a digest, which cannot be migrated. So the question is put as
    the first release would have, and keys that came later count only where they are not at their default."""

    def without(values: Values, **defaults: object) -> Values:
        return {key: value for key, value in values.items() if (key, value) not in defaults.items()}

    return without(conditions, half_weights=False, ema={"decay": None}) | {
        "backward": without(
            conditions["backward"], skip_spikes=conditions["backward"]["skip_spikes"], recompute_fraction=1.0
        ),
        "batch": without(conditions["batch"], balance=True, group_size=None),
        "comm": conditions["comm"] | {"bucket_mb": conditions["comm"]["bucket_mb"] or 8.0},
        "data": without(conditions["data"], weights={}),
        "task": without(conditions["task"], router_loss=None, ignore_fields=None, revision=_AnyCommit()),
        "zero": without(conditions["zero"], overlap=True, shard_size=None, delta_gather=False),
    }


class OneOf:
    """In a migrated identity: the stored value does not say which of these the user's command had."""

    def __init__(self, *values: object) -> None:
        self._values = values

    def __eq__(self, other: object) -> bool:
        return other in self._values

    def __repr__(self) -> str:
        return repr(self._values[0])


class _Unrecorded:
    def __eq__(self, other: object) -> bool:
        return True


class _AnyCommit:
    """Or none. Format 1 did not keep a Hub model's, so a run takes the one that it is next resumed with."""

    def __eq__(self, other: object) -> bool:
        return other is None or bool(re.fullmatch("[0-9a-f]{40}", str(other)))

    def __repr__(self) -> str:
        return "None"


# From format 1.

_HF_LM = "hydraspeed.tasks.hf_lm.FineTuning"
# What its releases did, in the keys that were added after them.
_CONFIG_1: Values = {
    "schedule": {"decay_steps": None},
    "batch": {"balance": False, "group_size": None},
    "backward": {"skip_spikes": None, "recompute_fraction": 1.0},
    "zero": {"overlap": True, "shard_size": None, "delta_gather": False},
    "half_weights": False,
    "data": {"weights": {}},
    "trainer": {
        "epochs": None,
        "tokens": None,
        "eval_first": False,
        "monitor": "val/loss",
        "monitor_mode": "min",
        "patience": None,
    },
    "checkpoint": {"best": False},
    "search": {"method": None, "factor": 3, "trials": None},
    "init": {"path": None, "load": "weights"},
    "ema": {"decay": None},
    "wandb": dict.fromkeys(["name", "group", "tags", "notes"]),
    "launch": {"max_jobs": 64},
}
_HF_LM_1: Values = {
    **dict.fromkeys(["val_path", "chat_template", "ignore_fields", "router_loss", "revision", "quantize"]),
    **dict.fromkeys(["pack", "from_scratch"], False),
    "lora": dict.fromkeys(["rank", "alpha", "targets"]),
}
# The entries that `autotune=full` has gained.
ADDED_TO_FULL = (
    "zero.shard_size=null,node",
    "zero.delta_gather=false,true",
    "backward.recompute_fraction=1.0,0.25,0.5,0.75",
)
_TRAINER_STATE_1 = {
    *("sources", "shares", "reading", "samples_read", "tokens", "tokens_origin", "provenance", "run_state"),
    *("steps_and_epoch", "stopped_by_task", "monitor", "best_checkpoint", "switches"),
}


def _filled(values: Values, defaults: Values) -> Values:
    return defaults | {
        key: _filled(value, defaults[key]) if isinstance(defaults.get(key), dict) else value
        for key, value in values.items()
    }


def _task_1(values: Values, prefix: str = "") -> Values:
    """hf_lm keeps its rules: 0 are the first release's, whose runs the second marked `legacy`, and 1 its own."""
    values = dict(values)
    if values.get(f"{prefix}_target_") == _HF_LM and f"{prefix}_given_" not in values:
        is_of_the_first = values.pop(f"{prefix}legacy", f"{prefix}pack" not in values)
        values[f"{prefix}rules"] = 0 if is_of_the_first else 1
    return values


def _config_1(config: Values, path: Path) -> Values:
    task = _task_1(config.get("task", {}))
    task = _filled(task, _HF_LM_1) if task.get("_target_") == _HF_LM else task
    return _filled(config, _CONFIG_1) | {"task": task}


def _identity_1(identity: Values) -> Values:
    """A key that is null may be left out. The task may be a user's subclass of hf_lm, whose config has grown."""
    added = dict.fromkeys(["task.pack", "task.from_scratch"], OneOf(None, False))
    return {
        **added,
        "task.revision": _AnyCommit(),
        "task._arguments_": _Unrecorded(),
        **_task_1(identity, "task."),
    }


def _conditions_1(conditions: Values) -> Values:
    """Of a sweep. The first release's were 8 MB and no balancing, which the second kept when it went on."""
    added = {"zero.overlap": True, "zero.delta_gather": False, "backward.recompute_fraction": 1.0}
    conditions = added | {"half_weights": False} | _identity_1(conditions)
    if conditions.get("comm.bucket_mb") == 8:
        conditions["comm.bucket_mb"] = OneOf(8.0, None)
    if (swept := conditions.get("autotune.sweep")) == ["backward.recompute=false,true", "zero.stage=0,1,2,3"]:
        conditions["autotune.sweep"] = OneOf(swept, [*swept, *ADDED_TO_FULL])
    if not conditions.get("batch.balance"):
        conditions["batch.balance"] = OneOf(False, True)
    return conditions


def _record_1(record: Values, path: Path) -> Values:
    identity = record.get("identity", {})
    if record.get("kind") == "sweep":
        return record | {"identity": _conditions_1(identity)}
    # Whether the run depended on that size, only its task can show.
    size = _pass_size_1(path.parent, identity.get("batch.size"))
    added = {"init.load": "weights", "batch.group_size": OneOf(None, size)}
    # It is not known which of these the command line gave.
    overridden = ["checkpoint.keep", "checkpoint.best", "trainer.monitor", "trainer.monitor_mode"]
    return record | {"identity": added | _identity_1(identity), "pass_size": size, "overridden": overridden}


def _pass_size_1(run: Path, size: int | None) -> int | None:
    """The largest of its last attempt. One that was killed has no summary, but each rank's file in a checkpoint."""
    summary, batch = read_json(run / SUMMARY), read_config(run).get("batch", {})
    files = (len(list(each.glob("*.distcp"))) for each in run.glob("checkpoints/step-*"))
    ranks = summary.get("world_size") or max(files, default=0)
    mbs = summary.get("mbs") or read_json(run / CHOICE).get("mbs") or batch.get("mbs")
    if not (size and ranks) or mbs == "auto":
        return None
    share = math.ceil(size / ranks)
    largest = math.ceil(share / (math.ceil(share / mbs) if mbs else batch.get("gas") or 1))
    # BatchNorm cannot take a last group of one sample.
    return next(each for each in range(largest, 0, -1) if size % each != 1 or each <= 2)


def _choice_1(choice: Values, path: Path) -> Values:
    return choice | {"conditions": _conditions_1(choice["conditions"])}


def _summary_1(summary: Values, path: Path) -> Values:
    if "val_loss" not in summary:
        return summary
    return {
        "metrics": {"val/loss": summary["val_loss"]},
        "monitor": "val/loss",
        "monitor_mode": "min",
    } | summary


def _checkpoint_1(values: Values, folder: Path) -> Values:
    """The trainer kept its state as a script's `client_state`. Which weights were frozen may be unknown."""
    client, progress = values["client"], {"spikes": {"norms": [], "count": 0}} | values["progress"]
    trainer = None
    if client.keys() >= _TRAINER_STATE_1:
        trainer = {key: client[key] for key in _TRAINER_STATE_1}
    elif client.keys() == {"dataset_length"}:
        trainer = _first_trainer_state(
            client["dataset_length"], progress["steps"], folder.resolve().parent.parent
        )
    return {"frozen": None} | values | {"progress": progress | {"trainer": trainer}}


def _first_trainer_state(length: int, step: int, run: Path) -> Values:
    """The rest is in the run's folder, if the checkpoint still is."""
    size = read_json(run / RECORD).get("identity", {}).get("batch.size")
    validated = [line for line in read_metrics(run) if "val/loss" in line and line["step"] <= step]
    last = validated[-1] if validated else {}
    best_step = last.get("monitor/best_step")
    return {
        "sources": {"": (length, [])},
        # Its permutations were tables at any size.
        "reading": {"keyed": False},
        "samples_read": size and step * size,
        "steps_and_epoch": (step, 0),
        "monitor": {
            "name": "val/loss",
            "mode": "min",
            "best_step": best_step,
            "best_value": last.get("monitor/best_value"),
            "validations_since_best": sum(line["step"] > (best_step or 0) for line in validated),
        },
    }


# By the format that each starts from.
_STEPS: dict[int, dict[str, Callable[[Values, Path], Values]]] = {
    1: {
        RECORD: _record_1,
        CONFIG: _config_1,
        SUMMARY: _summary_1,
        Path(CHOICE).name: _choice_1,
        MANIFEST: _checkpoint_1,
    }
}
