"""Posts spans and scores to any number of Langfuse projects, over shared connections."""

import json
import uuid
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any, NamedTuple

from opentelemetry.sdk.trace import ReadableSpan

from bagtag import names
from bagtag.compat.otel_spans import attributes_of
from bagtag.export.errors import Advice, ExportError, Retry
from bagtag.export.sinks.langfuse import attributes as langfuse
from bagtag.export.sinks.langfuse.mapper import Mapper
from bagtag.export.sinks.otlp.encoding import EncodedSpan, Encoder, request_of
from bagtag.export.sinks.otlp.http import HttpClient
from bagtag.settings.langfuse import OTLP_PATH, Project

_SCORE_IDS = uuid.UUID("3f0c6f1e-6a52-4f0b-9d55-0b7a1c2e8d41")
_ENVIRONMENTS = (langfuse.ENVIRONMENT, "deployment.environment.name", "deployment.environment")


class Score(NamedTuple):
    data: bytes
    """A `score-create` event, as JSON."""


Item = EncodedSpan | Score


class Poster:
    def __init__(self, mapper: Mapper) -> None:
        self.client = HttpClient()
        self._mapper = mapper
        self._encoder = Encoder()

    def encode(self, span: ReadableSpan) -> Item:
        """The span as Langfuse is to get it. Feedback becomes a score."""
        if names.FEEDBACK_REQUEST_ID in attributes_of(span):
            event = _score_event(span, self._mapper.deployment.get(langfuse.ENVIRONMENT))
            return Score(json.dumps(event).encode())
        attributes, is_root = self._mapper.for_project(span)
        return self._encoder.encode(span, attributes, without_parent=is_root)

    def encode_with_size(self, span: ReadableSpan) -> tuple[Item, int]:
        item = self.encode(span)
        return item, len(item.data)

    def post(self, project: Project, items: Sequence[Item]) -> None:
        """Raises `ExportError`. It is safe to post again, since Langfuse replaces what has the same id."""
        spans = [item for item in items if isinstance(item, EncodedSpan)]
        scores = [item for item in items if isinstance(item, Score)]
        if spans:
            self.client.export(_spans_url(project), _headers(project), request_of(spans), _advice(project))
        if scores:
            self._post_scores(project, scores)

    def check(self, project: Project) -> str | None:
        return self.client.check(_spans_url(project), _headers(project), _advice(project))

    def _post_scores(self, project: Project, scores: list[Score]) -> None:
        """The route for single scores would use up the project's small allowance of read calls."""
        url = f"{project.base_url}/api/public/ingestion"
        headers = _headers(project) | {"content-type": "application/json"}
        body = b'{"batch":[' + b",".join(score.data for score in scores) + b"]}"
        try:
            reply = self.client.post(url, headers, body, _advice(project))
        except ExportError as error:
            if error.retry is Retry.NEVER and not error.divisible:
                error.rejected = len(scores)  # The spans of this batch have arrived.
            raise
        try:
            statuses = [int(error["status"]) for error in json.loads(reply.data).get("errors", ())]
        except (ValueError, LookupError, TypeError, AttributeError):
            problem = f"its answer to a score makes no sense; check {project.address_setting}"
            raise ExportError(problem, rejected=len(scores)) from None
        if any(status >= 500 or status == 429 for status in statuses):
            raise ExportError("it could not store a score", retry=Retry.FEW_TIMES)
        if statuses:
            raise ExportError(f"it refused a score (HTTP {statuses[0]})", rejected=len(statuses))


def _spans_url(project: Project) -> str:
    return f"{project.base_url}{OTLP_PATH}/v1/traces"


def _headers(project: Project) -> dict[str, str]:
    return {"authorization": project.authorization, "x-langfuse-ingestion-version": "4"}


def _advice(project: Project) -> Advice:
    return Advice(address=project.address_setting, credentials=project.advice)


def _score_event(span: ReadableSpan, default_environment: str | None) -> dict[str, Any]:
    attributes = attributes_of(span)
    # A score does not take its trace's environment, so it is found as the server finds a span's.
    found = [source.get(name) for name in _ENVIRONMENTS for source in (attributes, span.resource.attributes)]
    environment = found[0] or found[1] or default_environment or next(filter(None, found), None)
    rated = {
        name: attributes[name]
        for name in (names.FEEDBACK_REQUEST_ID, names.FEEDBACK_USER_ID, names.TENANT)
        if name in attributes
    }
    name, value = attributes[names.FEEDBACK_NAME], attributes[names.FEEDBACK_VALUE]
    score = {
        # The same id replaces the score.
        "id": uuid.uuid5(_SCORE_IDS, json.dumps([rated, name, environment])).hex,
        "traceId": f"{span.context.trace_id:032x}",
        "name": name,
        "value": int(value) if isinstance(value, bool) else value,
        "dataType": _data_type(value),
        "environment": environment or "default",
        "metadata": {langfuse.EXACT_KEY: json.dumps(rated)},
    }
    if names.FEEDBACK_COMMENT in attributes:
        score["comment"] = attributes[names.FEEDBACK_COMMENT]
    time = datetime.fromtimestamp((span.start_time or 0) / 1e9, UTC)
    return {"id": uuid.uuid4().hex, "type": "score-create", "timestamp": time.isoformat(), "body": score}


def _data_type(value: object) -> str:
    if isinstance(value, bool):
        return "BOOLEAN"
    return "CATEGORICAL" if isinstance(value, str) else "NUMERIC"
