import io
import re
from datetime import timedelta

import pytest
from inline_snapshot import snapshot
from rich.cells import cell_len
from rich.console import Console

from bagtag import query
from bagtag.cli import wording
from bagtag.cli.as_json import story_json
from bagtag.cli.listing import print_requests
from bagtag.cli.terminal import print_story
from tests.query.stories import Recording, ids, refund


@pytest.fixture
def r():
    return Recording()


@pytest.fixture
def url(r, tmp_path):
    return lambda: r.save(tmp_path / "spans.db")


def drawn(draw, thing, width=100, **options):
    console = Console(file=io.StringIO(), width=width, force_terminal=True, color_system=None)
    draw(thing, console, **options)
    return console.file.getvalue()


@pytest.fixture
def show(url):
    return lambda request_id="req-1", **options: drawn(
        print_story, query.lookup(request_id, url=url()), **options
    )


def test_a_pause_of_days_reads_as_one_story(r, show):
    refund(r)
    assert re.sub(r"(?m)(?<=^started   ).*|(?<=trace )\w+", "...", show()) == snapshot("""\
req-1  ✓ completed
user      u-123, with u-900
session   s-456
time      3.00 s of work over 2d 3h
tokens    4,095 (3,970 in, 125 out)
started   ...
tags      beta
metadata  tenant=acme
related   req-2
services  shop, orders
spans     10 in trace ...

POST /chat  in shop                                 2.10 s            ━━━━━━━━━━━━━━━━━
├ invoke_agent support ‖ interrupted  user u-123    2.00 s            ╺━━━━━━━━━━━━━━━━
│ ├ chat gpt-5                                      740 ms  1,200→40  ╺━━━━━╸
│ ├ execute_tool find_order ✗ failed                200 ms                  ╺━
│ │   TimeoutError: orders took too long
│ ├ execute_tool find_order                         300 ms                    ━━╸
│ │ └ GET /orders/7  in orders                      260 ms                    ╺━╸
│ └ chat gpt-5                                      700 ms  1,350→25            ╺━━━━━╸
├ waited for u-900                                   2d 3h                             ┄┄┄┄┄
└ invoke_agent support  user u-900, request req-2   1.00 s                                  ━━━━━━━━
  ├ execute_tool refund                             400 ms                                  ━━━
  └ chat gpt-5                                      600 ms  1,420→60                           ━━━━━
""")


def test_approvals_line_up_and_a_subagent_waits_only_once(r, show):
    run = inner = None
    for n, outcome in enumerate(("interrupted", "interrupted", "completed")):
        options = {"mode": "resume" if n else "run", "outcome": outcome}
        run = r.span(
            "invoke_agent a", n * 600, n * 600 + 1, run, request=ids("req-1", "u-1"), link=run, **options
        )
        inner = r.span("invoke_agent b", n * 600 + 0.2, n * 600 + 0.8, run, link=inner, **options)
    assert show(width=72).partition("\n\n")[2] == snapshot("""\
invoke_agent a ‖ interrupted     1.00 s  ━━━━━━━╸
└ invoke_agent b ‖ interrupted   600 ms   ╺━━━━
waited                           9m 59s         ┄┄┄┄┄
invoke_agent a ‖ interrupted     1.00 s              ━━━━━━━
└ invoke_agent b ‖ interrupted   600 ms               ╺━━━╸
waited                           9m 59s                     ┄┄┄┄┄
invoke_agent a                   1.00 s                         ╺━━━━━━━
└ invoke_agent b                 600 ms                           ━━━━╸
""")


def test_an_error_is_in_the_heading_and_where_it_began(r, show):
    error = ValueError("no such\n  order")
    run = r.span("invoke_agent a", 0, 1, request=ids("req-1"), error=error)
    r.span("execute_tool t", 0, 1, r.span("node n", 0, 1, run, error=error), error=error)
    lines = show().splitlines()
    assert lines[0] == "req-1  ✗ failed"
    assert [line for line in lines if "Error" in line] == [
        "error     ValueError: no such order",
        "      ValueError: no such order",
    ]


