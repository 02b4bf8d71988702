"""A function and a mask hold for all that real instrumentors record, in what bagtag sends."""

import json
import subprocess
import sys
from importlib.metadata import distributions

import pytest

from bagtag import query
from tests.neighbours.test_other_tracers import TRACERS
from tests.support.langfuse_ingest import LangfuseIngest
from tests.support.openai_server import openai_server
from tests.support.processes import environment

APPLICATION = """
import functools, runpy, bagtag

bagtag.setup = functools.partial(
    bagtag.setup, capture_content=lambda context: ".a" in context.request_id, mask=lambda text: "[hidden]"
)
runpy.run_module("tests.neighbours.application", run_name="__main__")
"""
AGENTS = {
    "langchain_agents": "langchain",
    "pydantic_ai_agents": "pydantic_ai",
    "pydantic_ai_all": "pydantic_ai",
    "langfuse": "per_call",
}
RECORDING = [name for name in TRACERS if name != "stock" and not name.startswith("pydantic_ai,")]


@pytest.fixture(scope="module")
def follow():
    command = [sys.executable, "-c", APPLICATION]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with openai_server() as url, subprocess.Popen(command, env=environment(), **pipes) as process:

        def follow(**plan):
            print(json.dumps({"url": url, **plan}), file=process.stdin, flush=True)
            return int(process.stdout.readline())

        yield follow


@pytest.mark.parametrize("tracer", RECORDING)
def test_no_content_gets_past_the_rule(tracer, follow, tmp_path):
    steps, distribution = TRACERS[tracer]
    if not any(distributions(name=distribution)):
        pytest.skip(f"{distribution} is not installed")
    log, store = tmp_path / "log", str(tmp_path / "spans.db")
    capture = "true" if tracer.endswith("v2") else "span_only"
    with LangfuseIngest() as langfuse:
        env = {"BAGTAG_DB": store, "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT": capture}
        env |= langfuse.env if "langfuse" in steps else {}
        assert follow(env=env, log=str(log), steps=["bagtag", *steps.split()]) == 0, log.read_text()

    agents = [name for step, name in AGENTS.items() if step in steps.split()]
    assert agents
    for request_id in (f"{agent}.{way}" for agent in agents for way in ("run", "arun", "stream", "astream")):
        spans = query.lookup(request_id, url=store).spans
        leaks = {
            (span.name, name)
            for span in spans
            for name, value in (*span.attributes.items(), ("events", span.events))
            if "private" in str(value) or "done" in str(value)
        }
        assert leaks == set()
        assert ("[hidden]" in str(spans)) is (".a" in request_id)
