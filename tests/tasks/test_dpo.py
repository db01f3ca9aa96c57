"""task=dpo against TRL."""

import csv
import json
import math
import shutil

import pytest
import torch
import transformers
import trl
from hypothesis import given
from hypothesis import strategies as st

import hydraspeed
from hydraspeed import hf
from hydraspeed.config.given_task import GivenTask
from hydraspeed.errors import ConfigError
from hydraspeed.tasks.dpo import DPO
from hydraspeed.tasks.hf import pairs
from hydraspeed.tasks.notices import Notices
from tests.commands import ROOT, TOY, here, metrics, on, weights
from tests.covering import in_full
from tests.tasks.post_training import trained_by_trl, words
from tests.tasks.tiny_models import save_model, tokenizer, turns, write_lines

TRIPLES = [
    ("Hi", " Hello.", " Go away, now."),
    ("2+2=", "4", "45"),
    ("Sky is", " blue", " blank 🙂"),
    ("Why?", " So", ""),
]
LAYOUTS = {
    "texts": [{"prompt": p, "chosen": c, "rejected": r} for p, c, r in TRIPLES],
    "implicit_texts": [{"chosen": p + c, "rejected": p + r} for p, c, r in TRIPLES],
    "messages": [
        {"prompt": turns(p), "chosen": turns(p, c)[1:], "rejected": turns(p, r)[1:]} for p, c, r in TRIPLES
    ],
    "implicit_messages": [
        {"chosen": turns("A", "B", p, c), "rejected": turns("A", "B", p, r)} for p, c, r in TRIPLES
    ],
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("model"), attention_dropout=0.3)


def by_trl(model, records, folder, **settings):
    plain = shutil.copytree(model, folder / "plain")
    config = json.loads((plain / "config.json").read_text())
    # TRL turns off only the dropout of layers.
    (plain / "config.json").write_text(json.dumps(config | {"attention_dropout": 0.0}))
    return trained_by_trl(trl.DPOTrainer, trl.DPOConfig, plain, records, folder, 4, steps=3, **settings)


