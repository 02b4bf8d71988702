from dataclasses import replace
from datetime import UTC, datetime, timedelta
from uuid import UUID

import pytest
from hypothesis import given
from hypothesis import strategies as st

from bagtag import names, query
from bagtag.analysis.tree import build_tree, walk
from bagtag.query.story import MAX_REQUESTS, gather
from tests.query.stories import DAY, T0, Recording, ids, refund


@pytest.fixture
def r():
    return Recording()


@pytest.fixture
def lookup(r, tmp_path):
    return lambda request_id="req-1": query.lookup(request_id, url=r.save(tmp_path / "spans.db"))


class Careless:
    """A reader that returns all that its contract allows: every span, twice, backwards and without links."""

    where = "memory"

    def __init__(self, spans):
        self._spans = [replace(span, links=()) for span in reversed(spans)] * 2

    def spans(self, request_id):
        return self._spans

    def children(self, request_id):
        return [span.request_id for span in self._spans if span.text(names.PARENT_ID) == request_id]


def resumed_pairs(spans):
    return [(node.resumes.span.ref, node.span.ref) for node in walk(build_tree(spans)) if node.resumes]


def test_a_span_comes_back_as_it_was_recorded(r, lookup):
    refund(r)
    [span] = [span for span in lookup().spans if span.status == "error"]
    made = r.spans[3]
    assert span.ref == (f"{made.context.trace_id:032x}", f"{made.context.span_id:016x}")
    assert span.parent_span_id == f"{made.parent.span_id:016x}"
    assert (span.start, span.duration) == (datetime.fromtimestamp(T0 + 0.8, UTC), timedelta(seconds=0.2))
    assert span.attributes == {**made.attributes, names.TAGS: ["beta"]}
    assert (span.service, span.error) == ("shop", "TimeoutError: orders took too long")


def test_either_id_gives_the_whole_story_under_its_own_user(r, lookup):
    refund(r)
    first, second = lookup("req-1"), lookup("req-2")
    assert first.spans == second.spans
    assert len(first.spans) == len(r.spans)
    assert (first.summary.user_id, first.summary.session_id, first.summary.tags) == (
        "u-123",
        "s-456",
        ("beta",),
    )
    assert (second.summary.user_id, second.summary.session_id, second.summary.tags) == ("u-900", None, ())
    assert (first.summary.outcome, first.summary.duration) == ("completed", timedelta(seconds=3))
    assert first.shared_ids == {}


def test_a_careless_reader_gives_the_same_story(r, lookup):
    refund(r).span("invoke_agent other", 0, 1, request=ids("stranger", "u-7"))
    story = lookup()
    again = gather(Careless([*story.spans, *lookup("stranger").spans]), "req-1")
    assert [span.ref for span in again.spans] == [span.ref for span in story.spans]
    assert again.summary == story.summary


def test_an_unknown_id_says_where_it_looked(r, lookup, tmp_path):
    refund(r)
    with pytest.raises(query.NotFoundError, match=f"'req-3' in the local store at {tmp_path}"):
        lookup("req-3")


def test_ids_are_taken_as_people_pass_them(r, lookup):
    for request_id in ("7", str(UUID(int=1))):
        r.span("work", 0, 1, request=ids(request_id))
    assert lookup(7).spans == lookup(" 7\n").spans
    assert lookup(UUID(int=1)).request_id == str(UUID(int=1))
    with pytest.raises(ValueError, match="request id is blank"):
        lookup(" ")


def test_spans_in_no_request_are_kept_only_above_and_beneath_it(r, lookup):
    batch = r.span("batch", 0, 9)
    for n in (1, 2):
        job = r.span(f"job {n}", n, n + 1, batch)
        run = r.span(f"invoke_agent a{n}", n, n + 1, job, request=ids(f"req-{n}", f"u-{n}"))
        r.span(f"query {n}", n + 0.2, n + 0.3, r.span(f"GET {n}", n + 0.1, n + 0.5, run, request={}))
    story = lookup()
    assert {span.name for span in story.spans} == {"batch", "job 1", "invoke_agent a1", "GET 1", "query 1"}
    assert story.summary.duration == timedelta(seconds=1)


