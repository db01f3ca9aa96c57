"""Searches for a script's fastest micro-batch size and stage, and writes the config and command that use them."""

import math
import shlex
import signal
import statistics
import sys
import time
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import Any

from hydraspeed.autotune.candidates import Candidate
from hydraspeed.autotune.evidence import Evidence, Result
from hydraspeed.autotune.results import line_of, table
from hydraspeed.autotune.search import Rules, Search, VariantSizes
from hydraspeed.config.secrets import scrub
from hydraspeed.dropin.imports.finder import answer_deepspeed
from hydraspeed.dropin.launcher.flags import Launch
from hydraspeed.dropin.launcher.ranks import start_ranks
from hydraspeed.dropin.tuning.probe import REFUSED_ARGUMENTS
from hydraspeed.dropin.tuning.space import GAS, MBS, Space
from hydraspeed.dropin.tuning.trials import Found, Trials
from hydraspeed.errors import ConfigError, TrainingError
from hydraspeed.files import read_json, to_json, write_json, write_whole
from hydraspeed.tracking.terminal import Terminal, complain, say

# A launch loads the script's data and model. If the search asks again after these, it gets their median.
_MOST_LAUNCHES = 3
# A trial may take this long, and so many times what the first one took.
_PATIENCE_S, _PATIENCE_FACTOR = 600, 10


def tune(launch: Launch) -> int:
    """The exit status. With `run`, that of the training."""
    answer_deepspeed()
    tuner = Tuner(launch)
    # So that the ranks are ended, and their traces taken back.
    earlier = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        tuned = tuner.run()
    except (KeyboardInterrupt, SystemExit) as stop:
        return getattr(stop, "code", 128 + signal.SIGINT)
    finally:
        tuner.trials.close()
        signal.signal(signal.SIGTERM, earlier)
    return start_ranks(tuned) if launch.autotuning == "run" else 0


