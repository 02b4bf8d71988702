"""MCP: the client tells trusted servers who is asking, and the server makes each message a request.

Over HTTP the headers carry the context as well, by way of httpx2 and Starlette.
"""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import replace
from inspect import isasyncgenfunction
from typing import Any
from urllib.parse import urlsplit

from bagtag import runtime
from bagtag.compat.patching import Patches
from bagtag.context.scope import Scope, active, active_state
from bagtag.guard import Guard
from bagtag.propagation import baggage
from bagtag.propagation.headers import read
from bagtag.propagation.inbound import Inbound, inbound_of
from bagtag.propagation.outbound import guard, whole_baggage

STDIO = "stdio"
"""The name among the trusted hosts for servers that run as subprocesses."""

_guard = Guard("reading an MCP message")


def install(patches: Patches) -> None:
    patches.wrap("mcp.client.streamable_http:StreamableHTTPTransport._handle_post_request", _post)
    patches.wrap("mcp.server.runner:ServerRunner._compose_server_middleware", _compose)
    _hook_stdio(patches)


def _post(wrapped: Any, transport: Any, args: Any, kwargs: Any) -> Any:
    with guard:
        (post,) = args
        post.session_message = _for_host(post.session_message, urlsplit(str(transport.url)).hostname)
    return wrapped(*args, **kwargs)


def _hook_stdio(patches: Patches) -> None:
    """Applications import `stdio_client` by name, so the generator inside it is what gets replaced."""
    target = "mcp.client.stdio:stdio_client"
    if (found := patches.find(target)) is None:
        return
    cell = next((cell for cell in found[2].__closure__ or () if isasyncgenfunction(cell.cell_contents)), None)
    if cell is None:
        patches.missing.append(target)
        return
    original = cell.cell_contents

    async def connect(*args: Any, **kwargs: Any) -> AsyncIterator[Any]:
        async with asynccontextmanager(original)(*args, **kwargs) as streams:
            send = streams[1].send
            streams[1].send = lambda item: send(_for_host(item, STDIO))
            yield streams

    cell.cell_contents = connect
    patches.active.append(target)
    patches.on_undo(lambda: setattr(cell, "cell_contents", original))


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
        scope = None
        with _guard:
            scope = _scope_of(message)
        if scope is None:
            return await handle(message)
        with scope:
            return await handle(message)

    return handle_in_request


def _scope_of(message: Any) -> Scope | None:
    meta = read(message.meta or ())
    found: dict[str, str] = {
        name: meta[name] for name in ("baggage", "traceparent", "tracestate") if name in meta
    }
    block = active()
    if message.request is not None:
        # The handler runs in the context of the POST that brought the message, which may have been answered.
        request = inbound_of(active_state())
        if request is not None:
            if "baggage" in found and "baggage" in request.headers:
                found["baggage"] = baggage.write(
                    baggage.parse(request.headers["baggage"]) | baggage.parse(found["baggage"])
                )
            return request.extract_request({**request.headers, **found}, request.trusted, request.foundry)
    elif block is not None and block.state is not None and not block.ended:
        sender = baggage.request_id_in(baggage.parse(found.get("baggage", "")))
        if sender in (None, block.state.context.request_id):
            return None  # The client is in this process.
    return Inbound().extract_request(found, runtime.current.settings.trust.inbound, False)
