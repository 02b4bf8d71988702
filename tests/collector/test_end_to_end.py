"""Real agents, through the real Collector, read back with the command: the same as the local store holds."""

import json
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from bagtag import query
from bagtag.cli.as_json import story_json
from tests.support.langfuse_query import LangfuseServer
from tests.support.processes import eventually, run, run_python
from tests.support.servers import collector, jaeger

APPLICATION = """
    import bagtag
    from bagtag.cli.demo.stories import STORIES
    bagtag.setup(capture_content=True)
    for story in STORIES:
        story(story.__name__)
    assert bagtag.flush(60)
"""
REQUESTS = ["order", "invoice", "trip", "refund"]


def record(folder, **env):
    store = str(folder / "spans.db")
    run_python(APPLICATION, BAGTAG_DB=store, OTEL_SERVICE_NAME="shop", **env)
    return store


def test_jaeger_shows_the_same_spans_as_the_local_store(tmp_path):
    with jaeger() as back_end, collector("laptop.yaml", JAEGER_OTLP_PORT=back_end.otlp_port) as server:
        grpc = f"http://127.0.0.1:{server.ports['COLLECTOR_GRPC_PORT']}"
        store = record(tmp_path, OTEL_EXPORTER_OTLP_ENDPOINT=grpc, OTEL_EXPORTER_OTLP_PROTOCOL="grpc")
        local = query.search(url=store)
        assert len(local) == len(REQUESTS)
        eventually(lambda: query.search(source="jaeger", url=back_end.ui_url) == local)
        for request_id in REQUESTS:
            story = query.lookup(request_id, source="jaeger", url=back_end.ui_url)
            assert story == query.lookup(request_id, url=store)
        for command in (["show", "refund"], ["show", "refund", "--json"], ["find"]):
            shown = run("bagtag", *command, "--from", "jaeger", "--url", back_end.ui_url)
            assert (shown.stdout, shown.stderr) == (run("bagtag", *command, "--url", store).stdout, "")


@pytest.fixture(scope="module", params=["processor", "collector"])
def recorded(request, tmp_path_factory):
    with LangfuseServer() as langfuse, ExitStack() as stack:
        env = langfuse.env
        if request.param == "collector":
            server = stack.enter_context(collector("langfuse.yaml", **env))
            env = {
                "OTEL_EXPORTER_OTLP_ENDPOINT": server.otlp_url,
                "OTEL_EXPORTER_OTLP_PROTOCOL": "http/protobuf",
            }
        store = record(tmp_path_factory.mktemp("store"), **env)
        langfuse.wait_for(sum(each.span_count for each in query.search(url=store)))
        yield SimpleNamespace(langfuse=langfuse, store=store)


def as_langfuse_keeps(story):
    """It keeps no links or events, and times to the millisecond."""
    spans = json.loads(story_json(story))["spans"]
    return {
        span["span_id"]: span
        | {"start": span["start"][:23], "end": span["end"][:23], "links": [], "events": []}
        for span in spans
    }


@pytest.mark.parametrize("version", [4, 3])
def test_langfuse_shows_the_same_spans_as_the_local_store(recorded, version, monkeypatch):
    recorded.langfuse.version = version
    for name, value in recorded.langfuse.env.items():
        monkeypatch.setenv(name, value)
    for request_id in REQUESTS:
        there, here = (
            query.lookup(request_id, source="langfuse"),
            query.lookup(request_id, url=recorded.store),
        )
        assert as_langfuse_keeps(there) == as_langfuse_keeps(here)
        assert (there.summary.outcome, there.summary.error) == (here.summary.outcome, here.summary.error)
    found = json.loads(run("bagtag", "find", "--json", "--user", "u-123", "--from", "langfuse").stdout)
    assert [each["request_id"] for each in found] == ["refund", "order"]
