"""What holds for every remote back end: the local store's output, and one clear line when it is unwell."""

import json
import threading
from datetime import UTC, datetime
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from bagtag.cli import main
from bagtag.query.backends import remote
from tests.query.remote import Recent
from tests.query.stories import DAY, ids, refund
from tests.support.langfuse_query import LangfuseServer
from tests.support.processes import free_port
from tests.support.servers import jaeger

ODD_IDS = [
    'a "quoted" id',
    "x' OR 1=1 --",
    "a&b=c#d%20+e",
    "k:v,w",
    "<b>é漢\\</b>",
    ".*",
    "007",
    "42",
    "true",
    "[1]",
    "x" * 200,
]
SECRET = "sk-lf-test"


def recording():
    r = refund(Recent())
    for number, odd in enumerate(ODD_IDS):
        request = ids(odd, odd, odd, tags=[odd], note=odd)
        r.span("invoke_agent odd", 100 + number, 100.5 + number, request=request)
    broken = ids("req-3", "u-123", "s-2", tags=["beta", "eu"], tenant="acme", seats=3, paid=True, rate=0.5)
    run = r.span("invoke_agent billing", 3 * DAY, 3 * DAY + 1, request=broken, error=ValueError("no invoice"))
    r.span("chat gpt-5", 3 * DAY, 3 * DAY + 0.5, run, tokens=(10, 2))
    for number, user in enumerate(["u-1", "u-2"]):
        r.span("invoke_agent twice", 200 + number, 200.5 + number, request=ids("shared", user))
    outer = r.span("invoke_agent planner", 300, 309, request=ids("outer", "u-7"))
    middle = r.span("invoke_agent helper", 301, 308, outer, request=ids("middle", "u-7", parent="outer"))
    r.span("invoke_agent helper", 302, 307, middle, request=ids("inner", "u-7", parent="middle"))
    r.span("GET /health", 400, 401)
    return r


@pytest.fixture(scope="module", params=["jaeger", "langfuse 4", "langfuse 3"])
def both(request, tmp_path_factory):
    """The recording, and the arguments that read it from the local store and from the back end."""
    r = recording()
    local = ["--url", r.save(tmp_path_factory.mktemp("store") / "spans.db")]
    if request.param == "jaeger":
        with jaeger() as server:
            r.to_jaeger(server)
            yield r, local, ["--from", "jaeger", "--url", server.ui_url]
    else:
        with LangfuseServer(int(request.param[-1])) as server:
            r.to_langfuse(server)
            yield r, local, ["--from", "langfuse", "--url", server.url]


@pytest.fixture
def bagtag(capsys, monkeypatch):
    monkeypatch.setenv("LANGFUSE_PUBLIC_KEY", "pk-lf-test")
    monkeypatch.setenv("LANGFUSE_SECRET_KEY", SECRET)

    def call(*arguments):
        with pytest.raises(SystemExit) as stop:
            main(list(arguments))
        return stop.value.code, *capsys.readouterr()

    return call


@pytest.mark.parametrize("request_id", ["req-1", "req-2", "req-3", "shared", "outer", "inner", *ODD_IDS])
def test_show_prints_what_the_local_store_does(both, bagtag, request_id):
    _, local, there = both
    wanted = bagtag("show", request_id, *local)
    assert wanted[0] == 0
    assert bagtag("show", request_id, *there) == wanted


@pytest.mark.parametrize(
    ("conditions", "count"),
    [
        ("-n 50", 7 + 1 + len(ODD_IDS)),
        ("--user u-123", 2),
        ("--user u-900", 1),
        ("--session s-456", 1),
        ("--tag beta", 2),
        ("--tag beta --tag eu", 1),
        ("--meta tenant=acme", 2),
        ("--meta seats=3", 1),
        ("--meta paid=True", 1),
        ("--meta rate=0.5 --user u-123", 1),
        ("--failed", 1),
        ("--failed --tag beta", 1),
        ("-n 1", 1),
    ],
)
def test_find_prints_what_the_local_store_does(both, bagtag, conditions, count):
    _, local, there = both
    assert len(json.loads(bagtag("find", "--json", *conditions.split(), *local)[1])) == count
    assert bagtag("find", *conditions.split(), *there) == bagtag("find", *conditions.split(), *local)


