"""The names and the format number of what an output folder holds. docs/reference/formats.md has the files."""

from collections.abc import Iterator, Mapping
from typing import Any

# Of all that is stored, but for the caches of tokens. migrations.py reads the earlier ones.
FORMAT = 2
RECORD = "run.json"
CONFIG = "config.yaml"
SUMMARY = "summary.json"
METRICS = "metrics.jsonl"
TABLES = "tables.jsonl"
TRIALS = "trials.jsonl"
REPORT = "report.html"
OVERLAY = "experiment/best.yaml"
OVERLAY_HEADER = (
    "# @package _global_\n# The winner of a sweep: add --config-dir DIR experiment=best to its command.\n"
)
JOURNAL = "logs/measurements.jsonl"
EARLIER = "logs/earlier"
CHOICE = "tuning/choice.json"
# The object that was given to `fit`. The number is that of this file's layout alone.
TASK = "task.pickle"
TASK_HEADER = b"hydraspeed task, format 1\n"
# The trained weights as the run began, for a task that needs them; and the proof in that file's header.
REFERENCE = "reference/weights.safetensors"
REFERENCE_MARK = {"hydraspeed": "reference"}
# In a checkpoint; and beside it, as under DeepSpeed, the name of the newest one.
MANIFEST = "manifest.json"
LATEST = "latest"
# In the metrics of a search's trial: the rung that a step has reached, and the value that it is ranked by there.
RUNG, RUNG_VALUE = "search/rung", "search/value"


def scores_file(split: str) -> str:
    return f"eval/{split}.json"


def predictions_file(split: str) -> str:
    return f"eval/{split}.predictions.jsonl"


def eval_logs(split: str) -> str:
    return f"logs/eval/{split}"


def flatten(value: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Nested settings under their dotted keys."""
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from flatten(item, f"{prefix}{key}.")
    else:
        yield prefix.removesuffix("."), value
