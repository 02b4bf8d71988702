"""Finds the model calls among spans, each once, and what each was billed for."""

from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence, Set
from typing import Any, NamedTuple, Protocol, TypeVar

from bagtag import names
from bagtag.analysis.spans import json_object

TOKEN_NAMES = {
    "input": (names.INPUT_TOKENS, "gen_ai.usage.prompt_tokens", "llm.token_count.prompt"),
    "output": (names.OUTPUT_TOKENS, "gen_ai.usage.completion_tokens", "llm.token_count.completion"),
    "cache_read": (
        names.CACHED_TOKENS,
        "gen_ai.usage.cache_read_input_tokens",
        "llm.token_count.prompt_details.cache_read",
    ),
    "cache_write": (
        names.CACHE_WRITE_TOKENS,
        "gen_ai.usage.cache_creation.input_tokens",
        "gen_ai.usage.cache_creation_input_tokens",
        "gen_ai.usage.cache_write_input_tokens",
        "llm.token_count.prompt_details.cache_write",
    ),
    "reasoning": (names.REASONING_TOKENS, "llm.token_count.completion_details.reasoning"),
}
"""The attributes that hold each field of `Tokens`. If a span has several, the largest counts.

Another instrumentor may have made the model spans, under its own names.
"""
MODEL_NAMES = (names.RESPONSE_MODEL, names.REQUEST_MODEL, "llm.model_name", "langfuse.observation.model.name")
PROVIDER_NAMES = (names.PROVIDER, "gen_ai.system", "llm.provider", "llm.system")
TIER_NAMES = (names.SERVICE_TIER, "openai.response.service_tier", "gen_ai.openai.response.service_tier")

TOTALLING_OPERATIONS = ("invoke_agent", "invoke_workflow", "execute_tool", "execute_event_loop_cycle")
"""Spans of these operations report the total of the model calls that were made for them."""

PRICE_STEPS = (32_000, 100_000, 128_000, 199_999, 200_000, 256_000, 272_000, 512_000, 524_288)
"""Some model's price changes once a call has more input tokens than each of these."""

PRICED_BY_TIME_OF_DAY = "deepseek"
"""Models with this in their name are cheaper at some hours. Other prices change only with the date."""

PRICE_PERIOD = 1800
"""In seconds. No price changes within one of these."""

_LANGFUSE_USAGE = "langfuse.observation.usage_details"
USAGE_NAMES = frozenset((*TOKEN_NAMES["input"], *TOKEN_NAMES["output"], _LANGFUSE_USAGE))
_FIELD_OF = {name: field for field, aliases in enumerate(TOKEN_NAMES.values()) for name in aliases}
_MOST_TOKENS = 10**10


class Tokens(NamedTuple):
    """`input` includes the cache's reads and writes, and `output` includes reasoning."""

    input: int = 0
    output: int = 0
    cache_read: int = 0
    cache_write: int = 0
    reasoning: int = 0


class PriceClass(NamedTuple):
    """Calls of one class have the same price for each token, so their tokens can be added up."""

    provider: str
    """This, the model and the tier are empty if they are not known."""
    model: str
    service_tier: str
    time: int
    """Unix seconds: the start of the call's day in UTC, or its half hour for `PRICED_BY_TIME_OF_DAY`."""
    step: int
    """The largest of `PRICE_STEPS` that the call's own input tokens exceed, or else 0."""


class Billed(NamedTuple):
    """The model calls of one price class, added up."""

    price_class: PriceClass | None
    """`None` for calls that succeeded and reported no usage, whose cost is therefore unknown."""
    calls: int
    tokens: Tokens


class SpanLike(Protocol):
    """What is needed of a span here. The local store has a lighter kind than `Span`."""

    @property
    def trace_id(self) -> str: ...
    @property
    def span_id(self) -> str: ...
    @property
    def parent_span_id(self) -> str | None: ...
    @property
    def attributes(self) -> Mapping[str, Any]: ...


S = TypeVar("S", bound=SpanLike)


def model_calls(spans: Sequence[S]) -> list[tuple[S, Tokens | None]]:
    """Each model call among `spans`, with its tokens if it reported any. No span may be there twice.

    Where spans inside each other report one call, the innermost that has tokens stands for it. An
    agent's total counts only if no model call in its trace has tokens, as with a hosted agent.
    """
    reported: list[tuple[S, Tokens]] = []
    totals: list[tuple[S, Tokens]] = []
    silent: list[tuple[S, Tokens | None]] = []
    for span in spans:
        operation = str(span.attributes.get(names.OPERATION))
        tokens = tokens_of(span.attributes)
        if tokens is None or not any(tokens):
            if operation in names.MODEL_OPERATIONS:
                silent.append((span, tokens))
        elif operation in TOTALLING_OPERATIONS:
            totals.append((span, tokens))
        else:
            reported.append((span, tokens))
    if totals:
        traces = {span.trace_id for span, _ in reported}
        reported += [(span, tokens) for span, tokens in totals if span.trace_id not in traces]

    parents = {(span.trace_id, span.span_id): span.parent_span_id for span in spans}
    above = _ancestors([span for span, _ in reported], parents)
    calls: list[tuple[S, Tokens | None]] = [
        (span, tokens) for span, tokens in reported if (span.trace_id, span.span_id) not in above
    ]
    if silent:
        above |= _ancestors([span for span, _ in silent], parents)
        counted = {(span.trace_id, span.span_id) for span, _ in calls}
        for span, tokens in silent:
            is_inside_call = (span.trace_id, span.parent_span_id) in counted
            if (span.trace_id, span.span_id) not in above and not is_inside_call:
                calls.append((span, tokens))
    return calls


