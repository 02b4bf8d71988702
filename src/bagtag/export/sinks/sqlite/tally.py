"""Works out a bundle's rows in `usage` and `tools`.

Each use of a request id has a row in `usage` for each agent, model and price class in it. They all repeat
who asked, and only the first has the `duration`, so counting durations counts requests. `first_of_agent`
and `first_of_model` do the same for those keys. Durations are microseconds, and lists of them are joined
with commas. `labels` is null where it would equal the bundle's. A row of `tools` has the `part` of its
use's first row.
"""

import sqlite3
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Sequence
from datetime import timedelta
from operator import add
from typing import NamedTuple

from bagtag import names
from bagtag.analysis.calls import PRICE_PERIOD, PRICE_STEPS, PriceClass, Tokens, model_calls, price_class
from bagtag.analysis.feedback import spelled
from bagtag.analysis.spans import TENANT, in_order
from bagtag.analysis.summary import summarize
from bagtag.analysis.uses import split_uses
from bagtag.export.sinks.sqlite import labels
from bagtag.export.sinks.sqlite.chunks import STATUS_ERROR, StoredSpan
from bagtag.export.sinks.sqlite.digest import Kind, kinds_of, text_of

UNKNOWN_USAGE = 0
"""In `usage.price`: calls that succeeded and reported no usage. Null is for calls that are not billed."""

_PERIOD_NANOSECONDS = PRICE_PERIOD * 10**9


class Use(NamedTuple):
    """One caller's use of a request id."""

    spans: Sequence[StoredSpan]
    kinds: Sequence[Kind]
    labels: set[str]
    request: tuple[str | None, str | None, str | None, int, str]
    """The user, tenant, session, start and outcome."""
    duration: int


class Tally(NamedTuple):
    labels: set[str]
    uses: list[Use] | None
    """`None` if the request was not added up."""


def tally(spans: Sequence[StoredSpan], *, may_wait: bool = False) -> Tally:
    """`spans` is all that a request's bundle holds.

    With `may_wait`, a request is not added up while a run's span is still to come.
    """
    span_ids = {span.span_id for span in spans}
    if len(span_ids) < len(spans):
        spans = list({(span.trace_id, span.span_id): span for span in spans}.values())
    kinds = kinds_of(spans)
    all_labels, stamps = _labels_of(spans, kinds)

    is_plain = True
    for span, kind in zip(spans, kinds, strict=False):
        if not kind.is_plain:
            is_plain = False
        elif span.parent_span_id not in span_ids:
            is_orphan = kind.is_step and span.parent_span_id is not None
            if is_orphan and may_wait:
                return Tally(all_labels, None)
            if is_orphan or span.status_code == STATUS_ERROR:
                is_plain = False
    if is_plain and (use := _plain_use(spans, kinds, all_labels, stamps)):
        return Tally(all_labels, [use])
    return Tally(all_labels, _all_uses(spans, all_labels))


def _labels_of(spans: Sequence[StoredSpan], kinds: Sequence[Kind]) -> tuple[set[str], list[StoredSpan]]:
    """The labels that follow from each span by itself, and the spans whose values differ from the last."""
    found: set[str] = set()
    stamps = []
    trace_id = label_names = label_values = None
    for span, kind in zip(spans, kinds, strict=False):
        # The spans of a request nearly always agree.
        values = kind.label_values(span.attributes)
        if values != label_values or kind.label_names != label_names:
            label_names, label_values = kind.label_names, values
            labels.add_attributes(found, label_names, values)
            stamps.append(span)
        if span.trace_id != trace_id:
            trace_id = span.trace_id
            found.add(labels.of_trace(trace_id))
        if span.status_code == STATUS_ERROR:
            found |= {labels.MAY_HAVE_FAILED, labels.NOTABLE}
        elif kind.is_notable:
            found.add(labels.NOTABLE)
    return found, stamps


def _plain_use(
    spans: Sequence[StoredSpan], kinds: Sequence[Kind], all_labels: set[str], stamps: list[StoredSpan]
) -> Use | None:
    """What `_all_uses` would say of a request that simply completed, or `None` unless it is one person's.

    Nearly every request is such a one, and the general rules would make writing it several times dearer.
    """
    people = {
        (text_of(get(names.USER_ID)), text_of(get(TENANT)), text_of(get(names.SESSION_ID)))
        for get in [span.attributes.get for span in stamps]
    }
    if len(people) != 1:
        return None
    periods = sorted([(span.start, span.end) for span in spans])
    worked = worked_until = 0
    for start, end in periods:
        if end > worked_until and end > start:
            worked += end // 1000 - max(start, worked_until) // 1000
            worked_until = end
    return Use(spans, kinds, all_labels, (*people.pop(), periods[0][0], "completed"), worked)


