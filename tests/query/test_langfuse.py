"""Reading a stand-in for Langfuse. test_remote.py has what it shares with other back ends."""

from contextlib import closing
from datetime import UTC, datetime, timedelta

import pytest

from bagtag import names, query
from bagtag.query.backends import remote
from bagtag.query.backends.langfuse import LangfuseReader
from tests.query.remote import Recent
from tests.query.stories import ids, refund
from tests.support.langfuse_query import LangfuseServer
from tests.support.processes import run_python


@pytest.fixture(params=[4, 3, "legacy"])
def server(request, monkeypatch):
    with LangfuseServer(request.param) as running:
        for name, value in running.env.items():
            monkeypatch.setenv(name, value)
        yield running


only_version_4 = pytest.mark.parametrize("server", [4], indirect=True)


def lookup(request_id):
    return query.lookup(request_id, source="langfuse")


def test_pages_may_be_small_empty_and_overlapping(server):
    r = refund(Recent())
    for number in range(7):
        r.span("invoke_agent a", number, number + 1, request=ids("batch"))
        r.span("invoke_agent a", number, number + 1, request=ids(f"other-{number}", "u-1"))
    r.to_langfuse(server)
    server.page_size, server.awkward = 2, True
    assert len(lookup("req-1").spans) == 10
    assert len(lookup("batch").spans) == 7
    assert len(query.search(user_id="u-1", source="langfuse")) == 7


def test_attributes_come_back_whole_and_typed(server, tmp_path):
    r = Recent()
    request = ids(
        "req-1", "123", tags=[f"tag-{n}" for n in range(60)], long="é" * 900, list='[1,"a"]', dict='{"a":1}'
    )
    more = {names.MORE_METADATA: '{"z":"' + "z" * 300 + '"}', "count": 3, "share": 0.25, "yes": True}
    run = r.span("invoke_agent a", 0, 1, request=request, attributes=more)
    r.span("chat m", 0, 1, run, attributes={names.INPUT_MESSAGES: '[{"role":"user"}]'}, tokens=(5, 1))
    tool = {
        names.TOOL_NAME: "f",
        names.TOOL_CALL_ID: "1",
        names.TOOL_ARGUMENTS: "{}",
        names.TOOL_RESULT: "ok",
    }
    r.span("execute_tool f", 0, 1, run, attributes=tool)
    local = query.lookup("req-1", url=r.save(tmp_path / "spans.db"))
    r.to_langfuse(server)
    assert lookup("req-1") == local
    assert len(query.search(metadata={"long": "é" * 900}, source="langfuse")) == 1


@pytest.mark.parametrize("request_id", ["12e3", "1.50", '"quoted"', "null", '{"a": 1}'])
def test_an_id_that_langfuse_takes_for_json_is_found(server, request_id):
    r = Recent()
    r.span("invoke_agent a", 0, 1, request=ids(request_id))
    r.to_langfuse(server)
    assert [span.request_id for span in lookup(request_id).spans] == [request_id]


@only_version_4
def test_spans_of_the_langfuse_sdk_have_their_ids_and_tokens(server):
    r = Recent()
    r.span("generation", 0, 1, request=ids("req-1", "u-123"), tokens=(5, 1))
    r.to_langfuse(server)
    server.spans[0]["scope"] = "langfuse-sdk"
    summary = lookup("req-1").summary
    assert (summary.user_id, summary.input_tokens, summary.output_tokens) == ("u-123", 5, 1)


def test_a_rate_limit_is_waited_out(server, monkeypatch, caplog):
    refund(Recent()).to_langfuse(server)
    waits = []
    monkeypatch.setattr(remote, "sleep", waits.append)
    replies = {1: (429, {"retry-after": "2"}), 5: (429, {"retry-after": "45"}), 6: (429, {})}
    server.interfere = lambda path, query: replies.get(len(server.queries))
    assert len(lookup("req-1").spans) == 10
    assert waits == [2, 45, 1]
    assert "waiting 45 s" in caplog.text


def busy_day():
    """120 requests of several spans. Some fail, some pause, and some are resumed or tried again."""
    r = Recent()
    for number in range(120):
        start, tags = number * 10, ["beta"] * (number % 2)
        labels = {"tags": tags, "agent": "a", "tenant": f"t{number % 3}"}
        request = ids(f"req-{number}", f"u-{number % 4}", f"s-{number % 5}", **labels)
        ending = [{"error": ValueError("no")}, {"outcome": "interrupted"}, {}][number % 3]
        run = r.span("invoke_agent a", start, start + 1, request=request, **ending)
        r.span("chat m", start, start + 1, run, tokens=(5, 1))
        r.span("execute_tool t", start, start + 1, run, error=TimeoutError("handled"))
        if number % 12 == 3:
            r.span("invoke_agent a", start + 2, start + 3, request=request)
        if number % 6 == 1:
            manager = ids(f"ok-{number}", "manager", parent=f"req-{number}")
            resume = {"mode": "resume", "link": run, "attributes": {names.PAUSED_USER_ID: f"u-{number % 4}"}}
            r.span("invoke_agent a", start + 2, start + 3, request=manager, **resume)
    return r


