import math

import pytest
import torch

from hydraspeed.errors import ConfigError
from hydraspeed.tasks.lm import LanguageModel
from hydraspeed.tasks.protocol import Task
from tests.commands import metrics, on, summary, weights

SMALL_LM = ["task.layers=1", "task.width=32", "task.context=16", "trainer.eval_samples=64"]
TEXT = "Ünïcode, 日本語 and emoji 🙂\nin a few lines\n\nof text.\n" * 20


def test_lm_starts_at_chance_learns_and_writes_a_sample(ranks, tmp_path):
    outcome = on(ranks(2), *SMALL_LM, "comm=fp16", "trainer.steps=100", f"output_dir={tmp_path}").ok()
    vocabulary = len(weights(tmp_path)["tokens.weight"])
    assert metrics(tmp_path)[0]["train/loss"] == pytest.approx(math.log(vocabulary), abs=0.15)
    assert summary(tmp_path)["val_loss"] < 3.1
    assert "Sample" in outcome.output


@pytest.mark.slow
@pytest.mark.parametrize("optimizer", ["adamw", "adagrad"])
def test_word2vec_learns_the_same_under_any_split(ranks, tmp_path, optimizer):
    words = ["task=word2vec", "task.width=8", f"optim={optimizer}", "optim.eps=1e-4", "trainer.steps=8"]
    on(ranks(1), *words, f"output_dir={tmp_path}/one").ok()
    on(ranks(2), *words, "backward=retain_graph", "batch.mbs=5", f"output_dir={tmp_path}/two").ok()
    torch.testing.assert_close(weights(tmp_path / "one"), weights(tmp_path / "two"))
    assert {"train/loss/positive", "train/loss/negative"} <= metrics(tmp_path / "two")[0].keys()


def validation_batch(path):
    task = LanguageModel(str(path), context=8, val_fraction=0.5)
    windows = task.build_dataset("val")
    return task, torch.utils.data.default_collate([windows[index] for index in range(len(windows))])


def test_each_validation_target_counts_once(tmp_path):
    (tmp_path / "text").write_text(TEXT)
    task, batch = validation_batch(tmp_path / "text")
    assert task.counts(batch) == {"lm": len(TEXT) // 2 - 1}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-32"])
@pytest.mark.parametrize("newline", ["\r\n", "\r"])
def test_a_text_as_people_save_it_gives_the_same_tokens(tmp_path, encoding, newline):
    (tmp_path / "clean").write_text(TEXT)
    (tmp_path / "saved").write_text(TEXT, encoding=encoding, newline=newline)
    torch.testing.assert_close(
        validation_batch(tmp_path / "saved")[1], validation_batch(tmp_path / "clean")[1]
    )


@pytest.mark.parametrize(
    ("last", "message"), [(b"caf\xe9", "line 3: the byte 0xe9"), (b"\0", "line 3: a NUL")]
)
def test_an_unknown_encoding_is_named_with_its_line(tmp_path, last, message):
    (tmp_path / "text").write_bytes(b"one\ntwo\n" + last)
    with pytest.raises(ConfigError, match=message):
        validation_batch(tmp_path / "text")


def test_a_generator_is_no_data_set():
    task = Task({"_target_": "tests.toy.Toy"})
    task._task.build_dataset = lambda split: (each for each in range(9))
    with pytest.raises(ConfigError, match=r"generator, which can only be iterated.*IterableDataset"):
        task.training_sets()
