"""Reads recorded messages, and picks out what a person asked and was told."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from datetime import datetime
from itertools import zip_longest
from typing import Any

from bagtag import names
from bagtag.analysis.spans import Span, as_text
from bagtag.analysis.tree import Node, build_tree, walk

_SAID_BY_PEOPLE = ("user", "assistant")


@dataclass(frozen=True, slots=True)
class Message:
    """One thing that was said or done."""

    role: str
    """`user`, `assistant`, `paused` (what a pause asks) or `resumed` (what it was answered).

    Within a step there are also `system`, `reasoning`, `call`, `result`, `query` and `document`.
    """
    text: str
    time: datetime
    request_id: str | None
    user_id: str | None
    """The user of the request in which it was said."""


def conversation(spans: Iterable[Span]) -> tuple[Message, ...]:
    """What went into and came out of each outermost run, in order. Content must have been recorded."""
    turns: list[Node] = []
    stack = build_tree(spans)
    while stack:
        node = stack.pop()
        is_call = node.span.text(names.OPERATION) in names.MODEL_OPERATIONS
        if node.outcome or is_call:
            turns.append(node)
        else:
            stack += node.children
    turns.sort(key=lambda node: node.span.start)
    return tuple(message for node in turns for message in _turn(node))


def _turn(run: Node) -> Iterator[Message]:
    span = run.span
    # A run has no messages of its own if it was recorded by an earlier release, or has not ended.
    steps = sorted((node.span for node in walk([run])), key=lambda step: (step is not span, step.start))
    if span.attributes.get(names.RUN_MODE) == "resume":
        if answer := _decision(span):
            yield _message("resumed", answer, span, span.start)
    else:
        asked = next((step for step in steps if names.INPUT_MESSAGES in step.attributes), span)
        for text in _latest_question(_read(asked, names.INPUT_MESSAGES, "user")):
            yield _message("user", text, span, span.start)

    answering = span
    if names.OUTPUT_MESSAGES not in span.attributes and run.outcome == "completed":
        replies = [step for step in steps if names.OUTPUT_MESSAGES in step.attributes]
        answering = max(replies, key=lambda step: step.end, default=span)
    for role, text in _read(answering, names.OUTPUT_MESSAGES, "assistant"):
        if role == "assistant":
            yield _message(role, text, span, span.end)
    if question := span.attributes.get(names.PAUSE_QUESTION):
        yield _message("paused", _pause_question(_parsed(question)), span, span.end)


def _latest_question(said: list[tuple[str, str]]) -> list[str]:
    """The user's last messages. An application that keeps the history itself sends all of it each time."""
    question: list[str] = []
    for role, text in reversed(said):
        if role == "user":
            question.insert(0, text)
        elif question:
            break
    return question


def _decision(resume: Span) -> str:
    """Such as `rejected refund`, and the answer in full if it says more than that."""
    decisions, tools = (
        _as_list(_parsed(resume.attributes.get(name)))
        for name in (names.APPROVAL_DECISIONS, names.APPROVAL_TOOLS)
    )
    decided = ", ".join(
        f"{word} {tool}".strip() for word, tool in zip_longest(decisions, tools, fillvalue="")
    )
    answer = _parsed(resume.attributes.get(names.RESUME_ANSWER))
    if answer is None:
        return decided
    match answer:
        case {"decisions": list(each)} if decided and all(_has_only_a_type(one) for one in each):
            return decided
        case list(each) if each:
            answer = ", ".join(map(_readable, each))
    return f"{decided}: {_readable(answer)}" if decided else _readable(answer)


def _has_only_a_type(decision: object) -> bool:
    return isinstance(decision, dict) and decision.keys() == {"type"}


def _pause_question(asked: Any) -> str:
    """Tool calls that wait for approval are written as calls. Anything else is as the program gave it."""
    match asked:
        case list(questions) if questions:
            return "\n".join(_pause_question(question) for question in questions)
        case {"action_requests": list(calls)} if calls:
            return _pause_question(calls)
        case {"name": str(name), "args": arguments} | {"name": str(name), "arguments": arguments}:
            return f"Approve {_call(name, arguments)}?"
        case {"name": str(), "reason": str(reason), **rest} if not rest:
            return reason
    return _readable(asked)


