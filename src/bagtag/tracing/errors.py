"""What an exception means for a span, and how much of it may be recorded."""

from collections.abc import Iterator
from traceback import walk_tb
from typing import Final, NamedTuple

from opentelemetry.trace import Span, StatusCode

from bagtag import names
from bagtag.compat import otel_spans
from bagtag.context.scope import active_state
from bagtag.guard import Guard
from bagtag.registry import INTEGRATIONS
from bagtag.tracing import current, error_text
from bagtag.tracing.error_text import WITHHELD
from bagtag.tracing.json_text import cut_text
from bagtag.tracing.policy import MaskError, Policy

COMPLETED: Final = "completed"
INTERRUPTED: Final = "interrupted"
CANCELLED: Final = "cancelled"
FAILED: Final = "failed"

_CONTROL_FLOW = {name: outcome for row in INTEGRATIONS.values() for name, outcome in row.control_flow.items()}

_MAX_MESSAGE_BYTES = 1024
_MAX_FRAMES = 40
_MAX_CAUSES = 4

_describing = Guard("describing a failure")


class Description(NamedTuple):
    status: str
    event: dict[str, str]
    """The attributes of the `exception` event."""
    withheld: bool
    """Whether values were left out of the message because content is off."""


def outcome_of(error: BaseException) -> str:
    """Frameworks pause, hand off and cancel by raising, and none of those is a failure."""
    if isinstance(error, BaseExceptionGroup):
        outcomes = set(map(outcome_of, _leaves(error)))
        return next(outcome for outcome in (FAILED, INTERRUPTED, CANCELLED, COMPLETED) if outcome in outcomes)
    for cls in type(error).__mro__:
        if outcome := _CONTROL_FLOW.get(f"{cls.__module__.partition('.')[0]}.{cls.__name__}"):
            return outcome
    return FAILED if isinstance(error, Exception) else CANCELLED


def _leaves(group: BaseException) -> Iterator[BaseException]:
    """Groups can be nested deeper than Python lets a function recurse."""
    waiting = [group]
    while waiting:
        error = waiting.pop()
        if isinstance(error, BaseExceptionGroup):
            waiting.extend(error.exceptions)
        else:
            yield error


def record(span: Span, error: BaseException, policy: Policy | None = None) -> None:
    """Mark an open span as failed by `error`. The default policy is that of the current request."""
    status = None
    with _describing:
        otel_spans.set_attributes(span, {names.ERROR_TYPE: type_name(error)})
        description = describe(error, policy or current.policy_for(active_state()))
        status = description.status
        span.add_event("exception", description.event)
        if description.withheld:
            otel_spans.set_attributes(span, {names.ERROR_WITHHELD: True})
    span.set_status(StatusCode.ERROR, status)


def describe(error: BaseException, policy: Policy) -> Description:
    chain = chain_of(error)
    messages = [_message(link, policy) for link in chain]
    traces = [
        f"Traceback (most recent call last):\n{_frames(link)}{type_name(link)}: {message}\n"
        for link, message in zip(chain, messages, strict=True)
    ]
    event = {
        "exception.type": type_name(error),
        "exception.message": messages[0],
        "exception.stacktrace": "\nwhich led to:\n\n".join(reversed(traces)),
    }
    withheld = not policy.capture and WITHHELD in messages[0]
    return Description(f"{type(error).__name__}: {messages[0]}", event, withheld)


def type_name(error: BaseException) -> str:
    cls = type(error)
    return cls.__qualname__ if cls.__module__ == "builtins" else f"{cls.__module__}.{cls.__qualname__}"


def chain_of(error: BaseException) -> list[BaseException]:
    """The error and its causes. One that `from None` hides is left out, as a traceback leaves it out."""
    chain = [error]
    while len(chain) <= _MAX_CAUSES:
        cause = _cause(chain[-1])
        if cause is None or any(cause is link for link in chain):
            break
        chain.append(cause)
    return chain


def _cause(error: BaseException) -> BaseException | None:
    if isinstance(error, BaseExceptionGroup):
        return error.exceptions[0]
    if error.__cause__ is not None or error.__suppress_context__:
        return error.__cause__
    return error.__context__


def _frames(error: BaseException) -> str:
    """File, line and function. Source lines are left out: a prompt is often written in one."""
    lines = [
        f'  File "{frame.f_code.co_filename}", line {line}, in {frame.f_code.co_name}\n'
        for frame, line in walk_tb(error.__traceback__)
    ]
    return "".join(lines[-_MAX_FRAMES:])


def _message(error: BaseException, policy: Policy) -> str:
    try:
        message = str(error) if policy.capture else error_text.without_values(error)
    except Exception:  # The exception's own `__str__` is broken, and its frames are still worth having.
        return WITHHELD
    try:
        return cut_text(policy.mask(message), _MAX_MESSAGE_BYTES)
    except MaskError:
        return WITHHELD
