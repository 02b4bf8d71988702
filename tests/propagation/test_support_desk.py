import json
import re
import sys
from importlib.util import find_spec

from tests.support.processes import ROOT, run


def test_one_lookup_shows_the_request_across_both_services_and_the_worker(tmp_path):
    store = {"BAGTAG_DB": tmp_path / "spans.db"}
    done = run(sys.executable, ROOT / "examples/support_desk/run.py", **store)
    assert "Refund order 7?" in done.stdout and "Order 7 is refunded" in done.stdout
    assert re.search(r"services +desk, billing, mailer", done.stdout)
    assert re.findall(r"^(\w+) +\[\w{8} u-123\]", done.stderr, re.M) == ["desk", "billing", "desk", "mailer"]

    (request_id,) = re.findall(r"\$ bagtag show (\w+)", done.stdout)
    spans = json.loads(run("bagtag", "show", request_id, "--json", **store).stdout)["spans"]
    assert {(span["attributes"]["user.id"], span["attributes"]["session.id"]) for span in spans} == {
        ("u-123", "s-456")
    }
    assert not [span for span in spans if span["status"] == "error"]

    names = {span["span_id"]: span["name"] for span in spans}
    parents = {span["name"]: names.get(span["parent_span_id"]) for span in spans}
    called = "POST /ask" if find_spec("fastapi.telemetry") else "invoke_agent billing"
    assert parents[called] == "execute_tool ask_billing"
    assert parents["execute_tool list_charges"] == "invoke_agent billing"
    assert parents["send receipt"] == "execute_tool refund"
    (billing,) = (span for span in spans if span["name"] == "invoke_agent billing")
    assert billing["attributes"]["bagtag.agent_id"] == "billing"
