"""A chain's input and output, which can be anything, as a question and an answer."""

from collections.abc import AsyncIterator, Iterator

from langchain_core.messages import BaseMessage
from langchain_core.prompt_values import PromptValue

from bagtag.integrations.frameworks.langchain import messages
from bagtag.tracing.records import Content, Messages


def input_of(given: object) -> Messages | Content | None:
    if given is None or isinstance(given, (Iterator, AsyncIterator)):
        return None
    if isinstance(given, PromptValue):
        return Messages(given.to_messages, messages.read_message)
    if isinstance(given, dict) and isinstance(given.get("messages"), list):
        return messages.new_messages(given["messages"])
    if messages.holds_messages(given):
        return messages.new_messages(given)
    return lambda: _without_history(given)


def output_of(result: object, given: object) -> Messages | Content:
    if isinstance(result, dict):
        if "output" in result:  # The classic agents add their steps and messages beside it.
            result = result["output"]
        elif isinstance(result.get("messages"), list):  # The rest may be a graph's state.
            return messages.last_reply(result["messages"])
        elif result.keys() == {"raw", "parsed", "parsing_error"}:
            result = result["parsed"] or result["raw"]
        elif isinstance(given, dict):
            # Classic chains, and `assign`, return their input too.
            result = {
                key: value for key, value in result.items() if key not in given or given[key] is not value
            }
    if isinstance(result, BaseMessage):
        return Messages([result], messages.read_message)
    if messages.holds_messages(result):
        return messages.last_reply(result)
    return lambda: _without_history(result)


def _without_history(value: object) -> object:
    if not isinstance(value, dict):
        return value
    rest = {
        key: str(item.text) if isinstance(item, BaseMessage) else item
        for key, item in value.items()
        if not (isinstance(item, list) and (not item or messages.holds_messages(item)))
    }
    only, *others = rest.values() or [None]
    return only if isinstance(only, str) and not others else rest
