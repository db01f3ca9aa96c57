"""A Llama of 1.2B parameters on one GPU: hydraspeed, the Hugging Face Trainer, and a bare compiled loop.

All start from the same weights, and get the same tokens. The bare loop has them in full rows, and lets a token see
other samples. So it computes something else, and shows what the hardware allows.
"""

import gc
import json
import os
import random
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import transformers
from torch import Tensor
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

from benchmarks.steps import Steps
from hydraspeed.data.batches import training_requests
from hydraspeed.tracking.flops import flops_per_token, peak_flops
from hydraspeed.tracking.memory import peak_mb, reset_peak
from tests.tasks.tiny_models import SHAPE, tokenizer, turns, write_chats, write_lines

_UNTIMED, _STEPS, _RATE = 3, 8, 1e-4
_GOAL, _LOSS_TOLERANCE, _PLAN_TOLERANCE = 1.3, 0.03, 0.1
_LLAMA_1B = {"hidden_size": 2048, "num_hidden_layers": 16, "intermediate_size": 8192, "vocab_size": 128256}
_LLAMA_1B |= {"num_attention_heads": 32, "num_key_value_heads": 8, "initializer_range": 0.02}
# Samples in a step and in our passes, and those that the Trainer may choose from for its own.
_BATCHES = {"chats": (64, 16, (4, 8)), "texts": (16, 4, (2, 4))}


@dataclass
class _Race:
    device: torch.device
    data: str
    folder: Path

    @property
    def context(self) -> int:
        return 2048 if self.device.type == "cuda" else 128

    def words(self, *more: str) -> list[str]:
        self._write_files()
        size, mbs, _ = _BATCHES[self.data]
        paths = [f"task.model='{self.folder / 'model'}'", f"task.path='{self.folder / 'data.jsonl'}'"]
        task = f"task.from_scratch=true task.context={self.context} task.val_fraction=0"
        task += " task.pack=true" * (self.data == "texts")
        optim = f"optim.lr={_RATE} optim.weight_decay=0 optim.betas=[0.9,0.999] precision=auto"
        return ["task=hf_lm", *paths, *f"{task} {optim} batch.size={size} batch.mbs={mbs}".split(), *more]

    def _write_files(self) -> None:
        """A byte is a token. Lengths are log-normal, with a mean of about a quarter of the context."""
        if (self.folder / "data.jsonl").exists():
            return
        shape = SHAPE | {"max_position_embeddings": self.context, "tie_word_embeddings": True}
        shape |= _LLAMA_1B if self.device.type == "cuda" else {}
        transformers.LlamaConfig(**shape).save_pretrained(self.folder / "model")
        tokenizer().save_pretrained(self.folder / "model")
        draws = random.Random(0)

        def text(share: float) -> str:
            length = min(draws.lognormvariate(0, 0.7) * share / 5, 0.7 * share) * self.context
            return "".join(draws.choices("etaoin shrdlu", k=1 + int(length)))

        if self.data == "chats":
            write_chats(self.folder / "data.jsonl", [turns(text(0.3), text(0.7)) for _ in range(1000)])
        else:
            write_lines(self.folder / "data.jsonl", [{"text": text(1)} for _ in range(1000)])

    def for_a_peer(self) -> tuple[Any, list[list[Any]]]:
        """Our model as it begins, in fp32, and each step's samples."""
        ours = Steps(*self.words())
        with self.device:
            model = transformers.LlamaForCausalLM(
                transformers.AutoConfig.from_pretrained(self.folder / "model")
            )
        model.load_state_dict(ours.engine.model.state_dict())
        ours.engine.close()
        return model, _samples(ours)

    def figures(self, model: Any, tokens: int, seconds: float) -> tuple[float, str]:
        """Tokens a second, and that as text with the MFU and the peak."""
        rate = tokens / seconds
        peak = peak_flops(torch.cuda.get_device_name(self.device)) if self.device.type == "cuda" else None
        mfu = f", MFU {rate * flops_per_token(model) / peak:.1%}" if peak else ""
        return rate, f"{rate:,.0f} tokens/s{mfu}, peak {peak_mb(self.device):,.0f} MB"

    def now(self) -> float:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)
        return time.perf_counter()

    def timed(self, step: Callable[[int], object]) -> float:
        moments = []
        for number in range(_STEPS):
            if number == _UNTIMED:
                reset_peak(self.device)
                moments.append(self.now())
            step(number)
        return self.now() - moments[0]


def row(device: torch.device, data: str, contender: str, folder: str) -> tuple[bool, str]:
    race = _Race(device, data, Path(folder))
    if contender.startswith("hydraspeed"):
        return _ours(race, compiled="compiled" in contender)
    return True, _bare_loop(race) if "bare" in contender else _best_trainer(race)


def _samples(ours: Steps) -> list[list[Any]]:
    plan, training = (
        ours.settings.with_batch(ours.settings.batch.size, 1).batch.plan(1),
        ours.workload.training,
    )
    requests = (training_requests(ours.order, plan, 0, step + 1) for step in range(_STEPS))
    return [[each.batch for each in training[own]] for own in requests]


def _timed_tokens(steps: list[list[Any]]) -> int:
    return sum(len(each.inputs) for step in steps[_UNTIMED:] for each in step)


