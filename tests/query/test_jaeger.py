"""Reading the real Jaeger. test_remote.py has what it shares with other back ends."""

from contextlib import closing
from dataclasses import asdict
from types import SimpleNamespace

import pytest

from bagtag import query
from bagtag.query.backends import jaeger as reader
from tests.query.remote import Recent
from tests.query.stories import ids, refund
from tests.support.current_jaeger import current_jaeger
from tests.support.servers import jaeger


@pytest.fixture(params=["older search", "v3 search"])
def server(request):
    with jaeger() as running, current_jaeger(running.ui_url) as front:
        ui_url = running.ui_url if request.param == "older search" else front
        yield SimpleNamespace(ui_url=ui_url, post=running.post)


def found(server, **conditions):
    return [each.request_id for each in query.search(source="jaeger", url=server.ui_url, **conditions)]


def test_the_default_address_is_the_usual_one():
    with closing(reader.JaegerReader(None)) as default:
        assert default.where.startswith("Jaeger at http://localhost:16686 ")


def test_an_empty_jaeger_is_no_error(server):
    assert found(server) == []
    with pytest.raises(query.NotFoundError):
        query.lookup("req-1", source="jaeger", url=server.ui_url + "/")


def test_spans_come_back_exactly_and_once(server, tmp_path):
    r = refund(Recent())
    values = {"int": 2**62, "whole": 2.0, "no": False, "zero": 0, "empty": "", "list": (1, 2), "text": "[1]"}
    r.span("own", 0.1234567, 0.2345678, r.spans[1], attributes=values)
    local = query.lookup("req-1", url=r.save(tmp_path / "spans.db"))
    r.to_jaeger(server)
    r.to_jaeger(server)
    story = query.lookup("req-1", source="jaeger", url=server.ui_url)
    assert [asdict(span) for span in story.spans] == [asdict(span) for span in local.spans]
    [own] = (span for span in story.spans if span.name == "own")
    assert [type(own.attributes[name]) for name in ("int", "whole", "no")] == [int, float, bool]


def test_a_search_reads_past_full_answers_newest_first(server, monkeypatch):
    monkeypatch.setattr(reader, "PAGE", 4)
    r = Recent()
    # Jaeger's memory answers in the order of arrival, so the newest go in first.
    for number in reversed(range(30)):
        request = ids(f"req-{number}", "u-1", tags=["rare"] * (number % 10 == 0))
        r.span("invoke_agent a", number, number + 1, request=request, service=f"service-{number % 2}")
        r.span("GET /health", number + 0.5, number + 1)
    r.to_jaeger(server)
    assert found(server, limit=3) == ["req-29", "req-28", "req-27"]
    assert found(server, tags="rare") == ["req-20", "req-10", "req-0"]
    assert len(found(server, user_id="u-1", limit=100)) == 30


def test_a_request_of_many_traces_is_whole_even_if_they_began_at_once(server, monkeypatch):
    monkeypatch.setattr(reader, "PAGE", 4)
    r = Recent()
    for number in range(20):
        r.span("invoke_agent a", number // 10, 5, request=ids("batch"))
    r.to_jaeger(server)
    assert len(query.lookup("batch", source="jaeger", url=server.ui_url).spans) == 20


def test_a_search_that_stops_early_says_so(server, monkeypatch, caplog):
    monkeypatch.setattr(reader, "PAGE", 4)
    monkeypatch.setattr(reader, "MAX_TRACES", 8)
    r = Recent()
    for number in range(30):
        r.span("invoke_agent a", number, number + 1, request=ids(f"req-{number}", tags=[f"t{number}"]))
    r.to_jaeger(server)
    assert found(server, tags="t0") == []
    assert "Searched only the newest" in caplog.text


def test_since_reaches_further_back_than_the_usual_window(server):
    r = Recent(days=200)
    r.span("invoke_agent a", 0, 1, request=ids("old"))
    r.to_jaeger(server)
    assert found(server) == []
    assert found(server, since="300d") == ["old"]


def test_a_trace_id_finds_its_request(server):
    r = Recent()
    r.span("invoke_agent a", 0, 1, request=ids("req-1"))
    r.to_jaeger(server)
    with closing(reader.JaegerReader(server.ui_url)) as jaeger_reader:
        assert jaeger_reader.in_trace(f"{r.spans[0].context.trace_id:032x}") == {"req-1"}
        assert jaeger_reader.in_trace("ab" * 16) == set()
