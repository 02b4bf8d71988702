"""Questions about the spans that the `bagtag_spans` fixture holds."""

from opentelemetry import trace
from opentelemetry.trace import StatusCode


def values(spans, name):
    return {span.attributes.get(name) for span in spans}


def outcomes(spans):
    return [run.attributes["bagtag.run.outcome"] for run in spans.runs]


def errors(spans):
    return [span.name for span in spans if span.status.status_code is StatusCode.ERROR or span.events]


def ancestors(spans, span):
    by_id = {each.context.span_id: each for each in spans}
    while span.parent and (span := by_id.get(span.parent.span_id)):
        yield span.name


def everything_in(spans):
    return "".join(span.to_json() for span in spans)


def own_span(name="mine"):
    return trace.get_tracer("application").start_as_current_span(name)
