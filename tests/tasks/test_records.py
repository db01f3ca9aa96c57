"""Each field of a record is used, harmless or refused."""

import json
import random

import pytest

from hydraspeed.tasks.hf import fields
from hydraspeed.tasks.hf.conversations import BadRecord
from hydraspeed.tasks.hf.earlier import record_by_earlier_rules
from hydraspeed.tasks.hf.records import record_of
from tests.tasks.tiny_models import turns

PROSE = "The tide comes in at seven."
ALPACA = {"instruction": "Q", "input": "C", "output": "A"}
CHAT = {"messages": turns("Q", "A")}


def said(row, *arguments, read=record_of):
    """Each message as its role's initial and its content, in brackets if it is an answer that is not learnt."""
    content = read(row, *arguments).content
    if isinstance(content, str):
        return content
    return " ".join(
        ("({}:{})" if each.get("weight") == 0 else "{}:{}").format(each["role"][0], each["content"])
        for each in content.messages
    )


def answering(**more):
    return {"messages": [*turns("Q"), {"role": "assistant", "content": "A", **more}]}


@pytest.mark.parametrize(
    ("expected", "rows"),
    {
        "u:Q a:A": [
            CHAT | {"text": ""},
            CHAT
            | {"conversations": [{"from": "human", "value": "Q"}], "skip_formatting": True, "task": "qa"},
            CHAT | {"text": "<user>Q<bot>A", "prompt": "Q", "system": None},
            CHAT
            | {
                "id": "a 1",
                "sourceUrl": PROSE,
                "meta": {"why": PROSE},
                "turns": [1, 2],
                "skip": False,
                "region": "Far East",
            },
            CHAT | {"label": "greeting", "loss": 0.37, "weight": 1.0, "Train": "TRUE"},
            {"Messages": [{"Role": "Human", "Content": "Q"}, {"Role": "ai", "Content": "A", "train": True}]},
            {"dialog": json.dumps(turns("Q", "A"))},
            {"question": "Q", "answer": "A"},
            {" Prompt": "Q", "RESPONSE": "A", "context": float("nan")},
            {"input": "Q", "output": "A"},
            {"instruction": "Q", "context": "", "response": "A", "category": "open_qa"},
            {"messages": turns("Q"), "response": "A"},
            {"prompt": turns("Q"), "completion": turns("Q", "A")},
            turns("Q", "A"),
        ],
        "u:Q\n\nC a:A": [
            ALPACA | {"text": "### Instruction:\nQ\n### Input:\nC\n### Response:\nA"},
            {"instruction": "Q", "Input": "C", "output": "A"},
            {"instruction": "Q", "context": "C", "response": "A"},
            {"question": "Q", "context": "C", "answer": "A"},
            {"prompt": "Q", "context": "C", "completion": "A"},
        ],
        "s:S u:Q a:A": [CHAT | {"System": "S"}, {"system_prompt": "S", "question": "Q", "response": "A"}],
        "u:Q (a:A)": [
            *(answering(**{name: False}) for name in ("train", "label", "Training", "loss_mask")),
            answering(Weight=0),
            answering(weight="0"),
            answering(masked=True),
            {"prompt": "Q", "completion": "A", "label": False},
            {"prompt": "Q", "completion": "A", "label": "False"},
            CHAT | {"weight": 0},
        ],
        "u:Q (a: )": [answering(content=" "), {"instruction": "Q", "output": " "}],
        "u:Q a:42": [{"question": "Q", "answer": 42}, answering(content=42)],
        "u:P (a:B) u:Q a:A": [
            {"prompt": turns("P", "B", "Q"), "completion": turns("Q", "A")[1:]},
            {"prompt": turns("P", "B", "Q"), "completion": "A"},
            {"prompt": turns("P", "B", "Q"), "completion": turns("P", "B", "Q", "A")},
            {"messages": turns("P", "B", "Q"), "completion": "A"},
            {"history": turns("P", "B"), "question": "Q", "answer": "A"},
        ],
        "u:P a:B u:Q a:A": [{"history": [["P", "B"]], "instruction": "Q", "output": "A"}],
        "T": [
            {"Text": "T", "title": PROSE, "label": 0, "prompt": PROSE},
            {"text": "T", "messages": None, "prompt": "", "completion": ""},
        ],
        "": [{"text": "T", "train": False}],
    }.items(),
)
def test_what_a_record_means(expected, rows):
    assert [said(row) for row in rows] == [expected] * len(rows)


@pytest.mark.parametrize(
    ("row", "name"),
    [
        (ALPACA | {"background": PROSE}, "background"),
        (ALPACA | {"background": "潮は七時に満ちてきます"}, "background"),
        (ALPACA | {"text": "Else"}, "text"),
        (ALPACA | {"question": "Why"}, "question"),
        (ALPACA | {"sytem": "Brief"}, "sytem"),
        (CHAT | {"documents": [{"body": PROSE}]}, "documents"),
        (CHAT | {"context": "Tides"}, "context"),
        ({"system": "S", "messages": [{"role": "system", "content": "T"}, *turns("Q", "A")]}, "system"),
        (CHAT | {"label": 0}, "label"),
        (answering(use_for_loss=False), "use_for_loss"),
        (answering(train="maybe"), "train"),
        (ALPACA | {"Exclude": "yes"}, "Exclude"),
        ({"text": "Q", "response": "A"}, "response"),
    ],
)
def test_a_field_that_may_matter_is_refused_until_it_is_ignored(row, name):
    with pytest.raises(BadRecord, match=rf"task\.ignore_fields=\[{name}\]"):
        record_of(row)
    record_of(row, "text", {fields.key_of(name)})


def test_no_text_is_dropped_in_silence():
    draw = random.Random(0)
    names = [
        *fields.QUESTION[:8],
        *fields.ANSWER[:5],
        "Input",
        "System",
        "system",
        "text",
        "hint",
        "id",
        "chosen",
    ]
    for _ in range(3000):
        row = {
            name: draw.choice([f"the {name} says this", f"the {name} says this", "", None])
            for name in draw.sample(names, draw.randint(1, 5))
        } | draw.choice([{}, {}, CHAT])
        try:
            found, unread = said(row), record_of(row).unread
        except BadRecord:
            continue
        assert all(value in found or name in unread for name, value in row.items() if isinstance(value, str))
        assert isinstance(record_of(row).content, str) or unread.keys() <= {"id"}, row


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        (ALPACA | {"text": "T"}, "T"),
        ({"instruction": "Q", "Input": "C", "output": "", "background": PROSE}, "u:Q a:"),
        ({"prompt": turns("P", "B", "Q"), "completion": "A", "label": False}, "u:P a:B u:Q a:A"),
        (answering(train=False), "u:Q a:A"),
        ({"conversations": [{"from": "gpt", "value": "A", "weight": 0}], "system": "S"}, "s:S (a:A)"),
    ],
)
def test_a_stored_run_reads_as_it_began(row, expected):
    assert said(row, "text", False, read=record_by_earlier_rules) == expected
