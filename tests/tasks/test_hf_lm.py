import json
import shutil
import sys
from pydoc_data.topics import topics

import pytest
import torch
import transformers
from tokenizers.pre_tokenizers import ByteLevel

from hydraspeed.errors import ConfigError
from hydraspeed.tasks.hf.documents import Encoder, between_words
from hydraspeed.tasks.hf_lm import FineTuning
from tests import manual
from tests.commands import here, metrics, on, run, summary
from tests.engine.oracle import STAGES

END = "<|endoftext|>"
TEXTS = ["a", "Ünï\u2028code 🙂", "a record that is too long for one sample", f"one{END}two", "ab", "the end"]
CONTEXT = 16


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    """A random GPT-2 whose tokens are bytes. Token 0 is the end token and the padding at once."""
    folder = tmp_path_factory.mktemp("tiny")
    vocabulary = {token: number for number, token in enumerate([END, *sorted(ByteLevel.alphabet())])}
    transformers.GPT2Tokenizer(vocab=vocabulary, merges=[], pad_token=END).save_pretrained(folder)
    shape = {"n_positions": CONTEXT, "n_embd": 16, "n_layer": 2, "n_head": 2, "initializer_range": 0.2}
    no_dropout = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
    config = transformers.GPT2Config(vocab_size=257, bos_token_id=0, eos_token_id=0, **shape, **no_dropout)
    torch.manual_seed(0)
    transformers.GPT2LMHeadModel(config).bfloat16().save_pretrained(folder)
    return folder


def write_records(path, separator="\n", **options):
    lines = [json.dumps({"id": 1, "text": text}, ensure_ascii=False) for text in TEXTS]
    path.write_text(separator.join(lines), **options)
    return path


def samples_of(model, path, **options):
    task = FineTuning(str(model), str(path), val_fraction=0, **options)
    return [sample.tolist() for sample in task.build_dataset("train")]


def plain_loss(model, samples):
    rows = [torch.tensor([sample]) for sample in samples]
    total = sum(model(row, labels=row).loss * (row.numel() - 1) for row in rows)
    return total / sum(row.numel() - 1 for row in rows)


@pytest.mark.covering(1)
@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize(
    "split",
    [pytest.param(["batch.gas=1"], marks=pytest.mark.slow), ["batch.mbs=2", "backward=recompute"]],
    ids=" ".join,
)
def test_a_step_and_its_export_equal_plain_transformers(ranks, tiny, tmp_path, stage, split):
    path = write_records(tmp_path / "data.jsonl")
    *training, validation = samples_of(tiny, path)
    words = ["task=hf_lm", f"task.model={tiny}", f"task.path={path}", f"batch.size={len(training)}"]
    words += ["optim=sgd", "optim.lr=0.1", "schedule=constant", "backward.clip_norm=null", "trainer.steps=1"]
    outcome = on(ranks(2), *words, *split, f"zero.stage={stage}", f"output_dir={tmp_path}/run").ok()
    assert "Sample" in outcome.output
    assert "transformers" not in outcome.output and "it/s" not in outcome.output

    model = transformers.AutoModelForCausalLM.from_pretrained(tiny, dtype=torch.float32)
    loss = plain_loss(model, training)
    loss.backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    [line] = metrics(tmp_path / "run")
    assert line["train/loss"] == pytest.approx(loss.item(), rel=1e-5)
    assert line["val/loss"] == pytest.approx(plain_loss(model, [validation]).item(), rel=1e-5)

    path.unlink()
    here("export", tmp_path / "run", tmp_path / "out").ok()
    exported = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    torch.testing.assert_close(exported.state_dict(), model.state_dict())
    assert exported.config.use_cache and (tmp_path / "out" / "model.safetensors").is_file()
    assert len(transformers.AutoTokenizer.from_pretrained(tmp_path / "out")) == 257


def test_the_model_is_ready_to_train(tiny):
    model = FineTuning(str(tiny)).build_model()
    assert model.training and model.dtype == torch.float32 and not model.config.use_cache


@pytest.mark.parametrize("context", [2, 5, None])
def test_every_token_but_a_records_first_is_a_target_once(tiny, tmp_path, context):
    samples = samples_of(tiny, write_records(tmp_path / "data.jsonl"), context=context)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny)
    targets = [token for text in TEXTS for token in tokenizer(text + END)["input_ids"][1:]]
    assert [token for sample in samples for token in sample[1:]] == targets
    assert max(map(len, samples)) == (context or CONTEXT)


