"""Conversations in each layout and kind of file, through any template."""

import csv
import gzip
import json
from itertools import groupby
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hydraspeed.errors import ConfigError
from hydraspeed.tasks.hf.chat import ChatFormat, token_ids
from hydraspeed.tasks.hf.conversations import Conversation
from hydraspeed.tasks.hf.rows import rows
from hydraspeed.tasks.hf.sources import DataFile
from hydraspeed.tasks.hf_lm import FineTuning
from hydraspeed.tasks.notices import Notices
from tests.tasks.chat_templates import loop, prompt
from tests.tasks.tiny_models import (
    CHATML,
    CHATS,
    END,
    samples_of,
    save_model,
    tokenizer,
    turns,
    write_chats,
    write_lines,
)

PAIRS = [chat for chat in CHATS if len(chat) == 2]
MESSAGES = [{"messages": chat} for chat in PAIRS]
COMPLETIONS = [{"prompt": first["content"], "completion": second["content"]} for first, second in PAIRS]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def clean(model, tmp_path_factory):
    return samples_of(model, write_chats(tmp_path_factory.mktemp("clean") / "chats.jsonl", PAIRS))


def learnt(tokens, coder):
    return [
        coder.decode(list(run)) for is_target, run in groupby(tokens, lambda token: token >= 0) if is_target
    ]


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (CHATML, [" a <|im_end|>", "q<|im_end|>"]),
        (CHATML.replace("m.content", "m.content | trim"), ["a<|im_end|>", "q<|im_end|>"]),
        # No prompt for an answer, and no special token.
        (loop("{{ m.role }}: {{ m.content }}\n\n"), [" a \n\n", "q\n\n"]),
        (loop("{{ m.role }}: {{ m.content }} END\n", prompt("assistant:")), ["  a  END", " q END"]),
        # The whole text ends with a token that belongs to no turn.
        (
            CHATML + "{% if not add_generation_prompt %}{{ eos_token }}{% endif %}",
            [" a <|im_end|>", "q<|im_end|>"],
        ),
        # The last answer has another end, and a block for thoughts.
        (
            loop(
                "[{{ m.role }}]{% if loop.last and m.role == 'assistant' %}<t></t>{{ m.content }}{{ eos_token }}"
                "{% else %}{{ m.content }}<|im_end|>{% endif %}",
                prompt("[assistant]"),
            ),
            [" a <|im_end|>", f"<t></t>q{END}"],
        ),
        # What comes before an answer changes as the conversation grows.
        (
            "{{ messages | length }}"
            + loop(
                "{% if m.role == 'user' %}[I]{{ m.content }}[/I]{% else %}{{ m.content }}{{ eos_token }}{% endif %}"
            ),
            [f" a {END}", f"q{END}"],
        ),
    ],
)
def test_the_targets_are_each_answer_and_its_end(template, expected):
    coder, chat = tokenizer(template), turns("q", " a ", "a", "q")
    [tokens], was_cut, *_ = ChatFormat(coder, None, "model").encode(Conversation(chat), 999)
    assert (learnt(tokens.tolist(), coder), was_cut) == (expected, False)
    assert coder.apply_chat_template(chat, tokenize=False).startswith(coder.decode(token_ids(tokens)))


CODER = tokenizer()


@given(
    st.lists(
        st.sampled_from(["", "a", " ", "\n", "é🙂", "assistant\n", "<|im_end|>", "a a"]),
        min_size=2,
        max_size=6,
    )
)
def test_whatever_the_turns_say(texts):
    [tokens], *_ = ChatFormat(CODER, None, "model").encode(Conversation(turns(*texts)), 999)
    assert learnt(tokens.tolist(), CODER) == [f"{text}<|im_end|>" for text in texts[1::2]]


def test_a_tool_call_is_learnt_and_its_result_is_not():
    coder = tokenizer(
        CHATML.replace("{{ m.content }}", "{{ m.content }}{{ m.tool_calls | tojson if m.tool_calls }}")
    )
    chat = [
        *turns("q"),
        {"role": "assistant", "content": "", "tool_calls": ["f"]},
        {"role": "tool", "content": "7"},
    ]
    [tokens], *_ = ChatFormat(coder, None, "model").encode(
        Conversation([*chat, turns("", "It is 7")[1]]), 999
    )
    assert learnt(tokens.tolist(), coder) == ['["f"]<|im_end|>', "It is 7<|im_end|>"]


