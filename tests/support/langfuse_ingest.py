"""A stand-in for Langfuse's OTLP ingestion, which checks the path, the keys and the size as it does."""

import base64

from tests.support.otlp import HttpReceiver


class LangfuseIngest(HttpReceiver):
    path = "/api/public/otel/v1/traces"
    public_key = "pk-lf-test"
    secret_key = "sk-lf-test"

    def __init__(self, port=0):
        super().__init__(port)
        self.limit = 5_000_000

    @property
    def env(self):
        return {
            "LANGFUSE_BASE_URL": self.url,
            "LANGFUSE_PUBLIC_KEY": self.public_key,
            "LANGFUSE_SECRET_KEY": self.secret_key,
        }

    @property
    def orphans(self):
        """The names of spans whose parent is missing and that are not marked as a root."""
        known = {None, *(span["span_id"] for span in self.spans)}
        return [
            span["name"]
            for span in self.spans
            if span["parent_span_id"] not in known
            and not span["attributes"].get("langfuse.internal.is_app_root")
        ]

    def answer(self, path, headers, body):
        keys = base64.b64encode(f"{self.public_key}:{self.secret_key}".encode()).decode()
        if headers.get("authorization") != f"Basic {keys}":
            return 401, "application/json", b'{"message": "Invalid credentials"}'
        status, _, _ = super().answer(path, headers, body)
        return status, "application/json", b"{}"
