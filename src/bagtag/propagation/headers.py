"""`inject()` and `extract()`: the context over any channel that has headers."""

from collections.abc import Iterable, Mapping, MutableMapping
from functools import partial
from typing import Any, TypeVar, overload

from opentelemetry.context import Context

from bagtag import names
from bagtag.context.model import EMPTY, RequestContext, locals_of
from bagtag.context.scope import BAGGAGE_KEY, active_state
from bagtag.propagation import baggage
from bagtag.propagation.inbound import HEADERS, inbound_of, request_id_of
from bagtag.propagation.outbound import text_of, whole_baggage
from bagtag.propagation.traceparent import continuing, trace_headers

H = TypeVar("H", bound=MutableMapping[str, Any])


@overload
def inject(headers: H) -> H: ...
@overload
def inject(headers: None = None) -> dict[str, str]: ...
def inject(headers: MutableMapping[str, Any] | None = None) -> MutableMapping[str, Any]:
    """Write the current request and span into `headers`, or a new dict, and return it.

    The identity is written whoever may receive it. What an earlier call wrote is replaced.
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
        outdated |= {"traceparent", "tracestate"}
    if header := whole_baggage(state, existing):
        written["baggage"] = header
    for name in {name for name in headers if text_of(name).lower() in outdated}:
        del headers[name]
    for name, value in written.items():
        headers[name] = value
    return headers


def extract(headers: Mapping[Any, Any] | Iterable[tuple[Any, Any]] | None) -> RequestContext:
    """The context in `headers`, a mapping or pairs of text or bytes, or `EMPTY` if there is none.

    The sender is believed. `bagtag.request()` with the result continues the sender's trace, if no span
    is current. What is malformed is left out.
    """
    found = read(headers or ())
    members = baggage.parse(found.get("baggage", ""))
    request_id = request_id_of(members, found)
    if not (members or request_id or "traceparent" in found):
        return EMPTY
    context = baggage.context_in(members, request_id)
    locals_of(context).remote_parent = partial(remote_parent, found, members)
    return context


def remote_parent(headers: Mapping[str, str], members: Mapping[str, str], base: Context) -> Context:
    """`base` with the sender's span, and the baggage that the sender passed on from others."""
    merged = baggage.foreign(members) | baggage.baggage_in(base)
    return Context({**continuing(base, headers), BAGGAGE_KEY: merged})


def read(headers: Any) -> dict[str, str]:
    """The headers that bagtag understands, by lower-case name. Repeated ones are joined, as HTTP has it."""
    found: dict[str, str] = {}
    for key, value in headers.items() if hasattr(headers, "items") else headers:
        name = text_of(key).lower()
        if name in HEADERS and value is not None:
            text = ",".join(map(text_of, value)) if isinstance(value, list | tuple) else text_of(value)
            found[name] = f"{found[name]},{text}" if name in found else text
    return found
