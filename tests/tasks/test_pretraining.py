"""Shards, packing and new weights."""

import contextlib
import errno
import random
import threading
from itertools import accumulate, pairwise
from unittest import mock

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from hydraspeed.errors import ConfigError
from hydraspeed.tasks import token_store
from hydraspeed.tasks.hf import corpus
from hydraspeed.tasks.hf.documents import Encoder
from hydraspeed.tasks.hf.packing import pack
from hydraspeed.tasks.hf_lm import FineTuning
from hydraspeed.tasks.lm import LanguageModel
from tests import manual
from tests.commands import Process, here, metrics, on, summary, wait_for, weights
from tests.tasks.test_hf_lm import plain_loss
from tests.tasks.tiny_models import samples_of, save_model, write_lines


def documents(count, seed=0):
    draw = random.Random(seed)
    return [
        {"text": "".join(draw.choices("abc ", k=draw.choice([2, 5, 9, 14, 20, 70])))} for _ in range(count)
    ]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("model"))


@given(
    st.integers(8, 300).flatmap(
        lambda length: st.tuples(st.just(length), st.lists(st.integers(2, length), max_size=200))
    )
)
def test_rows_are_full_and_every_target_is_in_one(case):
    length, sizes = case
    stretches = list(pairwise(accumulate(sizes, initial=0)))
    rows = list(pack(stretches, length, may_split=True))
    targets = sorted(token for row in rows for start, end in row for token in range(start + 1, end))
    assert targets == [token for start, end in stretches for token in range(start + 1, end)]
    filled = [sum(end - start for start, end in row) for row in rows]
    assert max(filled, default=0) <= length
    # One token alone has no target, so a gap of one cannot be filled.
    assert sum(filled[:-1]) >= min(0.98 * length, length - 1) * (len(rows) - 1)
    assert sorted(each for row in pack(stretches, length, may_split=False) for each in row) == stretches


def test_short_documents_stay_whole():
    sizes = np.random.default_rng(0).lognormal(3.5, 0.8, 5000).astype(int).clip(2, 256).tolist()
    rows = list(pack(pairwise(accumulate(sizes, initial=0)), 256, may_split=True))
    assert sum(map(len, rows)) == len(sizes)
    assert sum(sizes) > 0.98 * 256 * len(rows)


@pytest.mark.parametrize("kind", ["llama", "bloom"])
def test_a_packed_rows_loss_is_that_of_its_documents_one_by_one(tmp_path, kind):
    folder = save_model(tmp_path / "model", kind)
    task = FineTuning(
        str(folder), str(write_lines(tmp_path / "a.jsonl", documents(40))), context=200, pack=True
    )
    rows = [task.build_dataset("train")[index] for index in (0, 1)]
    assert min(map(len, rows)) > 1
    batch, plain = (
        task.collate(rows),
        transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32),
    )
    loss = task.losses(task.build_model(), batch)["lm"] / task.counts(batch)["lm"]
    torch.testing.assert_close(loss, plain_loss(plain, [each.tolist() for row in rows for each in row]))


@pytest.fixture
def shards(tmp_path, monkeypatch):
    """With batches so small, and saved so often, that a few records show it all."""
    monkeypatch.setattr(corpus, "_RECORDS", 1)
    monkeypatch.setattr(token_store, "_SAVE_EVERY_S", -1)
    monkeypatch.setattr("hydraspeed.files._CHUNK_CHARACTERS", 50)
    monkeypatch.setattr("os.sched_getaffinity", lambda pid: {0, 1})
    (folder := tmp_path / "shards").mkdir()
    write_lines(folder / "a.jsonl", documents(9))
    (folder / "b.txt").write_text("a long text, in passages " * 20)
    write_lines(folder / "c.jsonl", documents(9, 1))
    return folder


