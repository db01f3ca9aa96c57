"""Hydra's sweeper for `autotune`: turns the swept overrides into variants, and runs one job over them."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import islice, product
from operator import attrgetter
from pathlib import Path

import yaml
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.types import HydraContext
from omegaconf import DictConfig

from hydraspeed.autotune.jobs import SweepJob
from hydraspeed.autotune.space import Space, Variant
from hydraspeed.autotune.sweep import Sweep
from hydraspeed.cli import invocation
from hydraspeed.cli.compose import settings_from
from hydraspeed.cli.execute import Execution, launcher_for
from hydraspeed.cli.train import check_classes, require_no_search
from hydraspeed.config.command import key_of
from hydraspeed.config.secrets import hide_in_override
from hydraspeed.config.support import UnsupportedError
from hydraspeed.errors import ConfigError
from hydraspeed.launch.launcher import Launcher
from hydraspeed.migrations import ADDED_TO_FULL
from hydraspeed.search.trials import values_of
from hydraspeed.tracking.terminal import complain
from hydraspeed.train import revision
from hydraspeed.train.folder import has_results, read_record

MAX_VARIANTS = 256
# One group of ranks and one set of rules serve the whole sweep.
_NOT_SWEEPABLE = ("launch", "autotune", "output_dir", "hydra", "experiment")


def sweep(context: HydraContext, config: DictConfig, arguments: list[str]) -> None:
    HydraConfig.instance().set_config(config)
    # What the command line sets is no longer the sweep definition's to vary.
    given = set(map(key_of, arguments))
    defined = [each for each in config.autotune.sweep if key_of(each) not in given]
    plain = [
        each for each in defined if each not in ADDED_TO_FULL and key_of(each).split(".")[0] not in given
    ]
    variants = _variants(context, config, [*arguments, *plain])
    launcher, folder = launcher_for(variants[0].settings), Path(variants[0].settings.output_dir)
    # A stored sweep goes on with the variants that it began with.
    stored = read_record(folder).get("identity", {}).get("swept", []) if has_results(folder) else None
    for refinement in filter(ADDED_TO_FULL.__contains__, defined):
        refined = [each for variant in variants for each in _refined(variant, refinement, launcher)]
        variants += [each for each in refined if stored is None or " ".join(each.overrides) in stored]
    checked: set[str] = set()
    for number, variant in enumerate(variants):
        variant.settings.for_engine().ranks_in_a_shard_group(launcher.ranks, launcher.ranks_per_node)
        require_no_search(variant.settings)
        check_classes(variant.settings, checked)
        settings = revision.pinned(variant.settings, launcher.once, invocation.get().commits)
        variants[number] = replace(variant, settings=settings)
    space = Space(tuple(variants), launcher.ranks)
    command = invocation.current()
    training = command.single_run().without(
        "autotune", "output_dir", "batch.size", "batch.mbs", "batch.gas", "hydra"
    )
    training = training.plus(*variants[0].settings.batch.undo_gas)
    execution = Execution(
        SweepJob(
            Sweep(space, folder, training, experiment=config.hydra.runtime.choices.get("experiment")), command
        ),
        launcher,
    )
    execution.begin()
    execution.finish()


def _variants(context: HydraContext, config: DictConfig, arguments: list[str]) -> list[Variant]:
    fixed, dimensions = _split(arguments, context)
    pinned = bool({"batch.mbs", "batch.gas"} & dimensions.keys())
    combinations = list(islice(product(*dimensions.values()), MAX_VARIANTS + 1))
    if len(combinations) > MAX_VARIANTS:
        raise ConfigError(f"autotune: the sweep has more than {MAX_VARIANTS} variants, which is the limit.")
    variants, refusals = [], []
    for overrides in combinations:
        try:
            job_config = context.config_loader.load_sweep_config(config, [*fixed, *overrides])
            variants.append(Variant(overrides, settings_from(job_config), pinned))
        except UnsupportedError as refusal:
            refusals.append(refusal)
    if not variants:
        raise refusals[0]
    for reason in dict.fromkeys(map(str, refusals)):
        complain(f"Left out of the sweep: {reason}", "yellow")
    if variants[0].settings.autotune.search is None:
        raise ConfigError("autotune.search: a sweep needs grid or fast.")
    return variants


def _refined(variant: Variant, refinement: str, launcher: Launcher) -> Iterator[Variant]:
    """An entry of `autotune=full` that adds variants only where its key has an effect and is at its first value."""
    key, _, values = refinement.partition("=")
    first, *others = values.split(",")
    has_effect = {
        "zero.shard_size": 1 < launcher.ranks_per_node < launcher.ranks,
        "zero.delta_gather": launcher.ranks > 1,
    }.get(key, True)
    if has_effect and attrgetter(key)(variant.settings) == yaml.safe_load(first):
        for value in others:
            settings = variant.settings.with_values({key: yaml.safe_load(value)})
            if settings.without_idle_keys() == settings:
                yield Variant((*variant.overrides, f"{key}={value}"), settings, variant.pinned)


def _split(arguments: list[str], context: HydraContext) -> tuple[list[str], dict[str, list[str]]]:
    """The overrides with one value, and for each swept key its overrides."""
    fixed, dimensions = [], {}
    for text in arguments:
        override, key = OverridesParser.create(context.config_loader).parse_override(text), key_of(text)
        if not override.is_sweep_override():
            fixed.append(text)
        elif key.partition(".")[0] in _NOT_SWEEPABLE:
            raise ConfigError(f"{key} cannot vary within a sweep. Run one sweep for each of its values.")
        elif hide_in_override(text) != text:
            raise ConfigError(
                f"{key}: a sweep's results name its values, and these hold secrets. Put each in an environment "
                f"variable, as in {key}=${{oc.env:FIRST}},${{oc.env:SECOND}}."
            )
        elif not override.is_discrete_sweep():
            raise ConfigError(f"{text}: autotune needs a list of values, not an interval.")
        else:
            values = values_of(override, MAX_VARIANTS)
            dimensions[key] = [f"{override.get_key_element()}={value}" for value in values]
    return fixed, dimensions
