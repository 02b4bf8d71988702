"""OTLP destinations: which protocol, to where, from the standard variables."""

import logging
import threading
from collections.abc import Sequence
from typing import Any
from urllib.parse import SplitResult, urlsplit

from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.sdk.trace.export import SpanExporter, SpanExportResult

from bagtag import env
from bagtag.export.destination import ExportError
from bagtag.export.waiting import THREAD_PREFIX

_PROTOCOLS = {"grpc": "grpc", "http/protobuf": "http", "http": "http"}
_PORTS = {"grpc": 4317, "http": 4318}


def variable(setting: str) -> str:
    """The name of the variable that decides a setting: the one for traces, if it is set."""
    specific = f"OTEL_EXPORTER_OTLP_TRACES_{setting}"
    return specific if env.text(specific) else f"OTEL_EXPORTER_OTLP_{setting}"


def parse_url(name: str, value: str, example: str) -> SplitResult:
    """`value`, from the setting `name`, as an HTTP URL. Errors do not quote it, as it may hold a secret."""
    try:
        url = urlsplit(value)
        if url.scheme in ("http", "https") and url.hostname and url.port != 0 and " " not in url.netloc:
            return url
    except ValueError:
        pass
    raise env.SettingError(f"{name} is not an http:// or https:// address; write one such as {example}")


def printable(url: SplitResult) -> str:
    return f"{url.scheme}://{url.netloc.rpartition('@')[2]}{url.path}"


class RaisingExporter(SpanExporter):
    """One of the SDK's exporters, made to try once and to raise the cause instead of logging it.

    Its transport sets `failure`. The destination retries, so that it can also meet deadlines.
    """

    def __init__(self) -> None:
        self.exporter: Any = None
        self.failure: ExportError | None = None

    def fail(self, failure: ExportError) -> ExportError:
        self.failure = failure
        return failure

    def export(self, spans: Sequence[ReadableSpan]) -> SpanExportResult:
        self.failure = None
        try:
            if self.exporter.export(spans) is SpanExportResult.SUCCESS:
                return SpanExportResult.SUCCESS
        except (ExportError, ValueError, TypeError):
            pass
        raise self.failure or ExportError("a span could not be encoded", divisible=True)

    def shutdown(self) -> None:
        self.exporter.shutdown()


def from_application(record: logging.LogRecord) -> bool:
    """A log filter that keeps what the application's own exporters say."""
    return not threading.current_thread().name.startswith(THREAD_PREFIX)


def partly_refused(count: int) -> ExportError:
    return ExportError("it rejected part of a batch; its own log says why", rejected=count)
