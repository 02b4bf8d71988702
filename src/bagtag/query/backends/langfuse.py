"""Reads Langfuse, server version 4 or 3."""

import json
from collections.abc import Iterator
from datetime import UTC, datetime
from functools import cached_property
from itertools import islice
from typing import Any
from urllib.parse import quote

from langfuse.api import LangfuseAPI, ObservationV2
from langfuse.api.core import ApiError, parse_obj_as

from bagtag import env, names
from bagtag.export.sinks.langfuse import CLOUD, KEYS, address, keys_advice
from bagtag.query.backends.langfuse_spans import parsed, to_span
from bagtag.query.backends.remote import RefusedError, Remote
from bagtag.query.matching import as_text
from bagtag.query.model import BackendError, Filters, Span

MAX_PAGES = 100

_METADATA_KEYS = {names.REQUEST_ID: "request_id", names.PARENT_ID: "parent_id"}
_CUT_AT = 200
_TRACES_AT_ONCE = 50
_MAX_PAGES_OF_TRACES = 10

Condition = dict[str, Any]


class LangfuseReader:
    """The keys come from Langfuse's own variables, and so does the address if `url` is `None`."""

    def __init__(self, url: str | None = None) -> None:
        public_key, secret_key = map(env.text, KEYS)
        if not (public_key and secret_key):
            raise BackendError(f"To read from Langfuse, set {' and '.join(KEYS)} to the project's keys")
        setting, url = address(url, "--url")
        self._remote = Remote(
            "Langfuse", url, setting=setting, example=CLOUD, denied=f"check {keys_advice(setting)}"
        )
        self._remote.auth = (public_key, secret_key)

    @property
    def where(self) -> str:
        return f"{self._remote.name} (since {self._remote.start:%Y-%m-%d}; new spans can take 30 s to appear)"

    def spans(self, request_id: str) -> list[Span]:
        with self._remote.reading(ApiError):
            own = self._server.having(names.REQUEST_ID, request_id)
            return own + self._server.in_traces({span.trace_id for span in own})

    def children(self, request_id: str) -> set[str]:
        with self._remote.reading(ApiError):
            spans = self._server.having(names.PARENT_ID, request_id)
        return {s.request_id for s in spans if s.request_id and s.text(names.PARENT_ID) == request_id}

    def recent(self, filters: Filters) -> Iterator[str]:
        self._remote.start = min(self._remote.start, filters.since or self._remote.start)
        with self._remote.reading(ApiError):
            yield from (span.request_id for span in self._server.recent(filters) if span.request_id)

    def close(self) -> None:
        self._remote.close()

    @cached_property
    def _server(self) -> "_Version4 | _Version3":
        server = _Version4(self._remote)
        try:
            server.api.observations.get_many(from_start_time=datetime.now(UTC), limit=1, fields="core")
        except RefusedError as error:
            if error.status in (404, 501):
                return _Version3(self._remote)
            raise
        return server


class _Version4:
    """Has observations only, each with its own user, tags and metadata."""

    def __init__(self, remote: Remote) -> None:
        self.api = LangfuseAPI(base_url=remote.address, httpx_client=remote, follow_redirects=False)
        self._remote = remote
        self._fewer_days = [2, 14]
        self._expanded = {f"attributes.{names.TAGS}", f"attributes.{names.MORE_METADATA}"}
        self._traces: dict[str, list[Span]] = {}
        self._upcoming: list[str] = []

    def having(self, name: str, value: str) -> list[Span]:
        pages = self._pages([_metadata_is(_METADATA_KEYS[name], value)])
        return [to_span(row, {name: value}) for page in pages for row in page]

    def in_traces(self, trace_ids: set[str]) -> list[Span]:
        while missing := trace_ids - self._traces.keys():
            # The rate limit counts calls, so each also fetches traces that a search is about to want.
            upcoming = (trace_id for trace_id in self._upcoming if trace_id not in self._traces)
            wanted = list(islice(dict.fromkeys((*missing, *upcoming)), _TRACES_AT_ONCE))
            self._traces |= {trace_id: [] for trace_id in wanted}
            for page in self._pages([_condition("stringOptions", "traceId", "any of", wanted)]):
                for span in (to_span(row, {}) for row in page):
                    self._traces.setdefault(span.trace_id, []).append(span)
        return [span for trace_id in trace_ids for span in self._traces[trace_id]]

    def recent(self, filters: Filters) -> Iterator[Span]:
        conditions = _conditions(filters)
        if filters.failed and not (filters.tags or filters.metadata):
            conditions.append(_condition("string", "level", "=", "ERROR"))
        for page in self._pages(conditions, filters.since, "basic,metadata", min(filters.limit * 10, 1000)):
            spans = [to_span(row, {}) for row in page]
            self._upcoming = list(dict.fromkeys(span.trace_id for span in spans))[: filters.limit]
            yield from spans

    def _pages(
        self,
        conditions: list[Condition],
        since: datetime | None = None,
        fields: str = "basic,metadata,io,model,usage",
        limit: int = 1000,
    ) -> Iterator[list[ObservationV2]]:
        cursors: list[str | None] = [None]
        while len(cursors) <= MAX_PAGES:
            try:
                reply = self.api.observations.get_many(
                    filter=json.dumps(conditions),
                    from_start_time=max(self._remote.start, since or self._remote.start),
                    fields=fields,
                    expand_metadata=",".join(sorted(self._expanded)),
                    limit=limit,
                    cursor=cursors[-1],
                )
            except RefusedError as error:
                if error.status != 422 or not self._fewer_days:
                    raise
                self._remote.narrow(self._fewer_days.pop())
                continue
            if cut := _cut_keys(reply.data) - self._expanded:
                self._expanded |= cut
                continue
            yield reply.data
            # An empty page is not the end; only a missing cursor is.
            if not reply.meta.cursor:
                return
            if reply.meta.cursor in cursors:
                raise ValueError("the pages go round in a circle")
            cursors.append(reply.meta.cursor)
        self._remote.gave_up(MAX_PAGES, "pages")


