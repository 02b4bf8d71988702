"""Writing to the local store, and asking questions of a small one and of a full one."""

import os
import random
import subprocess
import sys
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from time import perf_counter, process_time, time_ns
from uuid import UUID

from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.sdk.util.instrumentation import InstrumentationScope
from opentelemetry.trace import SpanContext, Status, StatusCode

from bagtag import names, query
from bagtag.export.sinks.sqlite.writer import LocalExporter
from benchmarks.report import table
from benchmarks.rounds import interleave

_RESOURCE, _SCOPE = Resource({"service.name": "shop"}), InstrumentationScope(names.SCOPE)
_MODELS = (("openai", "gpt-5"), ("openai", "gpt-5-mini"), ("anthropic", "claude-sonnet-4-5"))
_SPANS = 5
_DAYS = 30
_KEYS = ("tenant", "user", "session", "agent", "model", "tool", "day")

_PEAK_MEMORY = """
import atexit, sys, bagtag.cli
peak = lambda: [line.split()[1] for line in open("/proc/self/status") if line.startswith("VmHWM")][0]
atexit.register(lambda: print(peak(), file=sys.stderr))
bagtag.cli.main()
"""


def _request(number, start, chance):
    """A run with three model calls and a tool. One in a hundred fails."""
    ids = {
        names.REQUEST_ID: "req-1" if number == 1 else str(UUID(int=chance.getrandbits(128))),
        names.USER_ID: f"u-{number // 5 % 5000}",
        names.SESSION_ID: f"s-{number // 5}",
        names.AGENT_ID: f"agent-{number % 4}",
        names.TAGS: ("beta",),
        names.METADATA_PREFIX + "tenant": f"t-{number // 5 % 50}",
    }
    provider, model = _MODELS[number % 3]
    trace_id = chance.getrandbits(128)
    root, tool, *calls = (SpanContext(trace_id, chance.getrandbits(64), False) for _ in range(_SPANS))

    def span(name, context, parent, attributes, milliseconds, status=StatusCode.UNSET):
        return ReadableSpan(
            name,
            context,
            parent,
            _RESOURCE,
            ids | {names.OPERATION: name.split()[0]} | attributes,
            status=Status(status),
            start_time=start,
            end_time=start + milliseconds * 10**6,
            instrumentation_scope=_SCOPE,
        )

    def chat():
        used = {names.INPUT_TOKENS: chance.randrange(4000), names.OUTPUT_TOKENS: chance.randrange(400)}
        return used | {names.PROVIDER: provider, names.REQUEST_MODEL: model, names.RESPONSE_MODEL: model}

    failed = number % 100 == 99
    run = {names.RUN_MODE: "run", names.RUN_OUTCOME: "failed" if failed else "completed"}
    status = StatusCode.ERROR if failed else StatusCode.UNSET
    return [
        *(span(f"chat {model}", call, root, chat(), chance.randrange(900)) for call in calls),
        span("execute_tool", tool, root, {names.TOOL_NAME: f"tool-{number % 7}"}, chance.randrange(300)),
        span("invoke_agent support", root, None, run, chance.randrange(900, 3000), status),
    ]


def fill(path, spans):
    """Write a month of requests, and return the microseconds of CPU that a span took."""
    exporter, chance, requests = LocalExporter(path), random.Random(0), spans // _SPANS
    apart = _DAYS * 86_400 * 10**9 // requests
    began = time_ns() - requests * apart
    spent = 0
    for first in range(0, requests, 100):
        batch = [span for n in range(first, first + 100) for span in _request(n, began + n * apart, chance)]
        before = process_time()
        exporter.export(batch)
        spent += process_time() - before
    exporter.shutdown()
    return spent / spans * 1e6


def _waited(call):
    start = perf_counter()
    call()
    return (perf_counter() - start) * 1e3


def _peak_megabytes(*words):
    command = [sys.executable, "-c", _PEAK_MEMORY, *words]
    return int(subprocess.run(command, capture_output=True, check=True).stderr.split()[-1]) / 1000


def _measure(spans):
    with TemporaryDirectory() as folder:
        url = str(Path(folder, "spans.db"))
        writing = fill(Path(url), spans)
        search = partial(query.search, url=url)

        def command(*words):
            arguments, variables = [sys.executable, "-m", "bagtag", *words], os.environ | {"BAGTAG_DB": url}
            return partial(subprocess.run, arguments, capture_output=True, check=True, env=variables)

        calls = {
            "`query.lookup(id)`": partial(query.lookup, "req-1", url=url),
            "`query.session(id)`": partial(query.session, "s-3", url=url),
            "`query.search()`": search,
            "`query.search(user_id=...)`": partial(search, user_id="u-7"),
            "`query.search(tags=...)`, no match": partial(search, tags="absent"),
            '`query.usage("model")`': partial(query.usage, "model", url=url),
            "`bagtag show ID`": command("show", "req-1"),
            "`bagtag show ID --html`": command("show", "req-1", "--html", f"{url}.html"),
            "`bagtag show --session ID`": command("show", "--session", "s-3"),
            "`bagtag find --failed`": command("find", "--failed"),
            "`bagtag usage --by tenant`": command("usage", "--by", "tenant"),
            "`bagtag usage --by session`": command("usage", "--by", "session"),
            "`bagtag feedback ID NAME=VALUE`": command("feedback", "req-1", "helpful=true"),
            "`bagtag doctor`": command("doctor"),
        }
        times = interleave({title: partial(_waited, call) for title, call in calls.items()}, 0)
        figures = {f"{title}, ms": median(each.values()) for title, each in times.items()}
        figures["Writing a span, µs of CPU"] = writing
        figures["A span in the file, bytes"] = Path(url).stat().st_size / spans
        if sys.platform == "linux":
            peaks = [_peak_megabytes("usage", "--by", key, "--json", "--url", url) for key in _KEYS]
            figures["`bagtag usage`, the most memory by any key, MB"] = max(peaks)
        figures["`bagtag forget --user ID`, ms"] = _waited(command("forget", "--user", "u-7", "--yes"))
    return figures


def lookup(spans):
    small, large = _measure(1000), _measure(spans)
    rows = [[title, f"{small[title]:,.1f}", f"{large[title]:,.1f}"] for title in small]
    return table(["The local store", "1,000 spans", f"{spans:,} spans"], rows)
