"""Applies the content policy to other people's spans, in the copy that bagtag sends.

bagtag's own spans never hold what may not leave. Those of a library that traces itself are held to the
same rule here. Any other tracer's are, once the application has given a function or a mask.
"""

import re
import sys
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from opentelemetry.sdk.trace import Event, ReadableSpan
from opentelemetry.trace import Status

from bagtag import names, runtime
from bagtag.compat import otel_spans
from bagtag.compat.otel_spans import scope_of
from bagtag.context.state import State
from bagtag.guard import Guard
from bagtag.tracing import errors, foreign_content, native
from bagtag.tracing.current import SpanNote, policy_for
from bagtag.tracing.error_text import WITHHELD
from bagtag.tracing.errors import Description
from bagtag.tracing.policy import MaskError, Policy, covers_other_tracers

_FRAME = re.compile(r'File "[^"\n]+\.py", line \d+, in [\w<>]+$', re.MULTILINE)

_guard = Guard("applying the content policy")


def prepare(span: ReadableSpan) -> ReadableSpan:
    """What may be sent of an ended span, which is usually the span itself. Call it from `on_end`."""
    scope = scope_of(span)
    if scope == names.SCOPE:
        return span
    with _guard:
        note: SpanNote | None = otel_spans.note_of(span)
        is_native = native.integration_of(scope) is not None
        if note is not None and note.has_policy:
            policy = note.policy
        else:
            policy = policy_of(span, None, is_native=is_native)
        if policy is None:
            return span
        return _filtered(span, policy, note or SpanNote(), is_native=is_native)
    # A fault must not let content out, so only what finds the span is kept.
    kept = {
        name: value for name, value in otel_spans.attributes_of(span).items() if names.is_context_name(name)
    }
    for name in (names.PAUSE_QUESTION, names.RESUME_ANSWER):
        kept.pop(name, None)
    return otel_spans.copy_of(span, attributes=kept, events=(), status=Status(span.status.status_code))


def policy_of(span: ReadableSpan, state: State | None, *, is_native: bool) -> Policy | None:
    """The policy for someone else's span that belongs to `state`, or `None` if it is sent as it is."""
    if not (is_native or covers_other_tracers()):
        return None
    has_text = span.status.description or span.events
    if not has_text and not any(map(foreign_content.is_content, otel_spans.attributes_of(span))):
        return None
    policy = policy_for(state)
    if not is_native and not callable(runtime.current.settings.content.capture):
        policy = Policy(True, policy.masks)  # Its own settings say what it records.
    return None if policy.capture and not policy.masks else policy


def _filtered(span: ReadableSpan, policy: Policy, note: SpanNote, *, is_native: bool) -> ReadableSpan:
    attributes = _allowed(otel_spans.attributes_of(span), policy, note.own_content or {})
    failure = note.failure or _failure_being_handled(span, policy)

    events = []
    for event in span.events:
        held = event.attributes or {}
        if event.name == "exception":
            held = _exception(held, policy, failure)
        elif is_native or foreign_content.is_content_event(event.name):
            if not policy.capture:
                continue
            held = _masked(held, policy)
        else:
            held = _allowed(held, policy, {})
        events.append(Event(event.name, held, event.timestamp))

    status = span.status
    if status.description and status.description != attributes.get(names.ERROR_TYPE):
        description = _text(status.description, policy) if failure is None else failure.status
        status = Status(status.status_code, description)
        if not policy.capture and WITHHELD in description:
            attributes[names.ERROR_WITHHELD] = True
    return otel_spans.copy_of(span, attributes=attributes, events=events, status=status)


def _allowed(attributes: Mapping[str, Any], policy: Policy, own: Mapping[str, Any]) -> dict[str, Any]:
    allowed, content = dict(attributes), {}
    for name in filter(foreign_content.is_content, attributes):
        if own.get(name) is not attributes[name]:
            content[name] = allowed.pop(name)
    if policy.capture:
        allowed.update(_masked(content, policy))
    return allowed


def _masked(content: Mapping[str, Any], policy: Policy) -> dict[str, Any]:
    masked = {}
    for name, value in content.items():
        with suppress(MaskError):
            masked[name] = foreign_content.masked(name, value, policy)
    return masked


def _text(error_text: str, policy: Policy) -> str:
    if policy.capture:
        with suppress(MaskError):
            return policy.mask(error_text)
    return WITHHELD


def _failure_being_handled(span: ReadableSpan, policy: Policy) -> Description | None:
    """A span holds only text. The exception, if it is still on its way, shows the programmer's words."""
    raised = sys.exception()
    if raised is None or policy.capture:
        return None
    types = [(event.attributes or {}).get("exception.type") for event in span.events]
    for error in errors.chain_of(raised):
        name = type(error).__name__
        if (
            errors.type_name(error) in types
            or name in types
            or (span.status.description or "").startswith(name)
        ):
            return errors.describe(error, policy)
    return None


def _exception(event: Mapping[str, Any], policy: Policy, failure: Description | None) -> Mapping[str, Any]:
    error_type = str(event.get("exception.type", ""))
    if failure is not None and f".{failure.event['exception.type']}".endswith(f".{error_type}"):
        return failure.event
    if policy.capture:
        rest = {name: value for name, value in event.items() if name != "exception.type"}
        return {"exception.type": error_type, **_masked(rest, policy)}
    frames = "".join(f"  {frame}\n" for frame in _FRAME.findall(str(event.get("exception.stacktrace", ""))))
    return {
        "exception.type": error_type,
        "exception.message": WITHHELD,
        "exception.stacktrace": f"Traceback (most recent call last):\n{frames}{error_type}: {WITHHELD}\n",
    }
