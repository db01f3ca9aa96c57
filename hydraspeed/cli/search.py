"""Hydra's sweeper for `search=halving`: a multirun for each rung, of the trials that have come so far.

All that it knows is in the trials' folders, so the same command goes on where it was interrupted.
"""

from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.utils import JobReturn, JobStatus
from hydra.types import HydraContext
from omegaconf import DictConfig, OmegaConf

from hydraspeed import ownership
from hydraspeed.cli import invocation, multirun_folder
from hydraspeed.cli.arguments import as_typed
from hydraspeed.cli.multirun import Multirun, PlannedJob
from hydraspeed.config.base import Section, validate
from hydraspeed.config.command import key_of
from hydraspeed.config.launch import SlurmSettings
from hydraspeed.config.schema import SearchSettings, Settings
from hydraspeed.config.secrets import hide_in_override
from hydraspeed.errors import ConfigError
from hydraspeed.launch.outcome import JobFailed, Outcome
from hydraspeed.report.ranking import Ranking, by_setting
from hydraspeed.report.wandb_log import log_search
from hydraspeed.search.halving import Halving, Rung
from hydraspeed.search.trials import trials_of
from hydraspeed.stored import SUMMARY, flatten
from hydraspeed.tracking.events import Events, Follower
from hydraspeed.tracking.terminal import Terminal, say
from hydraspeed.tracking.wandb_run import WandbRun
from hydraspeed.train.folder import as_stored, differences, has_results, read_record

_NOTHING_TO_CHOOSE = "search=halving needs settings to choose among, such as optim.lr=1e-4,3e-4,1e-3."
# A run may change these when it resumes. In a search, they decide where the rungs lie and who passes them.
_RULES = (
    *("trainer.steps", "trainer.epochs", "trainer.tokens", "trainer.eval_samples", "trainer.patience"),
    *("trainer.monitor", "trainer.monitor_mode", "checkpoint.best"),
)


class _Rules(Section):
    search: SearchSettings


def search(context: HydraContext, config: DictConfig, arguments: list[str]) -> None:
    HydraConfig.instance().set_config(config)
    multirun, parser = Multirun(context, config), OverridesParser.create(context.config_loader)
    folder, given = multirun.folder, {key_of(text): parser.parse_override(text) for text in arguments}
    swept = [each for each in given.values() if each.is_sweep_override()]
    fixed = [text for text in arguments if not given[key_of(text)].is_sweep_override()]
    _check_swept([str(each.input_line) for each in swept])
    rules = validate(_Rules, {"search": OmegaConf.to_container(config.search, resolve=True)}).search
    identity = {"search": rules.model_dump(), "swept": [as_typed(str(each.input_line)) for each in swept]}
    # Another version of Optuna may draw otherwise.
    trials = _stored_trials(folder, identity) or trials_of(
        swept, rules.trials, config.seed if isinstance(config.seed, int) else 0
    )
    halving = Halving(len(by_setting(trials, is_a_search=True)), rules.factor)
    if halving.settings < 2:
        raise ConfigError(_NOTHING_TO_CHOOSE)

    def plan(numbers: Sequence[int], rung: int) -> list[PlannedJob]:
        return multirun.plan([(each, [*fixed, *trials[each]]) for each in numbers], Rung(halving, rung))

    everyone = plan(range(len(trials)), 1)
    settings, once = everyone[0].settings, everyone[0].execution.launcher.once
    if any(
        isinstance(each.settings.launch, SlurmSettings) and not each.settings.launch.wait for each in everyone
    ):
        raise ConfigError(
            "launch.wait=false: a search queues each rung when the last has ended, so it has to wait."
        )
    once(partial(_require_the_same, folder, identity | _rules_of(settings), settings.left_out))
    multirun.begin(everyone, as_stored(identity | _rules_of(settings)) | {"trials": trials})
    if multirun.speaks:
        invocation.get().at_end = partial(_conclude, folder, settings)

    once(partial(_retry_if_all_failed, folder))
    returns: list[JobReturn] = []
    due = once(partial(_due, folder))
    while due:
        rung, numbers = due
        if multirun.speaks:
            say(f"\n{_title(halving, rung, len(numbers))}", "bold")
        returns = multirun.run([everyone[each] for each in numbers] if rung == 1 else plan(numbers, rung))
        due = once(partial(_due, folder))
        # One that is still due has not lost: its job was cancelled, say, or its data has changed.
        for number, result in zip(numbers, returns, strict=True):
            if due and due[0] == rung and number in due[1]:
                _raise_for([result])
    if not once(lambda: Ranking(folder).winner is not None):
        _raise_for(returns)


