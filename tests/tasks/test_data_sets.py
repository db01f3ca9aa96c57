"""What is held out, what is counted, and when too much is lost."""

import gzip
import random
from unittest import mock

import pytest

from hydraspeed.errors import ConfigError
from hydraspeed.tasks.hf import chat, corpus, held_out
from hydraspeed.tasks.hf.chat import ChatFormat
from hydraspeed.tasks.hf.conversations import Conversation
from hydraspeed.tasks.hf.documents import Encoder
from hydraspeed.tasks.hf_lm import FineTuning
from hydraspeed.tasks.notices import Notices
from tests.tasks.tiny_models import END, samples_of, save_model, tokenizer, turns, write_chats, write_lines

CHATS = [turns(f"q{number}", f"a{number}") for number in range(20)]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("model"))


def built(model, path, **options):
    """The training samples, those for validation, and what the run is told."""
    with (notices := Notices()).listening():
        task = FineTuning(str(model), path if isinstance(path, dict) else str(path), **options)
        sets = [task.build_dataset(split) for split in ("train", "val")]
    for each in sets if not options.get("pack") and not isinstance(path, dict) else ():
        costs = [each.sample_cost(index) for index in range(len(each))]
        assert costs == list(map(len, each)) and each.total_cost() == sum(costs)
    return *map(flat, sets), notices


def flat(part):
    if hasattr(part, "tolist"):
        return [part.tolist()]
    return [sample for each in (part.values() if isinstance(part, dict) else part) for sample in flat(each)]


@pytest.mark.parametrize("pack", [False, True])
def test_samples_of_val_path_are_kept_out_of_training(model, tmp_path, monkeypatch, pack):
    monkeypatch.setattr(held_out, "_TOKENS_AT_ONCE", 70)
    monkeypatch.setattr(held_out, "_HASHES_AT_ONCE", 7)
    path, shared = write_chats(tmp_path / "a.jsonl", CHATS), (0, 7, 8, 19)
    other = write_lines(
        tmp_path / "b.jsonl", [{"question": f"q{each}", "answer": f"a{each}"} for each in shared]
    )
    training, validation, notices = built(model, path, val_path=str(other), pack=pack)
    assert sorted(training + validation) == sorted(samples_of(model, path))
    assert notices.counts["validation_copies_left_out"] == 4
    assert len(built(model, path, val_path=str(other), rules=1)[0]) == 20


def test_a_copy_for_validation_is_refused_and_the_same_file_is_not(model, tmp_path):
    (folder := tmp_path / "data").mkdir()
    path = write_chats(folder / "a.jsonl", CHATS)
    (tmp_path / "b.jsonl.gz").write_bytes(gzip.compress(path.read_bytes()))
    for training, validation in ((path, tmp_path / "b.jsonl.gz"), (folder, path)):
        with pytest.raises(
            ConfigError, match=r"20 of the 20 samples in task\.path are also validation samples"
        ):
            built(model, training, val_path=str(validation))
    training, validation, notices = built(model, path, val_path=f"{folder}/../data/a.jsonl")
    assert training == validation and "is trained on" in notices.facts["Held out"]


@pytest.mark.parametrize(
    ("chats", "sizes"),
    [(CHATS, (18, 2)), (CHATS * 2, (32, 4)), (CHATS[:8] * 20, (140, 1)), (CHATS[:1] * 20, (20, 0))],
)
def test_the_end_is_held_out_with_its_copies(model, tmp_path, chats, sizes):
    training, validation, _ = built(model, write_chats(tmp_path / "a.jsonl", chats))
    assert (len(training), len(validation)) == sizes
    assert not any(each in training for each in validation)


def test_one_sources_end_is_kept_out_of_the_others(model, tmp_path):
    paths = {
        "a": write_chats(tmp_path / "a.jsonl", CHATS),
        "b": write_chats(tmp_path / "b.jsonl", CHATS[::-1]),
    }
    training, validation, _ = built(model, {name: str(each) for name, each in paths.items()})
    assert len(validation) == 4 and not any(each in training for each in validation)


