"""Follows the requests of OpenAI's and Anthropic's clients, which are built alike.

A request that the application makes itself gets a model span. One that a framework makes already has
one, and adds what the server really said: frameworks drop ids, tiers and choices from streams, add up
running totals, and lose the usage of a reply that they raise on.
"""

from collections.abc import Callable, Mapping
from contextlib import suppress
from contextvars import ContextVar
from typing import Any, NamedTuple, Protocol

from opentelemetry.trace import Span

from bagtag.context.scope import active_state
from bagtag.guard import Guard
from bagtag.integrations.frameworks.model_apis import bodies
from bagtag.integrations.frameworks.model_apis.fields import total_usage
from bagtag.tracing.operations import ModelCall, current_model_call, in_model_call
from bagtag.tracing.records import ModelRequest, ModelResponse, RunInfo
from bagtag.tracing.wrappers import Args, Kwargs

_guard = Guard("reading a model's reply")
_under_way: ContextVar["Exchange | None"] = ContextVar("bagtag.exchange", default=None)


class Joiner(Protocol):
    """Makes a stream's events into the body that the reply would have had unstreamed."""

    def add(self, event: dict[str, Any]) -> bool:
        """Returns whether the event holds some of the reply's content."""

    def whole(self) -> dict[str, Any]: ...


class Endpoint(NamedTuple):
    read_request: Callable[[Mapping[str, Any]], ModelRequest]
    read_response: Callable[[object], ModelResponse]
    joiner: Callable[[], Joiner] | None = None


def read_request(client: Any, options: Any, endpoint: Endpoint, provider: str) -> ModelRequest:
    body = {**options.json_data, **(options.extra_json or {})}
    request = endpoint.read_request(body)
    request.provider = provider
    request.streaming = body.get("stream") is True
    request.server_url = client.base_url
    return request


def begin(
    request: ModelRequest, endpoint: Endpoint, client_name: str, own_span: Span | None = None
) -> "Exchange | None":
    """Follow one request. `own_span` is the span that the client has made for it, if any."""
    around = current_model_call()
    # Embeddings within a chat call, as a semantic cache makes, are a request of their own.
    if around is not None and (around.request.operation == "embeddings") == (
        request.operation == "embeddings"
    ):
        exchange = Exchange(around, endpoint, request.streaming, owns_call=False)
        _correct_request(around, request)
        return exchange
    if active_state() is None or (around is None and own_span is None and in_model_call()):
        return None
    run = RunInfo(name=request.model, framework=client_name, kind="workflow", streaming=request.streaming)
    return Exchange(
        ModelCall(request, own_run=run, span=own_span), endpoint, request.streaming, owns_call=True
    )


def _correct_request(call: ModelCall, sent: ModelRequest) -> None:
    request = call.request
    request.parameters = sent.parameters
    request.streaming = sent.streaming
    request.server_url = sent.server_url
    call.update_request()


def watch_response(wrapped: Any, client: Any, args: Args, kwargs: Kwargs) -> Any:
    """Wraps `_process_response`, which gets a successful response before anything can raise on it."""
    if (exchange := _under_way.get()) is not None:
        with _guard:
            exchange.watch(kwargs["response"])
    return wrapped(*args, **kwargs)


class Exchange:
    """One request and its reply, whose body may be read long after the client's method has returned."""

    def __init__(self, call: ModelCall, endpoint: Endpoint, streaming: bool, *, owns_call: bool) -> None:
        self._call, self._endpoint, self._owns_call = call, endpoint, owns_call
        self._joiner = endpoint.joiner() if streaming and endpoint.joiner else None
        self._events = bodies.EventSplitter()
        self._pieces: list[bytes] = []
        self._body: dict[str, Any] | None = None
        self._body_is_open = False
        self._returned = False
        self.answered = False
        if not isinstance(call.read_result, _Replies):
            call.read_result = _Replies(call.read_result)
        call.read_result.exchanges.append(self)
        self._token = _under_way.set(self)

    def watch(self, response: Any) -> None:
        self.answered = self._body_is_open = True
        bodies.watch(response, self._add, self._body_ended)

    def _add(self, piece: bytes) -> None:
        if self._joiner is None:
            self._pieces.append(piece)
            return
        for event in self._events.feed(piece):
            if self._joiner.add(event):
                self._call.first_chunk()

    def _body_ended(self, error: BaseException | None) -> None:
        self._body_is_open = False
        if not self._returned:
            return
        if isinstance(error, GeneratorExit):
            # Clients close a stream at its last event, and never read on to its end.
            response = self.response()
            if response.error or any(response.finish_reasons):
                error = None
        self._end_call(error)

    def end(self, error: BaseException | None = None, result: object = None) -> None:
        """The client's method has returned or raised."""
        with suppress(ValueError):  # The garbage collector may be closing a coroutine, in another context.
            _under_way.reset(self._token)
        self._returned = True
        if error is not None or not self._body_is_open:
            self._end_call(error)
        elif self._owns_call:
            self._call.leave()

    def _end_call(self, error: BaseException | None) -> None:
        if self._owns_call:
            self._call.end(error)

    def _whole(self) -> dict[str, Any] | None:
        if self._joiner is not None:
            return self._joiner.whole()
        if self._body is None:
            self._body = bodies.json_object(b"".join(self._pieces))
        return self._body

    def response(self) -> ModelResponse:
        return self._endpoint.read_response(self._whole())


class _Replies:
    """Reads a model call's result: what the server said, and for the rest what the framework says."""

    def __init__(self, read_result: Callable[[Any], Any] | None) -> None:
        self._read_result = read_result
        self.exchanges: list[Exchange] = []

    def __call__(self, result: object) -> ModelResponse | None:
        said = [exchange.response() for exchange in self.exchanges if exchange.answered]
        self.exchanges.clear()
        if self._read_result is not None:
            with _guard:
                result = self._read_result(result)
        known = result if isinstance(result, ModelResponse) else None
        if not said:
            return known
        response = said[-1]
        if len(said) > 1:
            response.usage = total_usage(each.usage for each in said)
        if known is None:
            return response
        response.model = response.model or known.model
        response.id = response.id or known.id
        response.usage = response.usage or known.usage
        response.error = response.error or known.error
        response.time_to_first_chunk = known.time_to_first_chunk
        # Only the framework knows how several replies, such as a batch's, make one result.
        if known.messages is not None and (len(said) > 1 or not any(response.finish_reasons)):
            response.finish_reasons, response.messages = known.finish_reasons, known.messages
        return response
