"""What was asked and answered in a graph's run. The rest of its state is never read."""

from collections.abc import Iterator, Sequence
from typing import Any, Literal

from langgraph.types import Command

from bagtag.integrations.frameworks.langchain import messages
from bagtag.integrations.frameworks.model_apis.fields import get, items, text
from bagtag.tracing.records import Approval, Content, Messages

_DECISIONS: dict[str, Literal["approved", "rejected", "edited"]] = {
    "approve": "approved",
    "edit": "edited",
    "reject": "rejected",
    "respond": "rejected",  # The person answered in the tool's place, so it did not run.
}


def input_of(given: object) -> Messages:
    def new_messages() -> Sequence[Any]:
        update = given.update if isinstance(given, Command) else given
        is_all_messages = isinstance(update, str) or messages.holds_messages(update)
        return messages.after_the_last_reply(update if is_all_messages else get(update, "messages") or [])

    return Messages(new_messages, messages.read_message)


def output_of(state: object) -> Messages | Content | None:
    if isinstance(state, str):
        return lambda: state
    if (structured := get(state, "structured_response")) is not None:
        return lambda: structured
    history = state if messages.holds_messages(state) else get(state, "messages")
    if not history:
        return None
    return messages.last_reply(history if isinstance(history, list) else [history])


def question(interrupts: Sequence[Any]) -> Content | None:
    asked = [get(interrupt, "value") for interrupt in interrupts]
    if not asked:
        return None
    return lambda: asked[0] if len(asked) == 1 else asked


def answer(given: object) -> Content | None:
    if isinstance(given, Command) and given.resume is not None:
        return lambda: given.resume
    return None


def approvals(given: object, interrupts: Sequence[Any]) -> list[Approval]:
    """The decisions in a resume of `HumanInTheLoopMiddleware`'s pauses."""
    resume = given.resume if isinstance(given, Command) else None
    if not isinstance(resume, dict):
        return []
    found = []
    for interrupt in interrupts:
        # Several pauses at once are answered by their ids.
        answered = resume.get(interrupt.id, resume if len(interrupts) == 1 else None)
        for request, decision in _decided(interrupt.value, answered):
            if word := _DECISIONS.get(text(decision, "type")):
                found.append(Approval(word, get(request, "name"), get(request, "tool_call_id")))
    return found


def _decided(asked: object, answered: object) -> Iterator[tuple[object, object]]:
    if text(asked, "type") == "tool_approval":
        yield asked, answered
    else:
        yield from zip(items(asked, "action_requests"), items(answered, "decisions"), strict=False)
