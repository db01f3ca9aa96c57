"""What is learnt under the templates of well-known models."""

import json

import pytest

from hydraspeed.errors import ConfigError
from hydraspeed.tasks.hf.chat import ChatFormat, token_ids
from hydraspeed.tasks.hf.conversations import BadRecord
from hydraspeed.tasks.hf.records import record_of
from hydraspeed.tasks.notices import Notices
from tests.tasks.chat_templates import STYLES, call_or, loop, tokenizer_of
from tests.tasks.test_chat_data import learnt
from tests.tasks.tiny_models import CHATML, samples_of, save_model, tokenizer, turns, write_lines

FUNCTION = {"name": "f", "arguments": {"x": 1}}
WRITTEN = json.dumps(FUNCTION)
SYSTEM = {"role": "system", "content": "Be brief."}
RESULT = {"role": "tool", "content": "7"}


def call(content=None, function=FUNCTION):
    return {
        "role": "assistant",
        "content": content,
        "tool_calls": [{"type": "function", "function": function}],
    }


def answer(content, **more):
    return {"role": "assistant", "content": content, **more}


def samples(coder, messages, is_earlier=False, **record):
    conversation = record_of({"messages": messages, **record}).content
    found = ChatFormat(coder, None, "model", is_earlier).encode(conversation, 9999).samples
    return [each.tolist() for each in found]


def targets(coder, messages, **options):
    return [text for each in samples(coder, messages, **options) for text in learnt(each, coder)]


def assert_learnt_as_prompted(coder, chat, answers):
    """Each answer is the end of a sample, and follows the prompt that transformers gives the model for it."""
    prompts = [
        coder.apply_chat_template(chat[:number], add_generation_prompt=True, tokenize=False)
        for number, each in enumerate(chat)
        if each["role"] == "assistant"
    ]
    found = [(coder.decode(list(map(token_ids, each))), learnt(each, coder)) for each in samples(coder, chat)]
    assert sorted(found) == sorted(
        (one + other, [other]) for one, other in zip(prompts, answers, strict=True)
    )


ANSWERS = {
    "llama2": [" <a> </s>", " 2 </s>"],
    "llama3": ["<a><|eot_id|>", "2<|eot_id|>"],
    "mistral": [" <a></s>", " 2</s>"],
    "gemma": ["<a><end>", "2<end>"],
    "qwen2.5": [" <a>\n<|im_end|>", "2<|im_end|>"],
    "qwen3": [" <a>\n<|im_end|>", "<think>\n\n</think>\n\n2<|im_end|>"],
    "phi": ["<a>\n<|end|>", "2<|end|>"],
    "zephyr": [" <a>\n</s>", "2</s>"],
    "glm": [" <a>\n<|user|>", "2<|user|>"],
    "cohere": [" <a>\n<done><end>", "2<done><end>"],
    "gemma4": [" <a>\n<end>", "2<end>"],
    "harmony": ["<|to|>user<|text|> <a>\n<|end|>", "<|to|>user<|text|>2<|return|>"],
}


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("first", [[], [SYSTEM]])
def test_all_that_the_model_must_write_is_learnt_and_nothing_else(style, first):
    assert targets(tokenizer_of(style), [*first, *turns("2", " <a>\n", "<a>", "2")]) == ANSWERS[style]


THOUGHT = "<think>\nHm\n</think>\n\n"
THINKING = [answer(f"{THOUGHT}b"), answer("b", reasoning_content="Hm"), answer("b", thinking="Hm")]
# As DeepSeek-R1's, which cuts the thoughts out of every answer, and opens them in its prompt.
OPENING = CHATML.replace("assistant\n", "assistant\n<think>\n")
CUTTING = OPENING.replace("m.content", "m.content.split('</think>')[-1]")


@pytest.mark.parametrize("thinking", THINKING)
def test_thoughts_are_learnt_though_the_template_drops_them_from_earlier_turns(thinking):
    coder, chat = tokenizer_of("qwen3"), [*turns("q"), thinking, *turns("r"), thinking]
    assert_learnt_as_prompted(coder, chat, [f"{THOUGHT}b<|im_end|>"] * 2)
    assert targets(coder, chat, is_earlier=True) == ["b<|im_end|>", f"{THOUGHT}b<|im_end|>"]