class _Version3:
    """Searches traces, each of which has one set of metadata. The `langfuse` package has dropped this API."""

    def __init__(self, remote: Remote) -> None:
        self._remote = remote
        self._traces: dict[str, list[Span]] = {}

    def having(self, name: str, value: str) -> list[Span]:
        # Where requests share a trace, its metadata names the last, with the one before as its parent.
        trace_ids = {
            trace["id"]
            for key in {_METADATA_KEYS[name], "parent_id"}
            for trace in self._rows("traces", [_metadata_is(key, value)], fromTimestamp=self._remote.start)
            if (trace["metadata"] or {}).get(key) in (value, parsed(value))
        }
        if not trace_ids and name == names.REQUEST_ID:
            trace_ids = self._by_observation(name, value, self._remote.start)
        # A child request that ran inside its parent's trace may have left no mark on the trace.
        return self.in_traces(trace_ids | self._traces.keys())

    def in_traces(self, trace_ids: set[str]) -> list[Span]:
        for trace_id in trace_ids - self._traces.keys():
            trace = self._remote.get(f"api/public/traces/{quote(trace_id, safe='')}").json()
            self._traces[trace_id] = [to_span(_observation(row), {}) for row in trace["observations"]]
        return [span for trace_id in trace_ids for span in self._traces[trace_id]]

    def recent(self, filters: Filters) -> Iterator[Span]:
        since = filters.since or self._remote.start
        for trace in self._rows("traces", _conditions(filters), fromTimestamp=since):
            spans = self.in_traces({trace["id"]})
            if not filters.failed or any(span.status == "error" for span in spans):
                yield from sorted(spans, key=lambda span: span.start, reverse=True)
        # A resume continues a trace that may have begun earlier, and replaces its user and session.
        hints = {
            names.USER_ID: filters.user_id,
            names.SESSION_ID: filters.session_id,
            names.RUN_MODE: "resume" if filters.since else None,
        }
        for name, value in hints.items():
            if value:
                yield from self.in_traces(self._by_observation(name, value, since))
                return

    def _by_observation(self, name: str, value: str, since: datetime) -> set[str]:
        pair = as_text({name: value})[1:-1]
        condition = _condition("stringObject", "metadata", "contains", pair) | {"key": "attributes"}
        try:
            return {row["traceId"] for row in self._rows("observations", [condition], fromStartTime=since)}
        except RefusedError as error:
            if error.status == 404:
                return set()
            raise

    def _rows(self, kind: str, conditions: list[Condition], **bound: datetime) -> Iterator[Any]:
        query = {name: f"{time:%Y-%m-%dT%H:%M:%SZ}" for name, time in bound.items()}
        query |= {"filter": json.dumps(conditions), "limit": "100"}
        for page in range(1, _MAX_PAGES_OF_TRACES + 1):
            reply = self._remote.get(f"api/public/{kind}", params=query | {"page": str(page)}).json()
            yield from reply["data"]
            if page >= reply["meta"]["totalPages"]:
                return
        self._remote.gave_up(_MAX_PAGES_OF_TRACES * 100, kind)


def _observation(row: dict[str, Any]) -> ObservationV2:
    """Server 3 has the same fields as server 4, but spells prices differently."""
    fields = {name: value for name, value in row.items() if not name.endswith("Price")}
    return parse_obj_as(ObservationV2, {"projectId": ""} | fields)


def _cut_keys(rows: list[ObservationV2]) -> set[str]:
    return {
        key
        for row in rows
        for key, value in (row.metadata or {}).items()
        if key.startswith("attributes") and isinstance(value, str) and len(value) >= _CUT_AT
    }


def _condition(kind: str, column: str, operator: str, value: object) -> Condition:
    return {"type": kind, "column": column, "operator": operator, "value": value}


def _metadata_is(key: str, value: str) -> Condition:
    return _condition("stringObject", "metadata", "=", value[:_CUT_AT]) | {"key": key}


def _conditions(filters: Filters) -> list[Condition]:
    """The ids, and one more condition: different spans of a request may meet the others."""
    ids = {"userId": filters.user_id, "sessionId": filters.session_id}
    more = [_condition("arrayOptions", "tags", "any of", [tag]) for tag in filters.tags]
    more += [
        _metadata_is(key, value)
        for key, value in filters.metadata.items()
        # The ids have taken these keys, and `True` may stand for the boolean.
        if key not in ("request_id", "parent_id", "agent_id") and value.lower() not in ("true", "false")
    ]
    return [_condition("string", column, "=", value) for column, value in ids.items() if value] + more[:1]
