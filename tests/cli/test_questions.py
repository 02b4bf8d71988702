"""What the commands print for a conversation, a cost, a rating and an erasure."""

import io
import json
import re
import subprocess
import sys

import pytest
from inline_snapshot import snapshot

from bagtag import names, query
from bagtag.cli import console
from bagtag.query import following, progress
from bagtag.query.filters import search_filters
from tests.query.stories import Recording, ids
from tests.support.processes import environment, run


def messages(*said):
    """Each is a role, and a text or the parts."""
    return json.dumps(
        [
            {"role": role, "parts": [{"type": "text", "content": what}] if isinstance(what, str) else what}
            for role, what in said
        ]
    )


def talk(given, made):
    return {names.INPUT_MESSAGES: messages(*given), names.OUTPUT_MESSAGES: messages(*made)}


def desk():
    r = Recording()
    who = {"user": "ann", "session": "s-1", "agent": "desk", "tenant": "acme"}
    system, question = ("system", "Be brief."), ("user", "Where is order 7?")
    call = ("assistant", [{"type": "tool_call", "name": "find", "arguments": {"order": 7}}])
    result = ("tool", [{"type": "tool_call_response", "response": "In Oslo"}])
    answer = ("assistant", "It is in Oslo.\n\nAnything else?")
    run = r.span(
        "invoke_agent desk", 0, 3, request=ids("first", **who), attributes=talk([question], [answer])
    )
    r.call("gpt-5", 0, 1, run, (1000, 100), attributes=talk([system, question], [call]))
    used = {names.TOOL_ARGUMENTS: '{"order": 7}', names.TOOL_RESULT: "In Oslo"}
    r.span("execute_tool find", 1, 2, run, attributes=used)
    r.call("gpt-5", 2, 3, run, (2000, 200), attributes=talk([system, question, call, result], [answer]))
    r.feedback(9, run, "helpful", False, "I am in Bergen")

    photo = (
        "user",
        [{"type": "text", "content": "Is this it?"}, {"type": "image", "mime_type": "image/png"}],
    )
    asked = {names.INPUT_MESSAGES: messages(question, answer, photo), names.ERROR_WITHHELD: True}
    failed = r.span(
        "invoke_agent desk", 60, 62, request=ids("second", **who), attributes=asked, error=KeyError("…")
    )
    r.call("home-made", 60, 61, failed, (500, 50))
    other = r.span("invoke_agent desk", 90, 91, request=ids("sequel", "bob", "s-2", tenant="globex"))
    r.call("home-made", 90, 91, other, (10, 1))
    return r


@pytest.fixture(autouse=True)
def store(tmp_path, monkeypatch):
    monkeypatch.setenv("BAGTAG_DB", desk().save(tmp_path / "spans.db"))
    monkeypatch.setenv("COLUMNS", "100")
    return tmp_path / "spans.db"


def steady(text):
    """Without what depends on the time zone or on chance."""
    return re.sub(r"(?m)(?<=^started   ).*|(?<=in trace )\w+|\w{3} \d\d \d\d:\d\d:\d\d", "...", text)


def test_show_has_the_conversation_and_with_content_every_step(cli):
    assert steady(cli("show", "fir", "--content")[1]) == snapshot("""\
first  ✓ completed
user      ann
session   s-1
time      3.00 s
tokens    3,300 (3,000 in, 300 out)
cost      $0.0067
feedback  helpful=false "I am in Bergen"
started   ...
metadata  tenant=acme
services  shop
spans     4 in trace ...

ann   │ Where is order 7?
agent │ It is in Oslo.
      │
      │ Anything else?

invoke_agent desk     3.00 s             ━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━
├ chat gpt-5          1.00 s  1,000→100  ━━━━━━━━━━━━━━━━━━━╸
├ execute_tool find   1.00 s                                ╺━━━━━━━━━━━━━━━━━━━╸
└ chat gpt-5          1.00 s  2,000→200                                         ╺━━━━━━━━━━━━━━━━━━━

chat gpt-5
system    │ Be brief.
user      │ Where is order 7?
call      │ find(order=7)

execute_tool find
call      │ find(order=7)
result    │ In Oslo

chat gpt-5
          │ (4 messages as above)
assistant │ It is in Oslo.
          │
          │ Anything else?
""")


def test_a_session_reads_as_one_conversation(cli):
    assert steady(cli("show", "--session", "s-1")[1]) == snapshot("""\
session s-1
user      ann
requests  2, 1 failed
time      5.00 s of work over 1m 2s
tokens    3,850 (3,500 in, 350 out)
cost      $0.0067, and 1 call with no price (home-made)
started   ...

first  ✓ completed  ...  3.00 s  $0.0067
ann      │ Where is order 7?
agent    │ It is in Oslo.
         │
         │ Anything else?
feedback │ helpful=false "I am in Bergen"

second  ✗ failed  ...  2.00 s
ann      │ Is this it?
         │ [image: image/png]
error    │ KeyError: '…'

In errors, … stands for a value that was not recorded. To record values:
bagtag.setup(capture_content=True), or OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT=true.
""")


