"""What was asked and answered in a run: its prompt and output, and a pause's question and answer."""

from collections.abc import Iterator, Sequence
from itertools import takewhile
from typing import Any

from pydantic_ai import ToolApproved

from bagtag.integrations.frameworks.model_apis.fields import get, items
from bagtag.integrations.frameworks.pydantic_ai import messages
from bagtag.tracing.records import Approval, Content, Message, Messages


def input_of(prompt: object, newest_first: Sequence[Any]) -> Messages:
    """A run with no prompt goes on from the requests that end its history."""
    if prompt is not None:
        return Messages([prompt], lambda said: [Message("user", messages.prompt_parts(said))])
    unanswered = takewhile(lambda message: get(message, "kind") == "request", newest_first)
    return Messages([*unanswered][::-1], messages.read_message)


def output_of(result: Any) -> Content:
    return lambda: messages.tool_result(result.output)


def question(requests: Any) -> Content:
    """The tool calls that a paused run waits for."""
    waiting = [*requests.approvals, *requests.calls]
    return lambda: [{"id": call.tool_call_id, "name": call.tool_name, "args": call.args} for call in waiting]


def answer(results: Any) -> Content:
    def answers() -> dict[str, object]:
        given = {call_id: messages.tool_result(result) for call_id, result in _by_call_id(results, "calls")}
        return given | dict(_by_call_id(results, "approvals"))

    return answers


def _by_call_id(results: Any, field: str) -> Iterator[tuple[str, Any]]:
    yield from (get(results, field) or {}).items()


def approvals(results: Any, asked: Sequence[Any]) -> list[Approval]:
    """`asked` has the parts of the model's reply that the decisions are about."""
    tools = {get(part, "tool_call_id"): get(part, "tool_name") for part in items(asked)}
    found = []
    for call_id, decision in _by_call_id(results, "approvals"):
        approval = Approval("rejected", tools.get(call_id), call_id)
        if decision is True or isinstance(decision, ToolApproved):
            approval.decision = "approved" if get(decision, "override_args") is None else "edited"
        found.append(approval)
    return found
