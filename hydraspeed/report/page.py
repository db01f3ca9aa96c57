"""DIR/report.html: one file that holds its data, its style and the code that draws it."""

from importlib.util import find_spec
from pathlib import Path

from hydraspeed import ownership
from hydraspeed.errors import ConfigError
from hydraspeed.report.markup import Html, join, tag
from hydraspeed.report.multirun_view import multirun_view
from hydraspeed.report.ranking import Ranking
from hydraspeed.report.records import Run, Sweep, read_folder
from hydraspeed.report.run_view import run_view
from hydraspeed.report.sweep_view import sweep_view
from hydraspeed.stored import REPORT

_HEAD = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
 content="default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; img-src data: blob:">
<link rel="icon" href="data:,">
"""


def write_report(folder: Path) -> Path:
    """Of a run, a sweep or a multirun, finished or not. Returns the page's path."""
    name, path = folder.resolve().name, folder / REPORT
    try:
        body = tag("main", _body(folder, name))
    except OSError as error:
        raise ConfigError(f"Cannot read {error.filename or folder}: {error.strerror}.") from None
    here = Path(__file__).parent
    parts = [
        _HEAD,
        tag("title", f"{name} - hydraspeed"),
        _inline("style", here / "page.css"),
        # An error's text or a path may hold lone surrogates, which UTF-8 cannot.
        body.encode(errors="replace").decode(),
        _inline("script", _plotly()),
        _inline("script", here / "page.js"),
    ]
    try:
        ownership.write(folder, REPORT, "".join(parts))
    except OSError as error:
        raise ConfigError(f"Cannot write {path}: {error.strerror}.") from None
    return path


def _body(folder: Path, name: str) -> Html:
    if not folder.is_dir():
        raise ConfigError(f"{folder} is not a folder.")
    record = read_folder(folder)
    if isinstance(record, Sweep):
        run = read_folder(folder / "train")
        after = run_view(run, "Training with the winner") if isinstance(run, Run) else ""
        return join([sweep_view(record, f"Sweep {name}"), after])
    if isinstance(record, Run):
        sweep = read_folder(folder / "tuning")
        after = sweep_view(sweep, "The search for batch.mbs=auto") if isinstance(sweep, Sweep) else ""
        return join([run_view(record, f"Run {name}"), after])
    if (ranking := Ranking(folder)).jobs:
        return multirun_view(ranking, f"{'Search' if ranking.halving else 'Multirun'} {name}")
    raise ConfigError(f"{folder} holds no run, sweep or multirun to report on. Name a command's output_dir.")


def _inline(element: str, path: Path) -> Html:
    return tag(element, Html(path.read_text(encoding="utf-8")))


def _plotly() -> Path:
    """Found without importing the package, which would take longer than all the rest."""
    spec = find_spec("plotly")
    if spec is None or spec.origin is None:
        raise ConfigError("The report needs plotly. Install it with: pip install plotly")
    return Path(spec.origin).parent / "package_data" / "plotly.min.js"
