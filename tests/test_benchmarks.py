"""The benchmarks measure what they say they do. Nothing here depends on how long anything takes."""

import os
from functools import partial
from unittest.mock import patch
from xml.etree import ElementTree

import pytest

from bagtag import names
from benchmarks import __main__ as command
from benchmarks import chart, contenders, peers, processes, report, rounds
from benchmarks.processes import Process
from benchmarks.workloads import QUESTION, WORKLOADS

AGENT = ["chat scripted-1", "execute_tool track", "chat scripted-1", "invoke_agent support"]
SPANS = {
    "agent": AGENT,
    "async": AGENT,
    "history": AGENT,
    "graph": [*(f"node step{n}" for n in range(10)), "invoke_workflow steps"],
    "stream": ["chat scripted-1", "invoke_agent support"],
    "sync-stream": ["chat scripted-1", "invoke_agent support"],
    "pydantic-ai": AGENT,
    "openai": ["chat gpt-5"],
    "openai-agents": ["chat gpt-5", "execute_tool track", "chat gpt-5", "invoke_agent support"],
}


@pytest.fixture(scope="module")
def record():
    def record(contender, name):
        with Process(contender, WORKLOADS[name]._replace(runs=1, copies=1)) as process:
            return process.warm_up()

    with patch.dict(os.environ):
        processes.isolate()
        yield record


@pytest.mark.parametrize("name", WORKLOADS)
def test_bagtag_is_timed_recording_every_span_with_the_ids(record, name):
    recorded = record(contenders.ours, name)
    assert [span for span, _ in recorded.spans] == SPANS[name]
    for _, attributes in recorded.spans:
        assert attributes[names.REQUEST_ID].startswith("req-")
        assert (attributes[names.USER_ID], attributes[names.SESSION_ID]) == ("u-123", "s-456")
        assert attributes[names.TAGS] == ["beta", "support"]
    assert QUESTION not in repr(recorded.spans)


def test_a_contender_that_records_too_little_or_too_much_is_refused(record):
    with_content = record(partial(contenders.ours, content=True), "agent")
    peers.check("bagtag", with_content, content=True)
    with pytest.raises(RuntimeError, match="recorded the prompt"):
        peers.check("bagtag", with_content, content=False)
    with pytest.raises(RuntimeError, match="recorded no span"):
        peers.check("bagtag", record(contenders.ours_unsampled, "agent"), content=False)


def test_the_floor_exports_what_bagtag_does(record):
    spans = record(contenders.ours, "agent").spans
    assert record(partial(contenders.floor, spans), "agent").spans == spans


def test_pairing_cancels_drift_in_the_machine():
    untraced = {number: 10.0 + number for number in range(20)}
    traced = {number: time + 2 for number, time in untraced.items() if number % 4 == 0}
    assert rounds.estimate(rounds.minus(traced, untraced)) == (2, 2, 2)


def test_an_export_is_timed_on_one_full_batch_whose_spans_all_arrive(record):
    with Process(contenders.ours, WORKLOADS["graph"]._replace(copies=1)) as process:
        process.warm_up()
        assert process.export() > 0
        process.spans_per_run += 1
        with pytest.raises(RuntimeError, match="spans arrived"):
            process.round()


def test_every_section_has_its_place_in_the_docs(tmp_path):
    page = tmp_path / "performance.md"
    page.write_bytes(report.PAGE.read_bytes())
    texts = {name: f"new {name} figures" for name in (*command.SECTIONS, "conditions")}
    for _ in range(2):
        report.write(texts, page)
    written = page.read_text("utf-8")
    assert [written.count(text) for text in texts.values()] == [1] * len(texts)
    assert "## Method" in written


def test_the_chart_names_each_ratio_and_peer():
    def exactly(figures):
        return {name: rounds.Estimate(value, value, value) for name, value in figures.items()}

    added, ratios = exactly({peers.OURS: 0.5, "A & B": 2}), exactly({peers.OURS: 0.25, peers.FLOOR: 0.1})
    result = peers.Comparison("graph", False, 5, None, added, {}, ratios, {}, {}, "A & B")
    words = list(ElementTree.fromstring(chart.draw([result])).itertext())
    assert {"10-node graph", "0.25 (0.50 ms)", "A & B, 2.0 ms"} <= set(words)
