"""A user's task on a Hugging Face model: the two examples, and the export with `save_pretrained`."""

import contextlib
import shutil

import peft
import pytest
import torch
import transformers

from tests.commands import ROOT, TOY, here, metrics
from tests.tasks.tiny_models import save_encoder, save_model, save_t5, tokenizer

pytestmark = pytest.mark.slow
EXAMPLES = ROOT / "examples" / "hugging_face"
SAVE = {"tickets": save_encoder, "dates": save_t5}


def in_folder(folder, *words):
    with contextlib.chdir(folder):
        return here(*words)


@pytest.mark.parametrize(
    ("name", "kind", "how"),
    [("tickets", "SequenceClassification", "zero.stage=1"), ("dates", "Seq2SeqLM", "zero.stage=3")],
)
def test_an_examples_export_scores_as_its_run_did(ranks, tmp_path, monkeypatch, name, kind, how):
    folder, auto = (
        shutil.copytree(EXAMPLES, tmp_path / "project"),
        getattr(transformers, f"AutoModelFor{kind}"),
    )
    SAVE[name](tmp_path / "base")
    words = [
        "--config-dir",
        "conf",
        f"experiment={name}",
        f"task.model={tmp_path}/base",
        "trainer.steps=2",
        how,
    ]
    assert "Warning" not in ranks(2).run(in_folder, folder, *words, "output_dir=run")[0].ok().output
    in_folder(folder, "export", "run", "out").ok()

    monkeypatch.syspath_prepend(folder)
    task = getattr(__import__(name), name.title())(str(folder / "out"), folder / f"{name}.csv")
    model, batch = auto.from_pretrained(folder / "out"), task.collate(rows := task.build_dataset("val"))
    [total] = task.losses(model, batch).values()
    count = task.counts(batch)["token"] if name == "dates" else len(rows)
    scores = {"loss": float(total.detach() / count), **task.compute_metrics(task.predict(model, batch))}
    first, *_, last = metrics(folder / "run")
    assert {key: last[f"val/{key}"] for key in scores} == pytest.approx(scores, rel=1e-5)
    assert (first["step"], first["val/loss"] != last["val/loss"]) == (0, True)
    assert name == "dates" or list(model.config.id2label.values()) == ["billing", "delivery", "login"]


class Own:
    """Its base is in bf16, and its tokenizer comes with the data."""

    def __init__(self, base, path, lora=False):
        self.base, self.path, self.lora = base, path, lora

    def build_model(self):
        model = transformers.AutoModelForCausalLM.from_pretrained(self.base).train()
        if self.lora:
            model = peft.get_peft_model(model.float(), peft.LoraConfig(target_modules=["q_proj"]))
            model.base_model.model.model.norm.requires_grad_(self.lora == "and_norm")
        return model

    def build_dataset(self, split):
        with open(self.path) as file:  # noqa: PTH123
            self.other_tokenizer, self.tokenizer = tokenizer("another"), tokenizer()
            return torch.tensor(self.tokenizer(file.read().split())["input_ids"])

    def losses(self, model, batch):
        return {"lm": model(batch, labels=batch).loss * len(batch)}


def train(tmp_path, *words):
    (tmp_path / "words").write_text("some four long text")
    save_model(tmp_path / "base", tie_word_embeddings=True)
    task = [*TOY[:2], "task=bare", f"task._target_={__name__}.Own", f"+task.base={tmp_path}/base"]
    run = [f"+task.path={tmp_path}/words", "launch=debug", "trainer.steps=2", "batch.size=4", "optim.lr=0.05"]
    here(*task, *run, *words, f"output_dir={tmp_path}/run").ok()
    return metrics(tmp_path / "run")[-1]["val/loss"]


def plain_loss(folder, kind=transformers.AutoModelForCausalLM):
    batch = torch.tensor(tokenizer()(["some", "four", "long", "text"])["input_ids"])
    return kind.from_pretrained(folder)(batch, labels=batch).loss.item()


def test_an_adapter_is_exported_as_peft_saves_it_or_merged(tmp_path):
    loss = train(tmp_path, "+task.lora=true")
    assert "adapter_model.safetensors" in here("export", tmp_path / "run", tmp_path / "adapter").ok().output
    here("export", tmp_path / "run", tmp_path / "merged", "--merge").ok()
    assert not (tmp_path / "merged" / "adapter_config.json").exists()
    assert plain_loss(tmp_path / "merged") == pytest.approx(loss, rel=1e-5)
    assert plain_loss(tmp_path / "adapter", peft.AutoPeftModelForCausalLM) == pytest.approx(loss, rel=2e-3)
    assert plain_loss(tmp_path / "base") != pytest.approx(loss, rel=2e-3)


def test_an_adapter_that_lacks_a_trained_weight_is_refused(tmp_path):
    train(tmp_path, "+task.lora=and_norm")
    outcome = here("export", tmp_path / "run", tmp_path / "out")
    assert (outcome.status, "norm.weight has changed in training" in outcome.output) == (2, True)
    assert not (tmp_path / "out" / "adapter_config.json").exists()


def test_the_export_needs_no_data_but_refuses_other_data(tmp_path):
    loss, export = train(tmp_path), ["export", tmp_path / "run", tmp_path / "out"]
    here(*export).ok()
    assert plain_loss(tmp_path / "out") == pytest.approx(loss, rel=1e-3)
    assert (
        transformers.AutoTokenizer.from_pretrained(tmp_path / "out").chat_template
        == tokenizer().chat_template
    )
    assert "no adapter to merge" in here(*export, "--merge").output
    (tmp_path / "words").write_text("more four long text")
    assert "Restore the data" in here(*export).output
    (tmp_path / "words").unlink()
    assert "without its task's data" in here(*export).ok().output