def test_documents_that_merely_end_alike_are_no_copies(model, tmp_path):
    path, other = (write_lines(tmp_path / f"{each}.jsonl", [{"text": f"{each * 7}.."}]) for each in "ab")
    assert built(model, path, val_path=str(other), context=8)[0] == samples_of(model, path, context=8)


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (turns("q", "a" * 300), r"task\.context: 3 of the 5 .* task\.context=256 to cut them"),
        (turns("q" * 300, "a"), r"task\.context: 3 of the 5"),
        (turns("q"), "3 of the 5 .* would be left out"),
        (turns("q", ""), "3 of the 5 .* would be left out"),
    ],
)
def test_half_of_the_conversations_may_be_lost_and_no_more(model, tmp_path, bad, message):
    counts = built(model, write_chats(tmp_path / "a.jsonl", [bad] * 2 + CHATS[:2]))[2].counts
    assert (counts["conversations"], max(counts["conversations_cut"], counts["conversations_left_out"])) == (
        4,
        2,
    )
    with pytest.raises(ConfigError, match=message):
        built(model, path := write_chats(tmp_path / "b.jsonl", [bad] * 3 + CHATS[:2]))
    built(model, path, rules=1)


def test_a_context_that_was_given_may_cut_all(model, tmp_path):
    assert (
        len(samples_of(model, write_chats(tmp_path / "a.jsonl", [turns("q", "a" * 300)]), context=256)) == 1
    )


def test_fields_and_files_that_are_not_read_are_named(model, tmp_path):
    records = [
        {"text": f"Title {number}", "url": "u", "body": "One of the real texts"} for number in range(3)
    ]
    write_lines(tmp_path / "a.jsonl", records)
    (tmp_path / "b.pdf").write_text("?")
    with pytest.raises(ConfigError, match="more text in 'body' than in 'text'"):
        built(model, tmp_path)
    assert (
        built(model, tmp_path, ignore_fields=["body"])[2].facts["Not read"]
        == f"files: {tmp_path}/b.pdf\nfields: url"
    )


def test_an_end_token_that_a_text_spells_out_is_learnt_once(tmp_path):
    base = save_model(tmp_path / "base", template=None)
    spelt, bare = (
        write_lines(
            tmp_path / f"{len(end)}.jsonl", [{"text": f"ab{end}"}, {"prompt": "a", "response": f"b{end}"}]
        )
        for end in (END, "")
    )
    assert samples_of(base, spelt) == samples_of(base, bare) != samples_of(base, spelt, rules=1)


def test_a_long_document_reaches_the_tokenizer_in_passages(model, tmp_path, monkeypatch):
    path = write_lines(tmp_path / "a.jsonl", [{"text": "some more words " * 100}, {"text": "short"}])
    expected = samples_of(model, path, rules=1)
    monkeypatch.setattr(corpus, "_LONG_RECORD", 100)
    monkeypatch.setattr(corpus, "_CHARACTERS", 50)
    with mock.patch.object(Encoder, "encode", autospec=True, side_effect=Encoder.encode) as encode:
        assert samples_of(model, path) == expected
    assert max(len(text) for call in encode.call_args_list for text in call.args[1]) < 100


def test_only_the_start_of_a_long_conversation_is_tokenised(monkeypatch):
    draw, coder = random.Random(0), tokenizer()
    talks = [
        Conversation(turns(*("a " * draw.choice([1, 5, 400]) for _ in range(draw.randint(2, 5)))))
        for _ in range(40)
    ]

    def encoded():
        found = [ChatFormat(coder, None, "model").encode(each, 40) for each in talks]
        return [([sample.tolist() for sample in each.samples], each.was_cut) for each in found]

    expected = encoded()
    monkeypatch.setattr(chat, "_MARGIN", 8)
    with mock.patch.object(type(coder), "__call__", autospec=True, side_effect=type(coder).__call__) as call:
        assert encoded() == expected
    assert max(len(each.args[1]) for each in call.call_args_list) < 700
