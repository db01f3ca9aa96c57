"""A rank of a trial: runs the script, times its first steps, and ends it there."""

import os
import re
import statistics
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

import safetensors.torch
import torch
from torch import Tensor, nn
from wrapt import register_post_import_hook

from hydraspeed.autotune.timing import Timing, step_time
from hydraspeed.comm.process_groups import init_world
from hydraspeed.dropin.engine import DeepSpeedEngine
from hydraspeed.dropin.initialize import on_new_engine
from hydraspeed.dropin.launcher.script import run_as_main, take_place
from hydraspeed.dropin.plug_ins.amending import around
from hydraspeed.dropin.tuning.traces import Traces
from hydraspeed.files import write_json
from hydraspeed.launch.run_job import outcome_for
from hydraspeed.plan.forecast import USABLE_MEMORY
from hydraspeed.private.torch import tree_leaves
from hydraspeed.tracking.memory import capacity_mb, peak_mb

# As argparse does.
REFUSED_ARGUMENTS = "The script ended with: 2"
# What is slow to import, and safe to fork after.
_HEAVY = re.compile(
    r"accelerate|datasets|peft|torchvision|trl\.trainer\.\w+|transformers\.(trainer\w*|models\.\w+\.modeling_\w+)"
)


@dataclass
class Probe:
    words: list[str]
    is_module: bool
    variables: dict[str, str]
    window: tuple[int, int] | None
    log: Path
    scratch: Path

    def __call__(self) -> None:
        os.environ.update(self.variables, TMPDIR=str(self.scratch), WANDB_MODE="disabled")
        tempfile.tempdir = None
        for stream in (1, 2):
            os.dup2(os.open(self.log, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600), stream)
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        self._found: dict[str, Any] = {}
        self._ends: list[float] = []
        self._timings: list[Timing] = []
        self._track_file_writes()
        on_new_engine.append(self._watch)
        take_place()
        try:
            status = run_as_main(self.words, self.is_module)
        except SystemExit as stop:
            status = stop.code if isinstance(stop.code, int) else int(stop.code is not None)
            self._found["error"] = f"The script ended with: {stop.code}"
        if error := getattr(sys, "last_value", None):
            self._found["error"] = f"{type(error).__name__}: {error}"
            self._found["is_oom"] = outcome_for(error, int(self.variables["RANK"])).kind == "oom"
        self._end(status)

    def _track_file_writes(self) -> None:
        (traces := Traces(self.scratch)).follow()

        def noted(original: Callable[..., Any], values: Any, *args: Any, **kwargs: Any) -> Any:
            traces.before_writing(args[0] if args else kwargs.get("f", kwargs.get("filename")))
            return original(values, *args, **kwargs)

        around(torch, "save")(noted)
        around(safetensors.torch, "serialize_file")(noted)
        register_post_import_hook(self._disable_trainer_outputs, "transformers.training_args")

    def _disable_trainer_outputs(self, module: Any) -> None:
        @around(module.TrainingArguments, "__post_init__")
        def amended(original: Callable[..., Any], arguments: Any) -> None:
            vars(arguments).update(
                output_dir=str(self.scratch / "output"),
                report_to="none",
                save_strategy="no",
                # Not turned off, since early stopping and some schedules insist on it.
                eval_delay=float("inf"),
                metric_for_best_model=arguments.metric_for_best_model or "loss",
                **dict.fromkeys(("push_to_hub", "load_best_model_at_end", "eval_on_start"), False),
                resume_from_checkpoint=None,
            )
            original(arguments)
            self._arguments = arguments

    def _watch(self, engine: DeepSpeedEngine) -> None:
        if engine.optimizer is None or "mbs" in self._found:
            return
        world, self._device = init_world(), engine.device
        _, mbs, gas = engine.get_batch_info()
        is_trainers = "transformers.trainer" in {frame.f_globals.get("__name__") for frame in _frames()}
        if is_trainers:
            mbs, gas = (
                self._arguments.per_device_train_batch_size,
                self._arguments.gradient_accumulation_steps,
            )
        self._report(
            mbs=mbs,
            gas=gas,
            stage=engine.zero_optimization_stage(),
            is_trainers=is_trainers,
            has_batch_norm=any(
                isinstance(each, nn.modules.batchnorm._BatchNorm) for each in engine.modules()
            ),
            limit_mb=capacity_mb(engine.device, world.local_size) * USABLE_MEMORY[engine.device.type],
            modules=list(filter(_HEAVY.fullmatch, sys.modules)),
            variables={
                key: value for key, value in os.environ.items() if key.startswith(("HF_", "TRANSFORMERS_"))
            },
        )
        self._passes = 0
        engine.module.register_forward_pre_hook(self._before_pass, with_kwargs=True)
        engine._step_listeners.append(self._after_step)

    def _before_pass(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        if torch.is_grad_enabled():
            self._passes += 1
            if "shapes" not in self._found:
                self._report(
                    shapes=[each.shape for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor)]
                )

    def _after_step(self) -> None:
        world = init_world()
        world.accelerator.synchronize()
        self._found.setdefault("passes", self._passes)
        self._ends.append(time.perf_counter())
        if len(self._ends) < 2:
            return
        [seconds] = world.max([self._ends[-1] - self._ends[-2]])
        self._timings.append(Timing(seconds, seconds))
        # So far, in case the script ends first.
        timed = self._timings[self.window[0] - 1 if self.window else 1 :] or self._timings[-1:]
        self._found["seconds"] = statistics.median(each.spent for each in timed)
        if self.window:
            is_enough = len(self._ends) >= self.window[1]
        else:
            is_enough = len(self._timings) > 1 and step_time(self._timings, warm_up=1) is not None
        if is_enough:
            self._report(peak_mb=peak_mb(self._device))
            world.barrier()
            self._end(0)

    def _report(self, **found: Any) -> None:
        self._found |= found
        write_json(self.scratch / f"rank{self.variables['RANK']}.json", self._found)

    def _end(self, status: int) -> NoReturn:
        """Past the script's `finally` blocks and exit handlers, which would save and upload."""
        self._report(**{"peak_mb": peak_mb(self._device)} if "mbs" in self._found else {})
        sys.stdout.flush()
        os._exit(status)


def _frames() -> list[Any]:
    return [frame for frame, _ in traceback.walk_stack(sys._getframe())]
