"""Finds a request that another process served, in the back ends that this one sends to."""

from collections.abc import Iterable
from contextlib import closing
from typing import NamedTuple

import httpcore  # noqa: F401 (httpx loads it late, and a fork during an import hangs the child)
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import ReadableSpan

from bagtag.analysis.spans import Span
from bagtag.export.errors import ExportError
from bagtag.export.provider import Pipeline
from bagtag.export.sinks.langfuse.sink import LangfuseSink
from bagtag.query.backends.langfuse import LangfuseReader
from bagtag.query.backends.sqlite import LocalReader
from bagtag.query.model import BackendError
from bagtag.scores.rating import Rating
from bagtag.scores.targets import Target

_MAX_PROJECTS = 3
"""With no tenant, spans go to every client's project, so any few of them will do."""


class Found(NamedTuple):
    targets: list[Target]
    places: list[str]
    """Where it looked."""
    problems: list[str]
    """Why it could not look somewhere."""


def look_up(pipeline: Pipeline, rating: Rating) -> Found:
    found = Found([], [], [])
    for sink in pipeline.destinations():
        if sink.kind == "local":
            try:
                with closing(LocalReader(sink.address)) as local:
                    found.places.append(local.where)
                    found.targets.extend(_targets(local.spans(rating.request_id), rating))
            except BackendError as error:
                found.problems.append(str(error))
    for sink in pipeline.sinks:
        if isinstance(sink, LangfuseSink):
            try:
                _look_in_langfuse(sink, rating, found)
            except (BackendError, ExportError) as error:
                found.problems.append(str(error))
    return found


def _look_in_langfuse(sink: LangfuseSink, rating: Rating, found: Found) -> None:
    feedback = ReadableSpan(
        f"feedback {rating.name}", resource=Resource.get_empty(), attributes=rating.attributes(None)
    )
    for project in sink.projects_for(feedback)[:_MAX_PROJECTS]:
        with closing(LangfuseReader(project=project)) as reader:
            found.places.append(reader.where)
            found.targets.extend(_targets(reader.own_spans(rating.request_id), rating))


def _targets(spans: Iterable[Span], rating: Rating) -> list[Target]:
    targets = []
    for span in spans:
        if span.request_id == rating.request_id:
            end = int(span.end.timestamp() * 1e9)
            try:
                targets.append(Target.of(int(span.trace_id, 16), int(span.span_id, 16), end, span.attributes))
            except ValueError:
                continue  # Langfuse also holds what was not sent by OpenTelemetry.
    return targets
