"""An Agent Framework agent under Foundry's real host, which brings a tracer provider and records content."""

import json

import pytest

from bagtag import query
from tests.support.processes import run_python

pytest.importorskip("agent_framework_foundry_hosting")

PROGRAM = """
import json, sys

def loopback_only(event, args):
    if event == "socket.getaddrinfo" and args[0] not in (None, "127.0.0.1", "localhost"):
        raise OSError("this test has no network")

sys.addaudithook(loopback_only)

from agent_framework_foundry_hosting import ResponsesHostServer
from starlette.testclient import TestClient

import bagtag
from tests.support.frameworks import QUESTION
from tests.support.more_frameworks.agent_framework import AgentFramework

if sys.argv[1] == "before":
    bagtag.setup()
host = ResponsesHostServer(AgentFramework(lambda carrier: bagtag.current().request_id).native)
if sys.argv[1] == "after":
    bagtag.setup()

with TestClient(host) as client:
    bodies = [{"input": QUESTION, "stream": stream} for stream in (False, True)]
    replies = [client.post("/responses", json=body) for body in bodies]
with open(sys.argv[2], "w") as file:  # The host prints its spans.
    json.dump([[reply.headers["x-request-id"], reply.text] for reply in replies], file)
"""


@pytest.mark.parametrize("setup", ["before", "after"])
def test_the_id_that_the_caller_gets_finds_the_run_and_no_prompt(setup, tmp_path):
    store = str(tmp_path / "spans.db")
    done = run_python(
        PROGRAM,
        setup,
        tmp_path / "replies.json",
        BAGTAG_DB=store,
        AGENTSERVER_STATE_ROOT=tmp_path,
        MICROSOFT_OTEL_SDKSTATS_DISABLED="true",
        OTEL_EXPERIMENTAL_RESOURCE_DETECTORS="otel",
    )
    assert "bagtag failed" not in done.stderr
    for request_id, reply in json.loads((tmp_path / "replies.json").read_text()):
        assert f"the answer is {request_id}" in reply
        story = query.lookup(request_id, url=store)
        assert (story.summary.outcome, story.summary.output_tokens) == ("completed", 10)
        assert [span.name for span in story.spans].count("chat scripted-1") == 2
        assert "private" not in repr(story.spans)
