"""`inject()` and `extract()`: the context over any channel that has headers."""

from collections.abc import Iterable, Mapping, MutableMapping
from functools import partial
from typing import Any, TypeVar, overload

from opentelemetry.context import Context

from bagtag import names
from bagtag.compat.otel_context import BAGGAGE_KEY, with_values
from bagtag.context.model import EMPTY, RequestContext
from bagtag.context.request import received
from bagtag.context.scope import active_state
from bagtag.propagation import baggage, foundry
from bagtag.propagation.inbound import REQUEST_ID_HEADER, inbound_of, request_id_of
from bagtag.propagation.outbound import text_of, whole_baggage
from bagtag.propagation.traceparent import continuing, trace_header_names, trace_headers

OWN_HEADERS = frozenset(("baggage", REQUEST_ID_HEADER, *foundry.HEADERS))
"""The headers that bagtag reads, beside those that name a span."""

H = TypeVar("H", bound=MutableMapping[str, Any])


@overload
def inject(headers: H) -> H: ...
@overload
def inject(headers: None = None) -> dict[str, str]: ...
def inject(headers: MutableMapping[str, Any] | None = None) -> MutableMapping[str, Any]:
    """Write the current request and span into `headers`, or a new dict, and return it.

    The identity is written whoever may receive it. What an earlier call wrote is replaced.

    Args:
        headers: A message's headers, to add to.

    Example:
        >>> queue.publish({"body": body, "headers": bagtag.inject()})
    """
    if headers is None:
        headers = {}
    elif not hasattr(headers, "__setitem__") or not hasattr(headers, "keys"):
        raise TypeError(f"inject() takes a dict of headers, not {type(headers).__name__}; or use its result")
    state = active_state()
    if request := inbound_of(state):
        request.holds_received = False
    existing = read(headers).get("baggage", "")
    written = trace_headers()
    outdated = {"baggage"}
    if written or names.REQUEST_ID in existing:
        outdated |= trace_header_names()
    if header := whole_baggage(state, existing):
        written["baggage"] = header
    for name in {name for name in headers if text_of(name).lower() in outdated}:
        del headers[name]
    for name, value in written.items():
        headers[name] = value
    return headers


def extract(headers: Mapping[Any, Any] | Iterable[tuple[Any, Any]] | None) -> RequestContext:
    """The context that a message's headers hold. The sender is believed, and what is malformed is left out.

    `bagtag.request()` with the result runs as the message says, even if that is nothing: it takes no
    user or parent from the surroundings. It continues the sender's trace, unless a span is current.

    Args:
        headers: A mapping or pairs, of text or bytes.

    Returns:
        The context. If the headers hold nothing it is falsy, and equal to `RequestContext.EMPTY`.

    Example:
        >>> with bagtag.request(bagtag.extract(message["headers"])):
        ...     handle(message)
    """
    found = read(headers or ())
    members = baggage.parse(found.get("baggage", ""))
    request_id = request_id_of(members, found)
    context = EMPTY
    if members or request_id or not trace_header_names().isdisjoint(found):
        context = baggage.context_in(members, request_id)
    return received(context, partial(remote_parent, found, members))


def remote_parent(headers: Mapping[str, str], members: Mapping[str, str], base: Context) -> Context:
    """`base` with the sender's span, and the baggage that the sender passed on from others."""
    merged = baggage.foreign(members) | baggage.baggage_in(base)
    return with_values(continuing(base, headers), {BAGGAGE_KEY: merged})


def read(headers: Any) -> dict[str, str]:
    """The headers that bagtag understands, by lower-case name. Repeated ones are joined, as HTTP has it."""
    found: dict[str, str] = {}
    wanted = OWN_HEADERS | trace_header_names()
    for key, value in headers.items() if hasattr(headers, "items") else headers:
        name = text_of(key).lower()
        if name in wanted and value is not None:
            text = ",".join(map(text_of, value)) if isinstance(value, list | tuple) else text_of(value)
            found[name] = f"{found[name]},{text}" if name in found else text
    return found
