"""The newer frameworks: a resume is linked to its pause, and never runs as the wrong user."""

import json
import sys

import pytest
from fastapi import FastAPI
from fastapi.testclient import TestClient

import bagtag
from bagtag import names
from tests.support.processes import ROOT, run
from tests.support.spans import errors, outcomes


def whoami(carrier):
    return f"{bagtag.current().user_id} after {bagtag.current().parent_id}"


async def pause(framework, folder):
    with bagtag.request(request_id="pause", user_id="alice-1", metadata={"tenant": "acme-1"}):
        return await framework(approval=True).pause(folder)


def nobody_resumes_as(framework):
    """Strands keeps the pause on the server. ADK is told whose session it is."""
    return "alice-1" if framework.framework == "strands" else framework.own_user


@pytest.mark.parametrize("resumer", ["alice-1", "bob", None])
async def test_a_resume_is_linked_and_runs_as_whoever_resumes(newer, resumer, bagtag_spans, tmp_path):
    saved = await pause(newer, tmp_path)
    with bagtag.request(request_id="resume", user_id=resumer):
        reply = await newer(whoami, approval=True).resume(tmp_path, saved)
    assert reply == f"the answer is {resumer or nobody_resumes_as(newer)} after pause"
    paused, resumed = bagtag_spans.runs
    assert outcomes(bagtag_spans) == ["interrupted", "completed"]
    assert resumed.attributes["bagtag.run.mode"] == "resume"
    assert [link.context.span_id for link in resumed.links] == [paused.context.span_id]
    assert errors(bagtag_spans.runs) == []


async def test_what_a_client_may_hold_names_nobody(newer, bagtag_spans, tmp_path):
    saved = await pause(newer, tmp_path)
    assert "alice-1" not in saved
    assert "acme-1" not in saved


async def test_an_anonymous_caller_does_not_become_the_paused_user(newer, bagtag_spans, tmp_path):
    saved, app = await pause(newer, tmp_path), FastAPI()

    @app.post("/")
    async def approve():
        return await newer(whoami, approval=True).resume(tmp_path, saved)

    assert TestClient(app).post("/").json() == "the answer is None after pause"


@pytest.mark.parametrize("approve", [True, False])
async def test_a_decision_is_recorded_with_content_off(newer, approve, bagtag_spans, tmp_path):
    if newer.framework == "strands":
        pytest.skip("the answer to an interrupt of Strands is the application's own data")
    await newer(approval=True).resume(tmp_path, await pause(newer, tmp_path), approve)
    resumed = bagtag_spans.runs[-1].to_json()
    assert ("approved" in resumed, "rejected" in resumed) == (approve, not approve)


async def test_with_content_on_a_pause_says_what_was_asked(newer, bagtag_spans, tmp_path):
    bagtag.setup(capture_content=True)
    await pause(newer, tmp_path)
    (question,) = json.loads(bagtag_spans.runs[0].attributes[names.PAUSE_QUESTION])
    assert question["name"] == ("approve" if newer.framework == "strands" else "work")
    assert "a private topic" in str(question)


RESUME = """
import asyncio, json, sys
import bagtag
from tests.support.more_frameworks import load

bagtag.setup()
whoami = lambda carrier: f"{bagtag.current().user_id} after {bagtag.current().parent_id}"
agent = load(sys.argv[1])(whoami, approval=True)
with bagtag.request(request_id="resume"):
    print(json.dumps([asyncio.run(agent.resume(*sys.argv[2:])), bagtag.trace_id()]))
"""


async def test_a_worker_in_another_process_goes_on_in_the_paused_trace(newer, bagtag_spans, tmp_path):
    saved = await pause(newer, tmp_path)
    arguments = (newer.__name__, tmp_path, saved)
    done = run(sys.executable, "-c", RESUME, *arguments, cwd=ROOT, BAGTAG_DB=tmp_path / "spans.db")
    reply, trace_id = json.loads(done.stdout)
    assert reply == f"the answer is {nobody_resumes_as(newer)} after pause"
    assert int(trace_id, 16) == bagtag_spans.runs[0].context.trace_id