def test_a_parent_with_no_span_of_its_own_still_ties_its_children(r, lookup):
    for name in ("a", "b"):
        r.span("invoke_agent x", 0, 1, request=ids(name, "u-1", parent="req-1"))
    assert lookup("req-1").spans == lookup("a").spans
    assert len(lookup("a").spans) == 2


def test_parent_ids_that_form_a_circle_end(r, lookup):
    r.span("a", 0, 1, request=ids("req-1", parent="req-2"))
    r.span("b", 1, 2, request=ids("req-2", parent="req-1"))
    assert [span.name for span in lookup().spans] == ["a", "b"]


def test_a_huge_family_is_cut_to_the_nearest_and_says_so(r, lookup):
    r.span("batch", 0, 1, request=ids("batch"))
    for i in range(MAX_REQUESTS + 10):
        r.span("job", 0, 1, request=ids(f"job-{i}", parent="batch"))
    r.span("step", 0, 1, request=ids("step", parent="job-99"))
    story = lookup("job-99")
    assert story.truncated
    assert len(story.spans) == MAX_REQUESTS
    assert {"batch", "job-99", "step"} <= {span.request_id for span in story.spans}


@pytest.mark.parametrize("second", [ids("req-1", "u-2", tenant="acme"), ids("req-1", "u-1", tenant="other")])
def test_unrelated_users_of_one_id_are_told_apart(r, lookup, second):
    r.span("invoke_agent a", 0, 1, request=ids("req-1", "u-1", tenant="acme"))
    r.span("invoke_agent a", 5, 6, request=second, error=ValueError("no"))
    uses = lookup().shared_ids["req-1"]
    assert [(use.user_id, use.outcome) for use in uses] == [
        ("u-1", "completed"),
        (second["user.id"], "failed"),
    ]


def test_an_approver_and_an_anonymous_service_are_not_unrelated_users(r, lookup):
    r.span("invoke_agent a", 0, 1, request=ids("req-1", "u-1", tenant="acme"), outcome="interrupted")
    r.span("GET /stock", 0.2, 0.3, request=ids("req-1"))
    manager = ids("req-1", "u-900", "their-session")
    r.span("invoke_agent a", 5, 6, request=manager, mode="resume", attributes={names.PAUSED_USER_ID: "u-1"})
    story = lookup()
    assert story.shared_ids == {}
    assert (story.summary.user_id, story.summary.session_id, story.summary.outcome) == (
        "u-1",
        None,
        "completed",
    )


@pytest.mark.parametrize("same_trace", [True, False])
@pytest.mark.parametrize("new_ids", [True, False])
def test_each_resume_finds_its_pause_with_and_without_links(r, lookup, same_trace, new_ids):
    run = r.span("invoke_agent a", 0, 1, request=ids("req-1", "u-1"), outcome="interrupted")
    for n, outcome in enumerate(("interrupted", "interrupted", "completed"), 1):
        request = ids(f"req-{n + 1}", "u-1", parent=f"req-{n}") if new_ids else run.request
        above = run if same_trace else r.span("POST /approve", n * DAY, n * DAY + 2)
        run = r.span(
            "invoke_agent a",
            n * DAY,
            n * DAY + 1,
            above,
            request=request,
            mode="resume",
            link=run,
            outcome=outcome,
        )
    story = lookup()
    runs = [span.ref for span in story.spans if span.name == "invoke_agent a"]
    assert resumed_pairs(story.spans) == [(runs[i], runs[i + 1]) for i in range(3)]
    assert resumed_pairs(gather(Careless(story.spans), "req-1").spans) == resumed_pairs(story.spans)
    assert (story.summary.outcome, story.summary.duration) == ("completed", timedelta(seconds=4))


