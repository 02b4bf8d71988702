"""What the middleware adds to a request, and the client hooks to a call: `python benchmarks/propagation.py`

Each function returns added microseconds. The application and the network are left out, so that they do
not drown the difference. Call them with bagtag switched off; they leave it so.
"""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from time import perf_counter

from opentelemetry.sdk.trace import TracerProvider

import bagtag
from bagtag import runtime
from bagtag.context.scope import active_state
from bagtag.integrations import activation
from bagtag.registry import INTEGRATIONS
from bagtag.settings import Options, Settings

ROUNDS, CALLS = 1000, 5  # Short rounds, so that some fit between two interruptions.
WHO = {
    "user_id": "u-123",
    "session_id": "s-456",
    "tags": ["beta", "support"],
    "metadata": {"tenant": "acme", "region": "eu", "seats": 12},
}
BROWSER = {
    "host": "app.internal",
    "user-agent": "Mozilla/5.0",
    "accept": "*/*",
    "accept-encoding": "gzip",
    "connection": "keep-alive",
    "authorization": "Bearer 123",
}
tracer = TracerProvider().get_tracer("benchmark")


def _best(call: Callable[[], object]) -> float:
    """Microseconds a call in the quickest round, which is the one that other processes disturbed least."""
    rounds = []
    for _ in range(ROUNDS):
        start = perf_counter()
        for _ in range(CALLS):
            call()
        rounds.append(perf_counter() - start)
    return min(rounds) / CALLS * 1e6


def _finish(coroutine) -> None:
    """Run a coroutine that never waits, without the cost of an event loop."""
    try:
        coroutine.send(None)
    except StopIteration:
        return
    raise RuntimeError("the coroutine waited")


@contextmanager
def _hooked(name: str) -> Iterator[None]:
    activation.enable(INTEGRATIONS[name])
    runtime.current.settings = Settings(Options(trusted_hosts="*.internal"))
    try:
        yield
    finally:
        activation.disable(INTEGRATIONS[name])
        runtime.current.settings = Settings()


def _inbound_headers(trusted: bool) -> dict[str, str]:
    with bagtag.request(**WHO), tracer.start_as_current_span("caller"):
        return BROWSER | (bagtag.inject() if trusted else {})


def asgi_request(trusted: bool = False) -> float:
    """From a browser, or from a trusted service that sends a whole context and its trace."""
    headers = [(name.encode(), value.encode()) for name, value in _inbound_headers(trusted).items()]

    async def app(scope, receive, send):
        await receive()
        await send({"type": "http.response.start", "status": 200, "headers": [(b"content-length", b"2")]})
        await send({"type": "http.response.body", "body": b"ok"})

    async def server(*message):
        return {"type": "http.request"}

    def time(app):
        return _best(lambda: _finish(app({"type": "http", "headers": headers}, server, server)))

    with _hooked("baggage"):
        return time(bagtag.asgi.RequestContextMiddleware(app, trust=trusted)) - time(app)


def wsgi_request(trusted: bool = False) -> float:
    environ = {f"HTTP_{name.upper()}": value for name, value in _inbound_headers(trusted).items()}

    def app(environ, start_response):
        start_response("200 OK", [("Content-Length", "2")])
        yield b"ok"

    def serve(app):
        body = app(dict(environ), lambda status, headers: None)
        list(body)
        body.close()

    with _hooked("baggage"):
        wrapped = bagtag.wsgi.RequestContextMiddleware(app, trust=trusted)
        return _best(lambda: serve(wrapped)) - _best(lambda: serve(app))


def _added_to_call(name: str, call: Callable[[], object]) -> float:
    """For a request's first call. Its later ones find the header ready."""

    def first_call() -> None:
        state.baggage_header = None
        call()

    with bagtag.request(**WHO), tracer.start_as_current_span("caller"):
        state = active_state()
        without = _best(first_call)
        with _hooked(name):
            return _best(first_call) - without


def _url(trusted: bool) -> str:
    return "http://orders.internal/v1" if trusted else "http://vendor.example/v1"


def httpx_call(trusted: bool = True, name: str = "httpx") -> float:
    """`name` is `httpx` or `httpx2`."""
    httpx = __import__(name)
    client = httpx.Client(transport=httpx.MockTransport(lambda request: httpx.Response(200)))
    request = client.build_request("GET", _url(trusted))
    return _added_to_call(name, lambda: client.send(request))


def requests_call(trusted: bool = True) -> float:
    from unittest.mock import patch

    import requests

    adapter, response = requests.adapters.HTTPAdapter(), requests.Response()
    request = requests.Session().prepare_request(requests.Request("GET", _url(trusted)))
    with patch.object(type(adapter), "send", lambda self, request, **options: response):
        return _added_to_call("requests", lambda: adapter.send(request, timeout=1))


def aiohttp_call(trusted: bool = True) -> float:
    from unittest.mock import patch

    import aiohttp
    from yarl import URL

    async def send(self, connection):
        pass

    async def measure():
        url, loop = URL(_url(trusted)), asyncio.get_running_loop()
        return _added_to_call(
            "aiohttp", lambda: _finish(aiohttp.ClientRequest("GET", url, loop=loop).send(None))
        )

    with patch.object(aiohttp.ClientRequest, "send", send):
        return asyncio.run(measure())


if __name__ == "__main__":
    print(f"{'added µs':16}{'untrusted':>10}{'trusted':>10}")
    for measure in (asgi_request, wsgi_request, httpx_call, requests_call, aiohttp_call):
        print(f"{measure.__name__:16}{measure(False):10.1f}{measure(True):10.1f}")
    print(f"{'httpx2_call':16}{httpx_call(False, 'httpx2'):10.1f}{httpx_call(True, 'httpx2'):10.1f}")
