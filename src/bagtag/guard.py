"""The one place where bagtag's own faults stop, so that they never reach the application."""

import logging
from types import NoneType, TracebackType

logger = logging.getLogger("bagtag")

strict = False
"""Raise faults instead of logging them. Test suites set this."""

_logged: set[str] = set()


def warn_once(message: str, *args: object) -> None:
    """Log a warning the first time that `message`, before formatting, is seen."""
    if message not in _logged:
        _logged.add(message)
        logger.warning(message, *args)


class Guard:
    """A reusable `with` block around bagtag's own code, and never around the application's.

    The first fault costs one log line; its traceback is logged at debug level. Cancellation and
    `GeneratorExit` pass through.
    """

    __slots__ = ("_doing",)

    def __init__(self, doing: str) -> None:
        self._doing = doing

    # Entering does nothing, and a built-in does that without a Python frame.
    __enter__: "staticmethod[[], None]" = staticmethod(NoneType)

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> bool:
        if kind is None or strict or not isinstance(error, Exception):
            return False
        # The error's text may quote the application's data, so only its type goes in the warning.
        warn_once(
            f"bagtag failed while {self._doing} (%s); the application is not affected", type(error).__name__
        )
        logger.debug("The fault in full:", exc_info=error)
        return True
