"""What DeepSpeed's `autotuning` block asks for, and the command and config that try a candidate."""

from collections.abc import Sequence
from copy import deepcopy
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator

from hydraspeed.autotune.candidates import Candidate
from hydraspeed.config.base import Amount, Count, Positive, Section, validate
from hydraspeed.dropin.config import read_config
from hydraspeed.dropin.config.syntax import parse_file, plain
from hydraspeed.errors import ConfigError

MBS, GAS, SIZE = "train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "train_batch_size"
_CONFIG_FLAGS = ("--deepspeed_config", "--deepspeed", "--deepscale_config")
TRAINERS_FLAGS = {MBS: "--per_device_train_batch_size", GAS: "--gradient_accumulation_steps"}
# They steer DeepSpeed's own search, or its estimate of memory.
_WITHOUT_EFFECT = (
    *("tuner_type", "tuner_early_stopping", "num_tuning_micro_batch_sizes"),
    *("model_info", "model_info_path", "metric_path"),
)


class _Block(Section):
    enabled: Literal[True] = True
    fast: bool = True
    results_dir: str = "autotuning_results"
    exps_dir: str = "autotuning_exps"
    overwrite: bool = True
    # With the global batch fixed, all three have one winner.
    metric: Annotated[Literal["throughput", "latency", "flops"], BeforeValidator(str.lower)] = "throughput"
    start_profile_step: Count | None = None
    end_profile_step: Positive | None = None
    tuner_num_trials: Positive = 12
    mp_size: Literal[1] = 1
    min_train_batch_size: Positive = 1
    max_train_batch_size: Positive | None = None
    min_train_micro_batch_size_per_gpu: Positive = 1
    max_train_micro_batch_size_per_gpu: Positive = 1024
    memory_limit_mb: Amount | None = None
    arg_mappings: dict[str, str] = {}  # noqa: RUF012


class _Keys(Section):
    autotuning: _Block = _Block()
    stages: list[Literal[0, 1, 2, 3]]
    train_micro_batch_size_per_gpu: list[Positive]


class Space:
    def __init__(self, command: Sequence[str]) -> None:
        self._command = list(command)
        self._flag, path = _find_config(command)
        self._values = plain(parse_file(Path(path)))
        block = self._values.pop("autotuning", None) or {}
        if not isinstance(block, dict):
            raise ConfigError(f"autotuning: must be a group of keys, not {block!r:.80}.")
        self.without_effect = [key for key in block if key in _WITHOUT_EFFECT]
        block = {
            key: value for key, value in block.items() if key not in _WITHOUT_EFFECT and value is not None
        }
        sizes = self._values.get(MBS)
        keys = {"autotuning": block, "stages": self._stages(), MBS: sizes if isinstance(sizes, list) else []}
        checked = validate(_Keys, keys)
        self.rules, self.stages = checked.autotuning, sorted(set(checked.stages))
        self._sizes = checked.train_micro_batch_size_per_gpu
        if self._sizes:
            self._values[MBS] = self._sizes[0]
        if self.window and self.window[0] >= self.window[1]:
            raise ConfigError("autotuning.end_profile_step must be above start_profile_step, and above 1.")
        if other := set(self.rules.arg_mappings) - {MBS, GAS, SIZE, "stage"}:
            raise ConfigError(
                f"autotuning.arg_mappings: {min(other)!r:.80} is not tuned. "
                f"Choices: {MBS}, {GAS}, {SIZE}, stage."
            )
        read_config(self.config(self.stages[0], None))

    @property
    def window(self) -> tuple[int, int] | None:
        """The steps after which timing starts and ends, if the block names any."""
        start, end = self.rules.start_profile_step, self.rules.end_profile_step
        return None if start is end is None else (max(1, 3 if start is None else start), end or 5)

    def candidates(self, mbs: int, gas: int, ranks: int, variant: int) -> list[Candidate]:
        """A script's micro-batches are all of one size, so only the divisors of a rank's share keep the batch."""
        rules, share = self.rules, mbs * gas
        if not rules.min_train_batch_size <= share * ranks <= (rules.max_train_batch_size or share * ranks):
            raise ConfigError(
                f"The global batch is {share * ranks}, which autotuning.min_train_batch_size and max_train_batch_size "
                "leave out. Tuning keeps it, since it decides what is learnt."
            )
        low, high = (
            rules.min_train_micro_batch_size_per_gpu,
            min(share, rules.max_train_micro_batch_size_per_gpu),
        )
        sizes = [
            each for each in range(low, high + 1) if not share % each and each in (self._sizes or [each])
        ]
        if not sizes:
            raise ConfigError(
                f"None of the micro-batch sizes that the config allows divides a rank's {share} samples."
            )
        return [Candidate(each, share // each, share * ranks, (each, each), variant) for each in sizes]

    def config(self, stage: int, candidate: Candidate | None) -> dict[str, Any]:
        """Without a candidate, the sizes stay as they were given."""
        values = deepcopy(self._values)
        zero = values.get("zero_optimization")
        values["zero_optimization"] = (zero if isinstance(zero, dict) else {}) | {"stage": stage}
        return values | ({MBS: candidate.mbs, GAS: candidate.gas} if candidate else {})

    def command(self, config: Path, stage: int, candidate: Candidate | None, is_trainers: bool) -> list[str]:
        values = {"stage": stage}
        if candidate:
            values |= {MBS: candidate.mbs, GAS: candidate.gas, SIZE: candidate.batch_size}
        command = _with_flag(self._command, self._flag, str(config))
        for key, flag in ((TRAINERS_FLAGS if is_trainers else {}) | self.rules.arg_mappings).items():
            if key in values:
                command = _with_flag(command, flag, str(values[key]))
        return command

    def _stages(self) -> Any:
        """As in DeepSpeed, all are tuned unless the config names one."""
        zero = self._values.get("zero_optimization", {})
        stage = zero.get("stage", "all") if isinstance(zero, dict) else int(bool(zero))
        if stage not in ("all", "auto", []):
            return stage if isinstance(stage, list) else [stage]
        # Stage 0 would not offload.
        return list(range(int(read_config(self.config(1, None) | {MBS: 1}).engine.offload), 4))


def _find_config(command: Sequence[str]) -> tuple[str, str]:
    """The last of DeepSpeed's flags with a value, or else the script's own flag for a file with the block."""
    given: dict[str, str] = {}
    for word, following in zip(command[1:], [*command[2:], ""], strict=False):
        flag, is_joined, value = word.partition("=")
        if (
            flag.startswith("-")
            and (value := value if is_joined else following)
            and not value.startswith("-")
        ):
            given[flag] = value
    known = [flag for flag in _CONFIG_FLAGS if flag in given]
    own = (flag for flag, value in given.items() if value.endswith(".json") and _has_the_block(Path(value)))
    if (found := known[0] if known else next(own, None)) is None:
        raise ConfigError(
            "--autotuning needs the DeepSpeed config among the script's arguments, as in --deepspeed_config "
            "ds_config.json or --deepspeed ds_config.json, so that each trial can be given its own."
        )
    return found, given[found]


def _has_the_block(path: Path) -> bool:
    try:
        return "autotuning" in plain(parse_file(path))
    except ConfigError:
        return False


def _with_flag(command: Sequence[str], flag: str, value: str) -> list[str]:
    words = list(command)
    for place, word in enumerate(command[1:], 1):
        if word == flag:
            words[place + 1 : place + 2] = [value]
        elif word.startswith(f"{flag}="):
            words[place] = f"{flag}={value}"
    return words if any(word.partition("=")[0] == flag for word in command[1:]) else [*words, flag, value]