@pytest.mark.parametrize("thinking", THINKING)
@pytest.mark.parametrize("opens", [True, False])
def test_or_from_all(thinking, opens):
    coder = tokenizer(CUTTING if opens else CUTTING.replace("<think>\n", ""))
    expected = f"{THOUGHT}b<|im_end|>".removeprefix("<think>\n" * opens)
    assert_learnt_as_prompted(coder, [*turns("q"), thinking, *turns("r"), thinking], [expected] * 2)


def test_what_the_prompt_writes_is_not_learnt():
    assert_learnt_as_prompted(tokenizer(OPENING), [*turns("q"), THINKING[0]], ["Hm\n</think>\n\nb<|im_end|>"])


@pytest.mark.parametrize(
    ("template", "last", "message"),
    [
        (CHATML, THINKING[1], "no place for the thoughts of message 2"),
        (CUTTING.replace("<think>\n", "</think>"), THINKING[0], "no place for the thoughts"),
        (CHATML, answer("b", aside="said in a whisper"), "has text in 'aside'"),
    ],
)
def test_text_that_has_no_place_is_refused(template, last, message):
    with pytest.raises(BadRecord, match=message):
        targets(tokenizer(template), [*turns("q"), last])


def test_a_system_message_that_only_a_prompt_has_is_seen():
    chat = [SYSTEM, *turns("q", "a", "r", "b")]
    assert_learnt_as_prompted(tokenizer_of("mistral"), chat, [" a</s>", " b</s>"])


CALLS = {
    "llama3": [f"{WRITTEN}<|eom_id|>", f"{WRITTEN}<|eom_id|>"],
    "mistral": [f"[CALLS] {WRITTEN}</s>", f"[CALLS] {WRITTEN}</s>"],
    "qwen2.5": [f"Wait\n<call>{WRITTEN}</call><|im_end|>", f"<call>{WRITTEN}</call><|im_end|>"],
    "qwen3": [f"Wait<call>{WRITTEN}</call><|im_end|>", f"<call>{WRITTEN}</call><|im_end|>"],
    "glm": [f"Wait<call>{WRITTEN}</call><|tool|>", f"<call>{WRITTEN}</call><|tool|>"],
    "harmony": [f"<|to|>tool<|text|>{WRITTEN}<|call|>"] * 2,
}


@pytest.mark.parametrize("style", CALLS)
@pytest.mark.parametrize(
    "function", [FUNCTION, {"name": "f", "arguments": '{"x":1}'}], ids=["dict", "OpenAI"]
)
def test_calls_are_learnt_and_results_are_not(style, function):
    chat = [*turns("q"), call("Wait", function), RESULT, call(None, function), RESULT, answer("2")]
    expected = [*CALLS[style], ANSWERS[style][1]]
    if style == "harmony":
        expected = [*expected[1:], f"<|to|>self<|text|>Wait<|end|><|start|>assistant{expected[0]}"]
    assert targets(tokenizer_of(style), chat, tools=[FUNCTION]) == expected


@pytest.mark.parametrize("style", ["llama3", "qwen2.5"])
@pytest.mark.parametrize(
    "message",
    [
        answer(None, tool_calls=[FUNCTION]),
        answer(None, tool_calls=[{"name": "f", "arguments": '{"x":1}'}]),
        answer(None, function_call={"name": "f", "arguments": '{"x":1}'}),
        {"from": "function_call", "value": WRITTEN},
    ],
)
def test_a_call_in_another_layout_is_learnt_alike(style, message):
    assert targets(tokenizer_of(style), [*turns("q"), message]) == [CALLS[style][1]]


@pytest.mark.parametrize("style", CALLS)
def test_a_call_that_ends_the_conversation_has_its_stop_token(style):
    [found] = targets(tokenizer_of(style), [*turns("q"), call()], tools=[FUNCTION])
    assert found.removeprefix("<think>\n\n</think>\n\n") == CALLS[style][1]