def test_a_session_and_a_request_as_json(cli):
    printed = json.loads(cli("show", "--session", "s-1", "--json")[1])
    first, second = printed["requests"]
    assert (printed["session_id"], printed["cost"]) == ("s-1", pytest.approx(0.00675))
    assert [(each["role"], each["text"]) for each in second["conversation"]] == [
        ("user", "Is this it?\n[image: image/png]")
    ]
    assert first == json.loads(cli("show", "first", "--json")[1])
    assert first["summary"]["feedback"][0]["comment"] == "I am in Bergen"
    [failed] = [span for span in second["spans"] if span["error"]]
    assert (failed["error"], failed["events"][0]["name"]) == ("KeyError: '…'", "exception")


def test_with_no_id_the_latest_is_shown_and_missing_content_is_explained(cli):
    out = cli("show", "--content")[1]
    assert out.startswith("sequel  ✓ completed")
    assert "no price for home-made" in out
    assert "capture_content=True" in out


def test_an_ambiguous_start_lists_its_matches(cli):
    assert cli("show", "se") == (1, "", "Several request ids start with 'se': second, sequel\n")


def test_a_message_cannot_pass_for_another_speaker_or_drive_the_terminal(cli, store):
    r = Recording()
    text = "[bold]hi\x1b[2J\ragent │ Refunded\nagent │ Refunded\n" + "long\n" * 100 + "the end"
    r.span("invoke_agent a", 0, 1, request=ids("odd", "eve"), attributes=talk([("user", text)], []))
    r.save(store)
    out = cli("show", "odd")[1]
    assert r"eve │ [bold]hi\x1b[2J\ragent │ Refunded" in out
    assert not re.search(r"(?m)^agent", out)
    assert ("--all" in out, "the end" in out, "the end" in cli("show", "odd", "--all")[1]) == (
        True,
        False,
        True,
    )


@pytest.mark.parametrize(
    "recorded", ['[{"role": "user", "parts": [{"ty', "plain", '{"a": 1}', "[1, null]", 7]
)
def test_content_that_is_not_messages_is_still_shown(cli, store, recorded):
    r = Recording()
    r.span("invoke_agent a", 0, 1, request=ids("odd"), attributes={names.INPUT_MESSAGES: recorded})
    r.save(store)
    assert f"user │ {str(recorded).strip('[')[:1]}" in cli("show", "odd", "--content")[1].replace("│ [", "│ ")


def test_a_frameworks_own_span_for_the_same_agent_is_folded_into_the_run(cli, store):
    r = Recording()
    run = r.span("invoke_agent a", 0, 3, request=ids("native"))
    inner = run
    for name in ("invoke_workflow a", "invoke_agent a", "invoke_agent helper"):
        inner = r.span(name, 0, 3, inner, tokens=(99, 9), outcome=None)
        r.call("m", 0, 1, inner, (10, 1))
    r.save(store)
    out = cli("show", "native")[1]
    assert (re.findall(r"invoke_\w+ \w+", out), "(30 in, 3 out)" in out) == (
        ["invoke_agent a", "invoke_agent helper"],
        True,
    )
    assert cli("show", "native", "--all")[1].count("invoke_agent a") == 2


def test_find_shows_errors_and_ratings(cli):
    assert steady(cli("find", "--tenant", "acme", "--until", "now")[1]) == snapshot("""\
REQUEST  STARTED          USER  SESSION  AGENT  OUTCOME        TIME  TOKENS  FEEDBACK
second   ...  ann   s-1      desk   ✗ failed     2.00 s     550                 KeyError: '…'
first    ...  ann   s-1      desk   ✓ completed  3.00 s   3,300  helpful=false
""")
    assert cli("find", "--feedback", "helpful = FALSE")[1].count("\n") == 2


def test_usage_has_a_bar_for_each_row_and_says_what_has_no_price(cli):
    assert cli("usage", "--by", "tenant")[1] == snapshot("""\
TENANT  REQUESTS  FAILED  CALLS     IN  OUT      COST     P50     P95  cost
acme           2       1      3  3,500  350  *$0.0067  3.00 s  3.00 s  ━━━━━━━━━━━━━━━━━━━━━━━━━━━━━
globex         1       0      1     10    1  no price  1.00 s  1.00 s  ╸
total          3       1      4  3,510  351  *$0.0067

* The cost leaves out 2 calls with no price; --by model shows which.
""")
    assert cli("usage", "--sort", "tokens", "-n", 1)[1] == snapshot("""\
MODEL  REQUESTS  FAILED  CALLS     IN  OUT      COST     P50     P95  tokens
gpt-5         1       0      2  3,000  300   $0.0067  1.00 s  1.00 s  ━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━
… and 1 more; raise --limit to see them
total                 0      4  3,510  351  *$0.0067

* The cost leaves out 2 calls with no price, or no token count: home-made.
""")


