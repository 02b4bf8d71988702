"""Tool calls and retrievals."""

from collections.abc import Iterable
from functools import lru_cache
from itertools import islice
from typing import Any, Unpack

from opentelemetry.trace import SpanKind

from bagtag import names
from bagtag.context.masking import masked
from bagtag.tracing import conventions, json_text, metrics, payloads
from bagtag.tracing.operations.base import (
    Attributes,
    SpanStart,
    encode_content,
)
from bagtag.tracing.operations.steps import Placement, Step, node_attributes
from bagtag.tracing.policy import Policy
from bagtag.tracing.records import Content, Document, Retrieval, ToolCall, ToolResult

_MAX_DOCUMENTS = 256


class ToolExecution(Step):
    """Its record is a `ToolResult`."""

    def __init__(self, call: ToolCall, **placement: Unpack[Placement]) -> None:
        start = _tool_start(conventions.text(call.name) or "unknown", call.span_name)
        self._labels = start.attributes
        self._call = call
        self._start(start, **placement)
        del self._call

    def _describe_start(self) -> None:
        call = self._call
        attributes = {} if call.node is None else node_attributes(call.node)
        if call_id := conventions.text(call.id):
            attributes[names.TOOL_CALL_ID] = call_id
        self._set(attributes)
        if self.policy.capture:
            self._set_content(names.TOOL_ARGUMENTS, _encode_arguments, call.arguments)

    def _describe_result(self, record: Any) -> None:
        if not isinstance(record, ToolResult):
            return
        if isinstance(record.error, str):
            self.fail(record.error)
        elif record.error is not None and self.error is None:
            self.error = record.error
        if self.sampled and self.policy.capture:
            self._set_content(names.TOOL_RESULT, encode_content, record.value)

    def _measure(self, instruments: metrics.Instruments, record: Any, error_type: str | None) -> None:
        instruments.record_duration(self, names.TOOL_DURATION_METRIC, self._labels, self._started, error_type)


@lru_cache(maxsize=256)
def _tool_start(tool: str, span_name: str | None) -> SpanStart:
    attributes: Attributes = {names.OPERATION: "execute_tool", names.TOOL_NAME: tool}
    return SpanStart(f"execute_tool {span_name or tool}", SpanKind.INTERNAL, attributes)


def _encode_arguments(arguments: Content, policy: Policy, limit: int) -> str | None:
    """Models send arguments as JSON text, whose escapes would hide words from a mask."""
    return encode_content(lambda: json_text.parsed(arguments()), policy, limit)


class RetrievalCall(Step):
    """Its record is a list, or any iterable, of `Document`."""

    def __init__(self, retrieval: Retrieval, **placement: Unpack[Placement]) -> None:
        attributes: Attributes = {names.OPERATION: "retrieval"}
        self._start(SpanStart(f"retrieval {retrieval.name}", SpanKind.CLIENT, attributes), **placement)
        if self.sampled:
            self._set_content(names.RETRIEVAL_QUERY, encode_content, retrieval.query)

    def _describe_result(self, record: Any) -> None:
        if self.sampled:
            self._set_content(names.RETRIEVAL_DOCUMENTS, _encode_documents, record)


def _encode_documents(documents: Iterable[Document], policy: Policy, limit: int) -> str | None:
    """Every document stays an object with its own fields, which no mask or cut may rename."""
    copies: list[dict[str, Any]] = []
    for document in islice(documents, _MAX_DOCUMENTS):
        copier = payloads.Copier(policy, limit)
        fields = {"id": document.id, "content": document.content}
        copy = {name: copier.copy(value) for name, value in fields.items()}
        if document.metadata:
            copy["metadata"] = copier.copy(masked(document.metadata))
        if isinstance(document.score, int | float):
            copy["score"] = document.score
        copies.append(copy)

    def shortened(cap: int) -> list[dict[str, Any]]:
        kept = [
            {name: json_text.shortened(value, cap) for name, value in copy.items()}
            for copy in copies[: max(cap // 4, 1)]
        ]
        return kept if len(kept) == len(copies) else [*kept, {"id": None, "content": json_text.CUT}]

    return json_text.fit(shortened, limit)
