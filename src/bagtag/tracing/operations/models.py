"""One request to a model, whichever framework or client makes it."""

from collections.abc import Callable, Iterable
from functools import lru_cache, partial
from time import perf_counter
from typing import Any, Unpack

from opentelemetry.trace import SpanKind

from bagtag import names
from bagtag.compat import otel_spans
from bagtag.tracing import conventions, dedupe, messages
from bagtag.tracing.conventions import text, whole_number
from bagtag.tracing.current import current_model_call
from bagtag.tracing.metrics import Instruments
from bagtag.tracing.operations.base import Attributes, SpanStart, describing
from bagtag.tracing.operations.steps import Placement, Step, node_attributes
from bagtag.tracing.policy import Policy
from bagtag.tracing.records import Message, ModelRequest, ModelResponse, ToolDefinition, Usage


class ModelCall(Step):
    """Its record is a `ModelResponse`."""

    is_model_call = True

    covered = False
    """Whether another tracer has made a model span for the same request, beneath this one."""
    _first_chunk: float | None = None
    _billed_within = (0, 0)
    """The input and output tokens of the model calls that this one has made."""
    _last_billed_within = (0, 0)
    _only_passes_on = False

    def __init__(self, request: ModelRequest, **placement: Unpack[Placement]) -> None:
        self.request = request
        """It may be changed until the end. Then call `update_request`."""
        self._outer_call = current_model_call()
        self._start(_span_start(request), **placement)
        request.messages = request.tools = None

    def update_request(self) -> None:
        """Record `request` again, as when a fallback model answers, or the client shows what it sent."""
        if self.sampled and self.span.is_recording():
            with describing:
                self._name_span()
                self._describe_start()
        self.request.messages = self.request.tools = None

    def _name_span(self) -> None:
        start = _span_start(self.request)
        otel_spans.rename(self.span, start.name)
        self._set(start.attributes)

    def _describe_start(self) -> None:
        request = self.request
        if self._adopted is not None:
            self._name_span()
        if attributes := _request_attributes(request):
            self._set(attributes)
        if self.policy.capture:
            self._set_content(names.INPUT_MESSAGES, messages.encode_history, request.messages)
            self._set_content(names.TOOL_DEFINITIONS, _encode_tools, request.tools)

    def first_chunk(self) -> None:
        """Note that a chunk which holds something has arrived. Only the first call counts."""
        if self._first_chunk is None:
            self._first_chunk = perf_counter() - self._started

    def _describe_result(self, record: Any) -> None:
        response = record if isinstance(record, ModelResponse) else ModelResponse()
        if response.error:
            self.fail(text(response.error) or "_OTHER")
        if isinstance(response.time_to_first_chunk, float):
            self._first_chunk = response.time_to_first_chunk
        if self._outer_call is not None or self._billed_within != (0, 0):
            self._count_once(response)
        # Tasks that began within the call keep it, and must not keep the application's objects.
        self.request.parameters = self._outer_call = None
        if not self.sampled:
            return
        attributes = _response_attributes(response)
        if self._first_chunk is not None:
            attributes[names.TIME_TO_FIRST_CHUNK] = self._first_chunk
        if self._adopted is not None and (response.usage is not None or response.from_cache):
            dedupe.remove_usage(self.span)
        self._set(attributes)
        if self.policy.capture:
            whole = self.error is None and self._error_type is None
            encode = partial(_encode_replies, reasons=response.finish_reasons, whole=whole)
            self._set_content(names.OUTPUT_MESSAGES, encode, response.messages)
        if self.covered or self._only_passes_on:
            dedupe.demote(self.span)

    def _count_once(self, response: ModelResponse) -> None:
        """A model that wraps others reports their usage as its own. A call with other usage is a real one."""
        counts = _usage_attributes(response.usage)
        billed = (counts.get(names.INPUT_TOKENS, 0), counts.get(names.OUTPUT_TOKENS, 0))
        self._only_passes_on = billed != (0, 0) and billed in (self._billed_within, self._last_billed_within)
        outer = self._outer_call
        if outer is not None and billed != (0, 0):
            outer.add_inner_usage(billed)

    def add_inner_usage(self, billed: tuple[int, int]) -> None:
        self._last_billed_within = billed
        self._billed_within = (self._billed_within[0] + billed[0], self._billed_within[1] + billed[1])

    def _measure(self, instruments: Instruments, record: Any, error_type: str | None) -> None:
        response = record if isinstance(record, ModelResponse) else ModelResponse()
        if response.from_cache or self._only_passes_on:
            return
        labels = _span_start(self.request).attributes.copy()
        if self.request.server_url:
            labels.update(conventions.server_attributes(str(self.request.server_url)))
        if model := text(response.model):
            labels[names.RESPONSE_MODEL] = model
        instruments.record_duration(self, names.MODEL_DURATION_METRIC, labels, self._started, error_type)
        if self._first_chunk is not None:
            instruments.record(self, names.FIRST_CHUNK_METRIC, self._first_chunk, labels)
        counts = _usage_attributes(response.usage)
        for token_type, name in (("input", names.INPUT_TOKENS), ("output", names.OUTPUT_TOKENS)):
            if name in counts:
                instruments.record(
                    self, names.TOKEN_METRIC, counts[name], labels | {names.TOKEN_TYPE: token_type}
                )


