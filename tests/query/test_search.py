from datetime import UTC, date, datetime

import pytest

from bagtag import names, query
from tests.query.stories import DAY, T0, Recording, ids, refund

ODD = "x' OR 1=1; -- %_\\\n*"


@pytest.fixture(scope="module")
def search(tmp_path_factory):
    path = tmp_path_factory.mktemp("search") / "spans.db"
    r = Recording()
    first = ids("a", "u-1", "s-1", tags=["beta"], tenant="acme", seats=3, paid=True, due="2027-01-31")
    run = r.span("invoke_agent x", 0, 1, request=first, attributes={names.MORE_METADATA: '{"extra": 1}'})
    r.span("execute_tool t", 0, 1, run, error=ValueError("handled"))
    r.span("invoke_agent x", 10, 11, request=ids("b", "u-10", "s-1", tenant="Acme"), error=ValueError("no"))
    r.span(
        "invoke_agent x", DAY, DAY + 1, request=ids("c", ODD, tags=[ODD], roles='["a","b"]', long="x" * 500)
    )
    r.span("health check", 0, 1)
    r.save(path)
    downstream = Recording()
    downstream.span("GET /", 0.5, 0.6, request=ids("a", tags=["bet", "eu"]))
    url = downstream.save(path)
    return lambda **conditions: "".join(found.request_id for found in query.search(url=url, **conditions))


@pytest.mark.parametrize(
    ("conditions", "expected"),
    [
        ({}, "cba"),
        ({"limit": 2}, "cb"),
        ({"user_id": " u-1 "}, "a"),
        ({"user_id": "U-1"}, ""),
        ({"user_id": "u-%"}, ""),
        ({"user_id": ODD, "tags": ODD}, "c"),
        ({"session_id": "s-1"}, "ba"),
        ({"session_id": "s-1", "user_id": "u-10"}, "b"),
        ({"tags": "bet"}, "a"),
        ({"tags": ["bet", "eu"]}, "a"),
        (
            {"tags": ["beta", "eu"], "user_id": "u-1"},
            "",
        ),  # An anonymous caller cannot label a user's request.
        ({"tags": ["beta", "other"]}, ""),
        ({"metadata": {"tenant": "acme"}, "limit": 1}, "a"),
        ({"metadata": {"seats": 3, "paid": True, "due": date(2027, 1, 31)}}, "a"),
        ({"metadata": {"seats": "3", "paid": "True"}}, "a"),
        ({"metadata": {"extra": 1}}, "a"),
        ({"metadata": {"roles": ["a", "b"], "long": "x" * 500}}, "c"),
        ({"metadata": {"long": "x" * 499}}, ""),
        ({"failed": True}, "b"),
        ({"since": datetime.fromtimestamp(T0 + 10, UTC)}, "cb"),
        ({"since": "2026-01-02T00:00Z"}, "c"),
        ({"since": "1 min"}, ""),
    ],
)
def test_conditions_are_exact_and_all_apply(search, conditions, expected):
    assert search(**conditions) == expected


@pytest.mark.parametrize(
    ("conditions", "message"),
    [
        ({"user_id": ""}, "user id is blank"),
        ({"tags": [" "]}, "tag is blank"),
        ({"limit": 0}, "at least 1"),
        ({"source": "zipkin"}, "local, jaeger, langfuse"),
    ],
)
def test_a_condition_that_makes_no_sense_is_refused(search, conditions, message):
    with pytest.raises(ValueError, match=message):
        search(**conditions)


def test_a_pause_that_another_request_resumed_is_not_listed_as_waiting(tmp_path):
    r = refund(Recording())
    r.span("invoke_agent x", -9, -8, request=ids("waiting"), outcome="interrupted")
    r.span("invoke_agent y", -7, -6, request=ids("child", parent="waiting"))
    found = query.search(url=r.save(tmp_path / "spans.db"))
    assert [(each.request_id, each.outcome, each.input_tokens) for each in found] == [
        ("req-2", "completed", 1420),
        ("req-1", "resumed", 2550),
        ("child", "completed", 0),
        ("waiting", "interrupted", 0),
    ]


def test_users_who_share_an_id_never_get_each_others_row(tmp_path):
    r = Recording()
    for n in (1, 2):
        r.span("invoke_agent x", n, n + 1, request=ids("same", f"u-{n}", f"s-{n}", tags=[f"t-{n}"]))
    url = r.save(tmp_path / "spans.db")
    assert [found.user_id for found in query.search(url=url)] == ["u-2", "u-1"]
    [found] = query.search(user_id="u-2", url=url)
    assert (found.user_id, found.session_id, found.tags) == ("u-2", "s-2", ("t-2",))
    assert query.search(user_id="u-2", tags="t-1", url=url) == []
