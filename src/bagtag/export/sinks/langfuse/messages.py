"""Turns messages in the GenAI conventions' shape into OpenAI's, and back.

Langfuse shows tool definitions, tool calls and reasoning only in OpenAI's shape. Each function raises one of
`WRONG_SHAPE` if it is given something else, such as JSON that was cut short.
"""

import json
from collections.abc import Iterator
from typing import Any

WRONG_SHAPE = (ValueError, LookupError, TypeError, AttributeError, RecursionError)

Message = dict[str, Any]

to_json = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode


def openai_input(messages: str | None, instructions: str | None, tools: str | None) -> str:
    """The request as `{"messages": [...], "tools": [...]}`. The arguments are attributes that hold JSON."""
    history = json.loads(messages or "[]")
    if instructions and not any(message["role"] == "system" for message in history):
        history.insert(0, {"role": "system", "parts": json.loads(instructions)})
    request: dict[str, Any] = {"messages": [each for message in history for each in _to_openai(message)]}
    if tools:
        request["tools"] = [_openai_tool(tool) for tool in json.loads(tools)]
    return to_json(request)


def openai_output(messages: str) -> str:
    """The reply as one message, or as a list if there were several choices."""
    choices = [each for message in json.loads(messages) for each in _to_openai(message)]
    return to_json(choices[0] if len(choices) == 1 else choices)


def _openai_tool(tool: Message) -> Message:
    if "function" in tool or tool.get("type", "function") != "function":
        return tool
    return {"type": "function", "function": {key: value for key, value in tool.items() if key != "type"}}


def _to_openai(message: Message) -> Iterator[Message]:
    """One message, after a message of its own for each tool result in it."""
    content, thinking, calls = [], [], []
    has_results = False
    for part in message["parts"]:
        match part["type"]:
            case "text":
                content.append({"type": "text", "text": part["content"]})
            case "reasoning":
                thinking.append({"type": "thinking", "content": part["content"]})
            case "tool_call":
                function = {"name": part["name"], "arguments": _as_text(part.get("arguments", {}))}
                calls.append({"id": part.get("id") or "", "type": "function", "function": function})
            case "tool_call_response":
                has_results = True
                yield _openai_result(part)
            case _:
                content.append(part)
    if has_results and not (content or thinking or calls):
        return
    converted = {key: value for key, value in message.items() if key != "parts"}
    if len(content) == 1 and content[0]["type"] == "text":
        converted["content"] = content[0]["text"]
    else:
        converted["content"] = content or None
    if thinking:
        converted["thinking"] = thinking
    if calls:
        converted["tool_calls"] = calls
    yield converted


def _openai_result(part: Message) -> Message:
    response = part.get("response", part.get("result"))
    if not isinstance(response, dict | list):
        response = _as_text(response)
    result = {"role": "tool", "tool_call_id": part.get("id") or "", "content": response}
    if part.get("name"):
        result["name"] = part["name"]
    return result


def _as_text(value: object) -> str:
    return value if isinstance(value, str) else to_json(value)


def conventional_input(text: str) -> tuple[str, str | None]:
    """The messages and the tool definitions that `openai_input` was given."""
    request = json.loads(text)
    messages = to_json([_from_openai(message) for message in request["messages"]])
    if "tools" not in request:
        return messages, None
    tools = [
        {"type": "function", **tool["function"]} if "function" in tool else tool for tool in request["tools"]
    ]
    return messages, to_json(tools)


def conventional_output(text: str) -> str:
    """The messages that `openai_output` was given."""
    reply = json.loads(text)
    choices = reply if isinstance(reply, list) else [reply]
    return to_json([_from_openai(choice) for choice in choices])


def _from_openai(message: Message) -> Message:
    if "parts" in message:
        return message
    rest = dict(message)
    role, content = rest.pop("role"), rest.pop("content", None)
    if "tool_call_id" in rest:
        result = {"type": "tool_call_response", **_id_of(rest.pop("tool_call_id")), **rest}
        return {"role": role, "parts": [result | {"response": content}]}
    parts = [{"type": "reasoning", "content": part["content"]} for part in rest.pop("thinking", ())]
    if isinstance(content, str):
        content = [{"type": "text", "text": content}]
    for part in content or ():
        parts.append({"type": "text", "content": part["text"]} if part["type"] == "text" else part)
    for call in rest.pop("tool_calls", ()):
        name, arguments = call["function"]["name"], _arguments(call["function"]["arguments"])
        parts.append({"type": "tool_call", **_id_of(call.get("id")), "name": name, "arguments": arguments})
    return {"role": role, "parts": parts, **rest}


def _id_of(call_id: str | None) -> Message:
    return {"id": call_id} if call_id else {}


def _arguments(text: str) -> object:
    try:
        arguments = json.loads(text)
    except ValueError:
        return text
    return arguments if isinstance(arguments, dict) else text
