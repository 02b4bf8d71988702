"""Joining a tracer provider, in any order, with each span exported once and nothing logged."""

import json

import pytest

from tests.export.conftest import PRELUDE
from tests.support.otlp import receiver
from tests.support.processes import run, run_python


def test_connecting_many_times_from_many_threads_exports_each_span_once(program, any_collector):
    program(
        """
        from concurrent.futures import ThreadPoolExecutor
        list(ThreadPoolExecutor(8).map(lambda _: bagtag.setup(), range(16)))
        with bagtag.request(request_id="req-1", user_id="u-123"):
            emit("work")
        """,
        **any_collector.env,
        OTEL_SERVICE_NAME="shop",
    )
    (span,) = any_collector.spans
    assert span["attributes"] == {"bagtag.request_id": "req-1", "user.id": "u-123"}
    assert span["resource"]["service.name"] == "shop"


def test_a_provider_set_afterwards_is_the_global_one_and_earlier_tracers_follow(program, collector):
    program(
        """
        from bagtag import runtime as rt
        before = trace.get_tracer("before")
        bagtag.setup()
        held, between = trace.get_tracer_provider(), trace.get_tracer("between")
        before.start_span("early").end()
        still_open = between.start_span("open")
        decorated = between.start_as_current_span("decorated")(lambda: None)

        mine, seen = TracerProvider(), InMemorySpanExporter()
        mine.add_span_processor(SimpleSpanProcessor(seen))
        trace.set_tracer_provider(mine)
        assert trace.get_tracer_provider() is mine
        with bagtag.request(user_id="u-123"):
            tracers = dict(a=before, b=between, c=held.get_tracer("held"), d=rt.current.tracer)
            for name, tracer in tracers.items():
                tracer.start_span(name).end()
            decorated()
        still_open.end()
        assert [(s.name, s.attributes["user.id"]) for s in seen.get_finished_spans()] == [
            (name, "u-123") for name in ["a", "b", "c", "d", "decorated"]
        ]
        """,
        **collector.env,
    )
    assert collector.names == ["a", "b", "c", "d", "decorated", "early", "open"]


def test_a_second_provider_of_the_applications_is_still_refused(program):
    done = program(
        """
        bagtag.setup()
        trace.set_tracer_provider(first := TracerProvider())
        trace.set_tracer_provider(TracerProvider())
        assert trace.get_tracer_provider() is first
        """,
        quiet=False,
    )
    assert done.stderr.count("Overriding") == 1


ORDERS = {
    "provider first": "trace.set_tracer_provider(mine); add(mine); bagtag.setup()",
    "provider last": "bagtag.setup(); add(mine); trace.set_tracer_provider(mine)",
    "exporter last": "trace.set_tracer_provider(mine); bagtag.setup(); add(mine)",
    "exporter on ours": "bagtag.setup(); add(trace.get_tracer_provider())",
    "exporter on ours, then a provider": (
        "bagtag.setup(); add(trace.get_tracer_provider()); trace.set_tracer_provider(mine)"
    ),
}


@pytest.mark.parametrize("order", ORDERS)
def test_the_applications_own_exporter_is_not_doubled(program, collector, order):
    program(
        f"""
        mine, add = TracerProvider(), lambda to: to.add_span_processor(otlp_processor())
        {ORDERS[order]}
        with bagtag.request(user_id="u-123"):
            emit("work")
        assert (kinds(), provider.application_exporters()) == ([], ["OTLPSpanExporter"])
        """,
        **collector.env,
    )
    assert [span["attributes"]["user.id"] for span in collector.spans] == ["u-123"]


def test_spans_on_either_side_of_a_new_exporter_arrive_once(program, collector):
    program(
        """
        bagtag.setup()
        emit("before")
        with span("across"):
            trace.get_tracer_provider().add_span_processor(otlp_processor())
        emit("after")
        """,
        **collector.env,
    )
    assert collector.names == ["across", "after", "before"]


def test_a_given_provider_is_joined_and_the_global_one_left_unset(program, collector):
    program(
        """
        mine = TracerProvider()
        bagtag.setup(tracer_provider=mine)
        bagtag.setup()
        assert type(trace.get_tracer_provider()) is trace.ProxyTracerProvider
        mine.get_tracer("app").start_span("work").end()
        """,
        **collector.env,
    )
    assert collector.names == ["work"]


def test_fastapis_own_telemetry_is_not_doubled(program, collector):
    pytest.importorskip("fastapi.telemetry")
    program(
        """
        warnings.simplefilter("ignore")
        from fastapi import FastAPI
        from fastapi.testclient import TestClient
        bagtag.setup()
        app = FastAPI(telemetry={"auto_configure": True, "metrics": False, "logs": False})
        app.get("/")(lambda: emit("work"))
        with TestClient(app) as client:
            client.get("/")
        assert provider.application_exporters() == ["OTLPSpanExporter"]
        """,
        **collector.env,
    )
    assert collector.names.count("work") == collector.names.count("GET /") == 1


