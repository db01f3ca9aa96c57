"""Finds what a task seems to offer and nothing would use, such as a method whose name is misspelt."""

import inspect
from collections.abc import Callable, Iterator
from typing import Any

from hydraspeed.errors import nearest

_DECIDE_THE_RESULT = (
    "collate",
    "counts",
    "represent",
    "couples_samples",
    "after_step",
    "parameter_groups",
    "rollout",
    "reference_outputs",
)
_OPTIONAL = (
    *_DECIDE_THE_RESULT,
    "metrics",
    "summarize_metrics",
    "compute_metrics",
    "predict",
    "blocks",
    "sample",
    "export",
    "export_ignores",
)


def lint(task: object, title: str, has: Callable[[str], bool]) -> Iterator[tuple[str, bool]]:
    """Each one's message, and whether another model is trained for it."""
    owner = type(task)
    missing = [name for name in _OPTIONAL if not hasattr(task, name)]
    # Its own code uses what is a helper, and no mistake.
    used = {word for kind in owner.__mro__ for each in vars(kind).values() for word in _names_used_by(each)}
    for name in dir(owner):
        is_known = name in _OPTIONAL or name.startswith("_") or name in used
        if not is_known and (meant := nearest(name, missing, cutoff=0.8)):
            text = f"task: {title} has '{name}', which nothing calls. Did you mean '{meant}'?"
            yield f"{text} If not, begin its name with an underscore.", meant in _DECIDE_THE_RESULT
    if has("represent") and "couples_samples" in missing and "represent" not in used:
        yield (
            f"task: {title} has represent(), which is called only with couples_samples = True.",
            True,
        )
    if has("reference_outputs") and has("represent"):
        yield f"task: {title} has reference_outputs() and represent(), which do not go together.", True
    if has("compute_metrics") and not has("predict") and "compute_metrics" not in used:
        yield f"task: {title} has compute_metrics(), but no predict(model, batch) to give it values.", True
    if has("summarize_metrics") and not has("metrics"):
        yield f"task: {title} has summarize_metrics(), but no metrics() to give it totals.", False


def _names_used_by(member: Any) -> tuple[str, ...]:
    return member.__code__.co_names if inspect.isfunction(member) else ()