def _check_swept(overrides: list[str]) -> None:
    if not overrides:
        raise ConfigError(_NOTHING_TO_CHOOSE)
    for text in overrides:
        key = key_of(text)
        if key.partition(".")[0] in ("search", "hydra") or key.startswith("trainer.monitor"):
            raise ConfigError(f"{key} cannot vary within a search. Run one for each of its values.")
        if hide_in_override(text) != text:
            raise ConfigError(
                f"{key}: a search's results name its values, and these hold secrets. Put each in an environment "
                f"variable, as in {key}=${{oc.env:FIRST}},${{oc.env:SECOND}}."
            )


def _rules_of(settings: Settings) -> dict[str, Any]:
    return {key: value for key, value in flatten(settings.model_dump()) if key in _RULES}


def _stored_identity(folder: Path) -> dict[str, Any]:
    """Empty until a trial has got going."""
    multirun_folder.check(folder, {})
    record = read_record(folder)
    has_begun = any(has_results(folder / name) for name in record.get("jobs", ()))
    return dict(record["identity"]) if has_begun else {}


def _stored_trials(folder: Path, identity: dict[str, Any]) -> list[list[str]] | None:
    _require_the_same(folder, identity, _RULES)
    return _stored_identity(folder).get("trials")


def _require_the_same(folder: Path, identity: dict[str, Any], unless: Iterable[str]) -> None:
    then = _stored_identity(folder)
    if then and (changes := differences(then, identity, unless=(*unless, "trials"))):
        raise ConfigError(
            f"output_dir: {folder} holds another search, so it was left as it is:\n"
            + "".join(f"  {change}\n" for change in changes)
            + "Undo the change to resume it, or choose a new output_dir. One trial can be resumed in its own folder."
        )


def _retry_if_all_failed(folder: Path) -> None:
    """Then the cause was not in their settings. Otherwise a trial that has lost stays lost."""
    ranking = Ranking(folder)
    for job in ranking.jobs:
        if ranking.status == "failed" and job.status == "failed":
            ownership.remove(job.run.folder, SUMMARY)


def _due(folder: Path) -> tuple[int, list[int]] | None:
    ranking = Ranking(folder)
    if not ranking.is_comparable:
        raise ConfigError(f"search=halving cannot continue: {ranking.why_no_winner}.")
    return ranking.due and (ranking.due[0], sorted(int(job.name) for job in ranking.due[1]))


def _title(halving: Halving, rung: int, trials: int) -> str:
    goal = "the end" if rung == halving.rungs else f"1/{halving.divisor(rung)} of the steps"
    return f"Rung {rung} of {halving.rungs}: {trials} trial{'s' * (trials > 1)}, to {goal}"


def _raise_for(returns: Sequence[JobReturn]) -> None:
    for result in returns:
        if result.status == JobStatus.FAILED:
            result.return_value  # noqa: B018 (it raises the job's error)
    raise JobFailed(Outcome("error", "The search has no winner."))


def _conclude(folder: Path, settings: Settings) -> None:
    ranking = multirun_folder.conclude(folder)
    if ranking.winner is None:
        return
    follower, record = Follower(folder), read_record(folder)
    (folder / "logs").mkdir(exist_ok=True)
    labels = {"name": "/".join(folder.parts[-2:]), "group": multirun_folder.wandb_group(folder)}
    config = {key: each for key, each in record["identity"].items() if key != "trials"}
    with WandbRun(
        settings.wandb, folder, Events(folder), id=record["id"], job_type="search", config=config, **labels
    ) as wandb:
        wandb.do(partial(log_search, ranking=ranking))
    for event in follower.new_events():
        Terminal().show(event)
