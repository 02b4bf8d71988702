"""The local store: one SQLite file that the processes of a machine share. `schema` describes it."""

from importlib import import_module
from typing import TYPE_CHECKING

from bagtag.settings import Settings

if TYPE_CHECKING:
    from bagtag.export.sink import Sink


def sink_for(settings: Settings, *, by_default: bool) -> "Sink | None":
    """The store's sink, if `BAGTAG_DB` asks for it or if spans have nowhere else to go."""
    if not (by_default or settings.local_store.was_chosen):
        return None
    # The command line reads the store through this package, and must not load OpenTelemetry to do so.
    sink: Sink = import_module(f"{__name__}.sink").LocalSink(settings)
    return sink
