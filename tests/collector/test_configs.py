"""Every file of collector-config/ on the program that reads it."""

import json
import os
from pathlib import Path

import pytest
import yaml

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
