"""Kept only until the Langfuse and SQLite sinks have moved to `Sink`."""

from typing import Any

from bagtag.export.sink import Hooks, ProviderInfo
from bagtag.export.sinks import langfuse as _langfuse
from bagtag.export.sinks import sqlite as _sqlite

langfuse: Any = _langfuse
sqlite: Any = _sqlite


def _as_sink(destination: Any, hooks: Any) -> Any:
    destination.hooks = hooks
    destination.request_finished = lambda now: None
    return destination


def _sends_to_langfuse(provider: ProviderInfo) -> bool:
    return provider.has_langfuse_sdk or any("LangfuseSpan" in type(p).__name__ for p in provider.parts)


def langfuse_sink(settings: Any) -> Any:
    if hasattr(langfuse, "sink_for"):
        return langfuse.sink_for(settings)
    if not langfuse.is_configured():
        return None
    to, load = langfuse.destination()
    sending = langfuse.Sending(to)
    load()
    hooks = Hooks(on_start=sending.on_start, on_end=sending.on_end)
    return _as_sink(to, lambda provider: None if _sends_to_langfuse(provider) else hooks)


def hooks_beside_sdk(provider: ProviderInfo, settings: Any) -> Any:
    if hasattr(langfuse, "hooks_beside_sdk"):
        return langfuse.hooks_beside_sdk(provider, settings)
    if provider.has_langfuse_sdk:
        mapping = langfuse.Mapping()
        return Hooks(on_start=mapping.on_start, on_ending=mapping.on_ending)
    return None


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