@pytest.mark.parametrize(
    "records",
    [
        COMPLETIONS,
        [{"prompt": chat[:1], "completion": chat[1:], "text": None} for chat in PAIRS],
        [{"instruction": each["prompt"], "input": "", "output": each["completion"]} for each in COMPLETIONS],
        [
            {
                "conversations": [
                    {"from": "human", "value": each["prompt"]},
                    {"from": "gpt", "value": each["completion"]},
                ]
            }
            for each in COMPLETIONS
        ],
        [
            {"messages": [each | {"content": [{"type": "text", "text": each["content"]}]} for each in chat]}
            for chat in PAIRS
        ],
        [MESSAGES[0], *COMPLETIONS[1:]],
    ],
)
def test_each_layout_gives_the_same_samples(model, clean, tmp_path, records):
    assert samples_of(model, write_lines(tmp_path / "data.jsonl", records)) == clean


def write_csv(path, records=COMPLETIONS, encoding="utf-8", before="", **dialect):
    with path.open("w", newline="", encoding=encoding) as file:
        file.write(before)
        writer = csv.DictWriter(file, records[0], **dialect)
        writer.writeheader()
        writer.writerows(records)


def in_parts(folder):
    (folder / "sub").mkdir(parents=True)
    write_lines(folder / "a.jsonl", MESSAGES[:1])
    write_csv(folder / "sub" / "b.csv", COMPLETIONS[1:])
    for name in ("README.md", ".hidden.jsonl", "empty.jsonl"):
        (folder / name).write_text("" if "empty" in name else "not data")


def with_datasets(method, records=MESSAGES):
    def save(path):
        import datasets

        getattr(datasets.Dataset.from_list(records), method)(str(path))

    return save


SAVERS = {
    "array.json": lambda path: path.write_text(
        json.dumps(MESSAGES, indent=2), encoding="utf-16", newline="\r\n"
    ),
    "lines.JSONL.gz": lambda path: path.write_bytes(
        gzip.compress("\n".join(map(json.dumps, MESSAGES)).encode())
    ),
    "plain.csv": write_csv,
    "excel.csv": lambda path: write_csv(path, encoding="utf-8-sig", delimiter=";"),
    "hinted.csv": lambda path: write_csv(path, before="sep=|\r\n", delimiter="|"),
    "tabs.tsv": lambda path: write_csv(path, encoding="utf-16", delimiter="\t"),
    "pandas.csv": lambda path: write_csv(path, MESSAGES),
    "datasets.csv": with_datasets("to_csv"),
    "lists.csv": with_datasets("to_csv", [{"prompt": chat[:1], "completion": chat[1:]} for chat in PAIRS]),
    "capitals.csv": lambda path: write_csv(
        path,
        [{"instruction": "", "Input": each["prompt"], "OUTPUT": each["completion"]} for each in COMPLETIONS],
    ),
    "table[1].parquet": with_datasets("to_parquet"),
    "saved": with_datasets("save_to_disk"),
    "folder": in_parts,
}


@pytest.mark.parametrize("name", SAVERS)
def test_each_kind_of_file_gives_the_same_samples(model, clean, tmp_path, name):
    SAVERS[name](tmp_path / name)
    assert samples_of(model, tmp_path / name) == clean


def test_a_pattern(model, clean, tmp_path):
    for number, record in enumerate(MESSAGES):
        write_lines(tmp_path / f"part-{number}.jsonl", [record])
    assert samples_of(model, tmp_path / "part-*") == clean
    with pytest.raises(ConfigError, match="no file matches"):
        samples_of(model, tmp_path / "none-*")


JSON = st.recursive(
    st.none() | st.integers() | st.text(),
    lambda each: st.lists(each) | st.dictionaries(st.text(), each),
    max_leaves=6,
)


