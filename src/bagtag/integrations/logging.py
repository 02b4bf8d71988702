"""Log records made in a request get its ids. Other records and the application's fields are untouched."""

from copy import copy
from logging import LogRecord
from typing import Any

from bagtag.compat.patching import Patches
from bagtag.guard import Guard
from bagtag.propagation.logs import FIELDS, log_fields

UNKNOWN = "-"

_guard = Guard("adding to a log record")


def install(patches: Patches) -> None:
    # Not a record factory: that runs before `extra` is applied, which then refuses a name that is taken.
    patches.wrap("logging:Logger.makeRecord", _make_record)
    patches.wrap("logging:PercentStyle.format", _format)


def _make_record(wrapped: Any, logger: Any, args: Any, kwargs: Any) -> Any:
    record = wrapped(*args, **kwargs)
    with _guard:
        for name, value in log_fields().items():
            record.__dict__.setdefault(name, value)
    return record


def _format(wrapped: Any, style: object, args: tuple[LogRecord, ...], kwargs: Any) -> Any:
    """A format of any style may name the fields, also for a record that lacks them."""
    try:
        return wrapped(*args, **kwargs)
    except ValueError as error:
        # Only the field that is missed is filled in, since the formatter may have defaults for others.
        cause = error.__context__
        missed = cause.args[0] if isinstance(cause, KeyError) and cause.args else None
        if not args or missed not in FIELDS or hasattr(args[0], missed):
            raise
    record = copy(args[0])
    setattr(record, missed, UNKNOWN)
    return _format(wrapped, style, (record,), {})
