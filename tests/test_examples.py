import re
import sys

import pytest

from bagtag import query
from tests.support.more_frameworks import MORE_FRAMEWORKS
from tests.support.processes import ROOT, run

ID, THREAD = "[0-9a-f]{32}", "agent support, thread auto-[0-9a-f]{32}"
FLIGHTS = "You fly to Lisbon on Monday.\nYou fly to Oslo on Friday.\n"
PRINTS = {
    "with_pydantic_ai": "req-1 on pydantic_ai\n",
    "with_langchain": "req-1 on langchain\n",
    "with_langgraph": "Refund order 7\\?\nRefunded in req-1 on langgraph\n",
    "generated_context": (
        f"{ID} on pydantic_ai: {THREAD}\n{ID} on langchain: {THREAD}\n"
        f"Refunded in {ID} on langgraph: {THREAD}\n"
    ),
    "with_deep_agents": FLIGHTS * 2,
    "with_openai_agents": "billing refunded order 7 for u-123\n",
    "with_agent_framework": "manager approved order 7, asked in req-1\n",
    "with_google_adk": "billing refunded order 7 for u-123\n",
    "with_strands": "billing refunded order 7 for u-123\n",
    "shared_store": "3 sources on tides, as a child of req-1\n",
}
NEEDS = {f"with_{module}": library for module, library in MORE_FRAMEWORKS.values()}


@pytest.mark.parametrize("example", sorted((ROOT / "examples").glob("*.py")), ids=lambda path: path.stem)
def test_an_example_prints_what_it_should_and_is_found_afterwards(example, tmp_path):
    if example.stem in NEEDS:
        pytest.importorskip(NEEDS[example.stem])
    store = str(tmp_path / "spans.db")
    done = run(
        sys.executable, example, BAGTAG_DB=store, OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT="true"
    )
    assert re.fullmatch(PRINTS[example.stem], done.stdout), done.stdout
    assert not done.stderr
    recorded = [query.lookup(found.request_id, url=store).spans for found in query.search(url=store)]
    assert "gen_ai.input.messages" in repr(recorded)
    # With content on, the spans hold every prompt too.
    assert not re.search("(first|second) traveller", repr(recorded))