def _ours(race: _Race, compiled: bool) -> tuple[bool, str]:
    words = race.words(f"compile={compiled}")
    ours = Steps(*words)
    seconds = race.timed(lambda _: ours.step())
    peak, loss = peak_mb(race.device), ours.loss
    (rate, detail), passed = race.figures(ours.engine.model, _timed_tokens(_samples(ours)), seconds), True
    ours.engine.close()
    if not compiled:  # The plan leaves the compiler out.
        planned = _planned_mb(words)
        detail += f" where plan says {planned:,.0f}"
        # The plan is for the longest chats, which these steps need not meet. A CPU's peak is the whole process's.
        error = peak / planned - 1
        passed = (
            race.device.type == "cpu" or (error if race.data == "chats" else abs(error)) <= _PLAN_TOLERANCE
        )
    if not (path := race.folder / "trainer.json").exists():
        return False, f"{detail}; the Trainer has no result to compare with"
    its_rate, its_loss = json.loads(path.read_text())
    detail += f"; {rate / its_rate:.2f} x the Trainer (goal {_GOAL}); loss {loss:.3f}, and its {its_loss:.3f}"
    return passed and abs(loss / its_loss - 1) <= _LOSS_TOLERANCE, detail


def _planned_mb(words: list[str]) -> float:
    with _as_no_rank():
        command = [sys.executable, "-m", "hydraspeed", "plan", "--json", "--memory-gb=1000", *words]
        plan = subprocess.run([*command, "launch.ranks_per_node=1"], stdout=subprocess.PIPE, check=True)
    return json.loads(plan.stdout)["rows"][0]["memory_mb"]


def _as_no_rank() -> Any:
    variables = {
        name: value for name, value in os.environ.items() if not name.endswith(("RANK", "WORLD_SIZE"))
    }
    return mock.patch.dict(os.environ, variables, clear=True)


def _best_trainer(race: _Race) -> str:
    (model, steps), results = race.for_a_peer(), []
    gc.collect()
    start = {name: each.cpu().clone() for name, each in model.state_dict().items()}
    for mbs in _BATCHES[race.data][2]:
        model.load_state_dict(start)
        with _as_no_rank():  # Or it would wrap the model for several.
            results.append(_trainer(race, model, steps, mbs))
        gc.collect()
    rate, loss, detail = max(results)
    (race.folder / "trainer.json").write_text(json.dumps([rate, loss]))
    return detail


def _trainer(race: _Race, model: Any, steps: list[list[Any]], mbs: int) -> tuple[float, float, str]:
    moments = []

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, arguments: Any, state: Any, *_: Any, **__: Any) -> None:
            if state.global_step == _UNTIMED:
                reset_peak(race.device)
            moments.append(race.now())

    def collate(samples: list[Any]) -> dict[str, Tensor]:
        def padded(rows: list[Tensor], before: int, after: int, value: int = 0) -> Tensor:
            rows = [functional.pad(each, (before, after), value=value) for each in rows]
            return pad_sequence(rows, batch_first=True, padding_value=value)

        inputs, targets, positions = ([each[number] for each in samples] for number in range(3))
        # transformers moves the labels one back itself. It keeps packed samples apart only without a mask.
        batch = {"input_ids": padded(inputs, 0, 1), "labels": padded(targets, 1, 0, -100)}
        if race.data == "texts":
            return batch | {"position_ids": padded(positions, 0, 1), "use_cache": False}
        return batch | {
            "attention_mask": padded(list(map(torch.ones_like, inputs)), 0, 1),
            "use_cache": False,
        }

    is_on_gpu, samples = race.device.type == "cuda", [each for step in steps for each in step]
    arguments = transformers.TrainingArguments(
        output_dir=race.folder / "trainer",
        per_device_train_batch_size=mbs,
        gradient_accumulation_steps=len(steps[0]) // mbs,
        train_sampling_strategy="sequential",
        remove_unused_columns=False,
        max_steps=_STEPS,
        learning_rate=_RATE,
        lr_scheduler_type="constant",
        optim="adamw_torch_fused",
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        use_cpu=not is_on_gpu,
        bf16=is_on_gpu,
    )
    trainer = transformers.Trainer(model, arguments, collate, samples, callbacks=[Clock()])
    trainer.train()
    rate, detail = race.figures(model, _timed_tokens(steps), moments[-1] - moments[_UNTIMED - 1])
    loss = [line["loss"] for line in trainer.state.log_history if "loss" in line][-1]
    return rate, loss, f"{detail}, at its best mbs, {mbs}"


def _bare_loop(race: _Race) -> str:
    (model, steps), device = race.for_a_peer(), race.device
    optimizer = torch.optim.AdamW(model.parameters(), _RATE, weight_decay=0, fused=True)
    torch.compiler.reset()
    # hf_lm has turned it off, and at one shape it is the quickest.
    torch.backends.cuda.enable_cudnn_sdp(True)
    for block in model.model.layers:
        block.compile(dynamic=False)

    @torch.compile(dynamic=False)
    def loss_of(hidden: Tensor, targets: Tensor) -> Tensor:
        return functional.cross_entropy(model.lm_head(hidden).flatten(0, 1).float(), targets.flatten())

    # Whole passes only, so the last tokens of all are left over, and are not counted.
    tokens = torch.cat([each.inputs for step in steps for each in step]).to(device)
    in_a_pass = 4 * race.context
    passes = max(1, len(tokens) // in_a_pass // _STEPS)
    batches = tokens[: _STEPS * passes * in_a_pass].view(_STEPS, passes, 4, -1)

    def step(number: int) -> None:
        for batch in batches[number]:
            with torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda"):
                loss = loss_of(model.model(input_ids=batch, use_cache=False)[0], batch.roll(-1, 1))
            (loss / passes).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return race.figures(model, batches[_UNTIMED:].numel(), race.timed(step))[1]