@given(
    st.lists(st.dictionaries(st.text(), JSON, max_size=2), max_size=4),
    st.integers(1, 9),
    st.sampled_from([None, 1]),
)
def test_an_array_is_read_alike_wherever_its_chunks_end(records, size, indent):
    text = json.dumps(records, indent=indent)
    chunks = [text[start : start + size] for start in range(0, len(text), size)]
    with mock.patch.object(DataFile, "chunks", side_effect=lambda *_: iter(chunks)):
        assert [row for _, row in rows(DataFile(None, "json", "key"))] == records


GOOD = json.dumps(MESSAGES[0])


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        (
            "a.jsonl",
            GOOD + '\n{"messages": [{"role": "asistant", "content": ""}]}',
            "line 2: message 1 .* Did you mean 'assistant'",
        ),
        (
            "a.jsonl",
            GOOD + '\n{"messages": [{"role": "user"}]}',
            "line 2: the content of message 1 of 'messages' must be a string",
        ),
        ("a.jsonl", GOOD + '\n{"messages": "Hi"}', "line 2: 'messages' must be a list"),
        (
            "a.jsonl",
            '{"prompt": "Hi", "retort": "Ho"}',
            "line 1 has no field 'text'.* prompt and completion",
        ),
        ("a.jsonl", '{"messages": [{"role": "user", "content": "Hi"}]}', "nothing to learn"),
        ("a.json", f"[\n{GOOD},\n{{'a': 1}}]", "line 3 is not JSON"),
        ("a.json", f"[\n{GOOD},\n7]", "record 2 is not an object"),
        ("a.json", f"[{GOOD}", "line 1 is not JSON"),
        ("a.csv", 'prompt,completion\n"a\nb",c\nd,e,f', "line 4 is not CSV: it has 3 cells"),
        ("a.csv", 'prompt,completion\na,b\n"open,c\nd,e', "line 3 is not CSV"),
        ("a.csv", "My report,\ntext,id\na,b", "line 2 has no field .* title"),
        (
            "a.csv",
            "prompt,completion\n\"[{'role': 'user', 'content': 'cut\",b",
            "line 2: 'prompt' must be a list",
        ),
        ("a.jsonl", '{"instruction": null, "output": "a"}', "'instruction' must be a string"),
        ("a.jsonl", GOOD.replace('"role"', '"weight": 0.5, "role"'), "weight 0.5, which must be 0 or 1"),
        ("a.parquet", "PAR1", "not a whole Parquet file"),
    ],
)
def test_a_bad_record_is_named(model, tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(ConfigError, match=message):
        samples_of(model, tmp_path / name)


def test_the_field_wins_where_a_record_has_it(model, clean, tmp_path):
    path = write_lines(tmp_path / "a.jsonl", [MESSAGES[0] | {"body": "abc"}, MESSAGES[1]])
    assert samples_of(model, path, field="body") == [CODER.encode(f"abc{END}"), clean[1]]
    with pytest.raises(ConfigError, match="no record has a field 'bdy'"):
        samples_of(model, path, field="bdy")


def test_long_conversations_are_cut_at_the_end_and_counted(model, tmp_path):
    path = write_chats(
        tmp_path / "a.jsonl", [turns("a", "b"), turns("a", "b" * 50), turns("a" * 50, "b"), turns("a")]
    )
    with (notices := Notices()).listening():
        samples = samples_of(model, path, context=25)
    assert [learnt(each, CODER) for each in samples] == [["b<|im_end|>"], ["b" * 5]]
    assert notices.facts["Chats"] == "4 conversations: 2 cut at 25 tokens, 2 left out with nothing to learn"
    assert "assistant\n[[b<|im_end|>]]" in notices.facts["Example"]


def test_a_model_without_a_template_needs_one(clean, tmp_path):
    base, path = save_model(tmp_path / "base", template=None), write_chats(tmp_path / "a.jsonl", PAIRS)
    with pytest.raises(ConfigError, match=r"task\.chat_template: .* has no chat template"):
        samples_of(base, path)
    (tmp_path / "t.jinja").write_text(CHATML, encoding="utf-8-sig", newline="\r\n")
    assert samples_of(base, path, chat_template=tmp_path / "t.jinja") == clean
    (tmp_path / "t.jinja").write_text("{% for")
    with pytest.raises(ConfigError, match="line 1 of the chat template is not Jinja"):
        samples_of(base, path, chat_template=tmp_path / "t.jinja")
    [first, *_] = samples_of(base, write_lines(tmp_path / "b.jsonl", COMPLETIONS))
    assert (CODER.decode(list(map(token_ids, first))), learnt(first, CODER)) == (
        f"HiHello.{END}",
        [f"Hello.{END}"],
    )


def test_the_cache_serves_until_the_file_or_the_tokenizer_changes(clean, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    model, path = save_model(tmp_path / "model"), write_chats(tmp_path / "a.jsonl", PAIRS)
    samples_of(model, path)
    with mock.patch.object(ChatFormat, "encode", side_effect=AssertionError):
        assert samples_of(model, path) == clean
    [entry] = (tmp_path / "cache").rglob("values")
    entry.write_bytes(entry.read_bytes()[8:])
    assert samples_of(model, path) == clean
    assert samples_of(model, write_chats(path, PAIRS[::-1])) == clean[::-1]
    tokenizer(CHATML.replace("\n", " ")).save_pretrained(model)
    assert samples_of(model, path) != clean[::-1]


def test_val_path_takes_the_place_of_the_files_end(model, clean, tmp_path):
    path, other = (
        write_chats(tmp_path / "a.jsonl", CHATS[2:4]),
        write_lines(tmp_path / "b.jsonl", COMPLETIONS),
    )
    task = FineTuning(str(model), str(path), val_path={"near": str(path), "far": str(other)})
    assert len(task.build_dataset("train")) == len(task.build_dataset("val")["near"]) == 2
    assert [each.tolist() for each in task.build_dataset("val")["far"]] == clean


@pytest.mark.parametrize("field", ["messages", "conversations"])
def test_a_text_in_the_chosen_field_is_a_document_whatever_its_name(model, tmp_path, field):
    path = write_lines(tmp_path / "a.jsonl", [{field: "A: Hi"}])
    assert samples_of(model, path, field=field) == [CODER.encode(f"A: Hi{END}")]


def test_the_chosen_column_may_hold_conversations(model, clean, tmp_path):
    write_csv(tmp_path / "a.csv", [{"dialog": json.dumps(chat)} for chat in PAIRS])
    assert samples_of(model, tmp_path / "a.csv", field="dialog") == clean


def test_a_table_gives_no_object_the_keys_of_the_others(tmp_path):
    import pyarrow.parquet

    records = [{"tools": [{"parameters": {name: {"type": "integer"}}}]} for name in "xy"]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), tmp_path / "a.parquet")
    assert [row for _, row in rows(DataFile(tmp_path / "a.parquet", "parquet", "key"))] == records


