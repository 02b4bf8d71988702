"""Real processes and servers on loopback."""

import os
import socket
import subprocess
import sys
import textwrap
import time
from contextlib import contextmanager
from pathlib import Path

ROOT = Path(__file__).parents[2]


def environment(**extra):
    """This environment's programs come first, and `tests.support` can be imported."""
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    return {**os.environ, "PATH": path, "PYTHONPATH": str(ROOT), **{k: str(v) for k, v in extra.items()}}


def run(*command, check=True, cwd=None, **env):
    done = subprocess.run(
        [str(part) for part in command], env=environment(**env), cwd=cwd, capture_output=True, text=True
    )
    assert not check or done.returncode == 0, done.stdout + done.stderr
    return done


def run_python(code, *args, **options):
    return run(sys.executable, "-c", textwrap.dedent(code), *args, **options)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def eventually(condition, seconds=60):
    """The first truthy result of `condition()`."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"still false after {seconds} s: {condition}"
        time.sleep(0.05)
    return result


def listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def serving(*command, port=None, cwd=None, output=None, **env):
    """Run a server for the block, which starts once `port` answers. `output` is a file for what it prints."""
    process = subprocess.Popen(
        [str(part) for part in command], env=environment(**env), cwd=cwd, stdout=output, stderr=output
    )
    try:
        if port is not None:
            eventually(lambda: process.poll() is not None or listening(port), 120)
            assert process.poll() is None, f"{command[0]} exited with {process.returncode}"
        yield process
    finally:
        process.terminate()
        try:
            process.wait(30)
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()