def test_a_text_is_one_document_however_it_is_read(tiny):
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny)
    chunks = ["one tw", "o\n\n  th", "ree", "four ", " five"]
    passages = Encoder(tokenizer).encode(list(between_words(chunks)))
    assert [token for passage in passages for token in passage] == tokenizer("".join(chunks))["input_ids"]


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("saved.jsonl", {"encoding": "utf-8-sig", "newline": "\r\n"}),
        ("saved.JSONL", {"encoding": "utf-16", "separator": "\n\n \n"}),
        ("saved", {"separator": "\n\ufeff"}),
    ],
)
def test_json_lines_as_people_save_them_give_the_same_samples(tiny, tmp_path, name, options):
    clean = samples_of(tiny, write_records(tmp_path / "clean.jsonl"))
    assert samples_of(tiny, write_records(tmp_path / name, **options)) == clean


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"text": "cut', " is not JSON"),
        ('["text"]', " is not an object"),
        ('{"texts": "a"}', " has no field 'text'. Did you mean 'texts'"),
        ('{"text": null}', ": 'text' must be a string, not null"),
        ('{"text": "\\ud83d"}', ".* half of a character"),
    ],
)
def test_a_bad_record_is_named_with_its_line(tiny, tmp_path, line, message):
    (tmp_path / "data.jsonl").write_text('{"text": "fine"}\n\n' + line)
    with pytest.raises(ConfigError, match=f"data.jsonl, line 3{message}"):
        samples_of(tiny, tmp_path / "data.jsonl")


def test_another_field_can_be_chosen_and_a_wrong_one_is_refused_at_once(tiny, tmp_path):
    (tmp_path / "data.jsonl").write_text('{"body": "abc"}')
    assert len(samples_of(tiny, tmp_path / "data.jsonl", field="body")[0]) == 4
    with pytest.raises(ConfigError, match=r"task\.field.*Choices: body"):
        FineTuning(str(tiny), str(tmp_path / "data.jsonl"))


@pytest.mark.parametrize(
    ("lost", "message"),
    [("config.json", "no config.json"), ("tokenizer*", "tokenizer"), ("*.safetensors", "the weights")],
)
def test_an_incomplete_model_is_refused(tiny, tmp_path, lost, message):
    shutil.copytree(tiny, tmp_path / "model", ignore=shutil.ignore_patterns(lost))
    with pytest.raises(ConfigError, match=f"task.model: .*{message}"):
        samples_of(tmp_path / "model", write_records(tmp_path / "data.jsonl"))
        FineTuning(str(tmp_path / "model")).build_model()


def test_what_the_model_cannot_do_is_refused(tiny, tmp_path):
    with pytest.raises(ConfigError, match=r"task\.model: .*absent is neither a folder nor a name"):
        FineTuning(str(tmp_path / "absent"))
    with pytest.raises(ConfigError, match=r"task\.context=17 is more than the 16 tokens"):
        FineTuning(str(tiny), context=17).build_dataset("train")
    transformers.BertConfig().save_pretrained(tmp_path)
    with pytest.raises(ConfigError, match="bert model, which is not causal"):
        FineTuning(str(tmp_path)).build_dataset("train")


def test_a_missing_extra_names_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(ConfigError, match=r"pip install 'hydraspeed\[hf\]'"):
        FineTuning()


@pytest.mark.slow
@pytest.mark.parametrize("downloads", [False, pytest.param(True, marks=pytest.mark.full)])
def test_the_manuals_commands_train_and_export(tiny, tmp_path, monkeypatch, manuals_lines, downloads):
    monkeypatch.chdir(tmp_path)
    paragraphs = topics["assignment"].split("\n\n")
    (tmp_path / "notes.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in paragraphs))
    train, export = map(manual.arguments, manuals_lines)
    train += [] if downloads else [f"task.model={tiny}"]
    outcome = run(
        *train, f"task.context={CONTEXT}", "batch.size=4", "trainer.eval_samples=4", "trainer.steps=3"
    ).ok()
    assert "transformers" not in outcome.output and "it/s" not in outcome.output
    here(*export).ok()
    model = transformers.AutoModelForCausalLM.from_pretrained("my_model")
    validation = FineTuning("my_model", "notes.jsonl", context=CONTEXT).build_dataset("val")
    loss = plain_loss(model, [validation[index].tolist() for index in range(4)]).item()
    assert summary(tmp_path / "tuned")["val_loss"] == pytest.approx(loss, rel=1e-4)
    assert loss < 7
