"""A new framework is one file and one row of the registry."""

import gc

import pytest

import bagtag
from bagtag.registry import INTEGRATIONS, Integration
from tests.support.spans import outcomes, values
from tests.tracing.toy import Reply, Toy

ROW = Integration(
    name="toy", title="Toy", module="tests.tracing.toy_integration", after_import="tests.tracing.toy"
)


@pytest.fixture
def spans(bagtag_spans, monkeypatch):
    monkeypatch.setitem(INTEGRATIONS, "toy", ROW)
    bagtag.setup(capture_content=True)
    yield bagtag_spans
    bagtag.shutdown()


def test_a_class_method_is_a_run(spans):
    class Helper(Toy):
        name = "helper"

    with bagtag.request(user_id="ann"):
        assert Toy.ask("hi") == Helper().ask(question="hi") == "hi:ann"
    assert [span.name for span in spans] == ["invoke_agent toy", "invoke_agent helper"]
    assert values(spans, "gen_ai.input.messages") == {
        '[{"role":"user","parts":[{"type":"text","content":"hi"}]}]'
    }


def test_a_stream_object_stays_in_its_request_and_keeps_its_methods(spans):
    with bagtag.request(user_id="ann"):
        reply = Toy().stream("a b c")
        assert bagtag.current().agent_id is None
    with bagtag.request(user_id="bob"):
        assert isinstance(reply, Reply)
        assert next(reply) == "a:ann"
        assert (bagtag.current().user_id, len(spans)) == ("bob", 0)
        assert reply.text() == "b:ann c:ann"
    assert (outcomes(spans), values(spans, "user.id")) == (["completed"], {"ann"})


def test_a_stream_object_ends_when_it_is_read_out_or_dropped(spans):
    assert list(Toy().stream("a b")) == ["a:None", "b:None"]
    next(Toy().stream("a b"))
    gc.collect()
    assert outcomes(spans) == ["completed", "cancelled"]


def test_shutdown_puts_the_originals_back(spans):
    wrapped = vars(Toy)["ask"].__func__
    bagtag.shutdown()
    assert vars(Toy)["ask"].__func__ is wrapped.__wrapped__
