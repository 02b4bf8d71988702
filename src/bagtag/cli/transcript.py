"""Chooses the messages that the terminal and the page show, and draws them in the terminal."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from rich.cells import cell_len
from rich.console import Console

from bagtag import names
from bagtag.cli import wording
from bagtag.cli.console import Line, fit, wrap
from bagtag.query import Message, Span, Story
from bagtag.query.conversation import step_input, step_output

_STYLES = {
    "user": "cyan",
    "assistant": "magenta",
    "paused": "yellow",
    "resumed": "yellow",
    "feedback": "yellow",
    "error": "red",
    "call": "green",
    "result": "green",
}
_FAINT = ("system", "reasoning", "")
_MOST_LINES = 30
_WIDEST_LABEL = 16
_WIDEST_TEXT = 100


def speaker(message: Message) -> str:
    """The name beside a message of a conversation."""
    if message.role == "user":
        return wording.printable(message.user_id or "user")
    if message.role == "resumed":
        return wording.printable(message.user_id or "resumed")
    return "agent" if message.role == "assistant" else wording.printable(message.role)


def with_ending(story: Story) -> list[Message]:
    """The conversation, followed by the request's error and its feedback."""
    summary = story.summary
    ending = [("error", summary.error)] if summary.error else []
    ending += [("feedback", wording.rating_with_comment(each)) for each in summary.feedback]
    last = [Message(role, text, summary.end, story.request_id, summary.user_id) for role, text in ending]
    return [*story.conversation, *last]


def steps_with_content(spans: Sequence[Span], *, repeat: bool) -> Iterator[tuple[Span, list[Message]]]:
    """Each model call is sent the whole history. Unless `repeat`, what was shown before is only counted."""
    shown: set[tuple[str, str]] = set()
    for span in spans:
        given, made = step_input(span), step_output(span)
        is_call = span.text(names.OPERATION) in names.MODEL_OPERATIONS
        if names.RUN_OUTCOME in span.attributes and not is_call and not repeat:
            continue  # Its own messages are the conversation, or those of the tool that ran it.
        new = [each for each in given if (each.role, each.text) not in shown]
        if is_call and not repeat and len(new) < len(given):
            note = f"({wording.count(len(given) - len(new), 'message')} as above)"
            given = [replace(given[0], role="", text=note), *new]
        shown.update((each.role, each.text) for each in (*given, *made))
        if given or made:
            yield span, [*given, *made]


def label_width(labels: Sequence[str]) -> int:
    return min(max(map(cell_len, labels), default=0), _WIDEST_LABEL)


def draw(message: Message, label: str, width: int, console: Console, *, whole: bool) -> Iterator[Line]:
    """A message beside its speaker. The bar on each line keeps a text from passing for another speaker's."""
    style = _STYLES.get(message.role, "dim")
    room = max(min(console.width - width - 3, _WIDEST_TEXT), 10)
    text = message.text if whole else wording.shortened(message.text, _MOST_LINES * room * 2)
    lines = wrap(console, wording.paragraphs(text), room)
    is_cut = not whole and (len(lines) > _MOST_LINES + 1 or text != message.text)
    lead = fit([(label, f"bold {style}")], width)
    for line in lines[:_MOST_LINES] if is_cut else lines:
        yield [*lead, (" │ ", style), (line, "dim" if message.role in _FAINT else "")]
        lead = [(" " * width, "")]
    if is_cut:
        yield [*lead, (" │ ", style), ("… add --all for the rest", "dim")]
