"""`task.revision` becomes a commit before any rank starts, so that no rank, restart or trial resolves it anew."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from hydraspeed.config.schema import Revision, Settings
from hydraspeed.config.target import locate
from hydraspeed.errors import ConfigError
from hydraspeed.train.folder import has_results, read_record
from hydraspeed.train.saved import runs_around

if TYPE_CHECKING:
    from hydraspeed.tasks.hf.hub import HubModel

# By the model and the revision that was asked for.
Commits = dict[tuple[str, str | None], str]


def pinned(settings: Settings, once: Callable[[Callable[[], str]], str], commits: Commits) -> Settings:
    """`once` is the launcher's. `commits` are those of the command's other jobs, and this one's is added."""
    if (model := _hub_model(settings)) is None:
        return settings
    key = (model.name, model.revision)
    commit = once(
        lambda: (
            _commit_among(_stored(settings), model)
            or commits.get(key)
            or model.commit_under(settings.launch.env)
        )
    )
    commits.setdefault(key, commit)
    return settings.with_revision(Revision(*key, commit))


def with_stored_commit(settings: Settings) -> Settings:
    """For work in a single process, which can resolve a new revision by itself."""
    stored = _stored(settings)
    if stored and (model := _hub_model(settings)) and (commit := _commit_among(stored, model)):
        return settings.with_revision(Revision(model.name, model.revision, commit))
    return settings


def _hub_model(settings: Settings) -> "HubModel | None":
    from hydraspeed.tasks.pretrained_task import PretrainedTask
    from hydraspeed.tasks.protocol import Task

    given = settings.given_task
    maker = type(given.load()) if given else locate("task", {"_target_": settings.task["_target_"]})
    # Another task may be costly to make.
    if isinstance(maker, type) and not issubclass(maker, PretrainedTask):
        return None
    return Task(settings.task, given).hub_model


def _stored(settings: Settings) -> list[Revision]:
    """Of this folder's sweep or run, and then of the run that it starts from."""
    folder, found = Path(settings.output_dir), []
    starts = runs_around(Path(settings.init.path)) if settings.init.path else []
    for run in (folder, folder / "train", *starts):
        # Faults in a folder are left to the checks that follow.
        with suppress(OSError, LookupError, TypeError, ConfigError):
            if has_results(run):
                found.append(Revision(**read_record(run)["revision"]))
    return found


def _commit_among(stored: list[Revision], model: "HubModel") -> str | None:
    """The command that began a run also resumes it, wherever the branch that it names is by now."""
    fitting = (each for each in stored if each.model == model.name and model.revision in (None, each.asked))
    return next((each.commit for each in fitting), None)
