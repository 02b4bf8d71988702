"""`show`, `find` and `usage` give the same answers from every back end that can add usage up."""

import time
from contextlib import ExitStack
from datetime import UTC, datetime
from functools import partial
from types import SimpleNamespace

import pytest
from genai_prices import Usage, calc_price

from bagtag import names, query
from bagtag.export.sinks.sqlite import upkeep
from bagtag.export.sinks.sqlite.writer import LocalExporter
from tests.query.stories import DAY, T0, Recording, ids
from tests.support import servers

MIDNIGHT = (int(time.time()) // DAY - 3) * DAY
"""Three days ago, which is within every back end's window."""
ODD = "x' OR 1=1; -- %_\\\n*"


class Week(Recording):
    """Times are seconds after `MIDNIGHT`."""

    def span(self, name, start, end, *args, **options):
        return super().span(name, MIDNIGHT - T0 + start, MIDNIGHT - T0 + end, *args, **options)


def at(seconds):
    return datetime.fromtimestamp(MIDNIGHT + seconds, UTC)


def said(role, text):
    name = names.INPUT_MESSAGES if role == "user" else names.OUTPUT_MESSAGES
    return {name: f'[{{"role": "{role}", "parts": [{{"type": "text", "content": "{text}"}}]}}]'}


def verdict(outcome, status):
    return {names.REQUEST_OUTCOME: outcome, names.HTTP_STATUS: status}


def shop():
    """Two tenants' requests, a few of each kind."""
    r = Week()
    ann = partial(ids, user="ann", session="s-ann", agent="support", tenant="acme", tags=["beta"])

    talk = said("user", "Where is it?") | said("assistant", "On its way.")
    run = r.span(
        "invoke_agent support", 10, 14, request=ann("ann-1") | {names.THREAD_ID: "t"}, attributes=talk
    )
    r.call("gpt-5", 10, 11, run, (1000, 100), attributes={names.CACHED_TOKENS: 400})
    r.span("execute_tool search", 11, 11.5, run, error=TimeoutError("slow"))
    tool = r.span("execute_tool search", 11.5, 13, run)
    helper = r.span("invoke_agent helper", 11.5, 13, tool, request=ann("ann-1", agent="helper"))
    r.call("gpt-5-mini", 11.5, 13, helper, (2000, 200))
    r.feedback(20, run, "helpful", True)
    r.feedback(DAY + 900, run, "helpful", False, "It was late")
    r.feedback(30, run, "stars", 4)

    asking = said("user", "Refund it.") | {names.PAUSE_QUESTION: "Refund order 7?"}
    paused = r.span(
        "invoke_agent support", 20, 22, request=ann("ann-2"), outcome="interrupted", attributes=asking
    )
    r.call("gpt-5", 20, 22, paused, (3000, 300))
    manager = ids("boss-1", "boss", parent="ann-2", agent="support", tenant="acme")
    decided = {
        names.PAUSED_USER_ID: "ann",
        names.APPROVAL_DECISIONS: ["approved"],
        names.APPROVAL_TOOLS: ["refund"],
    }
    decided |= said("assistant", "Refunded.")
    resume = r.span(
        "invoke_agent support", DAY, DAY + 1, request=manager, mode="resume", link=paused, attributes=decided
    )
    r.span("execute_tool refund", DAY, DAY + 0.25, resume)

    # A framework that traces itself repeats the run, and puts its running total there.
    bob = partial(ids, user="bob", session="s-bob", agent="native", tenant="globex")
    run = r.span("invoke_agent native", 30, 33, request=bob("bob-1"))
    total = {names.OPERATION: "invoke_agent", names.INPUT_TOKENS: 9999, names.OUTPUT_TOKENS: 999}
    native = r.span("agent run", 30, 33, run, attributes=total)
    r.call("llama3", 30, 32, r.call("llama3", 30, 32.5, native, (500, 50), "ollama"), (500, 50), "ollama")

    run = r.span("invoke_agent native", 40, 41, request=bob("bob-2"), error=ValueError("no"))
    r.call("gpt-5", 40, 41, run, error=ValueError("no"))
    r.span(
        "GET /chat", 50, 50.5, request=bob("bob-3"), error=OSError("disk"), attributes=verdict("failed", 500)
    )
    run = r.span("invoke_agent native", 60, 62, request=bob("bob-4"), outcome="cancelled")
    r.span("invoke_agent native", 65, 66, request=bob("bob-5"), outcome="interrupted")
    r.span("GET /admin", 68, 69, request=bob("bob-6"), attributes=verdict("completed", 403))

    # Strangers send an id that is in use.
    r.span("invoke_agent support", 70, 71, request=ids("ann-1", agent="support"), error=KeyError())
    r.span("invoke_agent x", 80, 81, request=ids(ODD, ODD, ODD, agent=ODD, tags=[ODD], tenant=ODD))
    r.span("GET /healthz", DAY + 500, DAY + 501, request=ids("probe"))
    return r


def signing_in_late():
    """Requests with no server span, whose first runs end before `identify()`."""
    r = Week()
    cy = partial(ids, user="cy", session="s-cy", tenant="initech")
    run = r.span("invoke_agent screen", 10, 11, request=ids("late-1"))
    r.call("gpt-5", 10, 11, run, (100, 10))
    r.span(names.IDENTIFY_SPAN, 10, 10, run, request=cy("late-1"))
    call = r.call("gpt-5", 11, 12, None, (20, 2), request=ids("late-1"))
    r.span(names.IDENTIFY_SPAN, 11, 11, call, request=cy("late-1"))
    r.call("gpt-5", 13, 14, r.span("invoke_agent support", 13, 14, request=cy("late-1")), (3, 1))
    stranger = r.span("invoke_agent screen", 10.5, 13.5, request=ids("late-1"), error=KeyError())
    r.call("gpt-5", 11, 12, stranger, (5000, 500))

    for request_id, second_run in ("late-2", "screen"), ("late-3", "support"):
        run = r.span("invoke_agent screen", 20, 21, request=ids(request_id), error=TimeoutError())
        r.span(names.IDENTIFY_SPAN, 20, 20, run, request=cy(request_id))
        r.span(f"invoke_agent {second_run}", 22, 23, request=cy(request_id))
    return r


BACK_ENDS = ["local", "local, span by span", "local, not caught up", "clickhouse"]


@pytest.fixture(scope="module", params=BACK_ENDS)
def ask(request, tmp_path_factory):
    yield from holding(shop().spans, request, tmp_path_factory)


@pytest.fixture(params=BACK_ENDS)
def ask_about_late(request, tmp_path_factory):
    yield from holding(signing_in_late().spans, request, tmp_path_factory)


def holding(spans, request, tmp_path_factory):
    """`query`'s functions, on a back end that holds the spans, some of them twice."""
    with ExitStack() as stack:
        if request.param == "clickhouse":
            server = stack.enter_context(servers.clickhouse())
            server.post(spans)
            server.post(spans[:3])
            where = {"source": "clickhouse", "url": server.url}
        else:
            exporter = LocalExporter(tmp_path_factory.mktemp("store") / "spans.db")
            batches = [spans] if request.param == "local" else [[span] for span in reversed(spans)]
            with pytest.MonkeyPatch.context() as patch:
                if "not caught up" in request.param:
                    patch.setattr(upkeep, "MAX_TALLIED_BYTES", 0)
                for batch in (*batches, spans[:3], spans[-1:]):
                    exporter.export(batch)
            exporter.shutdown()
            where = {"url": str(exporter.path)}
        functions = (query.lookup, query.session, query.search, query.usage)
        yield SimpleNamespace(**{each.__name__: partial(each, **where) for each in functions})


def price(model, used_in, used_out, **more):
    usage = Usage(input_tokens=used_in, output_tokens=used_out, **more)
    return float(calc_price(usage, model, provider_id="openai", genai_request_timestamp=at(0)).total_price)


def ann_1_cost():
    return price("gpt-5", 1000, 100, cache_read_tokens=400) + price("gpt-5-mini", 2000, 200)


def test_a_request_has_its_conversation_cost_and_latest_feedback(ask):
    story = ask.lookup("ann-1")
    assert [(each.role, each.text) for each in story.conversation] == [
        ("user", "Where is it?"),
        ("assistant", "On its way."),
    ]
    summary = story.summary
    assert (summary.cost, summary.unpriced_calls) == (pytest.approx(ann_1_cost()), 0)
    assert [(each.name, each.value, each.comment) for each in summary.feedback] == [
        ("helpful", False, "It was late"),
        ("stars", 4, None),
    ]
    assert (summary.user_id, summary.outcome, summary.end, summary.span_count) == (
        "ann",
        "completed",
        at(14),
        6,
    )
    assert [(use.user_id, use.outcome) for use in story.shared_ids["ann-1"]] == [
        ("ann", "completed"),
        (None, "failed"),
    ]


def test_a_request_is_found_by_its_trace_its_start_or_being_the_latest(ask):
    trace_id = ask.lookup("bob-2").spans[0].trace_id
    assert ask.lookup(trace_id.upper()).request_id == "bob-2"
    assert ask.lookup("bos").request_id == ask.lookup().request_id == "boss-1"
    assert ask.lookup(ODD[:-1]).request_id == ODD
    with pytest.raises(query.AmbiguousError, match=r"start with 'ann-': ann-1, ann-2$"):
        ask.lookup("ann-")
    for unknown in ("ANN", "%", "f" * 32):
        with pytest.raises(query.NotFoundError, match="No request"):
            ask.lookup(unknown)


def test_the_trace_of_a_shared_id_says_which_use_is_meant(ask):
    [stranger] = [span for span in ask.lookup("ann-1").spans if span.start == at(70)]
    assert ask.lookup(stranger.trace_id).summary.outcome == "failed"


def test_a_session_has_the_resumes_of_its_pauses_and_nothing_of_a_strangers(ask):
    session = ask.session("s-ann")
    assert [(each.role, each.user_id, each.text) for each in session.conversation] == [
        ("user", "ann", "Where is it?"),
        ("assistant", "ann", "On its way."),
        ("user", "ann", "Refund it."),
        ("paused", "ann", "Refund order 7?"),
        ("resumed", "boss", "approved refund"),
        ("assistant", "boss", "Refunded."),
    ]
    assert [(story.request_id, story.summary.outcome, len(story.spans)) for story in session.stories] == [
        ("ann-1", "completed", 6),
        ("ann-2", "completed", 4),
    ]
    assert session.cost == pytest.approx(ann_1_cost() + price("gpt-5", 3000, 300))
    with pytest.raises(query.NotFoundError, match="No session"):
        ask.session("s-")


FILTERS = [
    ({"user_id": "ann"}, "ann-2 ann-1"),
    ({"user_id": "ann", "failed": True}, ""),
    ({"session_id": "s-bob", "outcome": "Failed"}, "bob-3 bob-2"),
    ({"tenant": "acme"}, "boss-1 ann-2 ann-1"),
    ({"tenant": "acme", "tags": "beta", "agent_id": "helper"}, "ann-1"),
    ({"thread_id": "t"}, "ann-1"),
    ({"outcome": "canceled"}, "bob-4"),
    ({"outcome": "interrupted"}, "bob-5"),
    ({"outcome": "resumed"}, "ann-2"),
    ({"outcome": "completed", "user_id": "bob"}, "bob-6 bob-1"),
    ({"outcome": "unfinished"}, ""),
    ({"feedback": {"helpful": False, "stars": "4.0"}}, "ann-1"),
    ({"feedback": {"helpful": "True"}}, ""),
    ({"since": at(20), "until": at(40)}, "bob-1 ann-2"),
    ({"user_id": ODD, "tags": ODD, "tenant": ODD, "agent_id": ODD}, ODD),
    ({"user_id": "x' OR 1=1; -- %_\\"}, ""),
]


@pytest.mark.parametrize(("conditions", "expected"), FILTERS)
def test_find_and_usage_choose_the_same_requests(ask, conditions, expected):
    found = ask.search(**conditions)
    assert " ".join(each.request_id for each in found) == expected
    rows = ask.usage("user", **conditions)
    assert sum(row.requests for row in rows) == len(found)
    assert sum(row.input_tokens for row in rows) == sum(each.input_tokens for each in found)


def test_find_leaves_out_probes_unless_it_is_given_a_filter(ask):
    assert [each.request_id for each in ask.search(limit=2)] == ["boss-1", ODD]
    assert [each.request_id for each in ask.search(since=at(DAY + 100))] == ["probe"]


def test_a_response_shows_its_status_and_error(ask):
    found = {each.request_id: (each.http_status, each.error) for each in ask.search(user_id="bob")}
    assert [found[name] for name in ("bob-1", "bob-2", "bob-3", "bob-6")] == [
        (None, None),
        (None, "ValueError: no"),
        (500, "OSError: disk"),
        (403, None),
    ]


def table(rows):
    return [
        (row.key, row.requests, row.failed, row.calls, row.input_tokens, row.output_tokens, row.p50, row.p95)
        for row in rows
    ]


def test_usage_by_tenant(ask):
    rows = ask.usage("tenant")
    assert table(rows) == [
        ("acme", 3, 0, 3, 6000, 600, 2, 4),
        ("globex", 6, 2, 2, 500, 50, 1, 3),
        (None, 1, 1, 0, 0, 0, 1, 1),
        (ODD, 1, 0, 0, 0, 0, 1, 1),
    ]
    assert [(row.cost, row.unpriced_calls) for row in rows] == [
        (pytest.approx(ann_1_cost() + price("gpt-5", 3000, 300)), 0),
        (None, 1),
        (None, 0),
        (None, 0),
    ]


def test_usage_by_user_session_and_day(ask):
    assert table(ask.usage("Users", tenant="acme")) == [
        ("ann", 2, 0, 3, 6000, 600, 4, 4),
        ("boss", 1, 0, 0, 0, 0, 1, 1),
    ]
    assert [(row.key, row.requests) for row in ask.usage("session", tenant="acme")] == [
        ("s-ann", 2),
        (None, 1),
    ]
    assert [(row.key, row.requests) for row in ask.usage("day")] == [
        (f"{at(0):%Y-%m-%d}", 10),
        (f"{at(DAY):%Y-%m-%d}", 1),
    ]


def test_usage_by_agent_model_and_tool(ask):
    assert table(ask.usage("agent", until=at(75))) == [
        ("support", 3, 1, 2, 4000, 400, 2, 4),
        ("helper", 1, 0, 1, 2000, 200, 1.5, 1.5),
        ("native", 4, 1, 2, 500, 50, 2, 3),
    ]
    assert table(ask.usage("model")) == [
        ("gpt-5", 3, 1, 3, 4000, 400, 1, 2),
        ("gpt-5-mini", 1, 0, 1, 2000, 200, 1.5, 1.5),
        ("llama3", 1, 0, 1, 500, 50, 2, 2),
    ]
    assert table(ask.usage("tool")) == [
        ("search", 1, 1, 2, 0, 0, 1.5, 1.5),
        ("refund", 1, 0, 1, 0, 0, 0.25, 0.25),
    ]
    assert [(row.key, row.cost) for row in ask.usage("tool", user_id="boss")] == [("refund", None)]


def test_what_ran_before_identify_is_the_users_and_a_strangers_run_is_not(ask_about_late):
    ask = ask_about_late
    assert {(each.request_id, each.user_id, each.outcome, each.input_tokens) for each in ask.search()} == {
        ("late-1", "cy", "completed", 123),
        ("late-1", None, "failed", 5000),
        ("late-2", "cy", "completed", 0),
        ("late-3", "cy", "failed", 0),
    }
    assert ask.lookup("late-2").shared_ids == {}
    for by, key in ("user", "cy"), ("session", "s-cy"), ("tenant", "initech"):
        assert table(ask.usage(by)) == [(None, 1, 1, 1, 5000, 500, 3, 3), (key, 3, 1, 3, 123, 13, 2, 3)]
    assert table(ask.usage("model", user_id="cy")) == [("gpt-5", 1, 0, 3, 123, 13, 1, 1)]