def counting_batches(fail_at=None, error=KeyboardInterrupt):
    encode, calls = Encoder.encode, []

    def counted(self, texts):
        calls.append(len(texts))
        if len(calls) == fail_at:
            raise error
        return encode(self, texts)

    return mock.patch.object(Encoder, "encode", counted), calls


@pytest.mark.parametrize("batch", [1, 3, 8, 13])
def test_tokenising_goes_on_where_it_was_cut_off(model, shards, tmp_path, monkeypatch, batch):
    patch, all_calls = counting_batches()
    with patch:
        expected = samples_of(model, shards, context=16)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    with (
        counting_batches(batch, OSError(errno.ENOSPC, "No space left on device"))[0],
        pytest.raises(ConfigError, match=r"No space left.*What is done is kept"),
    ):
        samples_of(model, shards, context=16)
    with next((tmp_path / "cache").rglob("values")).open("ab") as file:
        file.write(b"half a batch")
    patch, calls = counting_batches()
    with patch:
        assert samples_of(model, shards, context=16) == expected
    assert len(calls) == len(all_calls) - batch + 1


@pytest.mark.parametrize("name", ["values", "ends", "facts.json"])
def test_a_cache_with_zeros_in_it_is_made_again(model, shards, tmp_path, monkeypatch, name):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))

    def rows():
        task = FineTuning(str(model), str(shards), context=16, pack=True)
        return [[each.tolist() for each in row] for row in task.build_dataset("train")]

    expected = rows()
    for path in sorted((tmp_path / "cache").rglob(name)):
        with path.open("r+b") as file:
            file.seek(16)
            file.write(bytes(32))
        assert rows() == expected


def test_two_nodes_make_one_cache(model, shards):
    (patch, calls), found = counting_batches(), []
    with patch:
        threads = [threading.Thread(target=lambda: found.append(samples_of(model, shards))) for _ in range(2)]
        for step in (threading.Thread.start, threading.Thread.join):
            list(map(step, threads))
    assert found[0] == found[1]
    assert sum(calls) == 9 + 10 + 9


def test_a_disk_that_will_not_hold_the_cache_is_named_early(model, shards, monkeypatch):
    monkeypatch.setattr(corpus, "_TELLING_BYTES", 1)
    monkeypatch.setattr("shutil.disk_usage", lambda path: mock.Mock(free=10))
    with pytest.raises(ConfigError, match=r"will need about .* XDG_CACHE_HOME"):
        samples_of(model, shards)


def test_lm_reads_token_files_end_to_end(tmp_path):
    tokens = np.arange(500) % 97
    np.save(tmp_path / "whole.npy", tokens)
    (folder := tmp_path / "shards").mkdir()
    tokens[:123].astype("<u2").tofile(folder / "0.bin")
    np.save(folder / "1.npy", tokens[123:127].astype(np.uint8))
    np.save(folder / "2.npy", tokens[127:])

    def read(path):
        task = LanguageModel(str(path), context=16, val_fraction=0.8)
        windows = task.build_dataset("val")
        return (
            [each.tolist() for index in range(len(windows)) for each in windows[index]],
            windows.content_digest(),
            task._corpus.vocabulary,
        )

    assert read(folder) == read(folder / "[0-9].*") == read(tmp_path / "whole.npy")


@pytest.mark.parametrize("kind", ["gpt2", pytest.param("mixtral", marks=pytest.mark.full)])
@pytest.mark.slow
@pytest.mark.full
def test_new_weights_are_transformers_own_and_alike_at_every_stage(ranks, tmp_path, kind):
    folder = save_model(tmp_path / "model", kind, hidden_size=64, num_hidden_layers=8, num_local_experts=2)
    (folder / "model.safetensors").unlink()
    words = [
        "task=hf_lm",
        f"task.model={folder}",
        f"task.path={write_lines(tmp_path / 'a.jsonl', documents(9))}",
        "task.from_scratch=true",
        "optim.lr=0",
        "trainer.steps=1",
        "batch.size=3",
    ]
    for size, stage in ((1, 0), (3, 3)):
        on(ranks(size), *words, f"zero.stage={stage}", f"output_dir={tmp_path / str(stage)}").ok()
    torch.testing.assert_close(weights(tmp_path / "3"), weights(tmp_path / "0"), rtol=0, atol=0)
    exported = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "3" / "exported")
    expected = transformers.AutoModelForCausalLM.from_config(exported.config).state_dict()
    for name, each in exported.state_dict().items():
        assert each.square().mean().sqrt().item() == pytest.approx(
            expected[name].square().mean().sqrt().item(), rel=0.3
        ), name


