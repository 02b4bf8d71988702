import json
import subprocess
import sys
from types import SimpleNamespace

import pytest

import bagtag.cli
from tests.query.stories import Recording, ids, refund
from tests.support.processes import environment, run, run_python


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.setenv("BAGTAG_DB", refund(Recording()).save(tmp_path / "spans.db"))
    return tmp_path / "spans.db"


def test_show_json_has_exactly_the_documented_keys(cli, store):
    code, out, err = cli("show", "req-2", "--json")
    printed = json.loads(out)
    assert (code, err, list(printed), printed["request_id"]) == (
        0,
        "",
        ["request_id", "summary", "conversation", "spans"],
        "req-2",
    )
    paused, resume = (span for span in printed["spans"] if span["name"] == "invoke_agent support")
    assert resume == {
        "trace_id": paused["trace_id"],
        "span_id": resume["span_id"],
        "parent_span_id": paused["span_id"],
        "name": "invoke_agent support",
        "start": "2026-01-03T15:01:00.000000+00:00",
        "end": "2026-01-03T15:01:01.000000+00:00",
        "status": "ok",
        "error": None,
        "events": [],
        "attributes": resume["attributes"] | {"user.id": "u-900"},
        "links": [{"trace_id": paused["trace_id"], "span_id": paused["span_id"]}],
    }


def test_find_takes_filters_as_people_type_them(cli, store):
    filters = ["--user", "u-123", "--session=s-456", "--tag", "beta", "--meta", "tenant = acme"]
    code, out, _ = cli("find", *filters, "--since", "50", "years", "--from", " Local", "--json")
    [found] = json.loads(out)
    expected = {
        "request_id": "req-1",
        "user_id": "u-123",
        "session_id": "s-456",
        "tags": ["beta"],
        "duration": 2,
    }
    assert (code, found) == (0, found | expected)


def test_find_says_when_the_list_was_cut(cli, store):
    code, out, err = cli("find", "-n", 1)
    assert (code, len(out.splitlines())) == (0, 2)
    assert "--limit" in err


@pytest.mark.parametrize(
    ("arguments", "printed"),
    [(["show", "nope"], ""), (["find", "--failed"], ""), (["find", "--failed", "--json"], "[]\n")],
)
def test_no_match_exits_1_and_says_where_it_looked(cli, store, arguments, printed):
    code, out, err = cli(*arguments)
    assert (code, out) == (1, printed)
    assert err.endswith(f"in the local store at {store}\n")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["show", "req-1", "--url", __file__], "is not a bagtag store"),
        (["show", "req-1", "--url", "http://127.0.0.1:9"], "add --from jaeger or langfuse"),
        (["show", "req-1", "--html", f"{__file__}/page.html"], "Cannot write"),
        (["find", "--from", "zipkin"], "local, jaeger, langfuse"),
        (["find", "--meta", "tenant"], "write KEY=VALUE"),
        (["find", "--meta", "a=1", "--meta", "a=2"], "two values"),
        (["find", "--since", "1/2/2026"], "ambiguous"),
        (["find", "--user", ""], "blank"),
    ],
)
def test_a_failure_is_one_line_and_exit_2(cli, store, arguments, message):
    code, out, err = cli(*arguments)
    assert (code, out, err.count("\n")) == (2, "", 1)
    assert message in err


def test_html_is_written_for_the_owner_only_and_warnings_are_still_told(cli, store, tmp_path):
    r = Recording()
    r.span("work", 0, 1, request=ids("req-1", "u-7"))
    r.save(store)
    code, out, err = cli("show", "req-1", "--html", tmp_path / "page.html")
    assert (code, out) == (0, "")
    assert "Unrelated users have used the id req-1" in err
    assert (tmp_path / "page.html").stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize("lead", [[], ["--"]])
def test_run_passes_its_arguments_on_untouched(cli, monkeypatch, lead):
    calls = []
    monkeypatch.setattr(bagtag.cli, "run", SimpleNamespace(main=calls.append), raising=False)
    command = ["python", "-m", "app", "--help", "--", "--version", "", "*"]
    assert cli("run", *lead, *command) == (0, "", "")
    assert calls == [command]


def test_run_without_a_command_says_what_it_needs(cli):
    code, _, err = cli("run")
    assert code == 2
    assert "bagtag run python app.py" in err


def test_the_program_and_the_module_are_the_same_command():
    assert run("bagtag", "--version").stdout.startswith("bagtag 0.")
    assert run(sys.executable, "-m", "bagtag").stdout == run("bagtag", "--help").stdout


@pytest.mark.parametrize("arguments", [["show", "req-1"], ["find"]])
def test_reading_loads_no_heavy_library(store, arguments):
    code = """
        import atexit, sys, bagtag.cli
        heavy = {"pydantic", "opentelemetry", "jinja2", "langfuse"}
        atexit.register(lambda: print(heavy & sys.modules.keys(), file=sys.stderr))
        bagtag.cli.main()
    """
    assert run_python(code, *arguments).stderr == "set()\n"


@pytest.mark.parametrize("arguments", [["show", "req-1"], ["show", "req-1", "--json"], ["find"]])
def test_a_reader_that_leaves_early_is_no_error(store, arguments):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(["bagtag", *arguments], env=environment(), **pipes) as process:
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 0)


def test_a_terminal_without_unicode_gets_ascii(store):
    out = run("bagtag", "show", "req-1", PYTHONIOENCODING="ascii").stdout
    assert "| | chat gpt-5" in out
    assert "\\u" not in out
