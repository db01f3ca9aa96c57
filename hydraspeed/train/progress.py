"""How far a run has read its data, and how it goes on from a checkpoint: its own, or another run's."""

from dataclasses import asdict, replace
from fractions import Fraction
from typing import Any

from hydraspeed.config.schema import Settings
from hydraspeed.data.mixture import DataPosition, Mixture, read_before, shares_of
from hydraspeed.data.signature import Described, changes_in
from hydraspeed.data.sources import Streams
from hydraspeed.errors import ConfigError
from hydraspeed.train.run_length import RunLength
from hydraspeed.train.state import TrainerState
from hydraspeed.train.workload import Workload


class Progress:
    """Every rank makes each call."""

    def __init__(self, settings: Settings, batch_size: int, workload: Workload) -> None:
        self._workload, self._seed, self._batch_size = workload, settings.seed, batch_size
        self.streams = Streams(workload.training_sets, self._read_after)
        if self.streams.by_name:
            _require_no_length(settings, workload)
        self._shares = shares_of(workload.lengths, settings.data.weights)
        self._reading = DataPosition()
        self.run_length = RunLength(settings.trainer, batch_size, workload.training.length)
        # The sum of sample_cost so far; None if it is not known.
        self.tokens: float | None = 0 if workload.training.costs.are_known else None
        if settings.trainer.tokens is not None:
            if self.tokens is None or not (mean := self._mean_cost()):
                raise ConfigError(
                    "trainer.tokens needs a sample_cost(index) above 0 on the training data, which has none."
                )
            self.run_length = replace(self.run_length, mean_cost=mean)

    @property
    def _held_out(self) -> Described | None:
        return self._workload.held_out if self.run_length.trainer.eval_samples != 0 else None

    def order(self) -> Mixture:
        return Mixture(self._workload.lengths, self._shares, self._seed, self._reading, self.streams.by_name)

    def epochs_after(self, step: int) -> float | None:
        return None if self.streams.by_name else self.run_length.epochs_after(step)

    def enter(self, step: int) -> int:
        """Once the step's samples are read. Returns the epoch of its first."""
        if self.streams.by_name:
            return self.streams.enter(step, self._workload.world)
        return self.run_length.epoch_of(step)

    def count(self, cost: float) -> None:
        if self.tokens is not None:
            self.tokens += int(cost) if cost == int(cost) else cost

    def metrics(self, step: int) -> dict[str, float]:
        known = {"train/epoch": self.epochs_after(step), "train/tokens": self.tokens}
        return {name: value for name, value in known.items() if value is not None}

    def state(self, step: int) -> TrainerState:
        return TrainerState(
            sources=self._workload.sources,
            held_out=self._held_out,
            shares=self._shares,
            reading=asdict(self._reading),
            streams=self.streams.state(step),
            samples_read=self.run_length.samples_after(step),
            tokens=self.tokens,
            tokens_origin=str(self.run_length.tokens_origin),
        )

    def resume(self, state: TrainerState, step: int) -> None:
        changes = list(self._workload.changes_in_data(state).values())
        if state.held_out is not None and self._held_out is not None:
            # The best step so far, and the patience, go by it.
            changes += changes_in(state.held_out, self._held_out, "val").values()
        if change := next(iter(changes), None):
            raise ConfigError(f"task: {change}. Restore the data, or choose a new output_dir.")
        self._set_position(DataPosition(**state.reading), state, step)
        self.run_length = replace(self.run_length, tokens_origin=Fraction(state.tokens_origin))
        self._seek(step, state.streams)

    def take_over(self, state: TrainerState, step: int) -> list[str]:
        """Each source goes on where the other run has left it. Returns those that are read from their start."""
        changed = self._workload.changes_in_data(state)
        new = [name for name in self._workload.lengths if name in changed]
        position = state.samples_read or step * self._batch_size
        then, shares = DataPosition(**state.reading), state.shares
        reading = replace(then, origin=position - step * self._batch_size)
        if len(new) == len(self._workload.lengths):
            reading = DataPosition(origin=-step * self._batch_size)
        elif changed or shares != self._shares:
            read = read_before(position - then.origin, shares, then)
            reading = replace(
                reading,
                start=position,
                offsets={name: count for name, count in read.items() if name not in new},
            )
        self._set_position(reading, state, step)
        self._seek(step, {name: each for name, each in state.streams.items() if name not in new})
        if self.tokens is not None:
            # The tokens so far count, whatever batches and data they came from.
            self.run_length = replace(
                self.run_length,
                tokens_origin=Fraction(self.tokens) - step * self._batch_size * self._mean_cost(),
            )
        return new

    def mixture(self) -> str | None:
        """For the header."""
        if "" in self._shares:
            return None
        read, total = self._read_after(self.run_length.steps), sum(self._shares.values())
        return "\n".join(
            f"{name}: {self._shares[name] / total:.1%} of the samples; "
            + (
                f"{read[name]:,} from a stream"
                if name in self.streams.by_name
                else f"its {length:,} are read {read[name] / length:,.2f} times"
            )
            for name, length in self._workload.lengths.items()
        )

    def _read_after(self, step: int) -> dict[str, int]:
        return read_before(step * self._batch_size, self._shares, self._reading)

    def _seek(self, step: int, states: dict[str, Any]) -> None:
        if states:
            self._workload.world.raise_on_all(lambda: self.streams.seek(step, states, self._workload.note))

    def _set_position(self, reading: DataPosition, state: TrainerState, step: int) -> None:
        self._reading, self.run_length = reading, replace(self.run_length, origin=reading.origin)
        if self.tokens is not None:
            estimate = state.tokens is None  # They were not counted then.
            self.tokens = round(step * self._batch_size * self._mean_cost()) if estimate else state.tokens

    def _mean_cost(self) -> Fraction:
        return self._workload.training.costs.mean(self._workload.world, self._shares)


def _require_no_length(settings: Settings, workload: Workload) -> None:
    for key in ("epochs", "tokens"):
        if getattr(settings.trainer, key) is not None:
            raise ConfigError(
                f"trainer.{key} needs the training data's length, which a stream does not have. Set trainer.steps."
            )
    if len(workload.lengths) > 1 and not settings.data.weights:
        raise ConfigError(
            "data.weights: give each training set its share. By default that follows its length, which a "
            "stream does not have."
        )
