"""Langfuse as a destination."""

import base64
import math
from collections.abc import Callable
from importlib import import_module
from time import monotonic
from typing import Any

from opentelemetry.context import Context
from opentelemetry.sdk.trace import ReadableSpan, Span, SpanProcessor

from bagtag import env
from bagtag.export import exits, pools
from bagtag.export.destination import Destination
from bagtag.export.external import is_langfuse_sdk, parts_of
from bagtag.export.sinks import otlp
from bagtag.export.sinks.langfuse.mapping import Mapper, choose, is_chosen, pass_sdk_filter
from bagtag.guard import Guard
from bagtag.tracing.stamping import StampingSpanProcessor

CLOUD = "https://cloud.langfuse.com"
KEYS = ("LANGFUSE_PUBLIC_KEY", "LANGFUSE_SECRET_KEY")

_guard = Guard("preparing a span for Langfuse")


def is_configured() -> bool:
    return any(map(env.text, KEYS)) and env.flag("LANGFUSE_TRACING_ENABLED", True)


def address(given: str | None, given_as: str) -> tuple[str, str]:
    """The name of the setting that decides Langfuse's address, and the address."""
    if given:
        return given_as, given.strip()
    name = next(filter(env.text, ("LANGFUSE_BASE_URL", "LANGFUSE_HOST")), "LANGFUSE_BASE_URL")
    return name, env.text(name) or CLOUD


def keys_advice(setting: str) -> str:
    """What to check when Langfuse refuses the keys, at the address from `setting`."""
    return f"{' and '.join(KEYS)}, and that {setting} is the project's region"


def destination(
    public_key: str | None = None, secret_key: str | None = None, base_url: str | None = None
) -> tuple[Destination, Callable[[], object]]:
    """The destination, with variables for what is not given, and a function that imports its exporter."""
    keys = dict(zip(KEYS, (public_key, secret_key), strict=True))
    keys = {name: (given or "").strip() or env.text(name) for name, given in keys.items()}
    for name, key in keys.items():
        if key is None:
            raise env.SettingError(
                f"{name} is not set; set both of Langfuse's keys, from the project's settings, or neither"
            )
    name, base_url = address(base_url, "base_url")
    url = otlp.parse_url(name, base_url.rstrip("/"), CLOUD)
    headers = {
        "authorization": "Basic " + base64.b64encode(":".join(map(str, keys.values())).encode()).decode(),
        "x-langfuse-ingestion-version": "4",
    }
    endpoint = url.geturl() + "/api/public/otel/v1/traces"

    def load() -> Any:
        return import_module("bagtag.export.sinks.otlp.http")

    def new_exporter() -> Any:
        return load().isolated_exporter(endpoint, headers, name, keys_advice(name))

    return Destination("langfuse", otlp.printable(url), new_exporter, Mapper().mapped_copy), load


class Sending:
    """The span hooks that send each run, with all beneath it, to a destination."""

    def __init__(self, to: Destination) -> None:
        self._add = to.add
        text = env.text("LANGFUSE_SAMPLE_RATE") or "1"
        try:
            rate = float(text)
        except ValueError:
            rate = math.nan
        if not 0 <= rate <= 1:
            raise env.SettingError(f"LANGFUSE_SAMPLE_RATE is {text!r}; set it to a number from 0 to 1")
        self._bound = round(rate * 2**64)

    def on_start(self, span: Span, parent_context: Context | None = None) -> None:
        choose(span)

    def on_end(self, span: ReadableSpan) -> None:
        context = span.context
        if is_chosen(context) and context.trace_id & 0xFFFFFFFFFFFFFFFF < self._bound:
            self._add(span)


class Mapping:
    """The span hooks for when the Langfuse SDK does the sending, with its own masking and filter."""

    def __init__(self) -> None:
        self.on_ending = Mapper().map_in_place

    def on_start(self, span: Span, parent_context: Context | None = None) -> None:
        if choose(span):
            pass_sdk_filter(span)


class LangfuseSpanProcessor(SpanProcessor):
    """Sends each agent run, with all beneath it, to Langfuse, under the attribute names that it reads.

    `bagtag.setup()` does this by itself when Langfuse's variables are set. Add one to a tracer provider
    to give the keys in code. Where the Langfuse SDK is on the same provider, it only maps the names.
    """

    def __init__(
        self, *, public_key: str | None = None, secret_key: str | None = None, base_url: str | None = None
    ) -> None:
        self.destination, load = destination(public_key, secret_key, base_url)
        self._enabled = env.flag("LANGFUSE_TRACING_ENABLED", True)
        self._sending = Sending(self.destination)
        self._mapping = Mapping()
        self._stamping = StampingSpanProcessor()
        self._seen: object = None
        self._beside_sdk = False
        load()
        exits.watch(self._senders)

    def _senders(self) -> list[exits.Sender]:
        return [self.destination]

    def _look_around(self, span: Any) -> None:
        processors = getattr(span._span_processor, "_span_processors", ())
        if processors is not self._seen:
            self._seen = processors
            self._beside_sdk = any(is_langfuse_sdk(part) for p in processors for part in parts_of(p))
            pools.watch_worker()

    def on_start(self, span: Span, parent_context: Context | None = None) -> None:
        with _guard:
            self._look_around(span)
            if not hasattr(span._attributes, "_bagtag"):
                self._stamping.on_start(span, parent_context)
            (self._mapping if self._beside_sdk else self._sending).on_start(span)

    def _on_ending(self, span: Span) -> None:
        with _guard:
            self._look_around(span)
            self._stamping._on_ending(span)
            if self._beside_sdk:
                self._mapping.on_ending(span)

    def on_end(self, span: ReadableSpan) -> None:
        with _guard:
            if self._enabled and not self._beside_sdk and span.context.trace_flags.sampled:
                self._sending.on_end(span)

    def force_flush(self, timeout_millis: int = 30000) -> bool:
        """Whether every span so far has arrived. It returns by the timeout."""
        deadline = monotonic() + timeout_millis / 1000
        return bool(self.destination.flush(min(deadline, monotonic() + exits.RETRY_SECONDS)).wait(deadline))

    def shutdown(self) -> None:
        if self._enabled:
            self._enabled = False
            exits.drain(self._senders())
            self.destination.close()
        exits.forget(self._senders)
