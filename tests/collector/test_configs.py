"""Every file of collector-config/ on the program that reads it."""

import json
import os
from datetime import datetime
from pathlib import Path

import pytest
import yaml

from bagtag import names
from bagtag.export.sinks.langfuse.mapping import Mapper
from tests.query.stories import Recording, ids
from tests.support.langfuse_ingest import LangfuseIngest
from tests.support.processes import run
from tests.support.programs import require
from tests.support.servers import CONFIGS, collector, jaeger

SECRETS = {
    "COLLECTOR_TOKEN": "token",
    "BACKEND_URL": "http://127.0.0.1:9",
    "BACKEND_AUTHORIZATION": "Bearer key",
    "LANGFUSE_PUBLIC_KEY": "pk-lf-test",
    "LANGFUSE_SECRET_KEY": "sk-lf-test",
}


@pytest.mark.parametrize("name", sorted({p.name for p in CONFIGS.glob("*.yaml")} - {"compose.yaml"}))
def test_the_configuration_is_valid(name):
    program = require("jaeger" if name == "jaeger.yaml" else "otelcol-contrib")
    done = run(program, "validate", "--config", CONFIGS / name, check=False, **SECRETS)
    assert done.returncode == 0, done.stderr


def test_compose_is_valid_and_publishes_on_loopback_only():
    done = run(require("docker-compose"), "-f", CONFIGS / "compose.yaml", "config", "--format", "json")
    services = json.loads(done.stdout)["services"].values()
    ports = {(port["host_ip"], port["target"]) for service in services for port in service["ports"]}
    assert ports == {("127.0.0.1", 4317), ("127.0.0.1", 4318), ("127.0.0.1", 16686)}
    for service in services:
        [volume] = service["volumes"]
        assert service["command"] == ["--config", volume["target"]]
        assert all(f"${{env:{name}:" in Path(volume["source"]).read_text() for name in service["environment"])


def test_production_opens_only_its_authenticated_ports_and_never_gives_up():
    config = yaml.safe_load((CONFIGS / "production.yaml").read_text())
    assert all(port["auth"] and port["tls"] for port in config["receivers"]["otlp"]["protocols"].values())
    [reader] = config["service"]["telemetry"]["metrics"]["readers"]
    assert reader["pull"]["exporter"]["prometheus"]["host"] == "127.0.0.1"
    assert [each["retry_on_failure"]["max_elapsed_time"] for each in config["exporters"].values()] == [0]


def listening_on(process):
    """The addresses, as Linux writes them, of the TCP and UDP sockets that wait for a peer."""
    folder = Path("/proc", str(process.pid))
    own = {os.path.realpath(fd).rpartition("socket:")[2].strip("[]") for fd in (folder / "fd").iterdir()}
    tables = [folder / "net" / kind for kind in ("tcp", "tcp6", "udp", "udp6")]
    rows = [line.split() for table in tables if table.exists() for line in table.read_text().splitlines()[1:]]
    return sorted(row[1].partition(":")[0] for row in rows if row[9] in own and row[2].endswith(":0000"))


@pytest.mark.skipif(not Path("/proc/net/tcp").exists(), reason="reads Linux's table of sockets")
@pytest.mark.parametrize(("name", "ports"), [("laptop.yaml", 2), ("langfuse.yaml", 2), ("jaeger.yaml", 3)])
def test_what_has_no_authentication_listens_on_loopback_only(name, ports):
    with jaeger() if name == "jaeger.yaml" else collector(name, **SECRETS, JAEGER_OTLP_PORT=9) as server:
        assert listening_on(server.process) == ["0100007F"] * ports


@pytest.fixture(scope="module")
def to_langfuse():
    with LangfuseIngest() as langfuse, collector("langfuse.yaml", **langfuse.env) as server:

        def send(spans):
            langfuse.spans.clear()
            assert server.post(spans) == 200
            return langfuse

        yield send


def test_the_collector_maps_names_as_the_langfuse_processor_does(to_langfuse):
    r = Recording()
    metadata = {
        "tenant": "acme",
        "seats": 3,
        "paid": True,
        "rate": 0.5,
        "long": "é\n" * 300,
        "a.b": '{"c":1}',
    }
    request = ids("req-1", "u-123", "s-456", parent="req-0", tags=["beta", "eu"], agent="support", **metadata)
    root = r.span("invoke_agent support", 0, 9, request=request)
    for name in ("invoke_workflow w", "node n", "execute_tool t", "chat m"):
        r.span(name, 0, 1, root)
    r.span("chat m", 1, 2, root, attributes={names.TIME_TO_FIRST_CHUNK: 0.25})
    r.span(
        "retrieval d", 0, 1, root, attributes={names.RETRIEVAL_QUERY: "q", names.RETRIEVAL_DOCUMENTS: "[]"}
    )
    theirs = {
        "langfuse.trace.tags": ("mine",),
        "langfuse.trace.metadata.tenant": "mine",
        "langfuse.trace.metadata.request_id": "mine",
        "langfuse.observation.type": "guardrail",
    }
    r.span("execute_tool t", 0, 1, root, attributes=theirs)
    r.span("invoke_agent bare", 0, 1, request=ids("req-2", parent_id="only metadata"))
    langfuse = to_langfuse(r.spans)

    def comparable(attributes):
        values = json.loads(json.dumps(dict(attributes)))
        if first := values.get(key := "langfuse.observation.completion_start_time"):
            values[key] = datetime.fromisoformat(json.loads(first))
        return values

    got = {span["span_id"]: comparable(span["attributes"]) for span in langfuse.wait_for(len(r.spans))}
    for span in r.spans:
        Mapper().map_in_place(span)
        assert got[f"{span.context.span_id:016x}"] == comparable(span.attributes)
    assert langfuse.requests[-1]["headers"]["x-langfuse-ingestion-version"] == "4"


def test_a_large_batch_reaches_langfuse_in_bodies_that_it_accepts(to_langfuse):
    r = Recording()
    for _ in range(120):
        r.span("chat m", 0, 1, request=ids("req-1"), attributes={names.INPUT_MESSAGES: "x" * 100_000})
    langfuse = to_langfuse(r.spans)
    assert len(langfuse.wait_for(120)) == 120
    assert max(request["size"] for request in langfuse.requests) < 5_000_000
