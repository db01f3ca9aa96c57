"""The line of code that wants a fake tensor's values."""

import traceback
from pathlib import Path

import torch

_OURS, _TORCH = f"{Path(__file__).parents[1]}/", f"{Path(torch.__file__).parent}/"


class ValuesNeeded(RuntimeError):
    def __init__(self) -> None:
        super().__init__("it needs the values of a tensor that depends on the weights")


def explain(error: Exception) -> str:
    """With the last line of the user's own code on the way to it, or else of a library's."""
    frames = [each for each in traceback.extract_tb(error.__traceback__) if not each.filename.startswith("<")]
    libraries = (str(Path(_TORCH).parent), str(Path(traceback.__file__).parent))
    lasts = (
        each
        for passed_over in ((_OURS, *libraries), (_OURS, _TORCH), (f"{_OURS}plan", _TORCH), ())
        for each in reversed(frames)
        if not each.filename.startswith(passed_over)
    )
    frame, cause = next(lasts), str(error).strip().partition("\n")[0][:200]
    kind = "" if isinstance(error, ValuesNeeded) else f"{type(error).__name__}: "
    return f"at {frame.filename}:{frame.lineno}, `{frame.line}`: {kind}{cause}"
