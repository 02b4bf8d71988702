"""Sending runs to Langfuse from a tracer provider of your own."""

from bagtag.export.sinks.langfuse import LangfuseSpanProcessor

__all__ = ["LangfuseSpanProcessor"]