def _all_uses(spans: Sequence[StoredSpan], all_labels: set[str]) -> list[Use]:
    """The uses by the rules of `find`. Their outcomes and feedback are added to `all_labels`."""
    stored = {(span.trace_id, span.span_id): span for span in spans}
    uses = []
    for read in split_uses(in_order(span.to_span() for span in spans)):
        summary = summarize("", read)
        own = [stored[span.ref] for span in read if span.request_id]
        kinds = kinds_of(own)
        own_labels, _ = _labels_of(own, kinds)
        own_labels.add(labels.label("outcome", summary.outcome))
        for feedback in summary.feedback:
            own_labels.add(labels.label(f"feedback.{feedback.name}", spelled(feedback.value)))
        all_labels |= own_labels
        request = (
            text_of(summary.user_id),
            text_of(summary.metadata.get("tenant")),
            text_of(summary.session_id),
            min(span.start for span in own),
            text_of(summary.outcome) or "",
        )
        uses.append(Use(own, kinds, own_labels, request, summary.duration // timedelta(microseconds=1)))
    return uses


class _Timed:
    """Some runs or calls."""

    __slots__ = ("failed", "times", "tokens")

    def __init__(self) -> None:
        self.failed = 0
        self.times: list[str] = []
        self.tokens = [0, 0, 0, 0, 0]
        """The totals, in the order of `Tokens`."""

    def add(self, span: StoredSpan) -> None:
        self.times.append(str((span.end - span.start) // 1000) if span.end > span.start else "0")
        if span.status_code == STATUS_ERROR:
            self.failed += 1


_NOTHING = _Timed()


class Rows:
    """Collects the rows of many bundles, to insert them together."""

    def __init__(self, number_class: Callable[[PriceClass], int]) -> None:
        self._number_class = number_class
        self._class_numbers: dict[object, int] = {}
        self._usage: list[tuple[object, ...]] = []
        self._tools: list[tuple[object, ...]] = []

    def add(self, bundle: int, uses: list[Use], *, with_labels: bool = False) -> None:
        first_row = len(self._usage)
        for use in uses:
            if labels.NOTABLE in use.labels:
                own_labels = labels.joined(use.labels) if with_labels or len(uses) > 1 else None
                self._add_use(bundle, len(self._usage) - first_row, use, own_labels)

    def insert(self, db: sqlite3.Connection, database: str = "main") -> None:
        db.executemany(f"INSERT INTO {database}.usage VALUES ({', '.join('?' * 24)})", self._usage)
        db.executemany(f"INSERT INTO {database}.tools VALUES (?, ?, ?, ?, ?, ?)", self._tools)
        self._usage, self._tools = [], []

    def _add_use(self, bundle: int, part: int, use: Use, own_labels: str | None) -> None:
        runs_of: defaultdict[str | None, _Timed] = defaultdict(_Timed)
        tools: defaultdict[str, _Timed] = defaultdict(_Timed)
        for span, kind in zip(use.spans, use.kinds, strict=False):
            if kind.is_run:
                runs_of[kind.agent].add(span)
            if kind.tool is not None:
                tools[kind.tool].add(span)
        for tool, calls in tools.items():
            self._tools.append((bundle, part, tool, len(calls.times), calls.failed, ",".join(calls.times)))

        parts = self._calls_by_price(use)
        for agent in runs_of.keys() - [agent for agent, _, _ in parts]:
            parts[agent, None, None] = _NOTHING
        # A request with no run and no model call still has a row, by which it is counted.
        parts = parts or {(None, None, None): _NOTHING}
        duration: int | None = use.duration
        agents_seen, models_seen = set(), set()
        for (agent, model, price), calls in parts.items():
            runs = runs_of.pop(agent, _NOTHING)
            self._usage.append(
                (
                    bundle,
                    part,
                    *use.request,
                    duration,
                    price,
                    len(calls.times),
                    *calls.tokens,
                    agent,
                    int(agent not in agents_seen),
                    runs.failed,
                    ",".join(runs.times) or None,
                    model,
                    int(model not in models_seen),
                    calls.failed,
                    ",".join(calls.times) or None,
                    own_labels,
                )
            )
            agents_seen.add(agent)
            models_seen.add(model)
            part, duration = part + 1, None

    def _calls_by_price(self, use: Use) -> dict[tuple[str | None, str | None, int | None], _Timed]:
        parts: dict[tuple[str | None, str | None, int | None], _Timed] = {}
        for span, kind, tokens in _model_calls(use):
            price: int | None
            if tokens is None:
                price = None if span.status_code == STATUS_ERROR else UNKNOWN_USAGE
            else:
                alike = (
                    kind.pricing,
                    span.start // _PERIOD_NANOSECONDS,
                    bisect_left(PRICE_STEPS, tokens.input),
                )
                price = self._class_numbers.get(alike)
                if price is None:
                    its_class = price_class(span.attributes, span.start // 10**9, tokens.input)
                    price = self._class_numbers[alike] = self._number_class(its_class)
            calls = parts.get((kind.agent, kind.model, price))
            if calls is None:
                calls = parts[kind.agent, kind.model, price] = _Timed()
            calls.add(span)
            if tokens is not None:
                calls.tokens = list(map(add, calls.tokens, tokens))
        return parts


def _model_calls(use: Use) -> list[tuple[StoredSpan, Kind, Tokens | None]]:
    found = []
    parents = {span.parent_span_id for span in use.spans}
    for span, kind in zip(use.spans, use.kinds, strict=False):
        if kind.is_model_call and span.span_id not in parents:
            found.append((span, kind, kind.tokens(span.attributes) if kind.tokens else None))
        elif kind.is_model_call or kind.tokens:
            # Two spans may be telling of one call.
            kinds = {id(span): kind for span, kind in zip(use.spans, use.kinds, strict=False)}
            return [(span, kinds[id(span)], tokens) for span, tokens in model_calls(use.spans)]
    return found
