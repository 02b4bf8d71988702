"""Draws a request or a session as one HTML page that loads nothing else."""

from base64 import b64encode
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC
from hashlib import sha256
from importlib.resources import files
from typing import NamedTuple

from jinja2 import Environment, StrictUndefined

from bagtag import names
from bagtag.analysis.spans import as_text
from bagtag.cli import transcript, wording
from bagtag.cli.waterfall import Axis, Row, lay_out
from bagtag.query import Message, Session, Story
from bagtag.query.conversation import step_input, step_output

_DRAWN_AS_MESSAGES = (
    names.INPUT_MESSAGES,
    names.OUTPUT_MESSAGES,
    names.SYSTEM_INSTRUCTIONS,
    names.TOOL_DEFINITIONS,
    names.TOOL_ARGUMENTS,
    names.TOOL_RESULT,
    names.RETRIEVAL_DOCUMENTS,
    names.PAUSE_QUESTION,
    names.RESUME_ANSWER,
)


@dataclass(frozen=True)
class _Card:
    """One request on the page."""

    story: Story
    rows: list[tuple[Row, int]]
    """Each with its depth."""
    axis: Axis


class _Section(NamedTuple):
    """A part of the panel that opens beside a row."""

    title: str
    look: str
    """`facts`, `messages`, or `folded` for facts that are shown only on request."""
    pairs: list[tuple[str, str]]


def render_page(found: Story | Session) -> str:
    """Times are in UTC, since the page's reader may be anywhere."""
    if isinstance(found, Session):
        title, stories, facts = found.session_id, found.stories, wording.session_facts(found, UTC)
    else:
        title, stories, facts = found.request_id, (found,), wording.facts(found, UTC)
    cards = []
    for story in stories:
        top, axis = lay_out(story)
        cards.append(_Card(story, list(_flatten(top)), axis))
    template, style, script = (
        files(__name__).joinpath(f"page.{kind}").read_text("utf-8") for kind in ("html", "css", "js")
    )
    environment = Environment(
        autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    return environment.from_string(template).render(
        title=wording.printable(title),
        is_session=isinstance(found, Session),
        facts=facts,
        warnings=wording.warnings(found),
        hints=wording.hints(stories, wants_content=isinstance(found, Session)),
        cards=cards,
        details=[_details(row, card.axis) for card in cards for row, _ in card.rows],
        wording=wording,
        speaker=transcript.speaker,
        utc=UTC,
        style=style,
        script=script,
        script_hash=b64encode(sha256(script.encode()).digest()).decode(),
    )


def _flatten(top: list[Row]) -> Iterator[tuple[Row, int]]:
    stack = [(row, 0) for row in reversed(top)]
    while stack:
        row, depth = stack.pop()
        yield row, depth
        stack += [(child, depth + 1) for child in reversed(row.children)]


def _details(row: Row, axis: Axis) -> list[_Section]:
    span = row.span
    main = {
        "error": span and span.error,
        "duration": wording.duration(row.duration),
        "started": f"{wording.moment(row.start, UTC)} (+{wording.duration(row.start - axis.start)})",
    }
    if span is None:
        return [_Section(row.name, "facts", _pairs(main | {"resumed": wording.moment(row.end, UTC)}))]
    main |= {
        "tokens": row.tokens and wording.tokens(row.tokens.input, row.tokens.output),
        "service": wording.service(span),
    }
    ids = {
        "trace": span.trace_id,
        "span": span.span_id,
        "links": "\n".join(f"span {link.span_id} of trace {link.trace_id}" for link in span.links) or None,
    }
    attributes = dict(sorted(span.attributes.items()))
    content = {name: attributes.pop(name) for name in _DRAWN_AS_MESSAGES if name in attributes}
    sections = [
        _Section(row.name, "facts", _pairs(main)),
        _Section("Input", "messages", _messages(step_input(span))),
        _Section("Output", "messages", _messages(step_output(span))),
        _Section("Attributes", "facts", _pairs(ids) + _pairs(attributes)),
    ]
    for event in span.events:
        values = {"at": wording.moment(event.time, UTC), **event.attributes}
        sections.append(_Section(f"Event: {event.name}", "facts", _pairs(values)))
    sections.append(_Section("Content as it was recorded", "folded", _pairs(content)))
    return [section for section in sections if section.pairs]


def _messages(messages: Sequence[Message]) -> list[tuple[str, str]]:
    return [(message.role, message.text) for message in messages]


def _pairs(values: Mapping[str, object]) -> list[tuple[str, str]]:
    return [(name, as_text(value)) for name, value in values.items() if value is not None]
