"""A contender in a process of its own, which runs a workload when it is asked to."""

import asyncio
import gc
import inspect
import logging
import multiprocessing
import os
import threading
import traceback
from collections import deque
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import count
from time import process_time

from benchmarks import contenders

_SETTINGS = ("OTEL_", "BAGTAG_", "LANGFUSE_", "LANGSMITH_", "LANGCHAIN_", "TRACELOOP_", "OPENINFERENCE_")

# Forks of one server start at once and share a memory layout, which alone can move a time by a few percent.
_forks = multiprocessing.get_context("forkserver")


def isolate():
    """Call it first. It drops settings that would send spans to a real back end, or change what they hold."""
    _forks.set_forkserver_preload(["benchmarks.processes", "benchmarks.workloads"])
    for name in [name for name in os.environ if name.upper().startswith(_SETTINGS)]:
        del os.environ[name]
    os.environ.update(
        LANGSMITH_TRACING="false",
        OTEL_BSP_MAX_QUEUE_SIZE="50000",
        PYDANTIC_AI_NO_BANNER="1",
        PYDANTIC_AI_NO_VERSION_CHECK="1",
        PYTHONHASHSEED="0",
        no_proxy="127.0.0.1",
    )


class Runner:
    """A workload under a contender, in this process."""

    def __init__(self, tracing, workload):
        self._tracing, self._workload = tracing, workload
        self._run = workload.build(workload.size)
        self._loop = asyncio.new_event_loop()
        self._ids = (f"req-{n:08}" for n in count())

    async def _once(self):
        with self._tracing.scope(next(self._ids)) as config:
            await self._run(config)

    async def _many(self, runs):
        if self._workload.together:
            await asyncio.gather(*(self._once() for _ in range(runs)))
        else:
            for _ in range(runs):
                await self._once()

    def run(self, runs):
        """Do `runs` runs and export their spans. Returns the payloads, if they were encoded here."""
        if inspect.iscoroutinefunction(self._run):
            self._loop.run_until_complete(self._many(runs))
        else:
            for _ in range(runs):
                with self._tracing.scope(next(self._ids)) as config:
                    self._run(config)
        if self._tracing.flush() is False:
            raise RuntimeError("the spans were not exported")
        payloads, contenders.encoder.payloads = contenders.encoder.payloads, []
        return payloads

    def warm_up(self):
        """Returns the payloads of one round."""
        self.run(min(self._workload.runs, 4) * 4)
        gc.collect()
        gc.freeze()
        return self.run(self._workload.runs)

    def round(self):
        """CPU milliseconds per run, on all threads, with the export and the garbage that it left."""
        self.run(1)  # Other processes have had the caches since.
        gc.collect()
        start = process_time()
        self.run(self._workload.runs)
        gc.collect()
        return (process_time() - start) / self._workload.runs * 1e3


def _keep_to_one_core():
    """Cores differ in speed from moment to moment, so all contenders use the same one."""
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})


def apart(function, *args):
    """The result of `function`, called in a process of its own."""
    with ProcessPoolExecutor(1, _forks, _keep_to_one_core) as pool:
        return pool.submit(function, *args).result()


def _serve(pipe, contender, workload):
    # A long history takes OpenInference past the SDK's attribute limit. It is not charged for the warnings.
    logging.getLogger("opentelemetry.attributes").setLevel(logging.ERROR)
    try:
        _keep_to_one_core()
        runner = Runner(contender(), workload)
        while True:
            pipe.send(getattr(runner, pipe.recv())())
    except Exception:
        pipe.send(RuntimeError(traceback.format_exc()))


class Process:
    """`contender` is a function of `contenders`, with its arguments bound.

    Two processes that do the same work differ by a percent or so for as long as they live. So the rounds
    go to `workload.copies` of them in turn.
    """

    def __init__(self, contender, workload):
        self._copies = deque()
        for _ in range(workload.copies):
            pipe, theirs = _forks.Pipe()
            process = _forks.Process(target=_serve, args=(theirs, contender, workload), daemon=True)
            process.start()
            theirs.close()
            self._copies.append((pipe, process))

    def _ask(self, method):
        self._copies.rotate()
        pipe, _ = self._copies[0]
        pipe.send(method)
        if isinstance(answer := pipe.recv(), Exception):
            raise answer
        return answer

    def warm_up(self):
        return [self._ask("warm_up") for _ in range(len(self._copies))][-1]

    def round(self):
        return self._ask("round")

    def __enter__(self):
        return self

    def __exit__(self, *error):
        for pipe, process in self._copies:
            process.kill()
            process.join()
            pipe.close()


@contextmanager
def receiver():
    """The address of a loopback server that accepts OTLP, and a list that holds its latest payload."""
    latest = []

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def do_POST(self):
            latest[:] = [self.rfile.read(int(self.headers["content-length"]))]
            self.send_response(200)
            self.send_header("content-length", "0")
            self.end_headers()

        def log_message(self, *args):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", latest
        finally:
            server.shutdown()
