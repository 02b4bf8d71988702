"""Programs that the propagation tests run as real processes: web apps, a Celery worker and an MCP server.

Each is made by a function, so that a process imports only the framework that it serves.
"""

import json
import logging
import os
import sys
import tempfile
from contextlib import contextmanager

from opentelemetry import baggage, trace

import bagtag

log = logging.getLogger("app")


def seen():
    """What the code that calls this can tell about its request. It also leaves a span."""
    with trace.get_tracer("app").start_as_current_span("work"):
        context = bagtag.current().model_dump(mode="json")
        return {**context, "trace_id": bagtag.trace_id(), "baggage": dict(baggage.get_all())}


def _record(line):
    with open(os.environ["RECORD"], "a") as file:
        file.write(json.dumps(line) + "\n")


def _record_spans_and_logs():
    from opentelemetry.sdk.trace import SpanProcessor, TracerProvider

    class Spans(SpanProcessor):
        def on_end(self, span):
            _record(
                ["span", span.attributes.get("bagtag.request_id"), span.attributes.get("user.id"), span.name]
            )

    class Logs(logging.Handler):
        def emit(self, record):
            _record(["log", vars(record).get("request_id"), vars(record).get("user_id"), record.getMessage()])

    provider = TracerProvider()
    provider.add_span_processor(Spans())
    trace.set_tracer_provider(provider)
    log.addHandler(Logs())
    bagtag.setup()


def fastapi_app():
    from fastapi import Depends, FastAPI, Request
    from fastapi.responses import StreamingResponse

    _record_spans_and_logs()
    app = FastAPI()

    async def sign_in(request: Request):
        bagtag.identify(user_id=request.headers.get("x-user"))

    @app.post("/async", dependencies=[Depends(sign_in)])
    async def stream(request: Request):
        async def body():
            log.warning("streaming")
            yield seen()["user_id"] or ""

        await request.body()
        return StreamingResponse(body())

    @app.post("/sync", dependencies=[Depends(sign_in)])
    def plain():
        log.warning("answering")
        return StreamingResponse(iter([seen()["user_id"] or ""]))

    async def outermost(scope, receive, send):
        if scope["type"] == "http" and bagtag.current():
            log.warning("a request was current before this one began")
        await app(scope, receive, send)

    return outermost


def flask_app():
    import flask

    _record_spans_and_logs()
    app = flask.Flask(__name__)

    @app.post("/<name>")
    def stream(name):
        bagtag.identify(user_id=flask.request.headers.get("x-user"))
        flask.request.get_data()

        def body():
            log.warning("streaming")
            yield seen()["user_id"] or ""

        return flask.stream_with_context(body())

    return app


def _write_whole_files(folder):
    """Celery's filesystem broker and backend let a reader see a file that is still being written."""
    from celery.backends.filesystem import FilesystemBackend
    from kombu.transport import filesystem
    from kombu.utils.encoding import ensure_bytes

    @contextmanager
    def staged(path):
        with tempfile.TemporaryDirectory(dir=folder) as stage:
            yield stage
            for name in os.listdir(stage):
                os.rename(f"{stage}/{name}", f"{path}/{name}")

    class Channel(filesystem.Channel):
        def _put(self, *args, **kwargs):
            with staged(self.data_folder_in) as self.data_folder_out:
                super()._put(*args, **kwargs)

    class Backend(FilesystemBackend):
        def set(self, key, value):
            with staged(folder) as stage, open(f"{stage}/{key.decode()}", "wb") as file:
                file.write(ensure_bytes(value))

    return type("Transport", (filesystem.Transport,), {"Channel": Channel}), Backend


def celery_app(broker, folder):
    from celery import Celery

    transport, backend = _write_whole_files(folder)
    app = Celery("tests", broker=broker, set_as_current=False)
    app._get_backend = lambda: backend(app=app, url=f"file://{folder}")
    if broker == "filesystem://":
        app.conf.broker_transport = transport
        folders = dict.fromkeys(("data_folder_in", "data_folder_out"), f"{folder}/queue")
        os.makedirs(f"{folder}/queue", exist_ok=True)
        app.conf.broker_transport_options = {
            **folders,
            "control_folder": f"{folder}/control",
            "polling_interval": 0.02,
        }
    app.conf.worker_enable_remote_control = False

    @app.task(name="who", shared=False)
    def who(*before):
        from bagtag.context.scope import active_state

        return [
            *(before[0] if before else ()),
            {**seen(), "inbound": getattr(active_state(), "inbound", None)},
        ]

    @app.task(name="second_try", bind=True, shared=False)
    def second_try(task):
        if not task.request.retries:
            raise task.retry(countdown=0)
        return [seen()]

    return app


def run_worker(broker, folder, pool, stock):
    """`stock` says whether the stock instrumentor is switched on before or after bagtag, or not at all."""
    from celery.signals import worker_process_init

    def set_up(**_):
        if stock == "after":
            bagtag.setup()
        if stock != "never":
            from opentelemetry.instrumentation.celery import CeleryInstrumentor

            CeleryInstrumentor().instrument()
        bagtag.setup()

    if pool == "prefork":
        worker_process_init.connect(set_up, weak=False)
    else:
        set_up()
    options = ["--without-gossip", "--without-mingle", "--without-heartbeat", "--prefetch-multiplier=16"]
    celery_app(broker, folder).worker_main(["worker", f"--pool={pool}", "--concurrency=1", *options])


def mcp_server():
    from mcp.server import MCPServer

    server = MCPServer("tests", log_level="WARNING")

    from mcp.server.mcpserver import Context

    @server.tool()
    async def who(context: Context) -> str:
        request = context.request_context
        headers = request.request.headers if request.request else {}
        return json.dumps(
            {**seen(), "wire": [request.meta and request.meta.get("baggage"), headers.get("baggage")]}
        )

    @server.tool()
    async def chatter(context: Context) -> str:
        await context.report_progress(1)
        await context.session.send_tool_list_changed()
        return "done"

    return server


def run_mcp(transport, port=None):
    bagtag.setup()
    options = {"host": "127.0.0.1", "port": int(port)} if port else {}
    mcp_server().run(transport, **options)


def command(function, *args):
    return [sys.executable, "-m", __name__, function.__name__, *map(str, args)]


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
