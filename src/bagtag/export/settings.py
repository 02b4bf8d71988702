"""The destinations that the environment asks for, and when each of them applies."""

import os
from collections.abc import Callable
from typing import NamedTuple

from opentelemetry.sdk.trace import ReadableSpan

from bagtag import env
from bagtag.export.destination import Destination
from bagtag.export.sinks import langfuse, otlp

_OTLP_NAMES = {"otlp": None, "otlp_proto_grpc": "grpc", "otlp_proto_http": "http"}


class ProviderInfo(NamedTuple):
    """What the application has set up for itself."""

    has_provider: bool
    has_exporter: bool
    exports_elsewhere: bool
    sends_to_langfuse: bool


class Route(NamedTuple):
    destination: Destination
    load: Callable[[], object]
    """Imports the exporter. The export thread must not, since a fork in mid-import hangs the child."""
    applies: Callable[[ProviderInfo], bool]
    on_end: Callable[[ReadableSpan], None]
    on_start: Callable[..., None] | None = None


def fingerprint() -> dict[str, str]:
    """The variables that `routes` reads."""
    prefixes = ("OTEL_EXPORTER_", "OTEL_TRACES_EXPORTER", "OTEL_BSP_", "LANGFUSE_", "BAGTAG_DB")
    return {name: os.environ[name] for name in os.environ if name.startswith(prefixes)}


def routes() -> list[Route]:
    """Raises `SettingError`. Nothing is started."""
    asked = env.text("OTEL_TRACES_EXPORTER") or ("otlp" if env.text(otlp.variable("ENDPOINT")) else "")
    exporters = dict.fromkeys(asked.lower().replace(",", " ").split())
    found = [] if "none" in exporters else [_standard(name) for name in exporters]
    if langfuse.is_configured():
        to, load = langfuse.destination()
        sending = langfuse.Sending(to)
        found.append(Route(to, load, lambda app: not app.sends_to_langfuse, sending.on_end, sending.on_start))
    if env.text("BAGTAG_DB"):
        found.append(_local(lambda app: True))
    elif not found and not asked:
        found.append(_local(lambda app: not (app.has_provider or app.has_exporter or app.sends_to_langfuse)))
    return found


def _standard(name: str) -> Route:
    if name in _OTLP_NAMES:
        to, load = otlp.destination(_OTLP_NAMES[name])
        return Route(to, load, lambda app: not app.exports_elsewhere, to.add)
    from opentelemetry.util._importlib_metadata import entry_points

    installed = entry_points(group="opentelemetry_traces_exporter")
    if name not in installed.names:
        options = ", ".join(sorted({"none", *installed.names}))
        raise env.SettingError(f"OTEL_TRACES_EXPORTER names {name!r}; install it or use one of: {options}")
    load = installed[name].load
    to = Destination(name, f"the {name} exporter", lambda: load()())
    return Route(to, load, lambda app: not app.has_exporter, to.add)


def _local(applies: Callable[[ProviderInfo], bool]) -> Route:
    from bagtag.export.sinks.sqlite import schema, writer

    path = schema.default_path()

    def check() -> None:
        """Looks without making the file, which would hide that nothing was ever recorded."""
        import shutil

        nearest = next(each for each in (path, *path.parents) if each.exists())
        if nearest.is_dir() == (nearest == path) or not os.access(nearest, os.W_OK):
            raise OSError(f"cannot write to {nearest}; fix that, or set BAGTAG_DB to another file")
        if shutil.disk_usage(nearest).free == 0:
            raise OSError("the disk is full; make room, or set BAGTAG_DB to a file on another disk")
        schema.is_store(path)

    to = Destination("local", str(path), lambda: writer.LocalExporter(path), check=check)
    return Route(to, lambda: None, applies, to.add)
