"""`report DIR`: one page about a run, a sweep or a multirun."""

from pathlib import Path

from hydraspeed.report.page import write_report
from hydraspeed.tracking.terminal import say


def report(folder: Path) -> None:
    say(f"Wrote {write_report(folder)}")
