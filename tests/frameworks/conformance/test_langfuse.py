"""Each framework's run is one whole trace in Langfuse, whoever made its spans."""

import pytest

import bagtag
from tests.support.frameworks import FRAMEWORKS, QUESTION, call
from tests.support.langfuse_ingest import LangfuseIngest
from tests.support.more_frameworks import MORE_FRAMEWORKS, load


@pytest.fixture
def langfuse(monkeypatch):
    with LangfuseIngest() as server:
        for name, value in server.env.items():
            monkeypatch.setenv(name, value)
        bagtag.setup(capture_content=True)
        yield server
        bagtag.shutdown()


@pytest.mark.parametrize(
    "name", [*FRAMEWORKS, *MORE_FRAMEWORKS], ids=lambda each: getattr(each, "__name__", each)
)
def test_a_run_is_one_named_trace_that_counts_each_call_once(name, langfuse):
    framework = load(name) if isinstance(name, str) else name
    with bagtag.request(user_id="alice"):
        call(framework(), "arun")
    assert bagtag.flush(30)
    rows = langfuse.observations
    (trace,) = langfuse.traces
    assert (trace["name"], trace["userId"], langfuse.orphans) == ("support", "alice", [])
    assert QUESTION in trace["input"] and trace["output"]
    assert sum(row["isRootObservation"] for row in rows) == 1
    generations = [row for row in rows if row["type"] == "GENERATION"]
    assert len(generations) == 2 and [row for row in rows if row["usageDetails"]] == generations
    assert all(QUESTION in row["input"] and row["output"] for row in generations)
    assert {key for row in rows for key in row["usageDetails"]} <= {"input", "output", "input_cached_tokens"}
    assert [row["name"] for row in rows if row["type"] == "TOOL"] == ["work"]
