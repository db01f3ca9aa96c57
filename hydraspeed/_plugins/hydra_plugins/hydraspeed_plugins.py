"""Where Hydra finds our plugins. Every Hydra program imports this file, so it defers all real imports."""

from collections.abc import Sequence
from typing import Any

from hydra.core.utils import JobReturn
from hydra.plugins.launcher import Launcher
from hydra.plugins.sweeper import Sweeper


class AutotuneSweeper(Sweeper):
    def setup(self, *, hydra_context: Any, task_function: Any, config: Any) -> None:
        self.hydra_context, self.config = hydra_context, config

    def sweep(self, arguments: list[str]) -> Any:
        from hydraspeed.cli.sweeper import sweep

        assert self.hydra_context is not None and self.config is not None
        return sweep(self.hydra_context, self.config, arguments)


class HalvingSweeper(Sweeper):
    def __init__(self, params: dict[str, Any] | None = None) -> None:
        """`params` are overrides from a config file, as Hydra's own sweeper takes them."""
        self.params = params or {}

    def setup(self, *, hydra_context: Any, task_function: Any, config: Any) -> None:
        self.hydra_context, self.config = hydra_context, config

    def sweep(self, arguments: list[str]) -> Any:
        from hydraspeed.cli.search import search

        assert self.hydra_context is not None and self.config is not None
        defined = [f"{key}={values}" for key, values in self.params.items()]
        return search(self.hydra_context, self.config, [*defined, *arguments])


class JobLauncher(Launcher):
    def setup(self, *, hydra_context: Any, task_function: Any, config: Any) -> None:
        self.hydra_context, self.config = hydra_context, config

    def launch(self, job_overrides: Sequence[Sequence[str]], initial_job_idx: int) -> Sequence[JobReturn]:
        from hydraspeed.cli.multirun import launch

        return launch(self.hydra_context, self.config, job_overrides, initial_job_idx)
