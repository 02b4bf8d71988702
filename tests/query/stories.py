"""Spans with chosen times, made by the real SDK, and the stories that several test modules share."""

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider

from bagtag import names
from bagtag.export.sinks.sqlite.writer import LocalExporter

T0 = 1_767_268_800  # 2026-01-01 12:00 UTC
DAY = 86_400


class Recording:
    """Times are seconds after `T0`. A span takes its parent's request unless it is given one."""

    def __init__(self):
        self.spans = []
        self._tracers = {}

    def span(
        self, name, start, end, parent=None, *, request=None, error=None, link=None, service=None, **more
    ):
        service = service or (parent.resource.attributes["service.name"] if parent else "shop")
        if service not in self._tracers:
            provider = TracerProvider(resource=Resource({"service.name": service}), shutdown_on_exit=False)
            self._tracers[service] = provider.get_tracer(names.SCOPE)
        if request is None and parent is not None:
            request = parent.request
        operation = name.split()[0]
        attributes = {**(request or {}), **more.pop("attributes", {})}
        if operation in ("invoke_agent", "invoke_workflow", "chat", "execute_tool", "retrieval"):
            attributes[names.OPERATION] = operation
        if operation == "node":
            attributes[names.NODE] = name.split()[1]
        if more.get("outcome", True) is None:  # A framework's own span for an agent, which is not a run.
            del more["outcome"]
        elif operation.startswith("invoke_"):
            attributes[names.RUN_MODE] = more.pop("mode", "run")
            attributes[names.RUN_OUTCOME] = more.pop("outcome", "failed" if error else "completed")
        if operation == "execute_tool":
            attributes[names.TOOL_NAME] = name.split()[1]
        if "tokens" in more:
            attributes[names.INPUT_TOKENS], attributes[names.OUTPUT_TOKENS] = more.pop("tokens")
        assert not more
        span = self._tracers[service].start_span(
            name,
            trace.set_span_in_context(parent, Context()) if parent else Context(),
            attributes=attributes,
            links=[trace.Link(link.context)] if link else (),
            start_time=T0 * 10**9 + round(start * 1e9),
        )
        if error:
            span.record_exception(error)
            span.set_status(trace.StatusCode.ERROR, str(error))
        span.end(T0 * 10**9 + round(end * 1e9))
        span.request = request
        self.spans.append(span)
        return span

    def call(self, model, start, end, parent, tokens=None, provider="openai", **more):
        """A model call."""
        attributes = {names.PROVIDER: provider, names.REQUEST_MODEL: model, **more.pop("attributes", {})}
        more |= {"tokens": tokens} if tokens else {}
        return self.span(f"chat {model}", start, end, parent, attributes=attributes, **more)

    def feedback(self, at, rated, name, value, comment=None):
        """Feedback on the request of the span `rated`."""
        fields = {"request_id": rated.request[names.REQUEST_ID], "name": name, "value": value}
        fields |= {"comment": comment, "user_id": rated.request.get(names.USER_ID)}
        attributes = {f"bagtag.feedback.{key}": each for key, each in fields.items() if each is not None}
        return self.span(f"feedback {name}", at, at, rated, request={}, attributes=attributes)

    def save(self, path):
        exporter = LocalExporter(path)
        exporter.export(self.spans)
        exporter.shutdown()
        return str(path)


def ids(request_id, user=None, session=None, *, parent=None, tags=(), agent=None, **metadata):
    fields = {
        names.REQUEST_ID: request_id,
        names.USER_ID: user,
        names.SESSION_ID: session,
        names.PARENT_ID: parent,
        names.AGENT_ID: agent,
        names.TAGS: tuple(tags),
    }
    return {k: v for k, v in fields.items() if v} | {
        names.METADATA_PREFIX + k: v for k, v in metadata.items()
    }


def refund(r):
    """A server span above a run, a tool that fails once in another service, and a manager's approval."""
    customer = ids("req-1", "u-123", "s-456", tags=["beta"], agent="support", tenant="acme")
    server = r.span("POST /chat", 0, 2.1)
    paused = r.span("invoke_agent support", 0.05, 2.05, server, request=customer, outcome="interrupted")
    r.span("chat gpt-5", 0.06, 0.8, paused, tokens=(1200, 40))
    r.span("execute_tool find_order", 0.8, 1.0, paused, error=TimeoutError("orders took too long"))
    tool = r.span("execute_tool find_order", 1.0, 1.3, paused)
    r.span("GET /orders/7", 1.02, 1.28, tool, request={}, service="orders")
    r.span("chat gpt-5", 1.3, 2.0, paused, tokens=(1350, 25))
    later = 2 * DAY + 3 * 3600 + 60
    resume = r.span(
        "invoke_agent support",
        later,
        later + 1,
        paused,
        request=ids("req-2", "u-900", parent="req-1", agent="support"),
        mode="resume",
        link=paused,
        attributes={names.PAUSED_USER_ID: "u-123"},
    )
    r.span("execute_tool refund", later, later + 0.4, resume)
    r.span("chat gpt-5", later + 0.4, later + 1, resume, tokens=(1420, 60))
    return r
