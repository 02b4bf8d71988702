"""Server 3, and server 4 in its legacy write mode. These search traces, each with one set of metadata."""

import json
from collections.abc import Iterator
from datetime import datetime
from urllib.parse import quote

from bagtag import names
from bagtag.analysis.spans import Span, as_text
from bagtag.export.sinks.langfuse.attributes import ID_KEYS
from bagtag.query.backends.langfuse import conditions
from bagtag.query.backends.langfuse.conditions import Condition
from bagtag.query.backends.langfuse.rows import Row, feedback_spans, parsed, to_spans
from bagtag.query.backends.remote import RefusedError, Remote
from bagtag.query.model import Filters

_PAGE_SIZE = 100
_MAX_PAGES = 10


class Version3:
    def __init__(self, remote: Remote) -> None:
        self._remote = remote
        self._traces: dict[str, list[Span]] = {}

    def spans(self, request_id: str) -> list[Span]:
        trace_ids = self._traces_naming(request_id, "request_id", "parent_id")
        if not trace_ids:
            trace_ids = self._by_observation(names.REQUEST_ID, request_id, self._remote.start)
        return self.in_traces(trace_ids | self._traces.keys())

    own_spans = spans

    def children(self, request_id: str) -> list[Span]:
        # A child request that ran inside its parent's trace may have left no mark on the trace.
        trace_ids = self._traces_naming(request_id, ID_KEYS[names.PARENT_ID])
        return self.in_traces(trace_ids | self._traces.keys())

    def in_traces(self, trace_ids: set[str]) -> list[Span]:
        for trace_id in trace_ids - self._traces.keys():
            try:
                trace = self._remote.get(f"api/public/traces/{quote(trace_id, safe='')}").json()
            except RefusedError as error:
                if error.status != 404:
                    raise
                trace = {"observations": []}
            self._traces[trace_id] = to_spans(trace["observations"]) + feedback_spans(trace.get("scores", ()))
        return [span for trace_id in trace_ids for span in self._traces[trace_id]]

    def recent(self, filters: Filters) -> Iterator[str]:
        return (span.request_id for span in self._recent_spans(filters) if span.request_id)

    def _recent_spans(self, filters: Filters) -> Iterator[Span]:
        since = filters.since or self._remote.start
        # Requests that share a trace overwrite each other's metadata, so only one label narrows the search.
        wanted = conditions.for_user_and_session(filters) + conditions.for_labels(filters)[:1]
        for trace in self._rows("traces", wanted, fromTimestamp=since, toTimestamp=filters.until):
            spans = self.in_traces({trace["id"]})
            if not filters.failed or any(span.status == "error" for span in spans):
                yield from sorted(spans, key=lambda span: span.start, reverse=True)
        # A resume continues a trace that may have begun earlier, and may replace its user and session.
        hints = {names.USER_ID: filters.user_id, names.SESSION_ID: filters.session_id}
        if filters.since:
            hints[names.RUN_MODE] = "resume"
        for name, value in hints.items():
            if value:
                yield from self.in_traces(self._by_observation(name, value, since))
                return

    def _traces_naming(self, request_id: str, *keys: str) -> set[str]:
        """Where requests share a trace, its metadata names the last, with the one before as its parent."""
        trace_ids = set()
        for key in keys:
            wanted = [conditions.metadata_is(key, request_id)]
            for trace in self._rows("traces", wanted, fromTimestamp=self._remote.start):
                if (trace["metadata"] or {}).get(key) in (request_id, parsed(request_id)):
                    trace_ids.add(trace["id"])
        return trace_ids

    def _by_observation(self, name: str, value: str, since: datetime) -> set[str]:
        wanted = [conditions.metadata_contains("attributes", as_text({name: value})[1:-1])]
        try:
            return {row["traceId"] for row in self._rows("observations", wanted, fromStartTime=since)}
        except RefusedError as error:
            if error.status == 404:
                return set()
            raise

    def _rows(self, kind: str, wanted: list[Condition], **bounds: datetime | None) -> Iterator[Row]:
        query = {name: time.isoformat() for name, time in bounds.items() if time}
        query |= {"filter": json.dumps(wanted), "limit": str(_PAGE_SIZE)}
        for page in range(1, _MAX_PAGES + 1):
            reply = self._remote.get(f"api/public/{kind}", params=query | {"page": str(page)}).json()
            yield from reply["data"]
            if page >= reply["meta"]["totalPages"]:
                return
        self._remote.gave_up(_MAX_PAGES * _PAGE_SIZE, kind)
