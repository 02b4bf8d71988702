"""One runtime owns what is switched on, so nothing is forgotten and nothing is left behind."""

import os
import textwrap

import pytest

from bagtag.compat import checks, forks
from bagtag.settings import Environment, Options, SettingError, Settings
from tests.support.processes import run, run_python


def test_an_instrumentor_leaves_a_middlewares_baggage_filter_in_place():
    run_python("""
        import bagtag
        from bagtag.instrumentors import LangChainInstrumentor
        from opentelemetry import baggage, propagate

        def arrives():
            return baggage.get_baggage("user.id", propagate.extract({"baggage": "user.id=u-1"}))

        assert arrives() == "u-1"
        bagtag.asgi.RequestContextMiddleware(None)
        assert arrives() is None
        LangChainInstrumentor().instrument()
        assert arrives() is None
        LangChainInstrumentor().uninstrument()
        assert arrives() is None
    """)


def test_after_the_fixture_an_earlier_provider_gets_the_spans_again(tmp_path):
    (tmp_path / "test_app.py").write_text(
        textwrap.dedent("""
            import bagtag
            from langchain_core.runnables import RunnableLambda
            from opentelemetry.sdk.trace import TracerProvider
            from opentelemetry.sdk.trace.export import SimpleSpanProcessor
            from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

            provider, mine = TracerProvider(), InMemorySpanExporter()
            provider.add_span_processor(SimpleSpanProcessor(mine))
            bagtag.setup(tracer_provider=provider)

            def test_with_the_fixture(bagtag_spans):
                RunnableLambda(str, name="first").invoke(1)
                assert len(bagtag_spans) == 1

            def test_after_it():
                RunnableLambda(str, name="second").invoke(1)
                assert [span.name for span in mine.get_finished_spans()] == ["invoke_workflow second"]
        """)
    )
    done = run("python", "-m", "pytest", "-q", cwd=tmp_path, XDG_DATA_HOME=tmp_path / "data")
    assert "2 passed" in done.stdout
    assert not (tmp_path / "data").exists()


def test_shutdown_puts_back_everything_that_setup_changed():
    done = run_python("""
        import asyncio, atexit, concurrent.futures.process, concurrent.futures.thread, logging
        import multiprocessing.pool, signal, sys, threading
        import fastapi, flask, httpx, langchain.agents, pydantic_ai, requests
        import bagtag
        from opentelemetry import trace

        def snapshot():
            found = {}
            for name, module in list(sys.modules.items()):
                if name.partition(".")[0] in ("bagtag", "__main__"):
                    continue
                for key, value in list(getattr(module, "__dict__", {}).items()):
                    if callable(value):
                        found[name, key] = value
                    if issubclass(type(value), type) and value.__module__ == name:
                        found |= {(name, key, k): v for k, v in vars(value).items() if callable(v)}
            return found

        def hooks():
            return list(sys.meta_path), signal.getsignal(signal.SIGTERM), trace.get_tracer_provider()

        before, hooks_before = snapshot(), hooks()
        bagtag.setup()
        with bagtag.request():
            trace.get_tracer("app").start_span("work").end()
        assert hooks() != hooks_before
        bagtag.shutdown()
        after = snapshot()
        print([key for key in before if after.get(key) is not before[key]])
        assert hooks() == hooks_before
        assert not bagtag.compat.imports._waiting
        assert threading.active_count() == 1
    """)
    assert (done.stdout, done.stderr) == ("[]\n", "")


@pytest.mark.parametrize("written", ["true", " TRUE ", '"true"', "'on'", '" 1 "'])
def test_a_value_may_be_quoted_spaced_or_in_any_case(written):
    assert Settings(environment=Environment({"BAGTAG_TRUST_INBOUND": written})).trust.inbound is True


def test_settings_do_not_follow_later_changes_to_the_environment(monkeypatch):
    settings = Settings()
    monkeypatch.setenv("BAGTAG_TRUSTED_HOSTS", "*")
    assert settings.trust.hosts == ()


def test_a_mistake_in_one_section_does_not_stop_the_others():
    settings = Settings(Options(capture_content=True), Environment({"BAGTAG_TRUST_INBOUND": "maybe"}))
    assert settings.content.capture is True
    with pytest.raises(SettingError, match="BAGTAG_TRUST_INBOUND"):
        settings.check_privacy()


def test_a_check_that_raises_has_failed(monkeypatch):
    monkeypatch.setattr(checks, "results", [])
    assert not checks.check("Span._gone", lambda: object().gone, fallback="The public way.")
    assert checks.results == [checks.Check("Span._gone", False, "The public way.")]


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
def test_a_lock_that_another_thread_holds_is_free_in_a_forked_child():
    from concurrent.futures import ThreadPoolExecutor

    lock = forks.new_lock()
    with ThreadPoolExecutor(1) as holder:
        holder.submit(lock.acquire).result()
        if not (child := os.fork()):
            os._exit(0 if lock.acquire(blocking=False) else 1)
        holder.submit(lock.release).result()
    assert os.waitpid(child, 0)[1] == 0