@pytest.mark.covering(1)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("loss", ["sigmoid", "ipo", "hinge"])
@pytest.mark.parametrize(
    "split", ["zero.stage=0", "zero.stage=1 batch.mbs=1", "zero.stage=2 backward=recompute", "zero.stage=3"]
)
def test_the_weights_and_the_figures_are_trls(ranks, model, tmp_path, layout, loss, split):
    path, run = write_lines(tmp_path / "a.jsonl", LAYOUTS[layout]), tmp_path / "run"
    keys = [f"task.loss={loss}", "task.beta=0.3", *split.split()]
    on(ranks(2), "train", *words("dpo", model, path, run, *keys, steps=3)).ok()
    expected, logged = by_trl(model, LAYOUTS[layout], tmp_path, loss_type=[loss], beta=0.3)
    torch.testing.assert_close(weights(run), expected, atol=2e-5, rtol=1e-4)
    ours = [
        [line[f"train/{name}"] for name in ("loss", "reward_margin", "reward_accuracy")]
        for line in metrics(run)
    ]
    theirs = [[line[name] for name in ("loss", "rewards/margins", "rewards/accuracies")] for line in logged]
    torch.testing.assert_close(ours[1:], theirs[1:], atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("stage", [2, *in_full(0, 3)])
@pytest.mark.slow
def test_with_lora_the_reference_is_the_adapter_that_it_began_with(ranks, model, tmp_path, stage):
    path, first, run = (
        write_lines(tmp_path / "a.jsonl", LAYOUTS["messages"]),
        tmp_path / "first",
        tmp_path / "run",
    )
    keys = ["task.lora.rank=2", f"zero.stage={stage}"]
    on(ranks(2), "train", *words("dpo", model, path, first, *keys, "optim.lr=0.5", steps=1)).ok()
    here("export", first, tmp_path / "adapter").ok()
    keys += [f"init.path={first}", f"task.val_path={path}"]
    on(ranks(2), "train", *words("dpo", model, path, run, *keys, steps=1)).ok()
    shutil.rmtree(first)
    on(ranks(2), "train", *words("dpo", model, path, run, *keys, steps=3)).ok()
    assert metrics(run)[0]["train/loss"] == pytest.approx(math.log(2), abs=1e-6)
    expected, _ = by_trl(model, LAYOUTS["messages"], tmp_path, adapter=tmp_path / "adapter")
    torch.testing.assert_close(weights(run, "--merge"), expected, atol=2e-5, rtol=1e-4)
    on(ranks(2), "eval", run).ok()
    scores = json.loads((run / "eval" / "val.json").read_text())
    for name in ("val/loss", "val/reward_margin"):
        assert scores[name] == pytest.approx(metrics(run)[-1][name], abs=1e-5) != 0


class Counting(DPO):
    def __init__(self, log, **keys):
        super().__init__(**keys)
        self._log = log

    def _count(self, batch):
        with open(self._log, "a") as file:  # noqa: PTH123
            print(len(batch.lengths) // 2, file=file)

    def reference_outputs(self, model, batch):
        # The checks at the start run in training mode.
        if not model.training:
            self._count(batch)
        return super().reference_outputs(model, batch)


def test_a_pairs_reference_is_computed_once_on_any_rank_and_through_a_resume(ranks, model, tmp_path):
    records = [{"prompt": str(each), "chosen": "a", "rejected": "b"} for each in range(8)]
    path, run, log = write_lines(tmp_path / "a.jsonl", records), tmp_path / "run", tmp_path / "log"
    keys = [f"task._target_={__name__}.Counting", f"+task.log={log}"]
    for steps in (1, 6):
        on(ranks(2), "train", *words("dpo", model, path, run, *keys, steps=steps)).ok()
    assert sum(map(int, log.read_text().split())) == 8
    stored = sum(each.stat().st_size for each in run.rglob("step-00000006/*.distcp"))
    assert (
        stored < 1.9 * sum(each.nbytes for each in weights(run).values()) + 60_000
        and not (run / "reference").exists()
    )


def test_a_base_that_has_changed_is_refused_as_the_reference(ranks, tmp_path):
    path, model = write_lines(tmp_path / "a.jsonl", LAYOUTS["texts"]), save_model(tmp_path / "model")
    on(ranks(2), "train", *words("dpo", model, path, tmp_path / "run", steps=1)).ok()
    save_model(model, seed=1)
    assert (
        "its reference, has changed"
        in on(ranks(2), "train", *words("dpo", model, path, tmp_path / "run")).output
    )


def test_a_prompt_goes_through_the_model_once(model, tmp_path):
    task = DPO(
        model=str(model), path=str(write_lines(tmp_path / "a.jsonl", LAYOUTS["texts"])), val_fraction=0
    )
    built, batch, seen = task.build_model(), task.collate(list(task.build_dataset("train"))), []
    task.find_shortcuts(built)
    built.get_input_embeddings().register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].numel()))
    task.log_probs(built, batch)
    assert sum(seen) <= sum(len("".join(each).encode()) + 1 for each in TRIPLES)


@given(st.text("ab ", max_size=6), st.text("ab ", max_size=6))
def test_an_implicit_prompt_is_trls(chosen, rejected):
    if chosen and rejected and chosen[0] == rejected[0]:
        expected = trl.extract_prompt({"chosen": chosen, "rejected": rejected})
        assert pairs._split_common_prompt([chosen, rejected]) == (
            expected["prompt"],
            [expected["chosen"], expected["rejected"]],
        )


def samples_of(model, path, **keys):
    return [
        each.tolist()
        for each in DPO(model=str(model), path=str(path), val_fraction=0, **keys).build_dataset("train")
    ]


