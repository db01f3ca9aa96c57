"""What a task is, and the defaults for the methods that it may leave out."""

import copy
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn
from torch.utils.data import default_collate

from hydraspeed.config.given_task import GivenTask
from hydraspeed.config.target import build, locate, takes
from hydraspeed.errors import ConfigError, nearest
from hydraspeed.tasks.attributes import restored, state_of
from hydraspeed.tasks.hf.hub import HubModel
from hydraspeed.tasks.lint import lint
from hydraspeed.tasks.pooling import Pool, PoolingTask, pooling
from hydraspeed.tasks.pretrained_task import PretrainedTask
from hydraspeed.tasks.returned import checked_scores, checked_set, checked_sums, holds_named_sets, is_empty
from hydraspeed.tasks.run import Run

_GIVEN_THE_MODEL = ("losses", "metrics", "represent", "predict", "rollout", "reference_outputs")


class Referenced(NamedTuple):
    """A batch, with what `reference_outputs` has made of it."""

    batch: Any
    reference: Tensor


def bare(batch: Any) -> Any:
    return batch.batch if isinstance(batch, Referenced) else batch


class Task:
    """The user's object, which inherits from nothing, behind a complete interface."""

    def __init__(self, node: dict[str, Any], given: GivenTask | None = None) -> None:
        self.name, self.anew = node["_target_"], partial(Task, node, given)
        self._task = _built(node) if given is None else given.load()
        self.hub_model = _hub_model_of(self._task)
        if self.hub_model and node.get("revision") is not None:
            self.hub_model.pin(node["revision"])
        self.run = Run()
        self._takes_run, self._takes_reference = (
            {name for name in _GIVEN_THE_MODEL if self.has(name) and _names(each, getattr(self._task, name))}
            for each in ("run", "reference")
        )
        for method in ("build_model", "build_dataset", "losses"):
            if not self.has(method):
                match = nearest(method, (name for name, _ in inspect.getmembers(type(self._task), callable)))
                hint = f" It has {match}(): is that meant?" if match else ""
                raise ConfigError(f"task: {self.name} has no method {method}().{hint}")
        if self.has("reference_outputs") and "losses" not in self._takes_reference:
            raise ConfigError(
                f"task: {self.name} has reference_outputs(), so losses() needs a parameter `reference`."
            )

    def has(self, method: str) -> bool:
        return callable(getattr(self._task, method, None))

    @property
    def pretrained(self) -> PretrainedTask | None:
        if not isinstance(self._task, PretrainedTask):
            return None
        # A subclass's own build_model() or export() must not be passed over.
        owners = {
            next(kind for kind in type(self._task).__mro__ if name in vars(kind))
            for name in ("build_model", "export", "export_lazily")
        }
        return self._task if len(owners) == 1 else None

    def plan_for(self, device_type: str) -> None:
        """Before anything is built. A subclass of hf_lm is told too, whatever it overrides."""
        if isinstance(self._task, PretrainedTask):
            self._task.plan_for(device_type)

    def set_compiled(self, is_compiled: bool) -> None:
        if isinstance(self._task, PretrainedTask):
            self._task.set_compiled(is_compiled)

    @property
    def varies_in_shape(self) -> bool:
        """Whether that is known of its passes beforehand."""
        return isinstance(self._task, PretrainedTask)

    @contextmanager
    def downloading(self, is_first: bool) -> Iterator[None]:
        """Around building the data sets. A node's first rank fills the Hub's cache, and the others only read it."""
        if self.hub_model:
            self.hub_model.downloads = is_first
        yield
        if self.hub_model:
            self._task.fetch_hub_files()

    def is_explicit_at(self, stage: int) -> bool:
        """Whether it keeps the contract of the engine's core. A built-in class says so, and not for subclasses."""
        return bool(stage <= vars(type(self._task)).get("_explicit_up_to_stage", -1))

    def task_defaults(self) -> tuple[float, tuple[str, str] | None]:
        return self._task.task_defaults() if isinstance(self._task, PretrainedTask) else (1.0, None)

    @property
    def starts_pretrained(self) -> bool:
        return bool(getattr(self._task, "starts_pretrained", False))

    @property
    def pools(self) -> PoolingTask | None:
        """Once its model is built."""
        is_pooling = isinstance(self._task, PoolingTask) and self._task.pooled_loss_weights()
        return self._task if is_pooling else None

    def loss_weights(self, given: Mapping[str, float]) -> dict[str, float]:
        own = self.pools.pooled_loss_weights() if self.pools else {}
        return {**given, **{name: weight * given.get(name, 1.0) for name, weight in own.items()}}

    @property
    def uses_run(self) -> bool:
        return bool(self._takes_run) or self.has("after_step") or self.has("rollout")

    @property
    def couples_samples(self) -> bool:
        return bool(getattr(self._task, "couples_samples", False))

    @property
    def represents(self) -> bool:
        return self.couples_samples and self.has("represent")

    @property
    def reference_is_fixed(self) -> bool:
        """Whether `reference_outputs` has a row for each sample, which is the same whenever that is read."""
        return bool(getattr(self._task, "reference_is_fixed", False)) and not self.has("rollout")

    def lint(self) -> Iterator[tuple[str, bool]]:
        return lint(self._task, self.name, self.has)

    @contextmanager
    def restoring_state(self) -> Iterator[None]:
        """For calls that are only a test, and that the task should not count or remember."""
        run, self.run = self.run, copy.deepcopy(self.run)
        try:
            with restored(self._task):
                yield
        finally:
            self.run = run

    def state(self) -> dict[str, Tensor]:
        return state_of(self._task, self.run.state)

    def build_model(self) -> nn.Module:
        model = self.pretrained.build_deferred_model() if self.pretrained else self._task.build_model()
        if not isinstance(model, nn.Module):
            raise ConfigError(f"task: build_model() returned {type(model).__name__}, not a torch.nn.Module.")
        return model

    def training_sets(self) -> dict[str, Any]:
        """In the order of their names. A single set has the name ""."""
        built = self._task.build_dataset("train")
        if holds_named_sets(built):
            sets = {
                name: checked_set(built[name], f"'{name}' from build_dataset('train') is")
                for name in sorted(built)
            }
        else:
            sets = {"": checked_set(built, "build_dataset('train') returned")}
        if empty := [name for name, each in sets.items() if is_empty(each)] if sets else [""]:
            which = f", '{empty[0]}'" if empty[0] else ""
            raise ConfigError(f"task: build_dataset('train') returned an empty data set{which}.")
        return sets

    def held_out_sets(self, split: str) -> dict[str, Any]:
        """By name, less the empty ones. A single set has the name ""."""
        built = self._task.build_dataset(split)
        if not holds_named_sets(built):
            sets = {} if built is None else {"": checked_set(built, f"build_dataset('{split}') returned")}
        elif unfit := [name for name in built if name.partition("/")[0] in ("", "loss")]:
            raise ConfigError(
                f"task: build_dataset('{split}') cannot call a set '{unfit[0]}'. Choose another name."
            )
        else:
            sets = {
                name: checked_set(each, f"'{name}' from build_dataset('{split}') is")
                for name, each in built.items()
                if each is not None
            }
        return {name: each for name, each in sets.items() if not is_empty(each)}

    def rollout(self, model: nn.Module, samples: list[Any], is_rehearsal: bool) -> list[Any]:
        """A built-in task can rehearse with samples that are as costly as any, and are had at once."""
        if isinstance(self._task, PretrainedTask):
            # Also on a rank without samples, or at stage 3 it would do so later, alone.
            self._task.find_shortcuts(model)
        if not samples:
            return []
        if is_rehearsal and self.has("_rehearse_rollout"):
            return list(self._task._rehearse_rollout(model, samples))
        with self.run._averaging(len(samples)):
            made = self._task.rollout(model, samples, self.run)
        if not isinstance(made, list | tuple):
            raise ConfigError(f"task: rollout() returned {type(made).__name__}, not a list of samples.")
        return list(made)

    def reference_outputs(self, model: nn.Module, batch: Any) -> Tensor:
        outputs = self._call("reference_outputs", model, batch)
        if not isinstance(outputs, Tensor) or not outputs.is_floating_point():
            raise ConfigError(f"task: reference_outputs() returned {outputs!r:.60}, not a tensor of floats.")
        return outputs

    def collate(self, samples: list[Any]) -> Any:
        return self._task.collate(samples) if self.has("collate") else default_collate(samples)

    def counts(self, batch: Any) -> dict[str, float]:
        counts = self._task.counts(batch) if self.has("counts") else {}
        if not isinstance(counts, Mapping):
            raise ConfigError(f"task: counts() returned {type(counts).__name__}, not a dict from loss names.")
        return {name: float(count) for name, count in counts.items()}

    def represent(self, model: nn.Module, batch: Any, samples: int) -> Tensor | Sequence[Tensor]:
        """`samples` is how many there are; 0 if that is not known, as of a dummy."""
        with self.run._averaging(samples):
            output = self._call("represent", model, batch)
        for each in output if isinstance(output, list | tuple) and output else [output]:
            if not isinstance(each, Tensor):
                raise ConfigError(
                    f"task: represent() returned {type(each).__name__}, not a tensor or a tuple of them."
                )
            if samples and each.shape[:1] != (samples,):
                raise ConfigError(
                    f"task: represent() returned the shape {tuple(each.shape)} for {samples} samples. Each of its "
                    "tensors must have one row for each sample."
                )
        return cast(Tensor | Sequence[Tensor], output)

    def losses(self, model: nn.Module, batch: Any) -> dict[str, Tensor]:
        return checked_sums("losses", self._call("losses", model, batch))

    def losses_of_pass(
        self, model: nn.Module, batch: Any, samples: int, pool: Pool | None = None
    ) -> dict[str, Tensor]:
        """Of an ordinary batch, whose samples meet no others but through the pool."""
        with self.run._averaging(samples), pooling(pool or (lambda own: (own, samples))):
            sums = self.losses(model, self.represent(model, batch, samples) if self.represents else batch)
        if self.pools and model.training and (lost := self.pools.pooled_loss_weights().keys() - sums.keys()):
            raise ConfigError(
                f"task: losses() leaves out '{min(lost)}'. Return the `losses` of log_probs() too, or set "
                "task.router_loss=0."
            )
        return sums

    def metrics(self, model: nn.Module, batch: Any, samples: int) -> dict[str, Tensor]:
        """Further sums for validation, such as the number of right answers."""
        if not self.has("metrics"):
            return {}
        with self.run._averaging(samples):
            sums = self._call("metrics", model, batch)
        return checked_sums("metrics", sums, any_shape=self.has("summarize_metrics"))

    def summarize_metrics(self, totals: dict[str, Tensor]) -> dict[str, float]:
        return checked_scores("summarize_metrics", self._task.summarize_metrics(totals))

    @property
    def scores_predictions(self) -> bool:
        return self.has("compute_metrics") and self.has("predict")

    def compute_metrics(self, predictions: list[Any]) -> dict[str, float]:
        return checked_scores("compute_metrics", self._task.compute_metrics(predictions))

    def predict(self, model: nn.Module, batch: Any, samples: int) -> Sequence[Any]:
        values = self._call("predict", model, batch)
        values = values.tolist() if hasattr(values, "tolist") else values
        if not isinstance(values, list | tuple):
            raise ConfigError(f"task: predict() returned {type(values).__name__}, not a list.")
        if samples and len(values) != samples:
            raise ConfigError(
                f"task: predict() returned {len(values)} values for {samples} samples, not one for each."
            )
        return values

    def after_step(self, model: nn.Module) -> None:
        self._task.after_step(model, self.run)

    def parameter_groups(self, model: nn.Module) -> Iterable[Any]:
        groups: Iterable[Any] = (
            self._task.parameter_groups(model) if self.has("parameter_groups") else model.parameters()
        )
        return groups

    def blocks(self, model: nn.Module) -> list[nn.Module] | None:
        """The model's repeated parts, if the task knows better than the search for them."""
        return list(self._task.blocks(model)) if self.has("blocks") else None

    def sample(self, model: nn.Module) -> str | None:
        """Something for people to read, made by the trained model."""
        return str(self._task.sample(model)) if self.has("sample") else None

    def export(self, weights: dict[str, Tensor], out: Path) -> None:
        """Write the trained model to the folder `out`, in the form that its users load."""
        if self.has("export"):
            self._task.export(weights, out)

    def preprocessors(self) -> dict[str, Any]:
        """Tokenizers and processors, which belong beside the model. A module or a config may be another model's."""
        return {
            name: each
            for name, each in getattr(self._task, "__dict__", {}).items()
            if callable(getattr(each, "save_pretrained", None))
            and callable(each)
            and not isinstance(each, nn.Module | type)
        }

    def _call(self, method: str, model: nn.Module, batch: Any) -> Any:
        given: dict[str, Any] = {"run": self.run} if method in self._takes_run else {}
        if method in self._takes_reference and self.has("reference_outputs"):
            if not isinstance(batch, Referenced):
                # In a check, any weights will do. But a term that is 0 where the two agree would show nothing.
                with torch.no_grad():
                    batch = Referenced(batch, 0.9 * self.reference_outputs(model, batch))
            given["reference"] = batch.reference
        return getattr(self._task, method)(model, bare(batch), **given)


def _built(node: dict[str, Any]) -> Any:
    """A run stores its commit even for a subclass of hf_lm that takes no `revision`."""
    rest = {key: value for key, value in node.items() if key != "revision"}
    if "revision" in node and not takes(locate("task", rest), "revision"):
        task = build("task", rest)
        if _hub_model_of(task) or (isinstance(task, PretrainedTask) and node["revision"] is None):
            return task
    return build("task", node)


def _hub_model_of(task: object) -> HubModel | None:
    return task.hub_model() if isinstance(task, PretrainedTask) else None


def _names(parameter: str, method: Callable[..., Any]) -> bool:
    return parameter in inspect.signature(method).parameters
