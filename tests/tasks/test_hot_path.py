"""What an ordinary step of a Llama asks of the GPU and of the compiler, on chats and on packed texts."""

import random
from collections import Counter

import pytest
import torch
from torch._dynamo.utils import counters
from torch.utils._python_dispatch import TorchDispatchMode

from hydraspeed.private.attention import Efficient, Flash
from hydraspeed.train.step import Stepper
from tests.accelerator import counting
from tests.commands import here, metrics, on
from tests.covering import in_full
from tests.tasks.tiny_models import SHAPE, save_model, turns, write_chats, write_lines

pytestmark = pytest.mark.slow


def command(folder, data, name, *words):
    draws = random.Random(0)

    def text():
        return "".join(draws.choices("abc de", k=draws.randint(2, 40)))

    if not (folder / "base").exists():
        save_model(folder / "base")
        write_chats(folder / "chats.jsonl", [turns(text(), text()) for _ in range(70)])
        write_lines(folder / "texts.jsonl", [{"text": text()} for _ in range(300)])
    task = f"task=hf_lm task.model={folder / 'base'} task.path={folder / data}.jsonl task.context=128"
    run = f"batch.size=10 trainer.steps=7 schedule=constant optim=sgd optim.lr=0.1 output_dir={folder / name}"
    return [*task.split(), *["task.pack=true"] * (data == "texts"), *run.split(), *words]


def each_step(words, observe):
    """`observe` is given a function that makes the step."""
    seen, run = [], Stepper.run

    def observed(stepper, micro_batches, *arguments, **options):
        results = []
        found = observe(lambda: results.append(run(stepper, micro_batches, *arguments, **options)))
        seen.append((len(micro_batches), found))
        return results[0]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Stepper, "run", observed)
        here(*words).ok()
    return seen


class AttentionAndMasks(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if "attention" in func._opname or func._opname in ("tril", "triu", "_softmax", "_safe_softmax"):
            self.counts[func._opname] += 1
        return func(*args, **(kwargs or {}))


def syncs_and_kernels(step):
    calls = Counter()
    with pytest.MonkeyPatch.context() as patch, AttentionAndMasks() as others, counting() as counts:
        for kind in (Flash, Efficient):

            def forward(self, *arguments, real=kind.forward):
                calls[type(self).__name__] += 1
                return real(self, *arguments)

            patch.setattr(kind, "forward", forward)
        step()
    return counts.syncs, dict(calls + others.counts)


@pytest.mark.covering(1)
@pytest.mark.parametrize("data", ["chats", "texts"])
@pytest.mark.parametrize("gas", [1, 3])
@pytest.mark.parametrize("precision", ["auto", "fp32"])
@pytest.mark.parametrize("words", ["zero.stage=0", "zero.stage=2 task.lora.rank=2", "zero.stage=3"])
def test_one_wait_in_a_step_and_one_kernel_in_a_layer(gpus, tmp_path, data, gas, precision, words):
    words = command(tmp_path, data, "run", f"batch.gas={gas}", f"precision={precision}", *words.split())
    for steps in gpus(2).run(each_step, words, syncs_and_kernels):
        for passes, (syncs, kernels) in steps[3:6]:
            assert len(syncs) == 1, syncs
            kernel = "Flash" if precision == "auto" else "Efficient"
            assert kernels == {kernel: passes * SHAPE["num_hidden_layers"]} and passes == gas
    assert not any(gpus(2).run(torch.backends.cuda.cudnn_sdp_enabled))


def graphs_and_breaks(step):
    step()
    return counters["stats"]["unique_graphs"], dict(counters["graph_break"])


def compiled(words):
    counters.clear()
    steps = [found for _, found in each_step(words, graphs_and_breaks)]
    return steps, graphs_and_breaks(lambda: None)


@pytest.mark.parametrize(
    ("data", "words"),
    [
        ("chats", "batch.mbs=2"),
        *in_full(
            ("texts", "zero.stage=2 precision=bf16 half_weights=true"),
            ("chats", "zero.stage=3 task.lora.rank=2 backward=recompute backward.recompute_fraction=0.5"),
        ),
    ],
)
@pytest.mark.full
def test_compiled_without_a_break_and_never_again(ranks, tmp_path, data, words):
    words = [*words.split(), "trainer.eval_every=4"]
    on(ranks(2), *command(tmp_path, data, "plain", *words)).ok()
    for steps, at_the_end in ranks(2).run(
        compiled, command(tmp_path, data, "compiled", *words, "compile=true")
    ):
        graphs, breaks = steps[2]
        # The block and the head, in training and in validation.
        assert graphs >= 4 and not breaks and at_the_end == (graphs, {})
    found, expected = (
        [line.get(key, 0) for line in metrics(tmp_path / name) for key in ("train/grad_norm", "val/loss")]
        for name in ("compiled", "plain")
    )
    assert found == pytest.approx(expected, rel=2e-2 if "precision=bf16" in words else 1e-5)
