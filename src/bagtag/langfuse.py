"""Sending runs to Langfuse from a tracer provider of your own."""

from collections.abc import Callable

from opentelemetry.sdk.trace import ReadableSpan

from bagtag.export.processor import SinkProcessor
from bagtag.export.sinks.langfuse.sink import LangfuseSink
from bagtag.integrations import activation
from bagtag.settings import Settings

__all__ = ["LangfuseSpanProcessor"]


class LangfuseSpanProcessor(SinkProcessor):
    """Sends each agent run, with all beneath it, to Langfuse, under the attribute names that it reads.

    `bagtag.setup()` does this by itself when Langfuse's variables are set. Add one to a tracer provider to
    give the keys in code. Where a Langfuse client with the same key is on the provider, that client sends.

    Args:
        public_key: The project's public key. This and the next two default to Langfuse's variables.
        secret_key: The project's secret key.
        base_url: The region, or your own server.
        should_export_span: Is given each span that would be sent, and says whether to send it.

    Raises:
        ValueError: A key is missing, or a setting cannot be used.

    Example:
        >>> provider.add_span_processor(LangfuseSpanProcessor(public_key="pk-lf-...", secret_key="sk-lf-..."))
    """

    def __init__(
        self,
        *,
        public_key: str | None = None,
        secret_key: str | None = None,
        base_url: str | None = None,
        should_export_span: Callable[[ReadableSpan], bool] | None = None,
    ) -> None:
        settings = Settings()
        project = settings.langfuse.project(public_key, secret_key, base_url)
        super().__init__(LangfuseSink(settings, project, should_export_span))
        activation.require("process_exit")