def step_input(span: Span) -> list[Message]:
    """All that went into one span."""
    attributes = span.attributes
    before: list[tuple[str, str]] = []
    if instructions := attributes.get(names.SYSTEM_INSTRUCTIONS):
        before += _parts("system", _parsed(instructions))
    before += _read(span, names.INPUT_MESSAGES, "user")
    if names.TOOL_ARGUMENTS in attributes:
        before.append(("call", _call(span.text(names.TOOL_NAME) or "", attributes[names.TOOL_ARGUMENTS])))
    if query := span.text(names.RETRIEVAL_QUERY):
        before.append(("query", query))
    if answer := _decision(span):
        before.append(("resumed", answer))
    return [_message(role, text, span, span.start) for role, text in before]


def step_output(span: Span) -> list[Message]:
    """All that came out of one span."""
    attributes = span.attributes
    after = _read(span, names.OUTPUT_MESSAGES, "assistant")
    if names.TOOL_RESULT in attributes:
        after.append(("result", _readable(_parsed(attributes[names.TOOL_RESULT]))))
    for document in _as_list(_parsed(attributes.get(names.RETRIEVAL_DOCUMENTS))):
        after.append(("document", _document(document)))
    if question := attributes.get(names.PAUSE_QUESTION):
        after.append(("paused", _pause_question(_parsed(question))))
    return [_message(role, text, span, span.end) for role, text in after]


def _message(role: str, text: str, span: Span, time: datetime) -> Message:
    return Message(role, text, time, span.request_id, span.text(names.USER_ID))


def _read(span: Span, name: str, usual_role: str) -> list[tuple[str, str]]:
    """Roles and texts from an attribute that holds messages. What is not a message is kept as text."""
    said = []
    for message in _as_list(_parsed(span.attributes.get(name))):
        match message:
            case {"role": str(role), "parts": parts} | {"role": str(role), "content": parts}:
                said += _parts({"tool": "result", "model": "assistant"}.get(role, role), parts)
            case _:
                said.append((usual_role, _readable(message)))
    return said


def _parts(role: str, parts: Any) -> list[tuple[str, str]]:
    said: list[tuple[str, str]] = []
    for part in _as_list(parts):
        kind, text = _part(role, part)
        if said and said[-1][0] == kind and kind in _SAID_BY_PEOPLE:
            said[-1] = kind, f"{said[-1][1]}\n{text}"
        elif text:
            said.append((kind, text))
    return said


def _part(role: str, part: Any) -> tuple[str, str]:
    match part:
        case {"type": "text", "content": text} | {"type": "text", "text": text}:
            return role, as_text(text)
        case {"type": "reasoning" | "thinking"}:
            return "reasoning", as_text(part.get("content") or "")
        case {"type": "tool_call", "name": name}:
            return "call", _call(str(name), part.get("arguments"))
        case {"type": "tool_call_response"}:
            return "result", _readable(part.get("response", part.get("result")))
        case {"type": "cut"}:
            return "system", f"[{part.get('messages', 'some')} messages left out]"
        case {"type": str(kind)}:
            return role, f"[{kind}: {part['mime_type']}]" if part.get("mime_type") else f"[{kind}]"
    return role, _readable(part)


def _call(name: str, arguments: Any) -> str:
    arguments = _parsed(arguments)
    if isinstance(arguments, dict):
        return f"{name}({', '.join(f'{key}={_json(value)}' for key, value in arguments.items())})"
    return f"{name}({'' if arguments is None else _readable(arguments)})"


def _document(document: Any) -> str:
    match document:
        case {"content": str(text), **rest}:
            about = {key: value for key, value in rest.items() if value}
            return f"{text}\n{_json(about)}" if about else text
    return _readable(document)


def _parsed(value: Any) -> Any:
    """The value of an attribute that may hold JSON text."""
    if isinstance(value, str) and value.startswith(("[", "{", '"')):
        try:
            return json.loads(value, parse_constant=str)
        except (ValueError, RecursionError):
            return value
    return value


def _as_list(value: Any) -> list[Any]:
    if value is None:
        return []
    return list(value) if isinstance(value, list | tuple) else [value]


def _readable(value: Any) -> str:
    return value if isinstance(value, str) else _json(value)


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)
