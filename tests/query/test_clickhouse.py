"""What is particular to ClickHouse. test_answers.py holds it to the local store's answers."""

from urllib.parse import urlsplit

import pytest

from bagtag import query
from bagtag.query.backends import clickhouse as reader
from tests.query.remote import Recent
from tests.query.stories import ids, refund
from tests.support.servers import clickhouse

PASSWORD = "pw-1"
ODD = [
    "x' OR 1=1 --",
    "back\\slash",
    "\\N",
    "tab\there",
    "new\nline",
    "{p0:String}",
    "a&b=c#d%20+e",
    "é\u2028漢",
]


@pytest.fixture(scope="module")
def _running():
    with clickhouse(PASSWORD) as running:
        yield running


@pytest.fixture
def server(_running):
    _running.clear()
    return _running


def found(server, **conditions):
    return [each.request_id for each in query.search(source="clickhouse", url=server.url, **conditions)]


def test_what_users_typed_stays_text(server):
    r = Recent()
    for number, odd in enumerate(ODD):
        r.span("invoke_agent a", number, number + 0.5, request=ids(odd, odd, odd, tags=[odd], **{odd: odd}))
    server.post(r.spans)
    for odd in ODD:
        assert query.lookup(odd, source="clickhouse", url=server.url).summary.user_id == odd
        assert found(server, user_id=odd, session_id=odd, tags=[odd], metadata={odd: odd}) == [odd]


def test_known_attributes_get_their_types_back_and_a_double_is_dropped(server, tmp_path):
    r = refund(Recent())
    server.post(r.spans)
    server.post(r.spans)
    local = query.lookup("req-1", url=r.save(tmp_path / "spans.db"))
    assert query.lookup("req-1", source="clickhouse", url=server.url).spans == local.spans


def test_a_search_reads_past_a_full_page(server, monkeypatch):
    monkeypatch.setattr(reader, "PAGE", 4)
    r = Recent()
    for number in range(10):
        r.span("invoke_agent a", number, number + 1, request=ids(f"req-{number}", "u-1"))
    server.post(r.spans)
    assert found(server, user_id="u-1", limit=9) == [f"req-{number}" for number in range(9, 0, -1)]


def test_since_reaches_further_back_than_the_usual_window(server):
    r = Recent(days=200)
    r.span("invoke_agent a", 0, 1, request=ids("old", "u-1"))
    server.post(r.spans)
    assert (found(server), found(server, since="300d")) == ([], ["old"])


def test_the_address_and_login_may_come_from_the_collectors_variables(server, monkeypatch):
    monkeypatch.setenv("CLICKHOUSE_URL", f"http://127.0.0.1:{urlsplit(server.url).port}")
    monkeypatch.setenv("CLICKHOUSE_PASSWORD", "hidden")
    with pytest.raises(query.BackendError, match="check CLICKHOUSE_USER and CLICKHOUSE_PASSWORD") as refused:
        query.search(source="clickhouse")
    assert "hidden" not in str(refused.value)
    monkeypatch.setenv("CLICKHOUSE_PASSWORD", PASSWORD)
    assert query.search(source="clickhouse") == []


def test_a_database_without_the_table_is_named(server):
    with pytest.raises(query.BackendError, match="no table otel_traces in the database 'system'"):
        query.search(source="clickhouse", url=f"{server.url}/?database=system")