def test_a_span_held_open_over_a_pause_is_not_work(r, lookup):
    chat = r.span("conversation", 0, 602, request=ids("req-1"))
    paused = r.span("invoke_agent a", 0, 1, chat, outcome="interrupted")
    r.span("invoke_agent a", 601, 602, chat, mode="resume", link=paused)
    assert lookup().summary.duration == timedelta(seconds=2)


def test_tokens_are_counted_once_whoever_repeats_them(r, lookup):
    run = r.span("invoke_agent a", 0, 9, request=ids("req-1"), tokens=(1111, 111))
    r.span("chat m", 0, 1, r.span("chat m", 0, 1, run, tokens=(1000, 100)), tokens=(1000, 100))
    inner = r.span("invoke_agent b", 1, 2, r.span("execute_tool task", 1, 2, run), tokens=(100, 10))
    r.span("LLM", 1, 2, inner, attributes={"llm.token_count.prompt": 100, "llm.token_count.completion": 10})
    r.span("LLM", 2, 3, run, attributes={"langfuse.observation.usage_details": '{"input": 11, "output": 1}'})
    r.span("chat m", 3, 4, run, tokens=("many", -1))
    summary = lookup().summary
    assert (summary.input_tokens, summary.output_tokens) == (1111, 111)


@pytest.mark.parametrize(
    ("runs", "expected"),
    [
        ([("a", 0, "failed"), ("a", 2, "completed")], "completed"),
        ([("a", 0, "failed"), ("a", 0.5, "completed")], "failed"),
        ([("a", 0, "failed"), ("b", 2, "completed")], "failed"),
        ([("a", 0, "completed"), ("a", 2, "failed")], "failed"),
        ([("a", 0, "interrupted"), ("b", 2, "completed")], "interrupted"),
        ([("a", 0, "cancelled")], "cancelled"),
    ],
)
def test_the_outcome_is_the_worst_one_that_was_not_retried(r, lookup, runs, expected):
    for name, start, outcome in runs:
        r.span(f"invoke_agent {name}", start, start + 1, request=ids("req-1"), outcome=outcome)
    assert lookup().summary.outcome == expected


def test_a_subagent_failure_that_was_handled_does_not_fail_the_request(r, lookup):
    run = r.span("invoke_agent a", 0, 2, request=ids("req-1"))
    r.span("invoke_agent b", 0, 1, run, error=ValueError("no"))
    assert (lookup().summary.outcome, lookup().summary.error) == ("completed", None)


def test_the_applications_own_failure_around_a_run_fails_the_request(r, lookup):
    r.span("invoke_agent a", 0, 1, r.span("POST /", 0, 2, request=ids("req-1"), error=OSError("disk")))
    assert (lookup().summary.outcome, lookup().summary.error) == ("failed", "OSError: disk")


def test_a_run_whose_span_never_arrived_is_unfinished(r, lookup):
    r.span("chat m", 0, 1, r.span("invoke_agent a", 0, 2, request=ids("req-1")))
    del r.spans[0]
    assert lookup().summary.outcome == "unfinished"


@given(
    st.lists(st.tuples(*[st.integers(0, 7)] * 4, st.sampled_from(["run", "resume"])), min_size=1, max_size=8)
)
def test_any_tangle_of_parents_and_links_shows_every_span_once(shapes):
    def at(second):
        return datetime.fromtimestamp(second, UTC)

    spans = [
        query.Span(
            "t",
            str(i),
            str(parent),
            "run",
            at(start),
            at(end),
            attributes={names.REQUEST_ID: "r", names.RUN_MODE: mode, names.RUN_OUTCOME: "interrupted"},
            links=(query.SpanRef("t", str(link)),) * (link % 2),
        )
        for i, (parent, link, start, end, mode) in enumerate(shapes)
    ]
    assert sorted(node.span.ref for node in walk(build_tree(spans))) == [span.ref for span in spans]
    assert gather(Careless(spans), "r").summary.span_count == len(spans)
