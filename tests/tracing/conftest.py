import pytest
from opentelemetry.sdk.trace import SpanProcessor

from bagtag.export import provider
from bagtag.tracing import outgoing


@pytest.fixture
def sent(bagtag_spans):
    """The spans as bagtag would send them. `bagtag_spans` has them as the application's exporters do."""
    spans = []

    class Sending(SpanProcessor):
        def on_end(self, span):
            spans.append(outgoing.prepare(span))

    provider.add_processor(Sending())
    return spans
