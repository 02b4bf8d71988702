"""Decides which spans in the local store are a person's, a tenant's or too old, and erases them."""

import sqlite3
from collections import defaultdict, deque
from contextlib import closing
from dataclasses import dataclass
from datetime import datetime

from bagtag import names
from bagtag.analysis.feedback import is_feedback
from bagtag.analysis.spans import Span, SpanRef, as_text, first_text
from bagtag.analysis.uses import split_uses
from bagtag.export.sinks.sqlite import erasure, schema
from bagtag.export.sinks.sqlite.database import Database
from bagtag.query import progress
from bagtag.query.backends.sqlite import LocalReader
from bagtag.query.matching import resumes_of
from bagtag.query.model import BackendError
from bagtag.query.story import spans_of

_NAMES_OF_USER = (names.USER_ID, names.PAUSED_USER_ID, names.FEEDBACK_USER_ID)


@dataclass(frozen=True)
class Subject:
    """Whom or what to forget. A request must meet every field that is set."""

    user_id: str | None
    tenant: str | None
    before: datetime | None

    def covers(self, spans: list[Span]) -> bool:
        """Whether these spans are of the tenant and old enough. The user is not looked at."""
        work = [span for span in spans if not is_feedback(span)] or spans
        if self.before is not None and any(span.start >= self.before for span in work):
            return False
        tenants = {as_text(span.metadata["tenant"]) for span in work if "tenant" in span.metadata}
        return self.tenant is None or self.tenant in tenants

    def is_named_by(self, span: Span) -> bool:
        return self.user_id is None or any(span.text(name) == self.user_id for name in _NAMES_OF_USER)


class Erasure:
    """What must go from the store that `reader` sees. Making one changes nothing."""

    def __init__(self, reader: LocalReader, subject: Subject) -> None:
        self._reader = reader
        self._subject = subject
        self._spans: dict[str, set[SpanRef] | None] = {}
        """By the key of a bundle. `None` stands for all of its spans."""
        self._trace_ids: set[str] = set()
        self._uses: set[SpanRef] = set()

        wanted = [(name, subject.user_id) for name in _NAMES_OF_USER if subject.user_id]
        if not wanted and subject.tenant:
            wanted = [(names.METADATA_PREFIX + "tenant", subject.tenant)]
        keys = reader.keys_that_may_have(wanted, subject.before)
        for key in progress.tracked(keys, "Looking for what to erase", len(keys)):
            if key.startswith(schema.REQUEST):
                self._examine_request(key.removeprefix(schema.REQUEST))
            else:
                self._examine_loose_spans(key)

    @property
    def requests(self) -> int:
        return len(self._uses)

    def carry_out(self) -> None:
        """Even with nothing to remove, the file is rebuilt: it may hold the remains of earlier removals."""
        path = self._reader.path
        with self._reader.reading():
            if not schema.is_store(path):
                return
        # Only an up-to-date store knows which traces still have a request.
        self._reader.catch_up()
        self._reader.close()
        progress.report("Erasing")
        with self._reader.reading(), closing(Database(path)) as database:
            database.write(self._erase)
            try:
                progress.report("Rebuilding the file")
                database.run(erasure.rebuild)
                database.run(erasure.empty_log)
            except schema.StoreError as error:
                raise BackendError(
                    f"The requests are removed, but their bytes may still be in the file: {error}."
                    " Run the same command again to finish"
                ) from error

    def _erase(self, db: sqlite3.Connection) -> None:
        erasure.erase(db, self._spans)
        erasure.erase_abandoned_traces(db, self._trace_ids)

    def _examine_request(self, request_id: str) -> None:
        spans = spans_of(self._reader, request_id)
        uses = split_uses(spans)
        chosen = [(use, self._chosen_in(use)) for use in uses]
        named = [len(part) == len(use) for use, part in chosen if first_text(use, names.USER_ID)]
        # What ran before the user was identified is theirs too, unless it could be another user's.
        takes_anonymous = self._subject.user_id is not None and bool(named) and all(named)
        waiting: deque[tuple[str, list[Span]]] = deque()
        for use, part in chosen:
            if part:
                waiting.append((request_id, part))
            elif takes_anonymous:
                waiting.append((request_id, use))

        in_a_use = {span.ref for use in uses for span in use}
        for span in spans:
            is_stray = is_feedback(span) and span.ref not in in_a_use
            if is_stray and self._subject.is_named_by(span) and self._subject.covers([span]):
                self._add(schema.key_of(request_id), [span])

        if waiting and sum(len(part) for _, part in waiting) == len(in_a_use):
            self._spans[schema.key_of(request_id)] = None
        while waiting:
            name, part = waiting.popleft()
            self._take(name, part)
            for child, use in resumes_of(self._reader, name, part):
                if _identity(use) not in self._uses:
                    waiting.append((child, use))

    def _chosen_in(self, use: list[Span]) -> list[Span]:
        if not self._subject.covers(use):
            return []
        first_named = next((span for span in use if span.text(names.USER_ID)), use[0])
        if self._subject.is_named_by(first_named):
            return use
        # The person resumed someone else's pause under the same id, and the rest is not theirs.
        return _with_descendants([span for span in use if self._subject.is_named_by(span)], use)

    def _examine_loose_spans(self, key: str) -> None:
        spans = self._reader.bundle(key)
        subject = self._subject
        if subject.user_id is None and subject.tenant is None:
            # An old span may be above a request that is still active, so this goes by the trace.
            if subject.covers(spans):
                self._trace_ids.add(key.removeprefix(schema.TRACE))
        elif chosen := [span for span in spans if subject.is_named_by(span) and subject.covers([span])]:
            self._add(key, _with_descendants(chosen, spans))

    def _take(self, request_id: str, spans: list[Span]) -> None:
        own = [span for span in spans if span.request_id or is_feedback(span)]
        self._uses.add(_identity(spans))
        self._add(schema.key_of(request_id), own)
        self._trace_ids.update(span.trace_id for span in own)
        # Spans above the request may be above others too, so they go only with the trace's last request.
        for span in _with_descendants(own, spans):
            if not (span.request_id or is_feedback(span)):
                self._add(schema.TRACE + span.trace_id, [span])

    def _add(self, key: str, spans: list[Span]) -> None:
        refs = self._spans.setdefault(key, set())
        if refs is not None:
            refs.update(span.ref for span in spans)


def _identity(use: list[Span]) -> SpanRef:
    return next((span for span in use if span.request_id), use[0]).ref


def _with_descendants(chosen: list[Span], spans: list[Span]) -> list[Span]:
    children = defaultdict(list)
    for span in spans:
        children[span.trace_id, span.parent_span_id].append(span)
    found = list(chosen)
    for span in found:
        found += children.pop(span.ref, ())
    return list({span.ref: span for span in found}.values())
