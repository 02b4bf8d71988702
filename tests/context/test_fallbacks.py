"""With any of the internals that the context layer reads gone, requests still work."""

import pytest

from tests.support.processes import run_python

PROGRAM = """
import contextvars
import bagtag
from bagtag.compat import checks
from opentelemetry import baggage

mine = contextvars.ContextVar("mine")

@bagtag.request(request_id="r", user_id="ann")
def stream():
    yield mine.get(), bagtag.current().user_id, baggage.get_baggage("bagtag.request_id")
    mine.set("from the stream")
    yield mine.get()

mine.set("from the reader")
made = stream()
assert next(made) == ("from the reader", "ann", "r")
assert not bagtag.current() and not baggage.get_all()
assert next(made) == mine.get() == "from the stream"
with bagtag.request(user_id="ben"):
    assert bagtag.current().user_id == "ben"
print([check.subject for check in checks.results if not check.passed])
"""

ANOTHER_KIND_OF_TOKEN = """
from opentelemetry.context.contextvars_context import ContextVarsRuntimeContext as Runtime
attach, detach = Runtime.attach, Runtime.detach
Runtime.attach = lambda self, context: [attach(self, context)]
Runtime.detach = lambda self, token: detach(self, token[0])
"""


@pytest.mark.parametrize(
    ("change", "subject"),
    [
        ("import gc; gc.get_referents = lambda *objects: []", "the map inside contextvars.Context"),
        ("import inspect, opcode; opcode.opmap = {}", "generator frames"),
        (ANOTHER_KIND_OF_TOKEN, "the context variable behind opentelemetry.context.attach"),
    ],
    ids=["context", "frames", "token"],
)
def test_the_fallback_works_and_is_named(change, subject):
    assert run_python(change + PROGRAM).stdout.strip() == repr([subject])