@only_version_4
def test_a_search_finds_what_the_local_store_does_in_five_calls(server, tmp_path):
    r = busy_day()
    path = r.save(tmp_path / "spans.db")
    r.to_langfuse(server)
    until = datetime.fromtimestamp(r.zero + 600, UTC)
    for filters in [
        {},
        {"user_id": "u-1"},
        {"tags": "beta"},
        {"failed": True},
        {"failed": True, "tags": "beta"},
        {"tenant": "t1", "tags": "beta"},
        {"agent_id": "a", "until": until},
        {"outcome": "resumed"},
        {"outcome": "interrupted"},
    ]:
        server.queries.clear()
        found = [(each.request_id, each.outcome) for each in query.search(source="langfuse", **filters)]
        assert found == [(each.request_id, each.outcome) for each in query.search(url=path, **filters)], (
            filters
        )
        assert found and len(server.queries) <= 5, filters
    server.queries.clear()
    assert len(query.session("s-1", source="langfuse").stories) == 24
    assert len(server.queries) <= 5


def test_different_spans_may_meet_different_conditions(server):
    r = Recent()
    run = r.span("invoke_agent a", 0, 1, request=ids("req-1"), error=ValueError("no"))
    r.span("execute_tool t", 0, 1, run, request=ids("req-1", tags=["beta"]))
    r.to_langfuse(server)
    assert len(query.search(failed=True, tags="beta", source="langfuse")) == 1


def test_a_trace_id_finds_its_request(server):
    r = refund(Recent())
    r.to_langfuse(server)
    assert lookup(f"{r.spans[0].context.trace_id:032x}").request_id == "req-1"


def test_metadata_that_looks_like_json_comes_back_as_it_was(server):
    metadata = {"a": "1.10", "b": "42", "c": '{"k": 1}', "d": '"q"', "e": "null", "f": 2.0, "g": 2**60}
    r = Recent()
    r.span("invoke_agent a", 0, 1, request=ids("1234e56", "1.0", parent="1e3", **metadata))
    r.to_langfuse(server)
    (found,) = query.search(metadata={"a": "1.10", "f": 2.0}, source="langfuse")
    assert (found.request_id, found.user_id, found.parent_id) == ("1234e56", "1.0", "1e3")
    assert repr(found.metadata) == repr(metadata)


@only_version_4
def test_an_odd_observation_costs_only_itself(server, caplog, monkeypatch):
    r = Recent()
    for number in range(3):
        r.span("invoke_agent a", number, number + 1, request=ids(f"req-{number}"))
    r.to_langfuse(server)
    server.spans[0]["attributes"]["langfuse.observation.metadata.attributes"] = "overwritten"
    answer = server._observations_v4

    def with_an_odd_time(rows, query):
        reply = answer(rows, query)
        for row in reply["data"]:
            if row["id"] == server.spans[1]["span_id"]:
                row["endTime"] = "+058000-01-01T00:00:00.000Z"
        return reply

    monkeypatch.setattr(server, "_observations_v4", with_an_odd_time)
    assert [each.request_id for each in query.search(source="langfuse")] == ["req-2"]
    assert "cannot be read" in caplog.text
    assert lookup("req-0").summary.span_count == 1


@only_version_4
def test_the_window_narrows_until_langfuse_agrees(server, caplog):
    refund(Recent()).to_langfuse(server)
    server.widest = timedelta(days=20)
    assert len(lookup("req-1").spans) == 10
    assert "only the last 14 days" in caplog.text
    server.widest = timedelta(hours=1)
    with pytest.raises(query.BackendError, match="answered 422"):
        lookup("req-1")


def test_a_miss_mentions_the_delay_in_ingestion(server):
    with pytest.raises(query.NotFoundError, match="new spans can take 30 s to appear"):
        lookup("req-1")


def test_wrong_or_missing_keys_are_named(server, monkeypatch):
    monkeypatch.setenv("LANGFUSE_SECRET_KEY", "sk-lf-wrong")
    with pytest.raises(query.BackendError, match=r"401: check LANGFUSE_PUBLIC_KEY .* LANGFUSE_BASE_URL is"):
        lookup("req-1")
    monkeypatch.setenv("LANGFUSE_SECRET_KEY", " ")
    with pytest.raises(query.BackendError, match="set LANGFUSE_PUBLIC_KEY and LANGFUSE_SECRET_KEY"):
        lookup("req-1")


@only_version_4
def test_the_address_is_the_first_of_url_base_url_and_host(server, monkeypatch):
    def where(url=None):
        with closing(LangfuseReader(url)) as reader:
            return reader.where.split()[2]

    monkeypatch.setenv("LANGFUSE_HOST", "http://127.0.0.1:1/under/")
    assert where("http://127.0.0.1:2") == "http://127.0.0.1:2"
    assert where() == server.url
    monkeypatch.delenv("LANGFUSE_BASE_URL")
    assert where() == "http://127.0.0.1:1/under"
    monkeypatch.delenv("LANGFUSE_HOST")
    assert where() == "https://cloud.langfuse.com"


@only_version_4
def test_a_lookup_starts_no_tracing(server):
    refund(Recent()).to_langfuse(server)
    code = """
        import threading
        import bagtag
        from opentelemetry import trace
        bagtag.query.lookup("req-1", source="langfuse")
        print(type(trace.get_tracer_provider()).__name__, threading.active_count())
    """
    assert run_python(code).stdout == "ProxyTracerProvider 1\n"
