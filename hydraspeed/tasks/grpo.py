"""`task=grpo`: group relative policy optimisation (Shao et al., 2024), with TRL's default loss, that of DAPO.

Each step's answers come from its own weights. So the ratio of the new policy to the old is 1, and nothing is clipped.
"""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from hydraspeed.errors import ConfigError
from hydraspeed.tasks.hf import passes
from hydraspeed.tasks.hf.data_task import DataTask
from hydraspeed.tasks.hf.prompts import PromptReader, PromptSample, with_records
from hydraspeed.tasks.hf.reader import Reader
from hydraspeed.tasks.hf.rewards import Completions, Rewards
from hydraspeed.tasks.notices import notices
from hydraspeed.tasks.run import Run
from hydraspeed.tasks.text import require_number, require_positive


class Group(NamedTuple):
    """A prompt's answers."""

    samples: list[Tensor]
    lengths: list[int]
    # NaN for one that no function has scored.
    rewards: NDArray[np.float64]


class Batch(NamedTuple):
    # Only those that add to the loss, and each of their tokens' advantage.
    answers: passes.Batch
    advantages: Tensor
    # Of all.
    counts: dict[str, int]
    sums: dict[str, Tensor]


class GRPO(DataTask):
    export_ignores = (*DataTask.export_ignores, "rewards")
    keeps_dropout = False
    _explicit_up_to_stage = 2
    _lr_factor = 1 / 20
    _monitor = ("val/reward", "max")

    def __init__(
        self,
        rewards: Any = None,
        generations: int = 8,
        max_new_tokens: int = 512,
        temperature: float = 1.0,
        beta: float = 0.0,
        field: str = "prompt",
        **keys: Any,
    ) -> None:
        require_positive(generations=generations, max_new_tokens=max_new_tokens)
        if generations < 2:
            raise ConfigError(
                "task.generations: must be at least 2, since answers are compared with each other."
            )
        require_number(temperature=temperature)
        require_number(may_be_zero=True, beta=beta)
        self._generations, self._max_new_tokens = generations, max_new_tokens
        self._temperature, self._beta = temperature, beta
        self._rewards = None if rewards is None else Rewards(rewards)
        self._longest_prompt = 0
        if beta:
            self.reference_outputs = self._token_log_probs
        super().__init__(field=field, **keys)

    def _own_reader(self, usual: Reader) -> Reader:
        return PromptReader(usual.field, usual.ignored, answer_tokens=self._max_new_tokens)

    def _full_sample(self, context: int) -> PromptSample:
        return PromptSample([0] * max(1, context - self._max_new_tokens), "", {})

    def build_dataset(self, split: str) -> Any:
        if self._rewards is None:
            raise ConfigError("task.rewards: a value is required, such as [my_rewards.is_correct].")
        if self._assumed_sets:
            return self._assumed_sets.get(split)
        assert isinstance(self._reader, PromptReader)
        encoder, sets = self._reader.format(self._pretrained, self._template), {}
        for name, samples in self._data.sets(split).items():
            files = self._data.files(split, name)
            sets[name] = prompts = with_records(samples, files, self._reader, encoder)
            self._rewards.require_columns(prompts.columns)
            self._longest_prompt = max(self._longest_prompt, prompts.longest)
            if split == "train":
                fact = f"{', '.join(self._rewards.names)}, of {self._generations} answers to each prompt"
                fact += f"\nwith the columns {', '.join(prompts.columns)}" * bool(prompts.columns)
                if prompts.columns and any(each.kind == "csv" for each in files):
                    fact += ": a CSV file's are text, also its numbers"
                notices().facts["Rewards"] = fact
        return sets.get("", sets)

    def rollout(self, model: nn.Module, samples: list[PromptSample], run: Run) -> list[Group]:
        assert self._rewards is not None
        prompts = [each.tokens for each in samples]
        answers = self.generate(
            model, prompts, run, self._generations, self._max_new_tokens, self._temperature
        )
        answered = [
            Completions(asked, own, self.tokenizer.batch_decode(own, skip_special_tokens=True), {})
            for asked, own in zip(samples, answers, strict=True)
        ]
        parts = self._rewards(answered, run)
        rewards = np.where(np.isnan(parts).all(2), np.nan, np.nansum(parts, 2))
        groups = list(map(_group, prompts, answers, rewards))
        by_name = {"reward": rewards}
        if len(names := self._rewards.names) > 1:
            by_name |= {f"reward/{name}": parts[..., number] for number, name in enumerate(names)}
        _log(run, groups, by_name)
        # The step's first prompt, on any number of ranks.
        run.log({"answers": _table(answered[0], {name: each[0] for name, each in by_name.items()})})
        return groups

    def _rehearse_rollout(self, model: nn.Module, samples: list[PromptSample]) -> list[Group]:
        prompts = [each.tokens + [0] * (self._longest_prompt - len(each.tokens)) for each in samples]
        self._rehearse_generate(model, prompts, self._generations, self._max_new_tokens)
        answers = [[0] * self._max_new_tokens] * self._generations
        return [_group(each, answers, np.eye(self._generations)[0]) for each in prompts]

    def collate(self, groups: list[Group]) -> Batch:
        kept: list[list[Tensor]] = []
        advantages: list[float] = []
        for group in groups:
            own = list(zip(group.samples, advantages_of(group.rewards), strict=True))
            # An answer that is no better or worse than the others has no gradient, and needs no pass.
            if own := [each for each in own if each[1] or self._beta or self._router_loss]:
                kept.append([sample for sample, _ in own])
                advantages += [advantage for _, advantage in own]
        if not kept:
            # The optimizer still takes its step, with a gradient of zeros.
            kept, advantages = [[torch.tensor([~0, ~0, 0], device="cpu")]], [0.0]
        answers, rewards = passes.collate(kept), np.concatenate([each.rewards for each in groups])
        tokens = sum(sum(each.lengths) for each in groups)
        counts = {"policy": tokens, "reward": int((~np.isnan(rewards)).sum()), "answer_tokens": len(rewards)}
        return Batch(
            answers,
            torch.from_numpy(np.repeat(advantages, answers.target_counts)).float(),
            counts | ({"kl": tokens} if self._beta else {}),
            {
                "reward": torch.tensor(np.nansum(rewards), device="cpu"),
                "answer_tokens": torch.tensor(tokens, device="cpu"),
            },
        )

    def counts(self, batch: Batch) -> dict[str, int]:
        return batch.counts

    def losses(self, model: nn.Module, batch: Batch, reference: Tensor | None = None) -> dict[str, Tensor]:
        if reference is None and not torch.is_grad_enabled():
            return {"policy": -batch.advantages.sum()}  # Only its gradient depends on the model.
        answers = self.log_probs(model, batch.answers, self._temperature)
        ratios = (answers.tokens - answers.tokens.detach()).exp()
        losses = {"policy": -(ratios * batch.advantages).sum()} | answers.losses
        if reference is not None:
            gaps = reference - answers.tokens
            losses["kl"] = self._beta * (ratios * (gaps.exp() - gaps - 1)).sum()
        return losses

    def metrics(self, model: nn.Module, batch: Batch) -> dict[str, Tensor]:
        return batch.sums

    def tally(self, model: nn.Module, batch: Any) -> Tensor:
        return super().tally(model, batch.answers)

    def _token_log_probs(self, model: nn.Module, batch: Batch) -> Tensor:
        return self.log_probs(model, batch.answers, self._temperature).tokens


