"""Each message on a WebSocket starts a turn, however the application arranges its tasks."""

import asyncio
import gc
import json
import threading
from contextlib import ExitStack, contextmanager, suppress

import flask
import pytest
from fastapi import FastAPI, WebSocket, WebSocketDisconnect
from langgraph.graph import START, MessagesState, StateGraph
from starlette.testclient import TestClient
from websockets.sync.client import connect
from werkzeug.serving import make_server

import bagtag
from bagtag.propagation.inbound import Inbound
from tests.support.live import live
from tests.support.processes import eventually
from tests.support.services import seen

WHO = {"user_id": "u-1", "session_id": "s-1", "tags": ["beta"], "metadata": {"tenant": "acme"}}


class Client:
    def __init__(self, send, receive, request_id):
        self.send, self._receive, self.request_id = send, receive, request_id

    def receive(self):
        return json.loads(self._receive())

    def ask(self, text="?"):
        self.send(text)
        return self.receive()


@pytest.fixture(params=["test-client", "uvicorn", "stock", "stock-outside"])
def serve(request, bagtag_spans):
    """Serves a handler, and gives a function that connects to it."""

    def serve(handler, trust=False):
        app = FastAPI()
        app.websocket("/")(handler)
        if trust:
            app.add_middleware(bagtag.asgi.RequestContextMiddleware, trust=True)
        if request.param == "stock":
            instrumentor = pytest.importorskip("opentelemetry.instrumentation.fastapi").FastAPIInstrumentor
            instrumentor.instrument_app(app)
            stack.callback(instrumentor.uninstrument_app, app)
        if request.param == "stock-outside":
            app = pytest.importorskip("opentelemetry.instrumentation.asgi").OpenTelemetryMiddleware(app)
        address = stack.enter_context(live(app)) if request.param == "uvicorn" else None

        @contextmanager
        def open_socket(**headers):
            if address:
                with connect(f"ws://{address}/", additional_headers=headers, proxy=None) as socket:
                    yield Client(socket.send, socket.recv, socket.response.headers["x-request-id"])
            else:
                with TestClient(app).websocket_connect("/", headers=headers) as socket:
                    request_id = dict(socket.extra_headers)[b"x-request-id"].decode()
                    yield Client(socket.send_text, socket.receive_text, request_id)

        return open_socket

    with ExitStack() as stack:
        yield serve


async def in_a_loop(socket):
    async for _ in socket.iter_text():
        await socket.send_json(seen())


async def with_a_timeout(socket):
    with suppress(WebSocketDisconnect):
        while await asyncio.wait_for(asyncio.ensure_future(socket.receive_text()), 60):
            await socket.send_json(seen())


async def behind_a_reader(socket):
    messages = asyncio.Queue()

    async def read():
        async for text in socket.iter_text():
            messages.put_nowait(text)
        messages.put_nowait(None)

    reader = asyncio.create_task(read())
    while await messages.get():
        await socket.send_json(seen())
    await reader


async def with_a_task_each(socket):
    async def answer():
        with bagtag.request():
            await socket.send_json(seen())

    async with asyncio.TaskGroup() as tasks:
        async for _ in socket.iter_text():
            tasks.create_task(answer())


async def in_a_thread(socket):
    async for _ in socket.iter_text():
        await socket.send_json(await asyncio.to_thread(seen))


@pytest.mark.parametrize("sign_in", ["at once", "by message", "with a block"])
@pytest.mark.parametrize("talk", [in_a_loop, with_a_timeout, behind_a_reader, with_a_task_each, in_a_thread])
def test_each_message_is_a_request_and_a_trace_of_the_connections_user(serve, bagtag_spans, talk, sign_in):
    async def handler(socket: WebSocket):
        await socket.accept()
        if sign_in == "by message":
            await socket.receive_text()
        if sign_in == "with a block":
            with bagtag.request(**WHO):
                return await talk(socket)
        bagtag.identify(user_id="u-1", session_id="s-1")
        bagtag.identify(tags="beta", metadata={"tenant": "acme"})
        return await talk(socket)

    with serve(handler)() as client:
        if sign_in == "by message":
            client.send("token")
        turns = [client.ask() for _ in range(3)]
    assert len({client.request_id, *(turn["request_id"] for turn in turns)}) == 4
    assert len({turn["trace_id"] for turn in turns}) == 3
    for turn, span in zip(turns, bagtag_spans.named("work"), strict=True):
        assert turn.items() >= {**WHO, "parent_id": None}.items()
        assert turn["baggage"] == {"bagtag.request_id": turn["request_id"]}
        assert (span.parent, span.attributes["bagtag.request_id"]) == (None, turn["request_id"])
        assert span.attributes["user.id"] == "u-1"


