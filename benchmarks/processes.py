"""A contender in a process of its own, which runs a workload when it is asked to."""

import asyncio
import gc
import inspect
import logging
import math
import multiprocessing
import os
import traceback
from collections import deque
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from itertools import count
from time import process_time

from benchmarks.contenders import RECEIVER
from benchmarks.receiver import Receiver

BATCH = 100
"""The fewest spans in a batch whose export is timed."""

_SETTINGS = ("OTEL_", "BAGTAG_", "LANGFUSE_", "LANGSMITH_", "LANGCHAIN_", "TRACELOOP_", "OPENINFERENCE_")

# Forks of one server start at once and share a memory layout, which alone can move a time by a few percent.
_forks = multiprocessing.get_context("forkserver")


@cache
def receiver():
    return Receiver()


def isolate():
    """Call it first. It drops settings that would send spans to a real back end, or change what they hold."""
    _forks.set_forkserver_preload(["benchmarks.processes", "benchmarks.workloads"])
    for name in [name for name in os.environ if name.upper().startswith(_SETTINGS)]:
        del os.environ[name]
    os.environ[RECEIVER] = receiver().url
    os.environ.update(
        AWS_EC2_METADATA_DISABLED="true",
        LANGSMITH_TRACING="false",
        OTEL_BSP_MAX_QUEUE_SIZE="50000",
        OTEL_BSP_SCHEDULE_DELAY="600000",  # Spans leave when the benchmark flushes, and is timing that.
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
        if inspect.iscoroutinefunction(self._run):
            self._loop.run_until_complete(self._many(runs))
        else:
            for _ in range(runs):
                with self._tracing.scope(next(self._ids)) as config:
                    self._run(config)

    def flush(self):
        if self._tracing.flush() is False:
            raise RuntimeError("the spans were not exported")

    def warm_up(self):
        self.run(min(self._workload.runs, 4) * 4)
        self.flush()
        gc.collect()
        gc.freeze()

    def settle(self):
        """One run, sent. Other processes have had the caches, and an idle tracer may send early."""
        self.run(1)
        self.flush()
        gc.collect()

    def time_runs(self, runs):
        """CPU milliseconds per run, on all threads, with the garbage that they left but no export."""
        start = process_time()
        self.run(runs)
        gc.collect()
        return (process_time() - start) / runs * 1e3

    def time_export(self):
        """CPU milliseconds to encode, send and free the spans that are waiting."""
        start = process_time()
        self.flush()
        gc.collect()
        return (process_time() - start) * 1e3

    def round(self):
        self.settle()
        self.run(1)
        gc.collect()
        milliseconds = self.time_runs(self._workload.runs)
        self.flush()
        return milliseconds


def _keep_to_one_core():
    """Cores differ in speed from moment to moment, so all contenders use the same one."""
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})


def apart(function, *args):
    """The result of `function`, called in a process of its own."""
    with ProcessPoolExecutor(1, _forks, _keep_to_one_core) as pool:
        result = pool.submit(function, *args).result()
    receiver().take()
    return result


def _serve(pipe, contender, workload):
    # A long history takes OpenInference past the SDK's attribute limit. It is not charged for the warnings.
    logging.getLogger("opentelemetry.attributes").setLevel(logging.ERROR)
    try:
        _keep_to_one_core()
        runner = Runner(contender(), workload)
        while True:
            method, args = pipe.recv()
            pipe.send(getattr(runner, method)(*args))
    except Exception:
        pipe.send(RuntimeError(traceback.format_exc()))


class Process:
    """`contender` is a function of `contenders`, with its arguments bound.

    Two processes that do the same work differ by a percent or so for as long as they live. So the rounds
    go to `workload.copies` of them in turn.
    """

    def __init__(self, contender, workload):
        self._workload = workload
        self._copies = deque()
        self.spans_per_run = 0
        for _ in range(workload.copies):
            pipe, theirs = _forks.Pipe()
            process = _forks.Process(target=_serve, args=(theirs, contender, workload), daemon=True)
            process.start()
            theirs.close()
            self._copies.append((pipe, process))

    def _ask(self, method, *args):
        pipe, _ = self._copies[0]
        pipe.send((method, args))
        if isinstance(answer := pipe.recv(), Exception):
            raise answer
        return answer

    def _expect(self, received, runs):
        arrived, made = sum(received.batch_sizes), runs * self.spans_per_run
        if arrived != made:
            raise RuntimeError(f"{arrived} spans arrived from {runs} runs, and not {made}")

    def warm_up(self):
        """Returns what the receiver gets from one run."""
        for _ in range(len(self._copies)):
            self._copies.rotate()
            self._ask("warm_up")
        receiver().take()
        self._ask("settle")
        received = receiver().take()
        self.spans_per_run = sum(received.batch_sizes)
        return received

    def round(self):
        """CPU milliseconds per run, without the export."""
        self._copies.rotate()
        milliseconds = self._ask("round")
        self._expect(receiver().take(), self._workload.runs + 2)
        return milliseconds

    def export(self):
        """CPU milliseconds per run to export its spans, in one batch of at least `BATCH`."""
        if not self.spans_per_run:
            return 0.0
        runs = math.ceil(BATCH / self.spans_per_run)
        self._copies.rotate()
        self._ask("settle")
        receiver().take()
        self._ask("time_runs", runs)
        # Spans that left early were not timed, and the check fails without them.
        receiver().take()
        milliseconds = self._ask("time_export")
        self._expect(receiver().take(), runs)
        return milliseconds / runs

    def __enter__(self):
        return self

    def __exit__(self, *error):
        for pipe, process in self._copies:
            process.kill()
            process.join()
            pipe.close()
