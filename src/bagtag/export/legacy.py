"""Kept only until the SQLite sink has moved to `Sink`."""

from typing import Any

from bagtag.export.sink import Hooks, ProviderInfo
from bagtag.export.sinks import sqlite as _sqlite

sqlite: Any = _sqlite


def _as_sink(destination: Any, hooks: Any) -> Any:
    destination.hooks = hooks
    destination.request_finished = lambda now: None
    return destination


def _sends_to_langfuse(provider: ProviderInfo) -> bool:
    return provider.has_langfuse_sdk or any("LangfuseSpan" in type(p).__name__ for p in provider.parts)


def sqlite_sink(settings: Any, *, by_default: bool) -> Any:
    if hasattr(sqlite, "sink_for"):
        return sqlite.sink_for(settings, by_default=by_default)
    chosen = settings.environment.text("BAGTAG_DB")
    if not (chosen or by_default):
        return None
    from bagtag.export.destination import Destination
    from bagtag.export.sinks.sqlite import schema, writer

    path = schema.default_path()
    to = Destination("local", str(path), lambda: writer.LocalExporter(path))

    def hooks(provider: ProviderInfo) -> Any:
        alone = provider.made_by_bagtag and not (provider.has_exporter or _sends_to_langfuse(provider))
        return Hooks(on_end=to.add) if chosen or alone else None

    return _as_sink(to, hooks)