def advantages_of(rewards: NDArray[np.float64]) -> list[float]:
    """By how many standard deviations each is above its group's mean. 0 for one without a reward."""
    scored = rewards[~np.isnan(rewards)]
    if len(set(scored)) < 2:
        return [0.0] * len(rewards)
    return list(np.nan_to_num((rewards - scored.mean()) / (scored.std(ddof=1) + 1e-4)).tolist())


def _group(prompt: list[int], answers: list[list[int]], rewards: NDArray[np.float64]) -> Group:
    start = [~each for each in prompt]
    return Group(
        [torch.tensor(start + each, device="cpu") for each in answers], list(map(len, answers)), rewards
    )


def _log(run: Run, groups: list[Group], by_name: dict[str, NDArray[np.float64]]) -> None:
    values = {
        **{f"train/{name}": each for name, each in by_name.items()},
        "train/answer_tokens": [each.lengths for each in groups],
        # Those teach nothing.
        "train/tied_prompts": [not any(advantages_of(each.rewards)) for each in groups],
    }
    for name, each in values.items():
        if len(known := np.ma.masked_invalid(np.array(each, float)).compressed()):
            run.log({name: known.mean()}, weight=len(known))


def _table(group: Completions, rewards: dict[str, NDArray[np.float64]]) -> list[dict[str, Any]]:
    prompt = group.asked.prompt
    text = prompt if isinstance(prompt, str) else prompt[-1]["content"]
    columns = {"answer": group.texts} | {name: each.tolist() for name, each in rewards.items()} | group.extras
    return [
        {"prompt": text} | dict(zip(columns, row, strict=True))
        for row in zip(*columns.values(), strict=False)
    ]


def _numbers_in(completion: Any) -> list[float]:
    text = completion if isinstance(completion, str) else completion[-1]["content"]
    return [float(each) for each in re.findall(r"-?\d+(?:\.\d+)?", text)]


def is_correct(completions: Sequence[Any], answer: Sequence[Any]) -> list[float]:
    """The recipe's reward: 1 if the last number in the text is the record's `answer`."""
    pairs = zip(completions, answer, strict=True)
    return [float(_numbers_in(each)[-1:] == [float(right)]) for each, right in pairs]
