"""What a new release of Hydra could change without notice."""

from contextlib import nullcontext
from types import SimpleNamespace

import hydra
import pytest
from hydra.core.plugins import Plugins
from hydra.errors import HydraException

from hydraspeed.cli.compose import VERSION_BASE
from hydraspeed.private import hydra as private


@pytest.fixture
def compose(tmp_path, monkeypatch):
    """With Hydra's own reader, whichever an earlier test has installed."""
    Plugins.instance()
    monkeypatch.setitem(private.SourcesRegistry.instance().types, "file", private.FileConfigSource)
    (tmp_path / "config.yaml").write_text("batch: {size: 1}\nlist: [1]\n")

    def compose(*overrides, name="config"):
        with hydra.initialize_config_dir(str(tmp_path), **VERSION_BASE):
            return hydra.compose(name, list(overrides))

    return compose


def error_of(work, *arguments, **keywords):
    with pytest.raises((HydraException, ValueError)) as caught:
        work(*arguments, **keywords)
    return caught.value


def test_files_are_read_by_the_given_source(compose):
    class Doubling(private.FileConfigSource):
        def load_config(self, config_path):
            result = super().load_config(config_path)
            result.config.batch.size *= 2
            return result

    private.read_files_with(Doubling)
    assert compose().batch.size == 2


def test_the_header_ends_at_the_first_other_line():
    assert private.header_of("# @package _global_\na: 1\n")["package"] == "_global_"
    assert private.header_of("a: 1\n# @package _global_\n")["package"] is None


@pytest.mark.parametrize(("context", "checks"), [(private.sweeps_unchecked, 0), (nullcontext, 1)])
def test_a_sweeper_composes_its_jobs_only_outside_the_context(context, checks):
    [basic] = [each for each in Plugins.instance().discover() if each.__name__ == "BasicSweeper"]
    composed, sweeper = [], basic(max_batch_size=None)
    loader = SimpleNamespace(load_sweep_config=lambda **job: composed.append(job))
    sweeper.hydra_context, sweeper.config = SimpleNamespace(config_loader=loader), {}
    with context():
        sweeper.validate_batch_is_legal([["a=1"]])
    assert len(composed) == checks


def test_an_error_of_any_type_is_known_to_come_from_composing(compose):
    class Failing(private.FileConfigSource):
        def load_config(self, config_path):
            raise ValueError

    private.read_files_with(Failing)
    assert private.arose_while_composing(error_of(compose))
    assert not private.arose_while_composing(error_of(int, "x"))


@pytest.mark.parametrize(
    ("override", "key"),
    [("batch.sise=2", "batch.sise"), ("~batch.sise", "batch.sise"), ("++list.5=2", "list.5"), ("a=(", None)],
)
def test_the_key_of_a_failed_override_is_found(compose, override, key):
    assert private.key_not_overridden(error_of(compose, override)) == key


def test_a_sweep_without_multirun_is_told_from_other_errors(compose):
    assert private.is_sweep_without_multirun(error_of(compose, "batch.size=1,2"))
    assert not private.is_sweep_without_multirun(error_of(compose, "batch.sise=1"))


def test_the_search_path_is_cut_off(compose):
    error = error_of(compose, name="missing")
    assert "provider=" in str(error)
    assert "missing" in (text := private.without_search_path(error)) and "provider=" not in text