@pytest.mark.parametrize("order", ["configure(); connect()", "connect(); configure(); configure()"])
def test_beside_logfire_each_span_is_stamped_and_arrives_once(program, collector, tmp_path, order):
    pytest.importorskip("logfire")
    program(
        f"""
        import logfire
        from bagtag import setup as connect
        configure = lambda: logfire.configure(send_to_logfire=False, console=False)
        {order}
        with bagtag.request(request_id="req-1"), logfire.span("theirs"):
            emit("work")
        assert provider.flush(30)
        os._exit(0)
        """,
        cwd=tmp_path,
        OTEL_EXPORTER_OTLP_TRACES_ENDPOINT=f"{collector.url}/v1/traces",
    )
    assert collector.names == ["theirs", "work"]
    assert {span["attributes"]["bagtag.request_id"] for span in collector.spans} == {"req-1"}


def test_under_opentelemetry_instrument_each_span_arrives_once(write_program, any_collector):
    app = write_program("bagtag.setup()\nwith bagtag.request(user_id='u-123'): emit('work')")
    off = {"OTEL_METRICS_EXPORTER": "none", "OTEL_LOGS_EXPORTER": "none"}
    done = run("opentelemetry-instrument", "python", app, **any_collector.env, **off)
    assert "Overriding" not in done.stderr
    assert [span["attributes"]["user.id"] for span in any_collector.spans] == ["u-123"]


def test_seeding_random_repeats_no_id_and_tracing_takes_no_number_from_it(program, collector):
    program(
        """
        import random
        bagtag.setup()
        for _ in range(2):
            random.seed(1)
            emit("seeded")
            assert random.random() == random.Random(1).random()
        if os.fork() == 0:
            emit("child")
            os._exit(0)
        emit("parent")
        os.wait()
        """,
        **collector.env,
    )
    assert len({s["trace_id"] for s in collector.spans}) == len({s["span_id"] for s in collector.spans}) == 4


def test_disconnecting_undoes_everything_and_connecting_works_again(program, collector):
    program(
        """
        import signal, threading
        state = lambda: (os._exit, signal.raise_signal, trace.get_tracer_provider(), threading.enumerate())
        before, kept = state(), trace.get_tracer("kept")
        for name in "abc":
            bagtag.setup()
            kept.start_span(name).end()
            bagtag.shutdown()
            kept.start_span("ignored").end()
            assert state() == before and kinds() == []

        trace.set_tracer_provider(mine := TracerProvider())
        for name in "de":
            bagtag.setup()
            kept.start_span(name).end()
            bagtag.shutdown()
        with bagtag.request(user_id="u-123"), span("ignored") as unstamped:
            assert not unstamped.attributes
        assert len(mine._active_span_processor._span_processors) == 1
        """,
        **collector.env,
    )
    assert collector.names == list("abcde")


def test_without_export_only_added_processors_get_spans(program, collector):
    program(
        """
        seen = InMemorySpanExporter()
        from bagtag import _setup
        with _setup.without_export():
            provider.add_processor(SimpleSpanProcessor(seen))
            bagtag.setup()
            emit("first")
            trace.set_tracer_provider(TracerProvider())
            emit("second")
        bagtag.setup()
        emit("exported")
        assert [each.name for each in seen.get_finished_spans()] == ["first", "second"]
        """,
        **collector.env,
    )
    assert collector.names == ["exported"]


def test_variables_loaded_between_two_calls_are_used(program, collector):
    program(
        f"""
        bagtag.setup()
        os.environ.update({collector.env})
        bagtag.setup()
        emit("work")
        assert kinds() == ["otlp"]
        """
    )
    assert collector.names == ["work"]


def test_a_bad_setting_changes_nothing(program):
    program(
        """
        from bagtag.settings import SettingError
        exit = os._exit
        try:
            bagtag.setup()
        except SettingError as error:
            assert "OTEL_SPAN_EVENT_COUNT_LIMIT" in str(error)
        assert type(trace.get_tracer_provider()) is trace.ProxyTracerProvider
        assert os._exit is exit and kinds() == []
        """,
        OTEL_SPAN_EVENT_COUNT_LIMIT="many",
    )


@pytest.mark.parametrize(
    "setting",
    [{"OTEL_SDK_DISABLED": "TRUE"}, {"OTEL_TRACES_EXPORTER": "none"}, {"OTEL_TRACES_SAMPLER": "always_off"}],
    ids=str,
)
def test_the_standard_switches_stop_all_export(program, collector, tmp_path, setting):
    program("bagtag.setup(); emit('work'); assert provider.flush(30)", **collector.env, **setting)
    assert collector.requests == []
    assert not (tmp_path / "data").exists()


def test_the_console_exporter_can_be_asked_for_beside_otlp(program, collector):
    done = program("bagtag.setup(); emit('work')", **collector.env, OTEL_TRACES_EXPORTER="Console, otlp")
    assert json.loads(done.stdout)["name"] == "work"
    assert collector.names == ["work"]


