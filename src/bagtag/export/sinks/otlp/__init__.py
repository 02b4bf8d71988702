"""The sink for the `OTEL_EXPORTER_OTLP_*` variables, and the encoder and HTTP client that Langfuse shares."""