class Tuner:
    def __init__(self, launch: Launch) -> None:
        self._launch, self._ranks, self._space = launch, launch.ranks or 1, Space(launch.command)
        self.trials = Trials(launch, self._space.window)
        self._results: dict[Candidate, list[Result]] = defaultdict(list)
        self._timeout_s = math.inf
        # What the command showed as it was given.
        self._first: Found = {}

    def run(self) -> Launch:
        space, rules = self._space, self._space.rules
        if space.without_effect:
            complain(
                f"These keys of autotuning have no effect here: {', '.join(space.without_effect)}.", "yellow"
            )
        first = self._first = self._run_as_given()
        self._limit_mb = rules.memory_limit_mb or float(int(first["limit_mb"]))
        variants = [
            VariantSizes(
                space.candidates(first["mbs"], first["gas"], self._ranks, number),
                # Stage 1 also divides the optimizer's work. The higher ones only trade time for memory.
                tuple(other for other, lower in enumerate(space.stages) if max(1, lower) < stage),
            )
            for number, stage in enumerate(space.stages)
        ]
        candidates, evidence = (
            [each for sizes in variants for each in sizes.candidates],
            Evidence(self._measure),
        )
        if first["has_batch_norm"]:
            others = [each for each in candidates if each.mbs != first["mbs"]]
            evidence.skip(others, "with BatchNorm, another size would change the result")
        size = candidates[0].batch_size
        facts = [
            ["Sweep", f"{len(candidates)} candidates on {self._ranks} ranks, with the global batch of {size}"]
        ]
        facts.append(["Memory", f"up to {self._limit_mb:,.0f} MB for each rank"])
        if first["mbs"] * first["gas"] == 1:
            facts.append(
                ["Note", "That batch leaves each rank one sample. Set the one that you mean to train with."]
            )
        with Terminal(shows_a_bar=False) as terminal:
            terminal.show({"kind": "facts", "rows": facts})
            winner = Search(
                variants, Rules(not rules.fast, self._limit_mb, rules.tuner_num_trials), evidence
            ).run()
            verdicts = {each: evidence.verdict(each) for each in candidates}
            lines = {each: line_of(each, self._overrides(each), it) for each, it in verdicts.items() if it}
            terminal.show({"kind": "table", **table(list(lines.values()), lines[winner] if winner else None)})
        write_whole(
            Path(rules.results_dir, "trials.jsonl"), "".join(to_json(each) + "\n" for each in lines.values())
        )
        if winner is None:
            raise TrainingError("No candidate worked. The table has each one's reason and log.")
        return self._publish(winner)

    def _run_as_given(self) -> Found:
        """The script may take its sizes from anywhere, so only a run can tell the global batch."""
        for stage in self._space.stages:
            say(f"Trying the command as it is, at stage {stage}")
            began = time.monotonic()
            found = self._launch_once(stage, None, 0)
            self._timeout_s = _PATIENCE_S + _PATIENCE_FACTOR * (time.monotonic() - began)
            if found.get("status") == "failed" or "mbs" in found or "status" not in found:
                break
        if "mbs" not in found or found.get("status") == "failed":
            cause = found.get("error", "It never called deepspeed.initialize() with an optimizer.")
            raise TrainingError(f"The script cannot be tuned. {scrub(cause)} The log is {found['log']}.")
        self.trials.preload(found["modules"], found["variables"])
        return found

    def _measure(self, candidate: Candidate, rehearse: bool) -> Result:
        earlier, stage = self._results[candidate], self._space.stages[candidate.variant]
        if earlier and (rehearse or len(earlier) >= _MOST_LAUNCHES):
            return replace(
                earlier[-1], samples_per_s=statistics.median(each.samples_per_s or 0 for each in earlier)
            )
        found = self._first
        if earlier or (candidate.mbs, stage) != (found["mbs"], found["stage"]):
            if not earlier:
                say(
                    " ".join(
                        [
                            f"Trying mbs {candidate.mbs} × gas {candidate.gas}",
                            *self._overrides(candidate)[:-2],
                        ]
                    )
                )
            found = self._launch_once(stage, candidate, len(earlier))
        earlier.append(result := self._judge(candidate, found))
        return result

    def _judge(self, candidate: Candidate, found: Found) -> Result:
        if found.get("error") == REFUSED_ARGUMENTS and self._first["is_trainers"]:
            raise ConfigError(
                f"The script has refused its arguments: see {found['log']}. Name its own flags in the config: "
                f'"autotuning": {{"arg_mappings": {{"{MBS}": "--its_flag", "{GAS}": "--its_other_flag"}}}}'
            )
        if "status" in found:
            return Result(found["status"], found["error"].splitlines()[0][:400], log=found["log"])
        self._require_same_batch(candidate, found)
        if "seconds" not in found:
            return Result("failed", "The script ended before its second step.", log=found["log"])
        if (peak := found["peak_mb"]) > self._limit_mb:
            return Result("oom", "its peak is above the memory limit", peak_memory_mb=peak)
        return Result("ok", samples_per_s=candidate.batch_size / found["seconds"], peak_memory_mb=peak)

    def _require_same_batch(self, candidate: Candidate, found: Found) -> None:
        """A script that loads its own batches, or counts them itself, may not have followed its config."""
        first = self._first
        has_size, has_count = found.get("mbs") == candidate.mbs, found.get("gas") == candidate.gas
        if not first["is_trainers"] and candidate.mbs != first["mbs"]:
            shapes = zip(first.get("shapes", ()), found.get("shapes", ()), strict=False)
            sizes = (pair for both in shapes for pair in zip(*both, strict=False))
            has_size &= any(old * candidate.mbs == new * first["mbs"] for old, new in sizes)
            if "passes" in first and "passes" in found:
                has_count &= first["passes"] * candidate.gas == found["passes"] * first["gas"]
        if not (has_size and has_count):
            key, value = (GAS, candidate.gas) if has_size else (MBS, candidate.mbs)
            raise ConfigError(
                f"With {key} at {value}, the model's inputs did not follow, so the global batch would change. Name the "
                f'script\'s own flag for it in the config: "autotuning": {{"arg_mappings": {{"{key}": "--its_flag"}}}}'
            )

    def _launch_once(self, stage: int, candidate: Candidate | None, number: int) -> Found:
        name = f"z{stage}_mbs{candidate.mbs}_{number}" if candidate else f"z{stage}_as_given"
        folder, config = Path(self._space.rules.exps_dir, name), self._space.config(stage, candidate)
        command = self._command(folder / "ds_config.json", stage, candidate)
        conditions, stored = [command, config, self._ranks], folder / "result.json"
        known = read_json(stored) if stored.exists() and not self._space.rules.overwrite else {}
        if known.get("conditions") == scrub(to_json(conditions)) and "status" not in known:
            return known | {"variables": {}}
        write_json(folder / "ds_config.json", config)
        found = self.trials.run(command, folder, self._timeout_s)
        # The variables may hold a token.
        write_json(stored, found | {"conditions": scrub(to_json(conditions)), "variables": None})
        return found

    def _command(self, config: Path, stage: int, candidate: Candidate | None) -> list[str]:
        # A script with a parser of its own may not know the Trainer's flags.
        needs_flags = (
            candidate is not None and self._first["is_trainers"] and candidate.mbs != self._first["mbs"]
        )
        return self._space.command(config, stage, candidate, needs_flags)

    def _overrides(self, candidate: Candidate) -> list[Any]:
        stages = self._space.stages
        swept = [f"stage={stages[candidate.variant]}"] * (len(stages) > 1)
        return [*swept, f"{MBS}={candidate.mbs}", f"{GAS}={candidate.gas}"]

    def _publish(self, winner: Candidate) -> Launch:
        """Under DeepSpeed's names."""
        folder, stage = Path(self._space.rules.results_dir), self._space.stages[winner.variant]
        write_json(config := folder / "ds_config_optimal.json", self._space.config(stage, winner))
        command = self._command(config, stage, winner)
        line = shlex.join(["python", "-m", "hydraspeed", "exec", *self._launch.flags, *command])
        write_whole(folder / "cmd_optimal.txt", line + "\n", private=True)
        say(
            f"\n{'Training' if self._launch.autotuning == 'run' else 'To train'} with the winner:\n  {scrub(line)}"
        )
        return self._launch.with_command(command)
