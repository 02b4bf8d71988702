"""The paged queries of server 4."""

from collections.abc import Iterator
from datetime import datetime
from typing import Any, NamedTuple

from bagtag import names
from bagtag.analysis.spans import Span, as_text, json_object
from bagtag.export.sinks.langfuse.attributes import EXACT_KEY, MAX_VALUE_LENGTH
from bagtag.query.backends.langfuse.conditions import Condition
from bagtag.query.backends.langfuse.rows import Row, feedback_spans, to_spans
from bagtag.query.backends.remote import RefusedError, Remote

MAX_PAGES = 100

_OBSERVATIONS = "api/public/v2/observations"
_MAX_EXPANDED_KEYS = 40


class OlderServerError(Exception):
    """The server must be read as version 3. Only the first query raises this."""


class Page(NamedTuple):
    spans: list[Span]
    is_last: bool


class Api:
    def __init__(self, remote: Remote) -> None:
        self._remote = remote
        self._is_version_known = False
        self._fewer_days = [2, 14]
        usual = (names.TAGS, names.MORE_METADATA, names.PAUSE_QUESTION, names.RESUME_ANSWER)
        self._expanded = {EXACT_KEY, *(f"attributes.{name}" for name in usual)}
        """The metadata keys to be sent whole. The server cuts the others."""

    def observations(
        self,
        conditions: list[Condition],
        *,
        since: datetime | None = None,
        until: datetime | None = None,
        only_roots: bool = False,
        in_full: bool = False,
        known: dict[str, str] | None = None,
    ) -> Iterator[Page]:
        """Newest first. Without `in_full`, there is no content and long attributes may be cut."""
        query = {"filter": as_text(conditions), "limit": "1000", "fields": "basic,metadata"}
        if in_full:
            query["fields"] += ",io,model,usage"
        if only_roots:
            query["isRootObservation"] = "true"
        if until is not None:
            query["toStartTime"] = until.isoformat()
        cursors: list[str] = []
        while len(cursors) < MAX_PAGES:
            rows, cursor = self._observations(query, since)
            # Even a light page tells which keys the later ones should expand.
            if self._expand_cut_keys(rows) and in_full:
                continue
            # An empty page is not the end; only a missing cursor is.
            yield Page(to_spans(rows, known), is_last=not cursor)
            if not cursor:
                return
            if cursor in cursors:
                raise ValueError("the pages go round in a circle")
            cursors.append(cursor)
            query["cursor"] = cursor
        self._remote.gave_up(MAX_PAGES, "pages")

    def scores(self, **wanted: str) -> list[Span]:
        """The feedback with this `name`, or in one of these `traceId`s, which commas separate."""
        query = wanted | {"fields": "details,subject", "limit": "100"}
        found = []
        for _ in range(MAX_PAGES):
            try:
                reply = self._remote.get("api/public/v3/scores", params=query).json()
            except RefusedError as error:
                if error.status not in (400, 404):  # Not every server 4 has this route, with these fields.
                    raise
                return []
            found += feedback_spans(reply["data"])
            if not reply["meta"].get("cursor"):
                return found
            query["cursor"] = reply["meta"]["cursor"]
        self._remote.gave_up(MAX_PAGES, "pages of scores")
        return found

    def check_version(self) -> None:
        """Raise `OlderServerError` now, if the first query would."""
        if not self._is_version_known:
            self._observations({"fields": "core", "limit": "1"}, None)

    def _observations(self, query: dict[str, str], since: datetime | None) -> tuple[list[Row], str | None]:
        start = max(self._remote.start, since or self._remote.start)
        more = {"fromStartTime": start.isoformat(), "expandMetadata": ",".join(sorted(self._expanded))}
        try:
            reply = self._remote.get(_OBSERVATIONS, params=query | more).json()
        except RefusedError as error:
            if error.status in (404, 501) and not self._is_version_known:
                raise OlderServerError from None
            if error.status != 422 or not self._fewer_days:
                raise
            self._remote.narrow(self._fewer_days.pop())
            return self._observations(query, since)
        rows, cursor = list(reply["data"]), reply["meta"].get("cursor")
        if not (self._is_version_known or rows or cursor) and self._writes_only_old_tables():
            raise OlderServerError
        self._is_version_known = True
        return rows, cursor

    def _writes_only_old_tables(self) -> bool:
        """A server in legacy write mode accepts these queries, and finds nothing."""
        start = self._remote.start.isoformat()
        try:
            if not self._has_rows("api/public/traces", page="1", fromTimestamp=start):
                return False
            return not self._has_rows(_OBSERVATIONS, fields="core", fromStartTime=start)
        except RefusedError as error:
            if error.status in (404, 422):
                return False
            raise

    def _has_rows(self, path: str, **query: Any) -> bool:
        reply = self._remote.get(path, params=query | {"limit": "1"}).json()
        return bool(reply["data"] or reply["meta"].get("cursor"))

    def _expand_cut_keys(self, rows: list[Row]) -> bool:
        """Whether these rows have cut values that another query would get whole."""
        cut = {
            key
            for row in rows
            for key, value in json_object(row.get("metadata")).items()
            if isinstance(value, str) and len(value) == MAX_VALUE_LENGTH and key.startswith("attributes.")
        }
        room = _MAX_EXPANDED_KEYS - len(self._expanded)
        new = sorted(key for key in cut - self._expanded if len(key) < 100)[:room]
        self._expanded.update(new)
        return bool(new)
