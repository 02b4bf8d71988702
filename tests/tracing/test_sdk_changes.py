"""A release of the SDK that renames a private field costs speed, and no span."""

import json

import pytest

from tests.support.processes import run_python

PROGRAM = """
import json, re, sys
from importlib.machinery import SourceFileLoader

def renamed(loader, name, compile_module=SourceFileLoader.get_code):
    if not name.startswith(("opentelemetry.sdk.trace", "opentelemetry.attributes")):
        return compile_module(loader, name)
    source = re.sub(r"(?<![a-z_]){field}\\b", "{field}_renamed", loader.get_source(name))
    return compile(source, loader.path, "exec")

SourceFileLoader.get_code = renamed

import bagtag
from bagtag.compat import checks
from opentelemetry.sdk.trace import SpanProcessor, TracerProvider
from bagtag.tracing import outgoing
from tests.tracing.helpers import chat, run

class Printing(SpanProcessor):
    def on_end(self, span):
        print(json.dumps(dict(outgoing.prepare(span).attributes)))

provider = TracerProvider()
provider.add_span_processor(Printing())
bagtag.setup(tracer_provider=provider, capture_content=lambda context: context.user_id != "ann")
with bagtag.request(user_id="ann"), run(), chat():
    provider.get_tracer("agent_framework").start_span("theirs", attributes={{"content": "private"}}).end()
print(json.dumps([check.subject for check in checks.results if not check.passed]))
"""


@pytest.mark.parametrize(
    ("field", "subject"),
    [
        ("_dict", "BoundedAttributes._dict"),
        ("_attributes", "Span._attributes"),
        ("_on_ending", "SpanProcessor._on_ending"),
        ("_name", "Span._name"),
    ],
)
def test_spans_still_end_and_are_stamped(field, subject):
    done = run_python(PROGRAM.format(field=field), OTEL_TRACES_EXPORTER="none")
    theirs, model, whole, failed = map(json.loads, done.stdout.splitlines())
    assert [span["user.id"] for span in (theirs, model, whole)] == ["ann"] * 3
    assert (model["gen_ai.usage.input_tokens"], whole["bagtag.run.outcome"]) == (10, "completed")
    assert ("content" in theirs, subject in failed, done.stderr) == (False, True, "")