@pytest.mark.parametrize(
    "record",
    [
        lambda p, c, r: {
            "prompt": p,
            "chosen": turns(p, c),
            "rejected": turns(p, r),
            "messages": turns(p, c),
            "score_chosen": 8,
        },
        lambda p, c, r: {"prompt": turns(p), "chosen": c, "rejected": r},
        lambda p, c, r: {"prompt": p, "chosen": turns(p, c)[1:], "rejected": turns(p, r)[1:]},
        lambda p, c, r: {"system": "", "prompt": p, "chosen": c, "rejected": r},
        lambda p, c, r: {"system": "", "question": p, "chosen": c, "rejected": r},
        lambda p, c, r: {
            "conversations": [{"from": "human", "value": p}],
            "chosen": {"from": "gpt", "value": c},
            "rejected": {"from": "gpt", "value": r},
        },
    ],
)
def test_other_layouts_give_the_same_samples(model, tmp_path, record):
    other, usual = (
        write_lines(tmp_path / "a.jsonl", [record(*each) for each in TRIPLES]),
        tmp_path / "b.jsonl",
    )
    assert samples_of(model, other) == samples_of(model, write_lines(usual, LAYOUTS["messages"]))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_table_gives_the_same_samples(model, tmp_path, layout):
    records = LAYOUTS[layout]
    with (tmp_path / "a.csv").open("w", newline="", encoding="utf-8-sig") as file:
        csv.writer(file).writerows([records[0], *(each.values() for each in records)])
    assert samples_of(model, tmp_path / "a.csv") == samples_of(
        model, write_lines(tmp_path / "a.jsonl", records)
    )


@pytest.mark.parametrize(
    ("record", "keys", "message"),
    [
        ({"prompt": "a", "chosen": "b"}, {}, "line 1 has no 'rejected' answer"),
        ({"prompt": "a", "chosen": "b", "rejected": None}, {}, "no 'rejected' answer"),
        (
            {"prompt": "a", "chosen": "b", "rejected": "c", "passage": "Some words that matter here"},
            {},
            "text in 'passage'",
        ),
        ({"chosen": turns("a", "b"), "rejected": turns("c", "d")}, {}, "has no prompt"),
        ({"prompt": "a" * 30, "chosen": "b", "rejected": "c"}, {"context": 20}, "no room for an answer"),
        (LAYOUTS["implicit_texts"][0] | {"system": "Be brief."}, {}, "cannot be a conversation"),
        (LAYOUTS["implicit_texts"][0], {"chat_template": __file__}, "cannot be a conversation"),
        (LAYOUTS["texts"][0], {"pack": True}, "cannot be packed"),
        (LAYOUTS["texts"][0], {"field": "a"}, "task.field has no effect"),
        (LAYOUTS["texts"][0], {"loss": "sigmod"}, "Did you mean 'sigmoid'"),
        (LAYOUTS["texts"][0], {"beta": 0}, "task.beta: must be a number above 0"),
    ],
)
def test_what_is_not_understood_is_refused(model, tmp_path, record, keys, message):
    with pytest.raises(ConfigError, match=message):
        samples_of(model, write_lines(tmp_path / "a.jsonl", [record]), **keys)


class Weighted(hf.ModelTask):
    """An objective on data of its own: each answer's likelihood, times its score."""

    def __init__(self, path, **keys):
        super().__init__(**keys)
        self.path = path

    def build_dataset(self, split):
        return [
            (self.encode(each["prompt"], [each["answer"]]), each["score"])
            for each in hf.read_records(self.path)
        ]

    def collate(self, samples):
        groups, scores = zip(*samples, strict=True)
        return hf.collate(groups), torch.tensor(scores)

    def losses(self, model, batch):
        return {"weighted": -(self.log_probs(model, batch[0]).sums * batch[1]).sum()}


