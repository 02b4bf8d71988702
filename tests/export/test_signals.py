"""SIGTERM sends the spans that have ended, and changes nothing else that a program can see."""

import signal
import textwrap

import pytest

NEVER = {"OTEL_BSP_SCHEDULE_DELAY": 3_600_000}
START = """
import multiprocessing, signal, time

def terminate():
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(0.2)

bagtag.setup()
"""


@pytest.fixture
def ending(program, collector):
    """The exit code of a program, and the spans that it sent."""

    def run(code, **variables):
        done = program(START + textwrap.dedent(code), check=False, **collector.env, **NEVER, **variables)
        return done.returncode, collector.names

    return run


@pytest.mark.parametrize(
    "before",
    [
        "",
        "signal.signal(signal.SIGTERM, signal.signal(signal.SIGTERM, print))",
        "bagtag.shutdown(); bagtag.setup()",
    ],
    ids=["plain", "after a library borrowed the signal", "after a second set-up"],
)
def test_the_spans_are_sent_and_the_process_dies_of_the_signal(ending, before):
    assert ending(f"{before}\nemit('work'); terminate()") == (-signal.SIGTERM, ["work"])


def test_an_event_loop_is_ended_too(ending):
    code = """
        import asyncio
        async def main():
            emit("work")
            asyncio.get_running_loop().call_soon(os.kill, os.getpid(), signal.SIGTERM)
            await asyncio.sleep(60)
        asyncio.run(main())
        """
    assert ending(code) == (-signal.SIGTERM, ["work"])


def test_a_process_that_gevent_runs_is_ended_too(ending):
    pytest.importorskip("gevent")
    code = """
        warnings.simplefilter("ignore")
        import gevent.monkey; gevent.monkey.patch_all()
        emit("work")
        signal.signal(signal.SIGALRM, lambda *_: os.kill(os.getpid(), signal.SIGTERM))
        signal.setitimer(signal.ITIMER_REAL, 0.1)
        gevent.sleep(60)
        """
    assert ending(code) == (-signal.SIGTERM, ["work"])


def test_the_program_sees_the_default_and_its_own_handler_decides(ending):
    code = """
        assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL
        previous = signal.signal(signal.SIGTERM, lambda *args: callable(previous) and previous(*args))
        assert previous is signal.SIG_DFL
        bagtag.setup()
        terminate()
        emit("went on")
        """
    assert ending(code) == (0, ["went on"])


def test_an_ignored_signal_stays_ignored(ending):
    code = "bagtag.shutdown(); signal.signal(signal.SIGTERM, signal.SIG_IGN); bagtag.setup(); terminate()"
    assert ending(code) == (0, [])


def test_the_off_switch_leaves_exits_and_signals_alone(ending):
    code = "assert os._exit.__module__ == 'posix'; emit('work'); terminate()"
    assert ending(code, OTEL_PYTHON_DISABLED_INSTRUMENTATIONS="bagtag_process_exit") == (-signal.SIGTERM, [])


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_a_child_that_is_stuck_in_c_can_be_terminated(ending, method):
    code = f"""
        def stuck(started):
            bagtag.shutdown(), bagtag.setup()
            started.set()
            sum(range(10**13))

        def stuck_without_set_up(started):
            started.set()
            sum(range(10**13))

        if __name__ == "__main__":
            context = multiprocessing.get_context("{method}")
            for target in stuck, stuck_without_set_up:
                child = context.Process(target=target, args=[started := context.Event()])
                child.start(), started.wait(), time.sleep(0.05), child.terminate(), child.join(30)
                ended_by = child.exitcode
                child.kill()
                assert ended_by == -signal.SIGTERM
        """
    assert ending(code) == (0, [])


def test_a_child_that_is_terminated_as_it_starts_does_not_miss_the_signal(ending):
    code = """
        for _ in range(30):
            if (child := os.fork()) == 0:
                time.sleep(20), os._exit(0)
            os.kill(child, signal.SIGTERM)
            assert os.waitstatus_to_exitcode(os.wait()[1]) == -signal.SIGTERM
        """
    assert ending(code) == (0, [])
