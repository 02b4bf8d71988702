"""A pytest plugin: the `bagtag_spans` fixture gives a test the spans and contexts of its own runs.

pytest loads this module in every project that has bagtag installed, so it imports nothing until used.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, overload

import pytest

from bagtag import guard, names

if TYPE_CHECKING:
    from opentelemetry.sdk.trace import ReadableSpan
    from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

    from bagtag.context.model import RequestContext


class Spans(Sequence["ReadableSpan"]):
    """The spans that have ended so far in this test, in the order in which they started."""

    def __init__(self, exporter: InMemorySpanExporter) -> None:
        self._exporter = exporter

    def _all(self) -> list[ReadableSpan]:
        return sorted(self._exporter.get_finished_spans(), key=lambda span: span.start_time or 0)

    @overload
    def __getitem__(self, index: int) -> ReadableSpan: ...
    @overload
    def __getitem__(self, index: slice) -> list[ReadableSpan]: ...
    def __getitem__(self, index: int | slice) -> Any:
        return self._all()[index]

    def __iter__(self) -> Iterator[ReadableSpan]:
        return iter(self._all())

    def __len__(self) -> int:
        return len(self._exporter.get_finished_spans())

    def __repr__(self) -> str:
        return f"<Spans\n{self.tree()}>"

    def clear(self) -> None:
        self._exporter.clear()

    def named(self, start: str) -> list[ReadableSpan]:
        """The spans whose names start with `start`, such as `"chat"` or `"execute_tool refund"`."""
        return [span for span in self if span.name.startswith(start)]

    @property
    def runs(self) -> list[ReadableSpan]:
        return [span for span in self if names.RUN_MODE in (span.attributes or {})]

    @property
    def contexts(self) -> list[RequestContext]:
        """Each run's context, as its span tells it: secrets are masked, and nested metadata is JSON text."""
        from bagtag.context.model import restore

        prefix = names.METADATA_PREFIX
        return [
            restore(
                {field: stamp.get(name) for field, name in names.ID_FIELDS.items()}
                | {"tags": stamp.get(names.TAGS), "created_at": None}
                | {"metadata": {k.removeprefix(prefix): v for k, v in stamp.items() if k.startswith(prefix)}}
            )
            for stamp in (span.attributes or {} for span in self.runs)
        ]

    def tree(self) -> str:
        """The spans' names, one a line, each indented under its parent."""
        spans = self._all()
        known = {span.context.span_id for span in spans}
        children: dict[int | None, list[ReadableSpan]] = {}
        for span in spans:
            parent = span.parent.span_id if span.parent and span.parent.span_id in known else None
            children.setdefault(parent, []).append(span)

        def lines(parent: int | None, indent: str) -> Iterator[str]:
            for span in children.get(parent, ()):
                yield f"{indent}{span.name}\n"
                yield from lines(span.context.span_id, indent + "  ")

        return "".join(lines(None, ""))


@pytest.fixture
def bagtag_spans(monkeypatch: pytest.MonkeyPatch) -> Iterator[Spans]:
    """Switches bagtag on for one test, and keeps its spans in memory. A fault in bagtag fails the test."""
    from opentelemetry.sdk.trace.export import SimpleSpanProcessor
    from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

    from bagtag import _setup
    from bagtag.export import provider

    monkeypatch.setattr(guard, "strict", True)
    exporter = InMemorySpanExporter()
    with _setup.without_export():
        provider.add_processor(SimpleSpanProcessor(exporter))
        yield Spans(exporter)