def test_a_shared_id_is_announced_and_nobodys_session_heads_it(r, show):
    for n in (1, 2):
        r.span("invoke_agent a", n, n + 1, request=ids("req-1", f"u-{n}", f"s-{n}"))
    out = show()
    assert "Unrelated users have used the id req-1: u-1, u-2." in out
    assert re.findall(r"invoke_agent a  user (\S+)", out) == ["u-1", "u-2"]
    assert "s-1" not in out


@pytest.mark.parametrize("width", [24, 40, 60, 80, 200])
def test_nothing_overflows_the_terminal(r, show, width):
    refund(r).span("execute_tool " + "注文" * 80, 1, 2, r.spans[1], error=ValueError("long " * 500))
    assert max(map(cell_len, show(width=width).splitlines())) <= width


def test_a_long_list_is_folded_around_what_matters(r, show):
    run = r.span("invoke_agent a", 0, 1000, request=ids("req-1"))
    for i in range(1000):
        r.span(
            f"node n{i}", i, i + (9 if i == 700 else 1), run, error=ValueError("bad") if i == 300 else None
        )
    out = show()
    assert re.findall(r"node n(\d+)", out) == ["0", "1", "2", "3", "300", "700", "997", "998", "999"]
    assert re.findall(r"(\d+) more spans", out) == ["296", "399", "296"]
    assert "--all" in out
    assert show(everything=True).count("node n") == 1000


def test_a_very_deep_trace_keeps_its_names_readable(r, show):
    span = None
    for i in range(3000):
        span = r.span(f"step-{i}", i, 6000 - i, span, request=ids("req-1"))
    assert "[2999] step-2999 " in show(everything=True)


def test_a_span_of_no_length_is_still_drawn(r, show):
    r.span("blink", 0, 0, request=ids("req-1"))
    assert re.search(r"blink +0.0 ms +[╸╺]", show())


def test_recorded_text_stays_text(r, url):
    odd = "[red]\x1b[2J\x9b\u202e\r:smile:[/]"
    request = ids(odd, odd, odd, tags=[odd], agent=odd, **{odd: odd})
    r.span(
        odd, 0, 1, r.span("up", 0, 1, service="other"), request=request, service=odd, error=ValueError(odd)
    )
    story = query.lookup(odd, url=url())
    for out in (drawn(print_story, story, 300), drawn(print_requests, query.search(url=url()), 300)):
        assert r"[red]\x1b[2J\x9b\u202e\r:smile:[/]" in out
        assert out.replace("\n", "").isprintable()
    assert story_json(story).replace("\n", "").isprintable()


def test_the_list_drops_columns_before_it_cuts_an_id(r, url):
    refund(r).span("invoke_agent a", -9, -8, request=ids("0" * 30), error=ValueError())
    found = query.search(url=url())
    wide = re.sub(r"\w{3} \d\d [\d:]{8}", "Jan 01 12:00:00", drawn(print_requests, found, 140))
    assert wide == snapshot("""\
REQUEST                         STARTED          USER   SESSION  AGENT    OUTCOME        TIME  TOKENS  TAGS
req-2                           Jan 01 12:00:00  u-900           support  ✓ completed  1.00 s   1,480
req-1                           Jan 01 12:00:00  u-123  s-456    support  → resumed    2.00 s   2,615  beta
000000000000000000000000000000  Jan 01 12:00:00                           ✗ failed     1.00 s
└ ValueError
""")
    assert drawn(print_requests, found, 52) == snapshot("""\
REQUEST                         USER   OUTCOME
req-2                           u-900  ✓ completed
req-1                           u-123  → resumed
000000000000000000000000000000         ✗ failed
└ ValueError
""")


def test_lengths_of_time_round_into_the_next_unit():
    seconds = (0.0004, 0.25, 0.9999, 12.34, 59.99, 3599.7, 90_000)
    words = [wording.duration(timedelta(seconds=each)) for each in seconds]
    assert words == ["0.4 ms", "250 ms", "1.00 s", "12.3 s", "1m 0s", "1h 0m", "1d 1h"]
