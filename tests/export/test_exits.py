"""Spans survive the ways that processes end. No test flushes, and no timer would fire in time."""

import signal
from concurrent.futures import ThreadPoolExecutor
from urllib.request import urlopen

import pytest

from tests.support.otlp import receiver
from tests.support.processes import eventually, free_port, serving

NEVER = {"OTEL_BSP_SCHEDULE_DELAY": 3_600_000}


@pytest.mark.parametrize(
    ("ending", "code"),
    [
        ("raise RuntimeError", 1),
        ("os._exit(3)", 3),
        ("import signal; signal.raise_signal(signal.SIGTERM)", -signal.SIGTERM),
    ],
)
def test_spans_survive_an_abrupt_end_which_keeps_its_exit_code(program, collector, ending, code):
    done = program(
        f"bagtag.setup(); emit('work'); {ending}", quiet=False, check=False, **collector.env, **NEVER
    )
    assert (done.returncode, collector.names) == (code, ["work"])


def test_spans_from_a_late_thread_and_a_late_exit_handler_survive(program, any_collector):
    program(
        """
        import atexit, threading
        atexit.register(emit, "handler")
        bagtag.setup()
        threading.Thread(target=lambda: (threading.main_thread().join(), emit("thread"))).start()
        """,
        **any_collector.env,
        **NEVER,
    )
    assert any_collector.names == ["handler", "thread"]


def test_a_fork_sends_only_its_own_spans(program, any_collector):
    program(
        """
        bagtag.setup()
        emit("sent")
        assert provider.flush(60)
        emit("queued")
        for leave in (os._exit, sys.exit):
            if os.fork() == 0:
                emit("child")
                leave(0)
            assert os.wait()[1] == 0
        emit("after")
        """,
        **any_collector.env,
        **NEVER,
    )
    assert any_collector.names == ["after", "child", "child", "queued", "sent"]


def test_forking_while_spans_are_being_sent_harms_no_child(program, any_collector, tmp_path):
    program(
        """
        import threading
        bagtag.setup()
        done = threading.Event()

        def keep_sending():
            while not done.is_set():
                emit("parent")
                provider.flush(60)

        threading.Thread(target=keep_sending, daemon=True).start()
        for _ in range(20):
            if os.fork() == 0:
                emit("child")
                os._exit(0)
            assert os.wait()[1] == 0
        done.set()
        """,
        **any_collector.env,
        BAGTAG_DB=tmp_path / "spans.db",
    )
    assert any_collector.names.count("child") == 20


def test_a_fork_does_not_wait_for_a_back_end_that_never_answers(program, any_collector):
    any_collector.answering.clear()
    done = program(
        """
        from bagtag.export import exits
        exits.PATIENCE_SECONDS = 0
        bagtag.setup()
        emit("work")
        assert not provider.flush(0.5)
        if os.fork() == 0:
            os._exit(0)
        assert os.wait()[1] == 0
        """,
        quiet=False,
        **any_collector.env,
        OTEL_EXPORTER_OTLP_TIMEOUT=3_600_000,
    )
    assert "1 of 1 spans were lost" in done.stderr


CHILDREN = """
    import multiprocessing
    from concurrent.futures import ProcessPoolExecutor
    {set_up}
    bagtag.setup()
    emit("import")

    if __name__ == "__main__":
        context = multiprocessing.get_context("{method}")
        process = context.Process(target=emit, args=["process"])
        process.start()
        process.join()
        with context.Pool(2) as pool:
            pool.map(emit, ["pool"] * 6)
        with ProcessPoolExecutor(1, context) as executor:
            list(executor.map(emit, ["executor"] * 3))
"""
THEIR_EXPORTER = (
    "trace.set_tracer_provider(mine := TracerProvider()); mine.add_span_processor(otlp_processor())"
)


@pytest.mark.parametrize(
    ("method", "set_up"), [("fork", ""), ("spawn", ""), ("forkserver", ""), ("fork", THEIR_EXPORTER)]
)
def test_multiprocessing_children_send_their_spans_once(program, collector, method, set_up):
    program(CHILDREN.format(method=method, set_up=set_up), **collector.env, **NEVER)
    names = [name for name in collector.names if name != "import"]
    assert names == ["executor"] * 3 + ["pool"] * 6 + ["process"]
    assert len({span["span_id"] for span in collector.spans}) == len(collector.spans)


