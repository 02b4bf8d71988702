"""Draws a story as one HTML page that loads nothing else."""

from base64 import b64encode
from collections.abc import Iterator, Mapping
from datetime import UTC
from hashlib import sha256
from importlib.resources import files
from typing import Any

from jinja2 import Environment, StrictUndefined

from bagtag.cli import wording
from bagtag.cli.waterfall import Axis, Row, lay_out
from bagtag.query import Story
from bagtag.query.matching import as_text


def render_page(story: Story) -> str:
    """Times are in UTC, since the page's reader may be anywhere."""
    top, axis = lay_out(story)
    rows = list(_flatten(top))
    template, style, script = (
        files(__name__).joinpath(f"page.{kind}").read_text("utf-8") for kind in ("html", "css", "js")
    )
    environment = Environment(
        autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    return environment.from_string(template).render(
        story=story,
        facts=wording.facts(story, UTC),
        wording=wording,
        rows=rows,
        axis=axis,
        details=[_details(row, axis) for row, _ in rows],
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


def _details(row: Row, axis: Axis) -> list[tuple[str, list[tuple[str, str]]]]:
    """Titled sections of names and values."""
    span = row.span
    main = {
        "error": span and span.error,
        "duration": wording.duration(row.duration),
        "started": f"{wording.moment(row.start, UTC)} (+{wording.duration(row.start - axis.start)})",
    }
    if span is None:
        return [(row.name, _pairs(main | {"resumed": wording.moment(row.end, UTC)}))]
    main |= {
        "tokens": row.tokens and wording.tokens(*row.tokens[:2]),
        "service": wording.service(span),
        "trace": span.trace_id,
        "span": span.span_id,
        "links": "\n".join(f"span {link.span_id} of trace {link.trace_id}" for link in span.links) or None,
    }
    sections = [(row.name, _pairs(main)), ("Attributes", _pairs(dict(sorted(span.attributes.items()))))]
    for event in span.events:
        sections.append(
            (f"Event: {event.name}", _pairs({"at": wording.moment(event.time, UTC), **event.attributes}))
        )
    return [section for section in sections if section[1]]


def _pairs(values: Mapping[str, Any]) -> list[tuple[str, str]]:
    return [(name, as_text(value)) for name, value in values.items() if value is not None]
