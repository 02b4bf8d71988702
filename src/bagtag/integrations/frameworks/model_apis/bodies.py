"""Watches the body of an HTTP response as its client reads it.

Every way to read a reply ends in httpx's `iter_bytes`: a stream, its helpers and a raw response alike.
Watching there leaves the application with the client's own objects.
"""

import weakref
from collections.abc import AsyncIterator, Callable, Iterator
from functools import partial
from typing import Any

from pydantic_core import from_json

from bagtag.guard import Guard

_reading = Guard("reading a model's reply")
_METHODS = ("iter_bytes", "aiter_bytes", "close", "aclose")


def json_object(data: bytes) -> dict[str, Any] | None:
    try:
        parsed = from_json(data)
    except ValueError:
        return None
    return parsed if isinstance(parsed, dict) else None


class EventSplitter:
    """Finds the JSON events in a stream of server-sent events that arrives in arbitrary pieces."""

    def __init__(self) -> None:
        self._unfinished: list[bytes] = []

    def feed(self, piece: bytes) -> Iterator[dict[str, Any]]:
        self._unfinished.append(piece)
        if b"\n" not in piece:
            return
        *lines, rest = b"".join(self._unfinished).split(b"\n")
        self._unfinished = [rest]
        for line in lines:
            if line.startswith(b"data:") and (event := json_object(line[5:])):
                yield event


def watch(
    response: Any, on_bytes: Callable[[bytes], None], on_end: Callable[[BaseException | None], None]
) -> None:
    """Give the body of an httpx response to `on_bytes`, and then call `on_end` once.

    `on_end` gets the transport's error, or `GeneratorExit` if the response was closed or dropped first.
    """
    if response.is_closed:
        on_bytes(response.content)
        on_end(None)
    else:
        _Watcher(response, on_bytes, on_end)


class _Watcher:
    def __init__(
        self, response: Any, on_bytes: Callable[[bytes], None], on_end: Callable[[BaseException | None], None]
    ) -> None:
        self._on_bytes, self._on_end = on_bytes, on_end
        self._waiting_for_bytes = False
        self._response = weakref.ref(response)
        self._when_dropped = weakref.finalize(response, on_end, GeneratorExit())
        for name in _METHODS:
            setattr(response, name, partial(getattr(self, name), getattr(response, name)))

    def iter_bytes(self, original: Any, *args: Any, **kwargs: Any) -> Iterator[bytes]:
        try:
            self._waiting_for_bytes = True
            for piece in original(*args, **kwargs):
                self._pass_on(piece)
                yield piece
                self._waiting_for_bytes = True
        except BaseException as error:
            self._end(error)
            raise
        self._end(None)

    async def aiter_bytes(self, original: Any, *args: Any, **kwargs: Any) -> AsyncIterator[bytes]:
        try:
            self._waiting_for_bytes = True
            async for piece in original(*args, **kwargs):
                self._pass_on(piece)
                yield piece
                self._waiting_for_bytes = True
        except BaseException as error:
            self._end(error)
            raise
        self._end(None)

    def close(self, original: Any) -> Any:
        # httpx also closes the response at the end of the body, before it gives out the last bytes.
        if not self._waiting_for_bytes:
            self._end(GeneratorExit())
        return original()

    aclose = close

    def _pass_on(self, piece: bytes) -> None:
        self._waiting_for_bytes = False
        with _reading:
            self._on_bytes(piece)

    def _end(self, error: BaseException | None) -> None:
        if self._when_dropped.detach() is None:
            return
        if (response := self._response()) is not None:
            for name in _METHODS:
                vars(response).pop(name, None)
        with _reading:
            self._on_end(error)
