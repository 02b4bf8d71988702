"""The three ways to switch bagtag on, and the commands that go with them."""

import importlib.metadata
import json
import sys
import textwrap

import pytest

from bagtag import query
from bagtag.registry import INTEGRATIONS
from tests.support import otlp
from tests.support.processes import free_port, run, run_python

NO_TRACING_CODE = """
    from bagtag import RequestContext
    from tests.support.frameworks import FRAMEWORKS, Carrier

    who = RequestContext(request_id="r", user_id="u", session_id="s", tags="beta")
    for framework in FRAMEWORKS:
        print(framework(lambda carrier: carrier.request_context.framework).run(Carrier(request_context=who)))
"""
FRAMEWORKS_SEEN = ["pydantic_ai", "langchain", "langgraph", "langchain"]


def last_words(done):
    return [line.split()[-1] for line in done.stdout.splitlines()]


def under(*launcher, code=NO_TRACING_CODE, **env):
    return run(*launcher, sys.executable, "-c", textwrap.dedent(code), **env)


def test_every_integration_has_an_entry_point():
    points = importlib.metadata.entry_points(group="opentelemetry_instrumentor")
    ours = {point.name: point.load().name for point in points if point.name.startswith("bagtag_")}
    assert ours == {f"bagtag_{name}": name for name in INTEGRATIONS}


@pytest.mark.parametrize(
    "first",
    [
        "fastapi",
        "mcp.server",
        "deepagents",
        "langgraph.pregel.remote",
        "pydantic_ai.direct",
        "celery.bin.worker",
        "opentelemetry.instrumentation.utils",
    ],
)
def test_libraries_that_import_each_other_after_setup_are_all_hooked(first):
    done = run_python(f"""
        import sys, bagtag
        from bagtag import runtime
        bagtag.setup()
        import {first}
        hooks = [sorted(patches.active) for patches in runtime.current.patches.values()]
        bagtag.shutdown()
        bagtag.setup()
        assert hooks == [sorted(patches.active) for patches in runtime.current.patches.values()]
        assert type(sys.modules["{first}"].__loader__).__name__ == "SourceFileLoader"
    """)
    assert not done.stderr


def only_bagtag(*also_off):
    points = importlib.metadata.entry_points(group="opentelemetry_instrumentor")
    others = [point.name for point in points if not point.name.startswith("bagtag_")]
    return {
        "OTEL_PYTHON_DISABLED_INSTRUMENTATIONS": ",".join([*others, *also_off]),
        "OTEL_METRICS_EXPORTER": "none",
        "OTEL_LOGS_EXPORTER": "none",
    }


@pytest.mark.parametrize("protocol", ["grpc", "http/protobuf"])
def test_opentelemetry_instrument_delivers_stamped_spans_and_no_prompt(protocol):
    with otlp.receiver(protocol) as receiver:
        done = under("opentelemetry-instrument", **receiver.env, **only_bagtag())
        spans = receiver.spans
    assert (last_words(done), done.stderr) == (FRAMEWORKS_SEEN, "")
    assert sum(span["name"].startswith("chat") for span in spans) == 8
    for span in spans:
        stamp = [
            span["attributes"][key] for key in ("bagtag.request_id", "user.id", "session.id", "bagtag.tags")
        ]
        assert stamp == ["r", "u", "s", ["beta"]]
    assert "private" not in repr(spans)


def test_a_framework_can_be_switched_off(tmp_path):
    code = NO_TRACING_CODE.replace(
        "carrier.request_context.framework", "str(carrier.request_context.agent_id)"
    )
    store = str(tmp_path / "spans.db")
    done = under(
        "bagtag", "run", code=code, BAGTAG_DB=store, **only_bagtag(" Bagtag_Pydantic_AI", "bagtag_deepagents")
    )
    assert last_words(done) == ["None", "support", "support", "support"]
    assert sum("bagtag.run.mode" in span.attributes for span in query.lookup("r", url=store).spans) == 2


@pytest.mark.parametrize(
    "off", [{"OTEL_SDK_DISABLED": "true"}, {"OTEL_TRACES_SAMPLER": "always_off"}], ids=repr
)
def test_with_tracing_off_tools_still_get_the_context(off, tmp_path):
    done = under("bagtag", "run", BAGTAG_DB=tmp_path / "spans.db", **off)
    assert (last_words(done), done.stderr, list(tmp_path.iterdir())) == (FRAMEWORKS_SEEN, "", [])


