"""Content is valid JSON in the conventions' schema, at every size and limit."""

import base64
import dataclasses
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

import bagtag
from bagtag.tracing import messages, payloads
from bagtag.tracing.json_text import CUT
from bagtag.tracing.payloads import MAX_BYTES
from bagtag.tracing.policy import Policy
from bagtag.tracing.records import (
    Media,
    Message,
    Messages,
    Reasoning,
    Text,
    ToolCallPart,
    ToolDefinition,
    ToolResultPart,
)
from tests.tracing.helpers import history, said

ON = Policy(capture=True)
REQUIRED = {"text": "content", "reasoning": "content", "tool_call": "name", "tool_call_response": "response"}

texts = st.builds(str.__mul__, st.text(st.characters(), max_size=4), st.sampled_from([1, 40, 9000]))
data = st.recursive(
    texts | st.integers() | st.floats() | st.none() | st.binary(),
    lambda inner: (
        st.builds(list.__mul__, st.lists(inner, max_size=2), st.sampled_from([1, 300]))
        | st.dictionaries(texts | st.integers(), inner, max_size=2)
    ),
    max_leaves=4,
)
parts = st.one_of(
    st.builds(Text, texts),
    st.builds(Reasoning, texts),
    st.builds(ToolCallPart, st.just("id"), st.just("work"), data),
    st.builds(ToolResultPart, st.none(), data),
    st.just(Media("image", "image/png")),
)
any_message = st.builds(
    Message,
    st.sampled_from(["system", "user", "assistant", "tool"]),
    st.builds(list.__mul__, st.lists(parts, max_size=2), st.sampled_from([1, 1, 60])),
)
histories = st.builds(list.__mul__, st.lists(any_message, min_size=1, max_size=3), st.sampled_from([1, 9]))
limits = st.sampled_from([0, 30, 100, 256, 1000, 4095, MAX_BYTES])


def checked(encoded, limit):
    assert len(encoded.encode()) <= limit
    found = json.loads(encoded)
    for message in found:
        assert isinstance(message["role"], str)
        for part in message["parts"]:
            assert REQUIRED.get(part["type"], "type") in part
            assert isinstance(part.get("content", ""), str)
    return found


def encoded(*given, limit=MAX_BYTES):
    return checked(messages.encode_history(history(*given), ON, limit), limit)


@given(histories, limits)
def test_any_messages_follow_the_schema_within_any_limit(given, limit):
    prompt = messages.encode_history(history(*given), ON, limit)
    replies = messages.encode_replies(given, ON, limit, whole=True)
    if limit >= 100 or prompt is not None:
        assert checked(prompt, limit)
    if limit >= 100 or replies is not None:
        assert all(isinstance(reply["finish_reason"], str) for reply in checked(replies, limit))


@given(histories, st.lists(any_message, max_size=3), st.sampled_from([1000, 4095, MAX_BYTES]), texts)
def test_a_cut_keeps_the_system_prompt_and_both_ends_of_the_question(before, after, limit, filler):
    after = [Message("tool", message.parts) for message in after]
    found = encoded(
        said("system", f"RULES{filler}"), *before, said("user", f"FIRST{filler}LAST"), *after, limit=limit
    )
    assert "RULES" in found[0]["parts"][0]["content"]
    assert all(word in json.dumps(found) for word in ("FIRST", "LAST"))


@given(data, limits)
def test_any_value_is_valid_json_within_any_limit(value, limit):
    text = payloads.encode([value], ON, limit)
    if limit >= 30:
        assert len(text.encode()) <= limit
        assert isinstance(json.loads(text), list)


def test_a_cut_says_how_many_messages_it_left_out():
    turns = [said(("user", "assistant")[n % 2], f"turn {n} " + "x" * 90) for n in range(1001)]
    rules, cut, *kept = encoded(said("system", "RULES"), *turns)
    assert (rules["parts"][0]["content"], kept[-1]["parts"][0]["content"][:9]) == ("RULES", "turn 1000")
    assert cut["parts"] == [{"type": "cut", "messages": 1001 - len(kept)}]
    assert len(kept) > 90
    assert CUT not in json.dumps(kept, ensure_ascii=False)