def test_only_the_exporter_that_is_needed_is_imported(program):
    loaded = "bagtag.setup(); print('grpc' in sys.modules, 'urllib3' in sys.modules)"
    assert program(loaded).stdout == "False False\n"
    assert program(loaded, **receiver(port=9).env).stdout == "False True\n"


def test_the_local_store_is_the_default_until_the_application_sets_a_provider(program, tmp_path):
    code = """
        bagtag.setup()
        print(kinds())
        emit("work")
        trace.set_tracer_provider(TracerProvider())
        print(kinds())
        """
    assert program(code).stdout == "['local']\n[]\n"
    assert list((tmp_path / "data").rglob("*.*"))
    assert program(code, BAGTAG_DB=tmp_path / "chosen.db").stdout == "['local']\n['local']\n"
    assert (tmp_path / "chosen.db").exists()


def test_a_store_that_cannot_be_written_costs_one_log_line(program, collector, tmp_path):
    (tmp_path / "file").touch()
    done = program(
        """
        bagtag.setup()
        for _ in range(3):
            emit("work")
            assert not provider.flush(30)
        probe = provider.destinations()[-1].probe(30)
        assert not probe.ok and "BAGTAG_DB" in probe.detail
        """,
        quiet=False,
        BAGTAG_DB=tmp_path / "file" / "spans.db",
        **collector.env,
    )
    (line,) = done.stderr.splitlines()
    assert "BAGTAG_DB" in line
    assert len(collector.spans) == 3


def test_with_its_off_switch_the_global_provider_is_left_alone(program, collector):
    program(
        """
        setter = trace._set_tracer_provider
        bagtag.setup()
        assert type(trace.get_tracer_provider()) is trace.ProxyTracerProvider
        assert trace._set_tracer_provider is setter
        from bagtag import runtime
        runtime.current.tracer.start_span("bagtag's").end()
        emit("the application's")
        """,
        **collector.env,
        OTEL_PYTHON_DISABLED_INSTRUMENTATIONS="bagtag_tracer_provider",
    )
    assert collector.names == ["bagtag's"]


def test_a_tracer_from_before_shutdown_follows_a_provider_set_after_it(program):
    program(
        """
        bagtag.setup()
        kept = trace.get_tracer("kept")
        bagtag.shutdown()
        trace.set_tracer_provider(mine := TracerProvider())
        mine.add_span_processor(SimpleSpanProcessor(seen := InMemorySpanExporter()))
        kept.start_span("work").end()
        assert len(seen.get_finished_spans()) == 1
        """
    )


def test_bagtags_tracer_has_a_version(program):
    program(
        """
        from importlib.metadata import version
        from bagtag import runtime
        bagtag.setup()
        assert runtime.current.tracer.start_span("work").instrumentation_scope.version == version("bagtag")
        """
    )


@pytest.mark.parametrize(
    ("variables", "recorded"),
    [
        ({}, True),
        ({"BAGTAG_TRUST_INBOUND": "true"}, False),
        ({"OTEL_TRACES_SAMPLER": "parentbased_always_on"}, False),
    ],
    ids=str,
)
def test_only_a_trusted_caller_can_switch_recording_off(program, collector, variables, recorded):
    program(
        """
        from opentelemetry.propagate import extract
        bagtag.setup()
        caller = extract({"traceparent": f"00-{'ab' * 16}-{'cd' * 8}-00"})
        # As a server's instrumentor does.
        with trace.get_tracer("server").start_as_current_span("GET /", caller, trace.SpanKind.SERVER):
            emit("work")
        """,
        **collector.env,
        **variables,
    )
    assert [span["trace_id"] for span in collector.spans if span["name"] == "work"] == ["ab" * 16] * recorded


RENAME = """
import re, sys
from importlib.machinery import SourceFileLoader

def get_code(self, name, original=SourceFileLoader.get_code):
    pattern = rf"\\b{sys.argv[1]}\\b"
    if name.startswith("opentelemetry.") and re.search(pattern, source := self.get_source(name)):
        return compile(re.sub(pattern, sys.argv[1] + "_renamed", source), self.path, "exec")
    return original(self, name)

SourceFileLoader.get_code = get_code
"""


@pytest.mark.parametrize(
    "name",
    [
        "_active_span_processor",
        "_span_processors",
        "_set_tracer_provider",
        "_TRACER_PROVIDER",
        "_SUPPRESS_INSTRUMENTATION_KEY",
        "_attributes",
        "_events",
        "_dict",
        "_on_ending",
    ],
)
def test_a_private_name_that_opentelemetry_has_changed_loses_and_doubles_no_span(collector, name):
    code = """
bagtag.setup()
with bagtag.request(user_id="u-123"):
    with span("ours") as started:
        started.add_event("happened")
    trace.get_tracer_provider().add_span_processor(otlp_processor())
    emit("theirs")
assert bagtag.flush(60)
"""
    assert run_python(RENAME + PRELUDE + code, name, **collector.env).stderr == ""
    assert collector.names == ["ours", "theirs"]
    assert [span["attributes"]["user.id"] for span in collector.spans] == ["u-123"] * 2
    assert sum(len(span["events"]) for span in collector.spans) == 1