def test_an_idle_pool_worker_ends_though_the_signal_does_not_interrupt_its_wait(program, collector):
    """That happens by chance when the signal comes just before the wait, and always in another thread."""
    program(
        """
        import multiprocessing.pool, signal, threading
        bagtag.setup()

        def task():
            emit("task")
            threading.Timer(0.3, lambda: signal.pthread_kill(threading.get_ident(), signal.SIGTERM)).start()

        context = multiprocessing.get_context("fork")
        tasks, results = context.SimpleQueue(), context.SimpleQueue()
        worker = context.Process(target=multiprocessing.pool.worker, args=[tasks, results])
        worker.start()
        tasks.put((0, 0, task, (), {}))
        worker.join(15)
        ended_by = worker.exitcode
        worker.kill()
        assert ended_by == -signal.SIGTERM, ended_by
        """,
        **collector.env,
        **NEVER,
    )
    assert collector.names == ["task"]


def test_a_pool_can_still_terminate_a_task_that_is_stuck_in_c(program, collector):
    program(
        """
        import multiprocessing
        bagtag.setup()
        context = multiprocessing.get_context("fork")
        started = context.Event()

        def stuck():
            started.set()
            sum(range(10**13))

        with context.Pool(1) as pool:
            pool.apply(emit, ["first"])
            pool.apply_async(stuck)
            started.wait()
        """,
        **collector.env,
    )


def test_billiards_workers_send_their_spans_once(program, collector):
    pytest.importorskip("billiard")
    program(
        """
        import billiard
        bagtag.setup()
        for stop in ("close", "terminate"):
            pool = billiard.Pool(2)
            for result in [pool.apply_async(emit, [stop]) for _ in range(4)]:
                result.get()
            getattr(pool, stop)()
            pool.join()
        """,
        **collector.env,
        **NEVER,
    )
    assert collector.names == ["close"] * 4 + ["terminate"] * 4


SERVER = """
    import time
    bagtag.setup()
    emit("import")

    def work():
        time.sleep(0.05)  # So that the other worker gets a request too.
        emit("request")
        return str(os.getpid()).encode()

    def wsgi(environ, start_response):
        start_response("200 OK", [])
        return [work()]

    async def asgi(scope, receive, send):
        if scope["type"] == "http":
            await send({"type": "http.response.start", "status": 200})
            await send({"type": "http.response.body", "body": work()})
"""
GUNICORN = "gunicorn --preload --workers 2 --no-control-socket --bind 127.0.0.1:{port}"


@pytest.mark.parametrize(
    ("command", "imports"),
    [
        ("uvicorn app:asgi --workers 2 --host 127.0.0.1 --port {port}", 2),
        (f"{GUNICORN} app:wsgi", 1),
        (f"{GUNICORN} --worker-class uvicorn.workers.UvicornWorker app:asgi", 1),
    ],
    ids=["uvicorn", "gunicorn", "gunicorn with uvicorn workers"],
)
def test_server_workers_send_their_spans_once_when_stopped(write_program, collector, command, imports):
    port, answers = free_port(), []

    def ask(_):
        with urlopen(f"http://127.0.0.1:{port}/") as response:
            return response.read()

    def both_answered():
        with ThreadPoolExecutor(4) as pool:
            answers.extend(pool.map(ask, range(4)))
        return len(set(answers)) == 2

    folder = write_program(SERVER).parent
    with serving(*command.format(port=port).split(), port=port, cwd=folder, **collector.env, **NEVER):
        eventually(both_answered)
    assert collector.names == ["import"] * imports + ["request"] * len(answers)


@pytest.mark.parametrize("protocol", ["http/protobuf", "grpc"])
def test_exit_reports_what_a_dead_back_end_cost(program, protocol):
    dead = receiver(protocol, free_port())
    done = program("bagtag.setup(); emit('a'); emit('b')", quiet=False, **dead.env)
    assert "2 of 2 spans were lost: could not connect" in done.stderr.splitlines()[-1]
    assert len(done.stderr.splitlines()) <= 2


def test_exit_does_not_wait_for_a_back_end_that_never_answers(program, any_collector):
    any_collector.answering.clear()
    done = program(
        """
        from bagtag.export import exits
        exits.PATIENCE_SECONDS = 1
        bagtag.setup()
        emit("work")
        """,
        quiet=False,
        **any_collector.env,
        OTEL_EXPORTER_OTLP_TIMEOUT=3_600_000,
    )
    (line,) = done.stderr.splitlines()
    assert line.endswith("1 of 1 spans were lost: it did not answer in time")


def test_a_process_that_gevent_patches_after_set_up_is_not_blocked(program, collector):
    pytest.importorskip("gevent")
    program(
        """
        warnings.simplefilter("ignore")
        bagtag.setup()
        import gevent.monkey; gevent.monkey.patch_all()
        emit("flushed")
        gevent.sleep(0.01)
        assert provider.flush(60)
        emit("at exit")
        """,
        **collector.env,
        **NEVER,
    )
    assert collector.names == ["at exit", "flushed"]
