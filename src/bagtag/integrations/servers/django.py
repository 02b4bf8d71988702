"""Django gets the middleware, under WSGI, ASGI and Channels, and in its test clients."""

import sys
from collections.abc import AsyncIterator, Iterator
from functools import partial
from importlib import import_module
from typing import Any

from bagtag.compat.patching import Patches
from bagtag.context.request import bind
from bagtag.guard import Guard
from bagtag.propagation import asgi, wsgi
from bagtag.propagation.server import Exchange, note_error
from bagtag.propagation.trust import AutomaticPolicy

_guard = Guard("following a response")


def install(patches: Patches) -> None:
    automatic = AutomaticPolicy()
    asgi_middleware = asgi.automatic_middleware(lambda app: automatic.policy)
    wrappers: dict[str, Any] = {
        "django.core.handlers.wsgi:WSGIHandler.__call__": wsgi.automatic_middleware(automatic),
        "django.core.handlers.asgi:ASGIHandler.__call__": asgi_middleware,
        "django.test.client:ClientHandler.__call__": partial(_test_request, automatic),
        "django.test.client:AsyncClientHandler.__call__": partial(_async_test_request, automatic),
        # The router is outside the authentication. A consumer may also be served, or tested, without one.
        "channels.routing:ProtocolTypeRouter.__call__": asgi_middleware,
        "channels.consumer:AsyncConsumer.__call__": asgi_middleware,
    }
    for target, wrapper in wrappers.items():
        patches.after_import(target.partition(":")[0], partial(patches.wrap, target, wrapper))
    patches.after_import("django.core.signals", lambda: _listen_for_errors(patches))


def _listen_for_errors(patches: Patches) -> None:
    signal = import_module("django.core.signals").got_request_exception
    signal.connect(_note_error, weak=False)
    patches.on_undo(lambda: signal.disconnect(_note_error))


def _note_error(**_: object) -> None:
    note_error(sys.exception())


# The test clients' handlers are not WSGI or ASGI apps: they return Django's response object.


def _test_request(automatic: AutomaticPolicy, wrapped: Any, handler: object, args: Any, kwargs: Any) -> Any:
    exchange = wsgi.begin(args[0], automatic.policy)
    with exchange.scope:
        return _finish(exchange, wrapped(*args, **kwargs))


async def _async_test_request(
    automatic: AutomaticPolicy, wrapped: Any, handler: object, args: Any, kwargs: Any
) -> Any:
    exchange = asgi.begin(args[0], automatic.policy, await automatic.policy.atrusts(args[0]))
    with exchange.scope:
        return _finish(exchange, await wrapped(*args, **kwargs))


def _finish(exchange: Exchange, response: Any) -> Any:
    with _guard:
        exchange.response_started(response.status_code, content_length=None)
        response.setdefault("X-Request-ID", exchange.request.response_header())
        if response.streaming:
            read = _read_async if response.is_async else _read
            response.streaming_content = bind(read(response.streaming_content))
    exchange.finish()
    return response


def _read(chunks: Iterator[bytes]) -> Iterator[bytes]:
    yield from chunks


async def _read_async(chunks: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    async for chunk in chunks:
        yield chunk