def test_a_task_on_the_public_parts_trains_and_exports(ranks, tmp_path):
    records = [
        {"prompt": turns(p), "answer": turns(p, c)[1:], "score": n / 2} for n, (p, c, _) in enumerate(TRIPLES)
    ]
    model, run = save_model(tmp_path / "model"), tmp_path / "run"
    keys = [
        f"+task.path={write_lines(tmp_path / 'a.jsonl', records)}",
        f"+task.model={model}",
        "+task.lora.rank=2",
    ]
    keys += [
        *TOY[:2],
        "task=bare",
        f"task._target_={__name__}.Weighted",
        "batch.size=4",
        "trainer.steps=2",
        "optim.lr=0.01",
    ]
    on(ranks(2), "train", *keys, f"output_dir={run}").ok()
    here("export", run, tmp_path / "merged", "--merge").ok()
    plain, encode, total = (
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "merged"),
        tokenizer().encode,
        0,
    )
    for number, (prompt, chosen, _) in enumerate(TRIPLES):
        start, answer = (
            encode(f"<|im_start|>user\n{prompt}<|im_end|>\n<|im_start|>assistant\n"),
            encode(f"{chosen}<|im_end|>\n"),
        )
        loss = plain(torch.tensor([start + answer]), labels=torch.tensor([[-100] * len(start) + answer])).loss
        total += loss.item() * len(answer) * number / 2
    assert metrics(run)[-1]["val/loss"] == pytest.approx(total / 4, rel=1e-5)


def test_the_simpo_example_is_short_and_has_the_papers_loss(ranks, model, tmp_path):
    assert len((ROOT / "examples" / "simpo.py").read_text().splitlines()) < 40
    path, run = write_lines(tmp_path / "a.jsonl", LAYOUTS["texts"]), tmp_path / "run"
    on(
        ranks(2),
        "train",
        *words("hf_lm", model, path, run, "task._target_=examples.simpo.SimPO"),
    ).ok()
    plain, tokenizer = (
        each.from_pretrained(model)
        for each in (transformers.AutoModelForCausalLM, transformers.AutoTokenizer)
    )

    def mean(prompt, answer):
        tokens = torch.tensor([[*tokenizer.encode(prompt + answer), 0]])
        labels = tokens.masked_fill(torch.arange(tokens.shape[1]) < len(prompt), -100)
        return -plain.float()(tokens, labels=labels).loss

    losses = [-torch.nn.functional.logsigmoid(2 * (mean(p, c) - mean(p, r)) - 1) for p, c, r in TRIPLES]
    assert metrics(run)[0]["train/loss"] == pytest.approx(sum(losses).item() / 4, rel=1e-5)


def test_fit_tells_task_objects_apart_by_their_arguments(ranks, model, tmp_path):
    keys = {
        "model": str(model),
        "path": write_lines(tmp_path / "a.jsonl", LAYOUTS["texts"]),
        "val_fraction": 0,
    }

    def work():
        given = ["batch.size=2", f"output_dir={tmp_path / 'run'}"]
        for steps in (1, 2):
            hydraspeed.fit([*given, f"trainer.steps={steps}"], task=DPO(0.1, **keys))
        with pytest.raises(ConfigError, match="holds another experiment"):
            hydraspeed.fit([*given, "trainer.steps=3"], task=DPO(5, **keys))

    ranks(1).run(work)
    assert len(metrics(tmp_path / "run")) == 2


def test_a_task_objects_arguments_are_not_stored_as_text(model):
    class Judged(DPO):
        def __init__(self, password, **keys):
            super().__init__(**keys)

    assert "hunter2" not in str(GivenTask(None, Judged("hunter2", model=str(model))).node())


def test_texts_that_bypass_a_chat_template_are_shown_and_warned_of(model, tmp_path):
    for layout in ("messages", "texts"):
        with (notices := Notices(warn=(warnings := []).append)).listening():
            samples_of(model, write_lines(tmp_path / f"{layout}.jsonl", LAYOUTS[layout]))
        assert len(warnings) == (layout == "texts")
    assert notices.facts["Example"].startswith("Hi[[ Hello.<|endoftext|>]] or [[ Go away")


def test_the_rules_for_conversations_hold_for_pairs(model, tmp_path):
    long = write_lines(tmp_path / "long.jsonl", [{"prompt": "a", "chosen": "b" * 300, "rejected": "c"}])
    with pytest.raises(ConfigError, match=r"1 of the 1 pairs .* would be cut"):
        samples_of(model, long)
    path, held_out = (write_lines(tmp_path / f"{n}.jsonl", LAYOUTS["texts"][:n]) for n in (4, 1))
    assert samples_of(model, path, val_path=str(held_out)) == samples_of(model, path)[1:]
    assert "task.path: a value is required" in here("train", "experiment=dpo").output
