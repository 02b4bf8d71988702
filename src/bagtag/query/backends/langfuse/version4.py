"""Server 4, which has only observations, each with its own user, tags and metadata.

Langfuse rations read calls, and cannot be asked for several request ids at once. So a search fetches what
its next requests need together: their other traces, the resumes of their pauses, the spans, and the scores.
"""

from collections.abc import Iterable, Iterator
from datetime import timedelta
from itertools import chain, islice

from bagtag import names
from bagtag.analysis.feedback import spelled
from bagtag.analysis.spans import Span
from bagtag.analysis.summary import is_notable
from bagtag.export.sinks.langfuse.attributes import ID_KEYS
from bagtag.query.backends.langfuse import conditions
from bagtag.query.backends.langfuse.api import Api, Page
from bagtag.query.backends.langfuse.conditions import Condition
from bagtag.query.backends.remote import Remote
from bagtag.query.model import Filters

_TRACES_AT_ONCE = 100
"""More would make the URL longer than some proxies allow."""
_EARLIER_TRACES = timedelta(days=1)
"""How far before a match a search looks for other traces of the same request."""


class Version4:
    def __init__(self, remote: Remote) -> None:
        self._api = Api(remote)
        self._traces: dict[str, list[Span]] = {}
        """The spans and feedback of each trace that has been fetched."""
        self._traces_of: dict[str, set[str]] = {}
        """The traces of each request that a search has fetched."""
        self._resumes_of: dict[str, list[Span]] = {}

    def spans(self, request_id: str) -> list[Span]:
        if request_id in self._traces_of:
            return self.in_traces(self._traces_of[request_id])
        own = self._having(names.REQUEST_ID, request_id, in_full=True)
        # These come last and so win, since the filter has told their id exactly.
        return self.in_traces({span.trace_id for span in own}) + own

    def own_spans(self, request_id: str) -> list[Span]:
        return self._having(names.REQUEST_ID, request_id, in_full=False)

    def children(self, request_id: str) -> list[Span]:
        """In a search, only resumes are wanted."""
        if request_id in self._resumes_of:
            return self._resumes_of[request_id]
        return self._having(names.PARENT_ID, request_id, in_full=False)

    def in_traces(self, trace_ids: set[str]) -> list[Span]:
        missing = iter(sorted(trace_ids - self._traces.keys()))
        while wanted := list(islice(missing, _TRACES_AT_ONCE)):
            pages = self._api.observations([conditions.column_in("traceId", wanted)], in_full=True)
            spans = _spans_in(pages)
            if spans:
                spans += self._api.scores(traceId=",".join(wanted))
            self._traces |= {trace_id: [] for trace_id in wanted}
            for span in spans:
                self._traces.setdefault(span.trace_id, []).append(span)
        return [span for trace_id in trace_ids for span in self._traces[trace_id]]

    def recent(self, filters: Filters) -> Iterator[str]:
        # Many candidates are rejected where the server cannot check all that was asked.
        is_rough = filters.outcome or len(_beside_ids(filters)) > 1
        at_once = filters.limit * 3 if is_rough else filters.limit + filters.limit // 4
        seen: set[str] = set()
        found: dict[str, list[Span]] = {}
        for page in chain(self._candidates(filters), [None]):
            for span in () if page is None else page.spans:
                if span.request_id and span.request_id not in seen and _may_match(span, filters):
                    found.setdefault(span.request_id, []).append(span)
            # One more page costs less than another round of fetching.
            while found and (page is None or len(found) >= filters.limit):
                wanted = list(islice(found, min(at_once, _TRACES_AT_ONCE)))
                spans = [span for request_id in wanted for span in found.pop(request_id)]
                if at_once > 1:  # A single request is about to be shown, and is worth the exact queries.
                    self._fetch(spans)
                seen.update(wanted)
                yield from wanted
                at_once *= 4

    def _having(self, name: str, value: str, *, in_full: bool) -> list[Span]:
        wanted = [conditions.metadata_is(ID_KEYS[name], value)]
        return _spans_in(self._api.observations(wanted, in_full=in_full, known={name: value}))

    def _candidates(self, filters: Filters) -> Iterable[Page]:
        ids = conditions.for_user_and_session(filters)
        others = _beside_ids(filters)

        def pages(wanted: list[Condition]) -> Iterator[Page]:
            return self._api.observations(ids + wanted, since=filters.since, until=filters.until)

        if filters.feedback:
            rated = iter(self._rated_traces(filters))
            chunks = iter(lambda: list(islice(rated, _TRACES_AT_ONCE)), [])
            return chain.from_iterable(pages([conditions.column_in("traceId", chunk)]) for chunk in chunks)
        if len(others) > 1:
            # Different spans of a request may meet different conditions. That is worth knowing only while
            # few requests meet the first, since each must be fetched to tell.
            page = next(pages(others[:1]))
            if page.is_last and len({span.request_id for span in page.spans}) <= filters.limit * 3:
                return [page]
        return pages(others)

    def _rated_traces(self, filters: Filters) -> list[str]:
        """The traces with the first of the wanted ratings, the latest rated first."""
        name, value = next(iter(filters.feedback.items()))
        self._api.check_version()
        scores = self._api.scores() if "," in name else self._api.scores(name=name)
        rated = [
            span.trace_id
            for span in scores
            if span.text(names.FEEDBACK_NAME) == name
            and spelled(span.attributes[names.FEEDBACK_VALUE]) == value
        ]
        return list(dict.fromkeys(rated))

    def _fetch(self, found: list[Span]) -> None:
        """Fetch all that a search will ask about the requests of these spans."""
        traces_of: dict[str, set[str]] = {span.request_id or "": set() for span in found}
        spans = found + [span for span in self._roots_near(found) if span.request_id in traces_of]
        paused = [span for span in spans if span.text(names.RUN_OUTCOME) == "interrupted"]
        if paused:
            spans += self._find_resumes(paused)
        for span in spans:
            traces_of.setdefault(span.request_id or "", set()).add(span.trace_id)
        self._traces_of |= traces_of
        self.in_traces({span.trace_id for span in spans})

    def _roots_near(self, found: list[Span]) -> list[Span]:
        """One span of each recent trace of the same users. A request has several if it was tried again."""
        users = {span.text(names.USER_ID) or "" for span in found}
        wanted = []
        if all(users) and len("".join(users).encode()) < 1500:
            wanted.append(conditions.column_in("userId", sorted(users)))
        since = min(span.start for span in found) - _EARLIER_TRACES
        return next(self._api.observations(wanted, since=since, only_roots=True)).spans

    def _find_resumes(self, paused: list[Span]) -> list[Span]:
        """The runs that continue these, and those that continue them in turn."""
        wanted = [conditions.attribute_is(names.RUN_MODE, "resume")]
        page = next(self._api.observations(wanted, since=min(span.start for span in paused)))
        if not page.is_last:
            return []  # Each pause is then asked about by itself.
        request_ids = {span.request_id or "" for span in paused}
        resumes = []
        for span in sorted(page.spans, key=lambda span: span.start):
            if span.request_id in request_ids or span.text(names.PARENT_ID) in request_ids:
                resumes.append(span)
                request_ids.add(span.request_id or "")
        self._resumes_of |= dict.fromkeys(request_ids, resumes)
        return resumes


def _beside_ids(filters: Filters) -> list[Condition]:
    return conditions.for_runs(filters) + conditions.for_labels(filters)


def _spans_in(pages: Iterable[Page]) -> list[Span]:
    return [span for page in pages for span in page.spans]


def _may_match(span: Span, filters: Filters) -> bool:
    """Whether this row is reason enough to fetch its request."""
    if filters.failed:
        # An error inside a run fails the request only if it fails the run, whose row then has it too.
        in_run = span.parent_span_id and span.attributes.keys() & {names.AGENT_ID, names.FRAMEWORK}
        return not in_run or names.RUN_MODE in span.attributes
    return not filters.notable or is_notable([span])
