"""The trainer's own step, outside its loop, so that it can take turns with another."""

import tempfile
from pathlib import Path

import hydra

from hydraspeed.cli.arguments import CONF
from hydraspeed.cli.compose import settings_from
from hydraspeed.comm.process_groups import init_world
from hydraspeed.data.batches import training_requests
from hydraspeed.data.order import Order
from hydraspeed.launch.heartbeat import Heartbeat
from hydraspeed.launch.rank import Rank
from hydraspeed.launch.signals import StopRequest
from hydraspeed.tracking.events import Events
from hydraspeed.train.preparation import Preparation
from hydraspeed.train.step import Stepper
from hydraspeed.train.workload import Workload


class Steps:
    def __init__(self, *overrides: str) -> None:
        with hydra.initialize_config_dir(str(CONF), version_base="1.3"):
            self.settings = settings = settings_from(
                hydra.compose("config", [*overrides, "output_dir=unused"])
            )
        self.world = world = init_world()
        with tempfile.TemporaryDirectory() as scratch:
            rank = Rank(
                world, Heartbeat(Path(scratch), 0), StopRequest(), Events(Path(scratch), enabled=False)
            )
        self.workload = Workload(settings, rank)
        self.engine = self.workload.build_engine(settings)
        self.order = Order(self.workload.training.length, settings.seed)
        self.workload.task.run.seed, self._prepare = settings.seed, Preparation(self.workload, self.engine)
        self._prepare.begin()
        self._stepper = Stepper(self.workload.task, self.engine, world, settings)

    def step(self) -> None:
        """With its loading, and with the update that it would put off."""
        training, batch = self.workload.training, self.settings.batch
        plan, cost = batch.plan(self.world.size), training.balancing_cost(batch.balance)
        requests = training_requests(self.order, plan, self.world.rank, self.engine.steps + 1, cost=cost)
        self.workload.task.run.step = self.engine.steps + 1
        self._result = self._stepper.run(self._prepare(training[requests], training))
        self.engine.wait_for_params()

    @property
    def counts(self) -> dict[str, float]:
        return dict(self._result.counts.by_name)

    @property
    def loss(self) -> float:
        return self._stepper.metrics(self._result)["train/loss"]
