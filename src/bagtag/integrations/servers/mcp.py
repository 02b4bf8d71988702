"""MCP: the client tells trusted servers who is asking, and the server makes each message a request.

Over HTTP the headers carry the context as well, by way of httpx2 and Starlette.
"""

from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import replace
from inspect import isasyncgenfunction
from typing import Any
from urllib.parse import urlsplit

from bagtag import runtime
from bagtag.compat.patching import Patches
from bagtag.context.scope import active, active_state, detached
from bagtag.guard import Guard
from bagtag.propagation import baggage
from bagtag.propagation.headers import read
from bagtag.propagation.inbound import inbound_of
from bagtag.propagation.outbound import guard, whole_baggage
from bagtag.propagation.server import Exchange
from bagtag.propagation.traceparent import trace_header_names

STDIO = "stdio"
"""The name among the trusted hosts for servers that run as subprocesses."""

_HTTP = "mcp.client.streamable_http:StreamableHTTPTransport"

# A client may outlive the request that opened it, and serve others. These start its long-lived tasks,
# whose context is the one that its callbacks get.
_LONG_LIVED = (
    f"{_HTTP}.handle_get_stream",
    f"{_HTTP}.post_writer",
    "mcp.client.session:ClientSession.__aenter__",
    "mcp.client._memory:InMemoryTransport.__aenter__",
)

_guard = Guard("reading an MCP message")


def install(patches: Patches) -> None:
    patches.wrap(f"{_HTTP}._handle_post_request", _post)
    patches.wrap("mcp.server.runner:ServerRunner._compose_server_middleware", _compose)
    for target in _LONG_LIVED:
        patches.wrap(target, _outside_any_request)
    _hook_transport(patches, "mcp.client.stdio:stdio_client", _tell_subprocess)
    # The request of a message reaches an SSE server in the headers of its POST.
    _hook_transport(patches, "mcp.client.sse:sse_client", lambda write_stream: None)


async def _outside_any_request(wrapped: Any, instance: object, args: Any, kwargs: Any) -> Any:
    with detached():
        return await wrapped(*args, **kwargs)


def _post(wrapped: Any, transport: Any, args: Any, kwargs: Any) -> Any:
    with guard:
        (post,) = args
        post.session_message = _for_host(post.session_message, urlsplit(str(transport.url)).hostname)
    return wrapped(*args, **kwargs)


def _hook_transport(patches: Patches, target: str, prepare: Callable[[Any], None]) -> None:
    """Start the transport's tasks outside any request, and give its write stream to `prepare`.

    Applications import these context managers by name, so the generator inside is what gets replaced.
    """
    if (found := patches.find(target)) is None:
        return
    cell = next((cell for cell in found[2].__closure__ or () if isasyncgenfunction(cell.cell_contents)), None)
    if cell is None:
        patches.missing.append(target)
        return
    original = cell.cell_contents

    async def connect(*args: Any, **kwargs: Any) -> AsyncIterator[Any]:
        async with AsyncExitStack() as stack:
            with detached():
                streams = await stack.enter_async_context(asynccontextmanager(original)(*args, **kwargs))
            with guard:
                prepare(streams[1])
            yield streams

    cell.cell_contents = connect
    patches.active.append(target)
    patches.on_undo(lambda: setattr(cell, "cell_contents", original))


def _tell_subprocess(write_stream: Any) -> None:
    send = write_stream.send
    write_stream.send = lambda item: send(_for_host(item, STDIO))


def _for_host(envelope: Any, host: str | None) -> Any:
    """`envelope`, or for a trusted host a copy with the whole context in its request's `_meta`."""
    with guard:
        state, message = active_state(), envelope.message
        if (
            state is not None
            and hasattr(message, "method")
            and hasattr(message, "id")
            and runtime.current.settings.trust.is_trusted(host)
        ):
            params = message.params or {}
            meta = params.get("_meta") or {}
            meta = {**meta, "baggage": whole_baggage(state, meta.get("baggage"))}
            return replace(envelope, message=message.model_copy(update={"params": {**params, "_meta": meta}}))
    return envelope


def _compose(wrapped: Any, runner: object, args: Any, kwargs: Any) -> Any:
    handle = wrapped(*args, **kwargs)

    async def handle_in_request(message: Any) -> Any:
        exchange = None
        with _guard:
            exchange = _exchange_of(message)
        if exchange is None:
            return await handle(message)
        with exchange.scope:
            try:
                result = await handle(message)
            finally:
                exchange.finish()
        # The client closes the POST's stream as soon as it has the result.
        exchange.request.is_answered = True
        return result

    return handle_in_request


def _exchange_of(message: Any) -> Exchange | None:
    """`None` if the client is in this process, so that its request is current already."""
    meta = read(message.meta if isinstance(message.meta, dict) else ())
    found = {name: value for name, value in meta.items() if name == "baggage" or name in trace_header_names()}
    members = baggage.parse(found.get("baggage", ""))
    scope = active()
    if message.request is not None:
        # The handler runs in the context of the POST that brought the message, which may have been answered.
        post = inbound_of(active_state())
        if post is not None:
            if "baggage" in found and "baggage" in post.headers:
                found["baggage"] = baggage.write(baggage.parse(post.headers["baggage"]) | members)
            return Exchange({**post.headers, **found}, trusted=post.trusted, foundry=post.foundry, outer=post)
    elif scope is not None and scope.state is not None and not scope.ended:
        sender = baggage.request_id_in(members)
        if sender in (None, scope.state.context.request_id):
            return None
    return Exchange(found, trusted=runtime.current.settings.trust.inbound, foundry=None)