def test_no_shard_of_a_folder_is_passed_over(model, clean, tmp_path):
    for folder in ("data", "elsewhere"):
        (tmp_path / folder).mkdir()
    write_lines(tmp_path / "elsewhere" / "a.jsonl", MESSAGES[:1])
    for name in ("latest", "linked"):
        (tmp_path / "data" / name).symlink_to(tmp_path / "elsewhere")
    write_lines(tmp_path / "data" / "state.jsonl", MESSAGES[1:])
    assert samples_of(model, tmp_path / "data") == clean
    (tmp_path / "data" / "z.jsonl").symlink_to(tmp_path / "gone")
    with pytest.raises(ConfigError, match=r"z\.jsonl cannot be read"):
        samples_of(model, tmp_path / "data")


def test_files_for_validation_in_the_training_folder(model, clean, tmp_path):
    write_chats(tmp_path / "train.jsonl", PAIRS)
    held_out = write_chats(tmp_path / "validation-0.jsonl", [turns("Secret", "Yes")])
    with (notices := Notices()).listening():
        assert samples_of(model, tmp_path, val_path=str(held_out)) == clean
        assert "Not read" not in notices.facts
        assert samples_of(model, tmp_path) == clean
    assert "validation-0.jsonl" in notices.facts["Not read"]
    assert len(samples_of(model, tmp_path, rules=1)) == len(clean) + 1
