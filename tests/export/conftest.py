import sys
import textwrap

import pytest
from opentelemetry.sdk.trace import TracerProvider

import bagtag
from bagtag.export import exits
from tests.support.langfuse_ingest import LangfuseIngest
from tests.support.otlp import receiver
from tests.support.processes import run

PRELUDE = """
import os, sys, warnings
import bagtag
from bagtag import guard
from bagtag.export import provider
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

guard.strict = True
warnings.filterwarnings("ignore", "This process .* is multi-threaded")

def span(name, scope="app", **attributes):
    return trace.get_tracer(scope).start_as_current_span(name, attributes=attributes)

def run(name="run", **attributes):
    attributes = {"bagtag.run.mode": "run", "gen_ai.operation.name": "invoke_agent"} | attributes
    return span(name, "bagtag", **attributes)

def emit(name, **attributes):
    with span(name, **attributes):
        pass

def otlp_processor():
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
    return BatchSpanProcessor(OTLPSpanExporter())

def kinds():
    return [destination.kind for destination in provider.destinations()]
"""


@pytest.fixture
def write_program(tmp_path):
    """Writes `app.py`: the code, after the imports and helpers above."""

    def write(code):
        (tmp_path / "app.py").write_text(PRELUDE + textwrap.dedent(code))
        return tmp_path / "app.py"

    return write


@pytest.fixture
def program(write_program, tmp_path):
    """Runs code in a new process, which must print no warning unless `quiet` is false."""

    def start(code, *, quiet=True, **options):
        done = run(sys.executable, write_program(code), **{"XDG_DATA_HOME": tmp_path / "data"} | options)
        assert not quiet or done.stderr == ""
        return done

    return start


@pytest.fixture
def connect(monkeypatch):
    """Joins a new provider under the given variables, and returns a function that makes spans on it."""
    monkeypatch.setattr(exits, "PATIENCE_SECONDS", 0.5)

    def connect(*processors, **variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, str(value))
        mine = TracerProvider(shutdown_on_exit=False)
        for processor in processors:
            mine.add_span_processor(processor)
        bagtag.setup(tracer_provider=mine)

        def emit(name="work", count=1, **attributes):
            tracer = mine.get_tracer("app")
            for _ in range(count):
                tracer.start_span(name, attributes={"bagtag.run.mode": "run", **attributes}).end()

        emit.provider = mine
        return emit

    bagtag.shutdown()
    yield connect
    bagtag.shutdown()


@pytest.fixture
def collector():
    with receiver() as listening:
        yield listening


@pytest.fixture(params=["http/protobuf", "grpc"])
def any_collector(request):
    with receiver(request.param) as listening:
        yield listening


@pytest.fixture
def ingest():
    with LangfuseIngest() as listening:
        yield listening