def test_since_finds_a_resume_in_an_older_trace(both, bagtag):
    r, _, there = both
    since = datetime.fromtimestamp(r.zero + DAY, UTC).isoformat()
    found = json.loads(bagtag("find", "--json", "--since", since, *there)[1])
    assert [each["request_id"] for each in found] == ["req-3", "req-2"]


@pytest.mark.parametrize("option", ["--user", "--session", "--tag", "--meta"])
def test_odd_values_stay_text_in_a_search(both, bagtag, option):
    for odd in ODD_IDS:
        value = f"note={odd}" if option == "--meta" else odd
        found = json.loads(bagtag("find", "--json", option, value, *both[2])[1])
        assert [(f["request_id"], f["user_id"], f["session_id"], f["tags"]) for f in found] == [
            (odd, odd, odd, [odd])
        ]


def test_no_match_says_where_it_looked(both, bagtag):
    code, out, err = bagtag("show", "req", *both[2])
    assert (code, out) == (1, "")
    assert f"{both[2][-1]} (since " in err


@pytest.fixture
def unwell():
    """A server that gives `reply` to everything, or never answers if that is `None`."""
    over = threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            if server.reply is None:
                over.wait()
            else:
                self.wfile.write(server.reply)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        over.set()
        server.shutdown()


def http(status, body="", headers=""):
    return f"HTTP/1.0 {status} X\r\n{headers}\r\n{body}".encode()


@pytest.mark.parametrize("source", ["jaeger", "langfuse"])
@pytest.mark.parametrize(
    ("reply", "words"),
    [
        ("down", "Cannot reach"),
        (None, "did not answer within"),
        (http(401, SECRET), "answered 401"),
        (http(403, "<html>"), "answered 403"),
        (http(404), "answered 404: check that --url"),
        (http(302, headers="location: /login\r\n"), "answered 302"),
        (http(429, headers="retry-after: 0\r\n"), "limits the rate"),
        (http(429, headers="retry-after: 60\r\n"), "limits the rate"),
        (http(500, f"a\n{SECRET}\x1b[2J"), "answered 500"),
        (http(200, "<html>"), "makes no sense"),
        (http(200), "makes no sense"),
        (http(200, "[]"), "makes no sense"),
        (http(200, '{"data": 7, "meta": {}}'), "makes no sense"),
        (http(200, '{"data": [{"id": 1}], "meta": {}}'), "makes no sense"),
        (http(200, "{", "content-length: 9\r\n"), "broke off"),
        (http(200, "no", "content-encoding: gzip\r\n"), "broke off"),
        (b"\x00\x01 not HTTP\r\n\r\n", "broke off"),
    ],
)
def test_an_unwell_back_end_gives_one_line_and_exit_2(bagtag, unwell, monkeypatch, source, reply, words):
    if reply is None:
        monkeypatch.setattr(remote, "TIMEOUT_SECONDS", 0.1)
    unwell.reply = reply
    port = free_port() if reply == "down" else unwell.server_port
    for command in (["show", "req-1"], ["find"]):
        url = f"http://me:{SECRET}@127.0.0.1:{port}/?key={SECRET}"
        code, out, err = bagtag(*command, "--from", source, "--url", url)
        assert (code, out, err.count("\n")) == (2, "", 1)
        assert words in err
        assert f"{source.title()} at http://127.0.0.1:{port}" in err
        assert SECRET not in err


@pytest.mark.parametrize("source", ["jaeger", "langfuse"])
@pytest.mark.parametrize("url", ["127.0.0.1:9", "ftp://127.0.0.1", "http://", "http://127.0.0.1:port"])
def test_a_bad_address_is_named(bagtag, source, url):
    code, _, err = bagtag("find", "--from", source, "--url", url)
    assert code == 2
    assert "--url is not an http:// or https:// address" in err