def test_long_tool_results_share_the_room_and_the_question_stays():
    results = [Message("tool", [ToolResultPart(str(n), f"start{n}{'x' * 50_000}end{n}")]) for n in range(3)]
    loop = [Message("assistant", [ToolCallPart("c", "work", {})]), said("tool", "y" * 500)] * 60
    found = json.dumps(encoded(said("user", "old"), said("user", "QUESTION"), *loop, *results))
    assert all(word in found for word in ("QUESTION", "start0", "end0", "start2", "end2"))


def test_the_work_does_not_grow_with_a_history_that_is_cut():
    def items_read(length):
        read = []

        def message(n):
            read.append(n)
            return [said("user", "x" * 200)]

        messages.encode_history(Messages(range(length), message), ON, MAX_BYTES)
        return len(read)

    assert items_read(1000) == items_read(1_000_000) < 100


def test_a_mask_sees_whole_strings_before_they_are_cut_and_never_json():
    seen = []
    long = "a" * 50_000
    policy = Policy(True, (lambda text: seen.append(text) or text,))
    call = ToolCallPart("id", "mail", '{"to": "j\\u00e4ne\\n"}')
    messages.encode_history(history(said("user", long), Message("assistant", [call])), policy, MAX_BYTES)
    assert sorted(seen) == [long, "jäne\n", "to"]


def test_arguments_that_are_broken_json_are_kept_as_text():
    (message,) = encoded(Message("assistant", [ToolCallPart("id", "work", '{"a": ')]))
    assert message["parts"][0]["arguments"] == '{"a": '


PIXELS = base64.b64encode(b"pixels" * 200).decode()


@pytest.mark.parametrize(
    "block",
    [
        {"type": "image", "base64": PIXELS, "mime_type": "image/png"},
        {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": PIXELS}},
        {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{PIXELS}"}},
        {"type": "input_audio", "input_audio": {"data": PIXELS, "format": "wav"}},
        {"type": "image", "data": PIXELS, "mimeType": "image/png"},
        {"inline_data": {"mime_type": "application/pdf", "data": PIXELS}},
        {"image": {"format": "png", "source": {"bytes": b"pixels" * 200}}},
        json.dumps([{"type": "image", "base64": PIXELS}]),
        f"See ![it](data:image/png;base64,{PIXELS}) here",
        base64.b64encode(b"\x89PNG\r\n\x1a\n\x00" + b"pixels" * 200).decode(),
    ],
)
def test_media_is_named_and_not_copied(block):
    text = payloads.encode([block, "beside it"], ON)
    assert len(text) < 150
    assert "beside it" in text


def test_recording_a_value_neither_consumes_it_nor_shows_a_carrier():
    @dataclasses.dataclass
    class Deps:
        request_context: bagtag.RequestContext | None = None

    items = (n for n in range(3))
    assert payloads.encode({"items": items, "deps": Deps()}, ON) == '{"items":"<generator>","deps":"<Deps>"}'
    assert list(items) == [0, 1, 2]


def test_a_tools_schema_fits_whole_or_is_left_out():
    schema = {"type": "object", "properties": {f"p{n}": {"type": "string"} for n in range(20)}}
    tools = [ToolDefinition(f"t{n}", "Does it.", schema) for n in range(50)]
    found = json.loads(messages.encode_tools(tools, ON, MAX_BYTES))
    assert [(each["name"], each["description"]) for each in found] == [
        (f"t{n}", "Does it.") for n in range(50)
    ]
    assert (found[0]["parameters"], "parameters" in found[-1]) == (schema, False)
    assert 0 < len(json.loads(messages.encode_tools(tools, ON, 200))) < 50
