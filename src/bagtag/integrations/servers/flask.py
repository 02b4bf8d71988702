"""Flask apps get the middleware, outside any that wraps their `wsgi_app`."""

from flask.signals import got_request_exception

from bagtag.compat.patching import Patches
from bagtag.propagation import wsgi
from bagtag.propagation.server import note_error
from bagtag.propagation.trust import AutomaticPolicy


def install(patches: Patches) -> None:
    patches.wrap("flask.app:Flask.__call__", wsgi.automatic_middleware(AutomaticPolicy()))
    got_request_exception.connect(_note_error, weak=False)
    patches.on_undo(lambda: got_request_exception.disconnect(_note_error))


def _note_error(app: object, exception: BaseException | None = None, **_: object) -> None:
    note_error(exception)