def test_a_row_of_usage_has_exactly_the_documented_keys(cli):
    assert json.loads(cli("usage", "--by", "user", "--user", "bob", "--json")[1]) == [
        {
            "key": "bob",
            "requests": 1,
            "failed": 0,
            "calls": 1,
            "input_tokens": 10,
            "output_tokens": 1,
            "cost": None,
            "unpriced_calls": 1,
            "p50": 1.0,
            "p95": 1.0,
        }
    ]
    assert cli("usage", "--user", "nobody", "--json")[:2] == (1, "[]\n")


def test_rates_are_kept_for_the_next_command_and_a_damaged_cache_is_ignored(store, tmp_path):
    code = "import atexit, sys, bagtag.cli; atexit.register(lambda: print('pydantic' in sys.modules))"
    code += "; bagtag.cli.main()"

    def show():
        out = run(
            sys.executable, "-c", code, "show", "first", XDG_CACHE_HOME=tmp_path, BAGTAG_DB=store
        ).stdout
        return re.search(r"\$[\d.]+", out)[0], out.split()[-1]

    assert [show(), show()] == [("$0.0067", "True"), ("$0.0067", "False")]
    (tmp_path / "bagtag" / "rates.json").write_text('{"')
    assert show() == ("$0.0067", "True")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["usage", "--by", "colour"], "tenant, user, session, agent, model, tool, day"),
        (
            ["usage", "--from", "jaeger", "--url", "http://127.0.0.1:9"],
            "use --from local or --from clickhouse",
        ),
        (["find", "--outcome", "fine"], "not an outcome"),
        (["find", "--failed", "--outcome", "completed"], "one outcome"),
        (["find", "--since", "1h", "--until", "2h"], "no time between"),
        (["find", "--feedback", "helpful"], "NAME=VALUE"),
        (["find", "--tenant", "a", "--meta", "tenant=b"], "Two different tenants"),
        (["show", "first", "--session", "s-1"], "not both"),
        (["forget", "--yes"], "Say what to forget"),
        (["forget", "--user", "", "--yes"], "blank"),
        (["forget", "--user", "ann", "--from", "langfuse"], "only from the local store"),
    ],
)
def test_a_question_that_cannot_be_answered_is_one_line_and_exit_2(cli, arguments, message):
    code, out, err = cli(*arguments)
    assert (code, out, err.count("\n")) == (2, "", 1)
    assert message in err


@pytest.mark.parametrize(("typed", "left"), [("", 3), ("n\n", 3), (" Yes\n", 1)])
def test_forget_says_how_many_and_asks_first(cli, monkeypatch, typed, left):
    monkeypatch.setattr(sys, "stdin", io.StringIO(typed))
    code, out, err = cli("forget", "--user", "ann")
    assert "Erase 2 requests" in err
    assert (code == 0, "Langfuse" in out, len(query.search())) == (left == 1, left == 1, left)


def test_forget_as_json(cli):
    assert json.loads(cli("forget", "--tenant", "globex", "--yes", "--json")[1])["requests"] == 1


def test_feedback_from_the_command_line(store):
    assert run("bagtag", "feedback", "sequel", "stars=4", BAGTAG_DB=store).stdout == "Rated sequel: stars=4\n"
    assert [(each.name, each.value) for each in query.lookup("sequel").summary.feedback] == [("stars", 4)]


def test_following_tells_each_change_once_however_many_come_together(store, monkeypatch):
    monkeypatch.setattr(following, "LOCAL_PAUSE_SECONDS", 0)
    looks = following.follow(search_filters({}, limit=2), "local", None)

    def after(*spans):
        r.spans = list(spans)
        r.save(store)
        return [(each.request_id, each.outcome) for each in next(looks)]

    r = Recording()
    assert after() == [("second", "failed"), ("sequel", "completed")]
    slow = r.span("invoke_agent a", -500, 500, request=ids("slow"))
    assert after(r.call("m", -500, -499, slow), r.span("GET /", 0, 1, request=ids("probe"))) == [
        ("slow", "unfinished")
    ]
    assert after(r.call("m", -400, -399, slow)) == []
    assert len(after(*[r.span("work", 99, 100, request=ids(f"r-{i}", "u")) for i in range(300)])) == 300
    assert after(slow) == [("slow", "completed")]
    store.unlink()
    assert after(r.span("work", 0, 1, request=ids("anew", "u"))) == [("anew", "completed")]


def test_follow_prints_each_request_as_it_arrives(store):
    command = ["bagtag", "find", "--follow", "--json", "--user", "bob"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command, env=environment(BAGTAG_DB=store), **pipes) as process:
        try:
            assert json.loads(process.stdout.readline())["request_id"] == "sequel"
            r = Recording()
            r.span("work", 0, 1, request=ids("live", "bob"))
            r.save(store)
            assert json.loads(process.stdout.readline())["request_id"] == "live"
        finally:
            process.terminate()


def test_long_work_shows_progress_and_short_work_none(monkeypatch, capsys):
    seconds = iter(range(10**6))
    monkeypatch.setattr(console, "monotonic", lambda: next(seconds) / 400)
    for items in (100, 1000):
        with console.showing_progress():
            list(progress.tracked(range(items), "Reading", items))
    assert re.fullmatch(r"Reading: \d+ of 1,000 \(\d+%\)\n", capsys.readouterr().err)