def _ancestors(
    spans: Sequence[SpanLike], parents: Mapping[tuple[str, str], str | None]
) -> set[tuple[str, str]]:
    found = set()
    for span in spans:
        parent = span.parent_span_id
        while parent is not None and (span.trace_id, parent) not in found:
            found.add((span.trace_id, parent))
            parent = parents.get((span.trace_id, parent))
    return found


def tokens_of(attributes: Mapping[str, Any]) -> Tokens | None:
    """The usage that a span reports, or `None` if it reports none."""
    if USAGE_NAMES.isdisjoint(attributes):
        return Tokens() if attributes.get(names.FROM_CACHE) else None
    counts = [0] * len(TOKEN_NAMES)
    for name in attributes.keys() & _FIELD_OF.keys():
        field = _FIELD_OF[name]
        counts[field] = max(counts[field], _count(attributes[name]))
    if _LANGFUSE_USAGE in attributes and not any(counts):
        return langfuse_tokens(json_object(attributes[_LANGFUSE_USAGE]))
    return Tokens._make(counts)


def token_reader(present: Set[str]) -> Callable[[Mapping[str, Any]], Tokens | None] | None:
    """A quicker `tokens_of` for spans with just these attributes, or `None` if they can have no usage."""
    if USAGE_NAMES.isdisjoint(present):
        return tokens_of if names.FROM_CACHE in present else None
    fields = [(_FIELD_OF[name], name) for name in present if name in _FIELD_OF]
    if _LANGFUSE_USAGE in present or len(dict(fields)) < len(fields):
        return tokens_of

    def read(attributes: Mapping[str, Any]) -> Tokens:
        counts = [0, 0, 0, 0, 0]
        for field, name in fields:
            count = attributes[name]
            counts[field] = count if type(count) is int and 0 <= count < _MOST_TOKENS else _count(count)
        return Tokens._make(counts)

    return read


def langfuse_tokens(usage: Mapping[str, Any]) -> Tokens:
    """Langfuse keeps cached and reasoning tokens apart from the rest, as `input_cache_read` and the like."""

    def total(sides: tuple[str, ...], *words: str) -> int:
        return sum(
            _count(count)
            for name, count in usage.items()
            if name.startswith(sides) and any(word in name for word in words)
        )

    inward, outward = ("input", "prompt", "cache_"), ("output", "completion")
    return Tokens(
        input=total(inward, ""),
        output=total(outward, ""),
        cache_read=total(inward, "cache_read", "cached"),
        cache_write=total(inward, "cache_creation", "cache_write"),
        reasoning=total(outward, "reasoning"),
    )


def _count(value: object) -> int:
    """Some back ends keep numbers as text. What cannot be a number of tokens is none."""
    if type(value) is not int:
        text = str(value).removesuffix(".0")
        value = int(text) if text.isdecimal() and len(text) < 20 else 0
    return value if 0 <= value < _MOST_TOKENS else 0


def billed(
    attributes: Mapping[str, Any], start_seconds: int, failed: bool, tokens: Tokens | None
) -> Billed | None:
    """What one model call adds to the bill. A call that failed with no usage adds nothing."""
    if tokens is not None:
        return Billed(price_class(attributes, start_seconds, tokens.input), 1, tokens)
    return None if failed else Billed(None, 1, Tokens())


def price_class(attributes: Mapping[str, Any], start_seconds: int, input_tokens: int) -> PriceClass:
    provider, model, tier = priced_by(attributes)
    period = PRICE_PERIOD if PRICED_BY_TIME_OF_DAY in model.lower() else 86400
    steps_passed = bisect_left(PRICE_STEPS, input_tokens)
    step = PRICE_STEPS[steps_passed - 1] if steps_passed else 0
    return PriceClass(provider, model, tier, start_seconds - start_seconds % period, step)


def priced_by(attributes: Mapping[str, Any]) -> tuple[str, str, str]:
    """The provider, the model and the service tier."""
    return (
        first_of(attributes, PROVIDER_NAMES),
        first_of(attributes, MODEL_NAMES),
        first_of(attributes, TIER_NAMES),
    )


def first_of(attributes: Mapping[str, Any], aliases: tuple[str, ...]) -> str:
    for name in aliases:
        if value := attributes.get(name):
            return str(value)
    return ""
