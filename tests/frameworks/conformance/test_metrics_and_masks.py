"""On every framework: each token and run is measured once, sampled or not, and a mask covers all content."""

import json
from contextlib import suppress

import pytest

import bagtag
from tests.support.processes import run_python
from tests.support.spans import everything_in
from tests.tracing.conftest import sent  # noqa: F401

PROGRAM = """
import collections, json
import bagtag
from opentelemetry import metrics, trace
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider, sampling
from {module} import {name} as Framework

class Switch(sampling.Sampler):
    sampler = sampling.ALWAYS_ON
    def should_sample(self, *args, **kwargs):
        return Switch.sampler.should_sample(*args, **kwargs)
    def get_description(self):
        return "switch"

trace.set_tracer_provider(TracerProvider(Switch()))
metrics.set_meter_provider(MeterProvider([reader := InMemoryMetricReader()]))
bagtag.setup()
for Switch.sampler in (sampling.ALWAYS_ON, sampling.ALWAYS_OFF):
    with bagtag.request(request_id="ID-r", user_id="ID-u", session_id="ID-s"):
        Framework().run()
    counts = collections.Counter()
    for scope in reader.get_metrics_data().resource_metrics[0].scope_metrics:
        for metric in scope.metrics:
            for point in metric.data.data_points:
                counts[metric.name] += getattr(point, "count", 0)
                assert scope.scope.name != "bagtag" or "ID-" not in repr(point.attributes)
    print(json.dumps(counts))
"""


def test_each_call_is_measured_once_sampled_or_not(framework):
    program = PROGRAM.format(module=framework.__module__, name=framework.__name__)
    done = run_python(program, OTEL_TRACES_EXPORTER="none")
    sampled, unsampled = map(json.loads, done.stdout.splitlines()[-2:])
    for runs, counts in ((1, sampled), (2, unsampled)):
        whole = counts.get("gen_ai.invoke_agent.duration") or counts.get("gen_ai.invoke_workflow.duration")
        parts = ("client.operation.duration", "client.token.usage", "execute_tool.duration")
        assert [whole, *(counts.get(f"gen_ai.{name}") for name in parts)] == [runs, 2 * runs, 4 * runs, runs]


def fail(carrier):
    raise LookupError(f"no order for {'PRIVATE'.lower()} reasons")


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"capture_content": lambda context: False},
        {"capture_content": True, "mask": lambda text: text.replace("private", "[hidden]")},
    ],
    ids=["off", "refused", "masked"],
)
async def test_no_content_is_sent_of_an_answer_or_a_failure(framework, settings, sent):  # noqa: F811
    bagtag.setup(**settings)
    agent = framework(lambda carrier: "a private result")
    await agent.arun()
    assert [chunk async for chunk in agent.astream()]
    with suppress(Exception):  # Some frameworks tell the model, and others raise.
        await framework(fail).arun()
    assert "private" not in everything_in(sent)
    assert ("[hidden]" in everything_in(sent)) is ("mask" in settings)
    assert "error.type" in everything_in(sent)