def test_a_trusted_callers_user_is_lent_but_not_its_ids_or_trace(serve):
    async def handler(socket: WebSocket):
        await socket.accept()
        await in_a_loop(socket)

    baggage = "bagtag.request_id=r-1,bagtag.parent_id=r-0,user.id=u-1,theirs=1"
    with serve(handler, trust=True)(baggage=baggage, traceparent=f"00-{'1' * 32}-{'2' * 16}-01") as client:
        turn = client.ask()
    assert (client.request_id, turn["user_id"], turn["parent_id"]) == ("r-1", "u-1", None)
    assert turn["request_id"] != "r-1" and turn["trace_id"] != "1" * 32 and turn["baggage"]["theirs"] == "1"


def test_a_task_that_answers_late_keeps_its_turn(serve):
    async def handler(socket: WebSocket):
        async def answer(request_id):
            await both_arrived.wait()
            with bagtag.request():
                await socket.send_json([request_id, bagtag.current().request_id, bagtag.current().user_id])

        await socket.accept()
        bagtag.identify(user_id="u-1")
        both_arrived = asyncio.Event()
        async with asyncio.TaskGroup() as tasks:
            async for text in socket.iter_text():
                tasks.create_task(answer(bagtag.current().request_id))
                if text == "second":
                    both_arrived.set()

    with serve(handler)() as client:
        client.send("first")
        first, second = client.ask("second"), client.receive()
    assert first[0] == first[1] != second[0] == second[1] and first[2] == second[2] == "u-1"


def test_a_run_that_receives_stays_in_its_turn(serve):
    async def handler(socket: WebSocket):
        async def confirm(state):
            await socket.send_json(seen())
            await socket.receive_text()
            await socket.send_json(seen())

        graph = StateGraph(MessagesState).add_node(confirm).add_edge(START, "confirm").compile()
        await socket.accept()
        async for _ in socket.iter_text():
            await graph.ainvoke({"messages": []})

    with serve(handler)() as client:
        replies = [client.ask() for _ in range(4)]
    first, second, third, fourth = ((reply["request_id"], reply["trace_id"]) for reply in replies)
    assert first == second != third == fourth


def test_turns_share_the_store_of_their_own_user_and_connection(serve):
    async def handler(socket: WebSocket):
        await socket.accept()
        async for user in socket.iter_text():
            if user != "same":
                bagtag.identify(user_id=user, tags=user)
            context = bagtag.current()
            context.store.set("count", (context.store.get("count") or 0) + 1)
            await socket.send_json([context.user_id, context.tags, context.store.get("count")])

    open_socket = serve(handler)
    with open_socket() as one, open_socket() as other:
        assert [one.ask(user) for user in ("ann", "same")] == [["ann", ["ann"], 1], ["ann", ["ann"], 2]]
        assert other.ask("same") == [None, [], 1]
        assert [one.ask(user) for user in ("bob", "same")] == [["bob", ["bob"], 1], ["bob", ["bob"], 2]]


def test_an_id_given_to_one_turn_is_not_the_next_ones(serve):
    async def handler(socket: WebSocket):
        await socket.accept()
        async for text in socket.iter_text():
            if text == "named":
                bagtag.identify(request_id="turn-1", user_id="u-1")
            await socket.send_json(seen())

    with serve(handler)() as client:
        first, second = client.ask("named"), client.ask()
    assert first["request_id"] == "turn-1" != second["request_id"]
    assert (first["parent_id"], second["parent_id"], second["user_id"]) == (None, None, "u-1")


@pytest.mark.parametrize("last", ["crash", "leave"])
def test_a_crash_fails_its_turn_and_leaving_fails_none(bagtag_spans, last):
    app, ids = FastAPI(), []

    @app.websocket("/")
    async def handler(socket: WebSocket):
        await socket.accept()
        while True:
            text = await socket.receive_text()
            ids.append(bagtag.current().request_id)
            if text == "crash":
                raise LookupError

    with suppress(LookupError, WebSocketDisconnect), TestClient(app).websocket_connect("/") as socket:
        socket.send_text("fine")
        socket.send_text(last)
        eventually(lambda: len(ids) == 2)
    failed = [span for span in bagtag_spans if span.attributes.get("bagtag.request.outcome")]
    assert [span.attributes["bagtag.request_id"] for span in failed] == ids[1:] * (last == "crash")


