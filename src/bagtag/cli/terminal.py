"""Draws a request or a session in the terminal."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from rich.console import Console

from bagtag.cli import transcript, wording
from bagtag.cli.console import STYLES, Line, default_console, fit, wrapped, write
from bagtag.cli.terminal_waterfall import draw_waterfall
from bagtag.cli.waterfall import lay_out
from bagtag.query import Message, Session, Story

FOLD_OVER = 150
"""A story with more spans than this has its long lists folded."""


def print_story(
    story: Story, console: Console | None = None, *, everything: bool = False, content: bool = False
) -> None:
    """Print who, outcome, time and cost; then what was said; then the waterfall."""
    console = console or default_console()
    rows, axis = lay_out(story, everything=everything)
    conversation = story.conversation
    width = transcript.label_width([transcript.speaker(message) for message in conversation])
    sections = [
        [_title(story), *_heading(wording.warnings(story), wording.facts(story), console)],
        list(_conversation(conversation, width, console, everything)),
        list(draw_waterfall(rows, axis, console, folding=not everything and len(story.spans) > FOLD_OVER)),
        *(_steps(story, console, everything) if content else ()),
        *_hints(wording.hints([story], wants_content=content), console),
    ]
    _write_sections(console, sections)


def print_session(
    session: Session, console: Console | None = None, *, everything: bool = False, content: bool = False
) -> None:
    """Print the session's totals, and then each request with what was said in it."""
    console = console or default_console()
    title = [("session ", "dim"), (wording.printable(session.session_id), "bold")]
    sections = [[title, *_heading(wording.warnings(session), wording.session_facts(session), console)]]
    conversations = [transcript.with_ending(story) for story in session.stories]
    width = transcript.label_width([transcript.speaker(each) for said in conversations for each in said])
    for story, conversation in zip(session.stories, conversations, strict=True):
        section = [[*_title(story), ("  " + wording.in_brief(story), "dim")]]
        section += _conversation(conversation, width, console, everything)
        sections.append(section)
        if content:
            sections += _steps(story, console, everything)
    sections += _hints(wording.hints(session.stories, wants_content=True), console)
    _write_sections(console, sections)


def _write_sections(console: Console, sections: list[list[Line]]) -> None:
    lines: list[Line] = []
    for section in filter(None, sections):
        lines += [[], *section]
    write(console, lines[1:])


def _title(story: Story) -> Line:
    summary = story.summary
    outcome = wording.printable(wording.outcome(summary.outcome, summary.http_status))
    style = f"bold {STYLES.get(summary.outcome, '')}"
    return [(wording.printable(story.request_id), "bold"), ("  ", ""), (outcome, style)]


def _heading(warnings: list[str], facts: Mapping[str, str], console: Console) -> Iterator[Line]:
    for warning in warnings:
        yield from wrapped(console, [("! ", "bold yellow")], warning, "yellow")
    for name, text in facts.items():
        style = {"user": "bold", "error": "red", "feedback": "yellow"}.get(name, "")
        yield from wrapped(console, [(f"{name:<10}", "dim")], text, style)


def _conversation(messages: Sequence[Message], width: int, console: Console, whole: bool) -> Iterator[Line]:
    for message in messages:
        if message.role == "resumed" and message.user_id:
            message = replace(message, text=f"resumed: {message.text}")
        yield from transcript.draw(message, transcript.speaker(message), width, console, whole=whole)


def _steps(story: Story, console: Console, everything: bool) -> Iterator[list[Line]]:
    for span, messages in transcript.steps_with_content(story.spans, repeat=everything):
        section = [fit([(wording.printable(span.name), "bold")], console.width)]
        for message in messages:
            label = wording.printable(message.role)
            section += transcript.draw(message, label, len("assistant"), console, whole=everything)
        yield section


def _hints(hints: list[str], console: Console) -> list[list[Line]]:
    return [list(wrapped(console, [], hint, "dim")) for hint in hints]
