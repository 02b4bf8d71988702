"""Flask apps get the middleware, outside any that wraps their `wsgi_app`."""

from typing import Any

from flask.signals import got_request_exception

from bagtag.compat.patching import Patches
from bagtag.guard import Guard
from bagtag.propagation import wsgi
from bagtag.propagation.server import note_error
from bagtag.propagation.trust import AutomaticPolicy

_guard = Guard("starting a WebSocket's turn")


def install(patches: Patches) -> None:
    patches.wrap("flask.app:Flask.__call__", wsgi.automatic_middleware(AutomaticPolicy()))
    got_request_exception.connect(_note_error, weak=False)
    patches.on_undo(lambda: got_request_exception.disconnect(_note_error))

    def hook_websockets() -> None:
        patches.wrap("simple_websocket.ws:Server.handshake", _accept)
        patches.wrap("simple_websocket.ws:Server.receive", _receive)

    # Flask-Sock and Flask-SocketIO serve WebSockets with this package.
    patches.after_import("simple_websocket.ws", hook_websockets)


def _note_error(app: object, exception: BaseException | None = None, **_: object) -> None:
    note_error(exception)


def _accept(wrapped: Any, socket: Any, args: Any, kwargs: Any) -> Any:
    with _guard:
        if turns := socket.environ.get(wsgi.TURNS_KEY):
            turns.accepted()
    return wrapped(*args, **kwargs)


def _receive(wrapped: Any, socket: Any, args: Any, kwargs: Any) -> Any:
    turns = None
    with _guard:
        if turns := socket.environ.get(wsgi.TURNS_KEY):
            turns.waiting()
    message = wrapped(*args, **kwargs)
    if turns and message is not None:
        with _guard:
            turns.start()
    return message
