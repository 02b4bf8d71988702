"""Searches every byte that reaches each destination for the markers in prompts, results and errors."""

import gzip
import json
import re
import sys
from contextlib import ExitStack

import pytest

from bagtag import query
from tests.support.langfuse_ingest import LangfuseIngest
from tests.support.otlp import HttpReceiver
from tests.support.processes import run

pytestmark = pytest.mark.timeout(600)

for _module in ("langchain_anthropic", "langchain_aws", "langchain_google_genai", "langchain_ollama"):
    pytest.importorskip(_module)


def keeping_bytes(receiver):
    class Keeping(receiver):
        received = b""

        def answer(self, path, headers, body):
            self.received += gzip.decompress(body) if body.startswith(b"\x1f\x8b") else body
            return super().answer(path, headers, body)

    return Keeping()


@pytest.fixture(scope="module")
def sent(tmp_path_factory):
    """For each mode, the bytes that each destination got."""
    with ExitStack() as stack:
        places, settings = {}, {}
        for mode in ("off", "masked"):
            collector = stack.enter_context(keeping_bytes(HttpReceiver))
            langfuse = stack.enter_context(keeping_bytes(LangfuseIngest))
            store = tmp_path_factory.mktemp(mode) / "spans.db"
            places[mode] = collector, langfuse, store
            settings[mode] = collector.env | langfuse.env | {"BAGTAG_DB": str(store)}
        ran = run(
            sys.executable,
            "-m",
            "tests.models.marked_program",
            json.dumps(settings),
            AWS_EC2_METADATA_DISABLED="true",
        )
    assert "bagtag failed" not in ran.stderr
    return {mode: bytes_in(*each) for mode, each in places.items()}


def bytes_in(collector, langfuse, store):
    assert sum(span["status"] == "error" for span in collector.spans) > 60
    # The store compresses its spans, so they are read back as well.
    spans = query.lookup("marked", url=str(store)).spans
    assert len(spans) == len(collector.spans)
    stored = b"".join([repr(spans).encode(), *(path.read_bytes() for path in store.parent.iterdir())])
    return {"OTLP": collector.received, "Langfuse": langfuse.received, "the local store": stored}


def found(word, data):
    return {match.decode() for match in re.findall(word + rb"-([a-z]+)", data)}


def test_with_content_off_no_marker_leaves(sent):
    for destination, data in sent["off"].items():
        assert b"execute_tool work" in data, destination
        assert (found(b"kept", data), found(b"secret", data)) == (set(), set()), destination


def test_with_a_mask_every_marker_leaves_only_masked(sent):
    from tests.models.marked_program import PLACES

    for destination, data in sent["masked"].items():
        assert found(b"secret", data) == set(), destination
        assert found(b"kept", data) >= set(PLACES), destination