@pytest.mark.parametrize("in_new_task", [False, True])
async def test_a_long_connection_keeps_no_old_turns(in_new_task):
    async def receive():
        return {"type": "websocket.receive", "text": "?"}

    async def app(scope, receive, send):
        for _ in range(500):
            await (asyncio.ensure_future(receive()) if in_new_task else receive())
        gc.collect()
        assert sum(type(each) is Inbound and each.connection is not None for each in gc.get_objects()) < 10

    await bagtag.asgi.RequestContextMiddleware(app)({"type": "websocket", "headers": []}, receive, None)
    assert not bagtag.current()


async def test_a_channels_consumer_has_turns(bagtag_spans):
    pytest.importorskip("channels")
    from asgiref.testing import ApplicationCommunicator
    from channels.generic.websocket import JsonWebsocketConsumer

    from tests.support import django_site  # noqa: F401

    class Chat(JsonWebsocketConsumer):
        channel_layer_alias = None

        def connect(self):
            bagtag.identify(user_id="u-1")
            self.accept()

        def receive_json(self, content):
            self.send_json(seen())

    socket = ApplicationCommunicator(Chat.as_asgi(), {"type": "websocket", "path": "/", "headers": []})
    await socket.send_input({"type": "websocket.connect"})
    await socket.receive_output(60)
    turns = []
    for _ in range(2):
        await socket.send_input({"type": "websocket.receive", "text": "{}"})
        turns.append(json.loads((await socket.receive_output(60))["text"]))
    await socket.send_input({"type": "websocket.disconnect", "code": 1000})
    await socket.wait(60)
    assert [turn["user_id"] for turn in turns] == ["u-1"] * 2
    assert turns[0]["request_id"] != turns[1]["request_id"]


@pytest.mark.parametrize("worker_starts", ["before the first message", "after it"])
def test_a_worker_takes_each_queued_message_in_its_own_turn(serve, worker_starts):
    async def handler(socket: WebSocket):
        async def work():
            await both_arrived.wait()
            while True:
                request_id = await messages.get()
                await socket.send_json([request_id, seen()])

        await socket.accept()
        bagtag.identify(user_id="u-1")
        messages, both_arrived = asyncio.Queue(), asyncio.Event()
        if worker_starts == "after it":
            await socket.receive_text()
        worker = asyncio.create_task(work())
        async for text in socket.iter_text():
            messages.put_nowait(bagtag.current().request_id)
            if text == "second":
                both_arrived.set()
        worker.cancel()

    with serve(handler)() as client:
        if worker_starts == "after it":
            client.send("token")
        client.send("first")
        replies = [client.ask("second"), client.receive()]
    assert [(got["request_id"], got["user_id"]) for _, got in replies] == [
        (sent, "u-1") for sent, _ in replies
    ]
    assert replies[0][1]["trace_id"] != replies[1][1]["trace_id"]


def test_flask_sock_has_turns(bagtag_spans):
    app = flask.Flask(__name__)

    @pytest.importorskip("flask_sock").Sock(app).route("/")
    def talk(socket):
        bagtag.identify(user_id="u-1")
        while socket.receive() != "crash":
            socket.send(json.dumps(seen()))
        socket.send(json.dumps(seen()))
        raise LookupError

    server = make_server("127.0.0.1", 0, app, threaded=True)
    server.daemon_threads = False  # So that closing it waits for the requests.
    threading.Thread(target=server.serve_forever, args=[0.02]).start()
    turns = []
    try:
        for texts in (["one", "two"], ["crash"]):
            with connect(f"ws://127.0.0.1:{server.port}/", proxy=None, close_timeout=1) as socket:
                turns += [Client(socket.send, socket.recv, None).ask(text) for text in texts]
    finally:
        server.shutdown()
        server.server_close()
    assert len({turn["request_id"] for turn in turns}) == 3 and {turn["user_id"] for turn in turns} == {"u-1"}
    failed = [span for span in bagtag_spans if "bagtag.request.outcome" in span.attributes]
    assert [span.attributes["bagtag.request_id"] for span in failed] == [turns[2]["request_id"]]