def test_bagtag_run_covers_child_processes_and_keeps_the_programs_own_start_up(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("print('own sitecustomize')")
    (tmp_path / "app.py").write_text(
        textwrap.dedent("""
            import multiprocessing, sys, bagtag
            from langchain_core.runnables import RunnableLambda

            def work():
                with bagtag.request(request_id="child"):
                    RunnableLambda(str).invoke(1)

            if __name__ == "__main__":
                (child := multiprocessing.get_context("spawn").Process(target=work)).start()
                child.join()
                print(sys.argv[1:])
                sys.exit(7)
        """)
    )
    store = tmp_path / "spans.db"
    done = run(
        "bagtag",
        "run",
        "python",
        "app.py",
        "--",
        "-h",
        cwd=tmp_path,
        check=False,
        BAGTAG_DB=store,
        PYTHONPATH=tmp_path,
    )
    assert (done.returncode, done.stdout.splitlines()[-1]) == (7, "['--', '-h']")
    assert done.stdout.count("own sitecustomize") >= 3
    assert len(query.lookup("child", url=str(store)).spans) == 1


def test_bagtag_run_names_a_missing_program():
    done = run("bagtag", "run", "no-such-program", check=False)
    assert (done.returncode, done.stderr) == (127, "bagtag run: no-such-program: no such program\n")


BAD = {"OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT": "ture"}
ADVICE = (
    "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT is 'ture'; set it to one of: no_content, span_only"
)


def test_a_bad_setting_stops_setup_and_run_by_name():
    for done in (
        run_python("import bagtag; bagtag.setup()", check=False, **BAD),
        under("bagtag", "run", check=False, **BAD),
    ):
        assert done.returncode
        assert ADVICE in done.stderr


def test_a_bad_setting_costs_an_instrumented_program_one_line():
    done = under("opentelemetry-instrument", OTEL_TRACES_EXPORTER="none", **BAD, **only_bagtag())
    assert last_words(done) == FRAMEWORKS_SEEN
    assert (ADVICE in done.stderr, done.stderr.count("\n")) == (True, 1)


def test_one_instrumentor_alone_is_complete_and_undoes_itself():
    run_python("""
        from langchain_core.language_models import BaseChatModel
        from langgraph.pregel import Pregel
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import SimpleSpanProcessor
        from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
        from bagtag.instrumentors import LangChainInstrumentor
        from tests.support.frameworks import LangChain

        before = dict(vars(Pregel)), dict(vars(BaseChatModel))
        provider = TracerProvider()
        provider.add_span_processor(SimpleSpanProcessor(spans := InMemorySpanExporter()))
        for expected in (4, 8):
            LangChainInstrumentor().instrument(tracer_provider=provider)
            LangChain().run()
            LangChainInstrumentor().uninstrument()
            LangChain().run()
            assert len(spans.get_finished_spans()) == expected
            assert (dict(vars(Pregel)), dict(vars(BaseChatModel))) == before
    """)


def test_the_demo_shows_what_it_recorded_and_sends_nothing(tmp_path):
    store = tmp_path / "spans.db"
    with otlp.receiver("http/protobuf") as receiver:
        done = run("bagtag", "demo", BAGTAG_DB=store, COLUMNS=120, **receiver.env)
        assert not receiver.spans
    assert not done.stderr
    for expected in ("execute_tool find_order", "TimeoutError", "invoke_agent bookings", "waited", "u-123"):
        assert expected in done.stdout
    assert len(json.loads(run("bagtag", "find", "--tag", "demo", "--json", BAGTAG_DB=store).stdout)) == 4


def test_doctor_finds_every_hook_and_a_destination_that_answers():
    with otlp.receiver("http/protobuf") as receiver:
        done = run("bagtag", "doctor", COLUMNS=200, BAGTAG_TRUSTED_HOSTS="*.internal", **receiver.env)
    assert "Nothing to fix" in done.stdout
    for expected in (
        f"langgraph {importlib.metadata.version('langgraph')}",
        "otlp",
        "*.internal",
        "setup(capture_content=...)",
        "BoundedAttributes._dict",
    ):
        assert expected in done.stdout
    assert "not recorded" not in done.stdout  # It cannot see the program's own call of setup().


def test_doctor_names_a_version_that_is_not_tested():
    done = run_python(
        """
        import dataclasses, bagtag.cli
        from bagtag.registry import INTEGRATIONS
        INTEGRATIONS["httpx"] = dataclasses.replace(INTEGRATIONS["httpx"], versions="<0.1")
        for name in [name for name, row in INTEGRATIONS.items() if row.package not in (None, "httpx")]:
            del INTEGRATIONS[name]
        bagtag.cli.main(["doctor"])
        """,
        COLUMNS=200,
    )
    assert "only versions <0.1 are tested" in done.stdout


def test_doctor_names_what_is_wrong_and_prints_no_secret():
    down = f"127.0.0.1:{free_port()}"
    done = run_python(
        """
        import sys, bagtag.cli, langgraph.pregel._runner
        del langgraph.pregel._runner.run_with_retry
        bagtag.cli.main(["doctor"])
        """,
        check=False,
        COLUMNS=300,
        OTEL_EXPORTER_OTLP_ENDPOINT=f"http://user:hidden@{down}",
        OTEL_EXPORTER_OTLP_HEADERS="authorization=hidden",
        LANGFUSE_BASE_URL=f"http://{down}",
        LANGFUSE_PUBLIC_KEY="pk",
        LANGFUSE_SECRET_KEY="hidden",
    )
    assert (done.returncode, done.stdout.count("FIX")) == (1, 3), done.stdout
    assert "missing: langgraph.pregel._runner:run_with_retry" in done.stdout
    assert "hidden" not in done.stdout + done.stderr


def test_the_pytest_fixture_works_in_a_users_project(tmp_path):
    (tmp_path / "test_app.py").write_text(
        textwrap.dedent("""
            import bagtag, pytest
            from langchain_core.runnables import RunnableLambda

            bagtag.setup()

            @pytest.mark.parametrize("user", ["u-1", "u-2"])
            def test_it(bagtag_spans, user):
                with bagtag.request(user_id=user, metadata={"plan": "pro"}):
                    RunnableLambda(str, name="text").invoke(1)
                assert bagtag_spans.tree() == "invoke_workflow text\\n"
                assert [(c.user_id, c.metadata) for c in bagtag_spans.contexts] == [(user, {"plan": "pro"})]
        """)
    )
    done = run(sys.executable, "-m", "pytest", "-q", cwd=tmp_path, BAGTAG_DB=tmp_path / "spans.db")
    assert "2 passed" in done.stdout
    assert not (tmp_path / "spans.db").exists()