def mixture(model, tmp_path, name, *words):
    for number, source in enumerate(("web", "code")):
        if not (tmp_path / f"{source}.jsonl").exists():
            write_lines(tmp_path / f"{source}.jsonl", documents(60, number))
    paths = f"task.path={{web:{tmp_path}/web.jsonl,code:{tmp_path}/code*.jsonl}}"
    settings = [
        "data.weights={web:0.7,code:0.3}",
        "task.context=32",
        "batch.size=6",
        "trainer.log_every=1",
        "schedule=constant",
        "schedule.warmup_steps=4",
    ]
    return [
        "experiment=pretrain",
        f"task.model={model}",
        paths,
        *settings,
        *words,
        f"output_dir={tmp_path / name}",
    ]


def assert_same_course(first, second):
    for key, tolerance in (("train/tokens", 0), ("train/loss", 1e-4)):
        assert [line[key] for line in metrics(first)] == pytest.approx(
            [line[key] for line in metrics(second)], rel=tolerance
        )


@pytest.mark.slow
def test_a_packed_mixture_goes_on_with_other_ranks(ranks, model, tmp_path):
    output = on(ranks(1), *mixture(model, tmp_path, "whole", "trainer.steps=4")).ok().output
    assert all(word in output for word in ("Cache", "% full", "web: 70.0%"))
    on(ranks(3), *mixture(model, tmp_path, "parts", "trainer.steps=2", "zero.stage=3")).ok()
    on(ranks(2), *mixture(model, tmp_path, "parts", "trainer.steps=4", "batch.mbs=1")).ok()
    assert_same_course(tmp_path / "parts", tmp_path / "whole")
    assert summary(tmp_path / "parts")["metrics"].keys() >= {"val/web/loss", "val/code/loss"}


@pytest.mark.slow
def test_and_so_it_does_after_a_kill(ranks, model, tmp_path):
    on(ranks(1), *mixture(model, tmp_path, "whole", "trainer.steps=40")).ok()
    with Process(*mixture(model, tmp_path, "parts", "trainer.steps=4000", "checkpoint.every=3")) as process:
        wait_for(lambda: len(metrics(tmp_path / "parts")) > 10)
        process.process.kill()
    on(ranks(3), *mixture(model, tmp_path, "parts", "trainer.steps=40", "batch.mbs=1")).ok()
    assert_same_course(tmp_path / "parts", tmp_path / "whole")


@pytest.mark.slow
def test_the_manuals_page_leads_from_shards_to_a_model(ranks, model, tmp_path, manuals_lines):
    for number, name in enumerate(("web", "code")):
        (tmp_path / name).mkdir()
        write_lines(tmp_path / name / "0.jsonl", documents(60, number))
    first, cooldown, export = map(manual.arguments, manuals_lines)
    small = [f"task.model={model}", "task.context=32", "batch.size=4", "precision=fp32", "half_weights=false"]

    def work():
        with contextlib.chdir(tmp_path):
            here(*first, *small, "trainer.tokens=1000", "checkpoint.every=5").ok()
            here(*cooldown, *small, "init.path=base/checkpoints/step-00000005", "trainer.steps=7").ok()

    ranks(2).run(work)
    with contextlib.chdir(tmp_path):
        here(*export).ok()
        assert transformers.AutoModelForCausalLM.from_pretrained(export[2]).config.hidden_size == 16