def _span_start(request: ModelRequest) -> SpanStart:
    return _start_for(request.operation, request.model, request.provider, request.span_name)


@lru_cache(maxsize=256)
def _start_for(operation: str, model: str, provider: str | None, span_name: str | None) -> SpanStart:
    model = text(model) or "unknown"
    attributes: Attributes = {names.OPERATION: operation, names.REQUEST_MODEL: model}
    if provider := text(provider):
        attributes[names.PROVIDER] = conventions.provider_name(provider)
    return SpanStart(f"{operation} {span_name or model}", SpanKind.CLIENT, attributes)


def _request_attributes(request: ModelRequest) -> Attributes:
    attributes = conventions.parameter_attributes(request.parameters) if request.parameters else {}
    if request.streaming:
        attributes[names.REQUEST_STREAM] = True
    if request.server_url:
        attributes.update(conventions.server_attributes(str(request.server_url)))
    if request.prompt_name and (name := text(request.prompt_name)):
        attributes[names.PROMPT_NAME] = name
        if version := whole_number(request.prompt_version) or text(request.prompt_version):
            attributes[names.PROMPT_VERSION] = version
    if request.node is not None:
        attributes.update(node_attributes(request.node))
    return attributes


def _response_attributes(response: ModelResponse) -> Attributes:
    attributes: Attributes = {}
    if model := text(response.model):
        attributes[names.RESPONSE_MODEL] = model
    if reasons := tuple(filter(None, map(conventions.finish_reason, response.finish_reasons))):
        attributes[names.FINISH_REASONS] = reasons
    if response.dimensions and (dimensions := whole_number(response.dimensions)):
        attributes[names.EMBEDDING_DIMENSIONS] = dimensions
    if response.from_cache:
        attributes[names.FROM_CACHE] = True
        return attributes
    if response.id and (response_id := text(response.id)):
        attributes[names.RESPONSE_ID] = response_id
    if response.service_tier and (tier := text(response.service_tier)):
        attributes[names.SERVICE_TIER] = tier
    attributes.update(_usage_attributes(response.usage))
    return attributes


def _usage_attributes(usage: Usage | None) -> dict[str, int]:
    """Libraries give zeros for a reply that had no usage, and that must not read as a free call."""
    if usage is None or not (usage.input_tokens or usage.output_tokens):
        return {}
    counts = {}
    if type(usage.input_tokens) is int:
        counts[names.INPUT_TOKENS] = usage.input_tokens
    if type(usage.output_tokens) is int:
        counts[names.OUTPUT_TOKENS] = usage.output_tokens
    if usage.cache_read_tokens and type(usage.cache_read_tokens) is int:
        counts[names.CACHED_TOKENS] = usage.cache_read_tokens
    if usage.cache_write_tokens and type(usage.cache_write_tokens) is int:
        counts[names.CACHE_WRITE_TOKENS] = usage.cache_write_tokens
    if usage.cache_write_1h_tokens and type(usage.cache_write_1h_tokens) is int:
        counts[names.CACHE_WRITE_1H_TOKENS] = usage.cache_write_1h_tokens
    if usage.reasoning_tokens and type(usage.reasoning_tokens) is int:
        counts[names.REASONING_TOKENS] = usage.reasoning_tokens
    # Some servers send -1 for a count that they do not know.
    if counts and not 0 <= min(counts.values()) <= max(counts.values()) < 2**63:
        return {name: count for name, count in counts.items() if 0 <= count < 2**63}
    return counts


def _encode_tools(tools: Callable[[], Iterable[ToolDefinition]], policy: Policy, limit: int) -> str | None:
    return messages.encode_tools(tools(), policy, limit)


def _encode_replies(
    read: Callable[[], Iterable[Message]],
    policy: Policy,
    limit: int,
    *,
    reasons: Iterable[str | None],
    whole: bool,
) -> str | None:
    replies = list(read())
    for reply, reason in zip(replies, reasons, strict=False):
        reply.finish_reason = reply.finish_reason or reason
    return messages.encode_replies(replies, policy, limit, whole=whole)