def test_a_last_call_does_not_draw_the_turns_before_it_into_the_loss():
    found = targets(tokenizer_of("harmony"), [*turns("q"), call("Wait"), RESULT, call()])
    first, second = CALLS["harmony"]
    assert found == [f"<|to|>self<|text|>Wait<|end|><|start|>assistant{first}", second]


def test_nor_does_a_template_that_announces_calls_at_its_start():
    announcing = "{{ 'Use tools.' if messages | selectattr('tool_calls') | list }}" + STYLES["qwen2.5"][0]
    found = targets(tokenizer(announcing), [*turns("q"), call(), RESULT, answer("2")])
    assert found == [CALLS["qwen2.5"][1], "2<|im_end|>"]


def test_a_result_inside_the_turn_is_not_learnt():
    found = targets(tokenizer_of("gemma4"), [*turns("q"), call(), RESULT, call(), RESULT, answer("2")])
    assert found == [f"<call>{WRITTEN}<result>", f"<call>{WRITTEN}<result>", "2<end>"]


def test_calls_in_a_row_are_each_learnt():
    found = targets(tokenizer_of("llama3"), [*turns("q"), call(), call(), RESULT, RESULT, answer("2")])
    assert found == [*CALLS["llama3"], "2<|eot_id|>"]


def test_the_date_is_the_same_on_any_day():
    coder, conversation = tokenizer_of("llama3"), record_of({"messages": turns("q", "a")}).content
    [tokens] = ChatFormat(coder, None, "model").encode(conversation, 999).samples
    assert coder.decode(token_ids(tokens)).startswith("01 Jan 2025<|head|>")


@pytest.mark.parametrize(
    "body",
    [
        call_or("{{ m.tool_calls[0].function.arguments + '!' }}", "{{ m.content }}"),
        call_or("{{ m.tool_calls[0].function.arguments }}!", "{{ m.content }}"),
    ],
)
@pytest.mark.parametrize(("arguments", "text"), [('{"x":1}', '{"x":1}'), ({"x": "é"}, '{"x": "é"}')])
def test_a_template_that_wants_arguments_as_text_gets_them_so(body, arguments, text):
    chat = [*turns("q"), call(None, {"name": "f", "arguments": arguments})]
    assert targets(tokenizer(loop(f"<|im_start|>{body}<|im_end|>")), chat) == [f"{text}!<|im_end|>"]


@pytest.mark.parametrize("content", [None, "Wait"])
def test_a_template_without_calls_does_not_teach_silence(content):
    with pytest.raises(BadRecord, match="leaves out the tool calls of message 2"):
        targets(tokenizer_of("zephyr"), [*turns("q"), call(content), RESULT, answer("2")])


def test_calls_may_be_text_or_an_empty_list():
    coder = tokenizer(STYLES["qwen2.5"][0].replace("if m.tool_calls", "if 'tool_calls' in m"))
    chat = [
        *turns("q"),
        answer("", tool_calls=json.dumps(call()["tool_calls"])),
        RESULT,
        answer("2", tool_calls=[]),
    ]
    assert targets(coder, chat) == [CALLS["qwen2.5"][1], "2<|im_end|>"]


def test_what_the_template_drops_is_counted_and_in_most_refused(tmp_path):
    model, chat = save_model(tmp_path, template=STYLES["gemma"][0]), turns(" q ", "a")
    records = [
        {"messages": chat},
        {"messages": [SYSTEM, *chat]},
        *[{"messages": chat, "tools": [FUNCTION]}] * 2,
    ]
    with (notices := Notices()).listening():
        samples_of(model, write_lines(tmp_path / "a.jsonl", records))
    assert "In 2, the chat template drops" in notices.facts["Chats"]
    assert notices.counts["conversations_without_context"] == 2
    with pytest.raises(ConfigError, match=r"in 2 of the 3 .* drops the tools"):
        samples_of(model, write_lines(tmp_path / "b.jsonl", records[1:]))
