import errno
import os
import pickle
import shutil
from itertools import islice

import numpy as np
import pytest
import torch

from hydraspeed.errors import ConfigError
from hydraspeed.tasks import corpus
from hydraspeed.tasks.lm import LanguageModel
from hydraspeed.tasks.notices import Notices
from hydraspeed.tasks.text import TextSource
from tests.commands import on, weights

TEXT = "Ünïcode, 日本語 and emoji 🙂\n" * 4000
TOKENS = np.arange(100_000) % 300


@pytest.fixture
def text(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(corpus, "IN_MEMORY_BYTES", 0)
    (tmp_path / "text").write_text(TEXT)
    return tmp_path / "text"


def validation(path, **options):
    return LanguageModel(str(path), **options).build_dataset("val")


def targets(windows):
    return torch.cat([windows[index][1] for index in range(len(windows))]).tolist()


def test_a_large_text_is_tokenised_once_and_reads_as_a_small_one(text, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(corpus, "IN_MEMORY_BYTES", 1 << 20)
        expected = targets(validation(text))
    assert not (text.parent / "cache").exists()
    assert targets(validation(text)) == expected
    monkeypatch.delattr(corpus, "_encode")
    assert targets(validation(text)) == expected


def test_a_changed_text_is_not_served_stale(text):
    before, status = targets(validation(text)), text.stat()
    text.write_text(TEXT[::-1])
    os.utime(text, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert targets(validation(text)) != before


@pytest.mark.parametrize("size", [0, 5000])
def test_a_damaged_cache_is_written_again(text, size):
    before = targets(validation(text))
    [entry] = text.parent.glob("cache/hydraspeed/tokens/*/values")
    os.truncate(entry, size)
    assert targets(validation(text)) == before


@pytest.mark.parametrize("always_checked", [0, 1 << 30])
def test_and_so_is_one_with_zeros_in_it(text, monkeypatch, always_checked):
    monkeypatch.setattr("hydraspeed.tasks.token_store._ALWAYS_CHECKED_BYTES", always_checked)
    before = targets(validation(text))
    assert targets(validation(text)) == before
    [entry] = text.parent.glob("cache/hydraspeed/tokens/*/values")
    with entry.open("r+b") as file:
        file.seek(-5000, os.SEEK_END)
        file.write(bytes(4096))
    assert targets(validation(text)) == before


def test_a_cache_that_cannot_be_written_is_done_without_and_names_the_fix(text):
    expected, notes = targets(validation(text)), []
    shutil.rmtree(text.parent / "cache")
    (text.parent / "cache").touch()
    with Notices(note=notes.append).listening():
        assert targets(validation(text)) == expected
    assert "Set XDG_CACHE_HOME" in notes[0]


def test_tokenising_goes_on_where_a_full_disk_ended_it(text, monkeypatch):
    monkeypatch.setattr("hydraspeed.files._CHUNK_CHARACTERS", 1000)
    monkeypatch.setattr("hydraspeed.tasks.token_store._SAVE_EVERY_S", -1)
    encode = corpus._encode

    def cut_short(*arguments):
        yield from islice(encode(*arguments), 50)
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(ConfigError, match=r"No space .* XDG_CACHE_HOME"):
        patch.setattr(corpus, "_encode", cut_short)
        validation(text)
    monkeypatch.delattr(corpus, "_alphabet_of")
    whole = corpus.from_text(TextSource(str(text)))
    assert len(whole.tokens) == len(TEXT) and whole.decode(np.asarray(whole.tokens)) == TEXT


def test_token_files_and_cached_texts_pickle_without_their_tokens(text, tmp_path):
    np.save(tmp_path / "tokens.npy", TOKENS.astype(">i4"))
    TOKENS.astype("<u2").tofile(tmp_path / "tokens.bin")
    for path in (text, tmp_path / "tokens.npy", tmp_path / "tokens.bin"):
        task = LanguageModel(str(path))
        windows = task.build_dataset("val")
        expected = targets(windows) if path == text else [*TOKENS[90_001:], *[-100] * 49]
        pickled = pickle.dumps((task, windows))
        assert len(pickled) < 2000
        assert targets(pickle.loads(pickled)[1]) == expected


@pytest.mark.parametrize(("vocab_size", "rows"), [("null", 300), (320, 320)])
def test_lm_trains_on_a_token_file(ranks, tmp_path, vocab_size, rows):
    TOKENS[:2000].astype("<u2").tofile(tmp_path / "tokens.bin")
    words = [f"task.path={tmp_path}/tokens.bin", f"task.vocab_size={vocab_size}", "task.context=8"]
    on(
        ranks(2), *words, "task.layers=1", "task.width=8", "trainer.steps=2", f"output_dir={tmp_path}/run"
    ).ok()
    assert len(weights(tmp_path / "run")["tokens.weight"]) == rows


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("tokens.bin", b"", "is empty"),
        ("tokens.bin", b"abc", "odd number of bytes"),
        ("tokens.bin", TOKENS.astype("<u4"), "wider than uint16"),
        ("tokens.npy", b"", "not a whole .npy"),
        ("tokens.npy", TOKENS / 2, "not one row of integers"),
        ("tokens.npy", TOKENS - 1, "the token -1"),
        ("tokens.npy", TOKENS + 1, "vocab_size=300 is too small"),
        ("tokens.npy", np.append(np.ones(1 << 21, "u2"), 300), "vocab_size=300 is too small"),
        ("text", b"words", "vocab_size has no effect"),
    ],
)
def test_a_bad_token_file_is_refused(tmp_path, name, content, message):
    if name.endswith(".npy") and len(content):
        np.save(tmp_path / name, content)
    else:
        (tmp_path / name).write_bytes(bytes(content))
    with pytest.raises(ConfigError, match=message):
        targets(validation(tmp_path / name, vocab_size=300, val_fraction=0.001))
