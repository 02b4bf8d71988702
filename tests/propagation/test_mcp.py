import asyncio
import json
from contextlib import AsyncExitStack, ExitStack

import pytest
from mcp import Client, StdioServerParameters, stdio_client
from mcp.client.sse import sse_client
from opentelemetry import trace

import bagtag
from tests.support import services
from tests.support.echo import members
from tests.support.processes import environment, free_port, serving

USERS = ["u-1", "u 2", None, "u-4"]


@pytest.fixture(scope="module")
def ports():
    servers = {
        "trusting": ("streamable-http", True),
        "wary": ("streamable-http", False),
        "sse": ("sse", True),
    }
    ports = {name: free_port() for name in servers}
    with ExitStack() as stack:
        for name, (transport, trust) in servers.items():
            command = services.command(services.run_mcp, transport, ports[name])
            stack.enter_context(serving(*command, port=ports[name], BAGTAG_TRUST_INBOUND=trust))
        yield ports


async def overlapping_calls(server, **options):
    """What the tool saw for each of `USERS`, through one client."""

    async def call(user):
        with (
            bagtag.request(user_id=user, tags=user) as sent,
            trace.get_tracer("test").start_as_current_span("a"),
        ):
            got = json.loads((await client.call_tool("who")).content[0].text)
            assert (got["request_id"], got["trace_id"]) == (sent.request_id, bagtag.trace_id())
        assert got["baggage"] == {"bagtag.request_id": sent.request_id}
        return got

    async with Client(server, **options) as client:
        return await asyncio.gather(*map(call, USERS))


def users(results):
    assert all(got["tags"] == [got["user_id"]] * bool(got["user_id"]) for got in results)
    return [got["user_id"] for got in results]


@pytest.mark.parametrize("mode", ["auto", "legacy"])
async def test_each_call_to_a_trusted_server_has_its_own_context(ports, spans, mode):
    results = await overlapping_calls(f"http://localhost:{ports['trusting']}/mcp", mode=mode)
    assert users(results) == USERS
    assert [members(header)["user.id"] for header in results[0]["wire"]] == ["u-1", "u-1"]


async def test_so_does_each_call_over_server_sent_events(ports, spans):
    transport = sse_client(f"http://localhost:{ports['sse']}/sse")
    assert users(await overlapping_calls(transport, mode="legacy")) == USERS


@pytest.mark.parametrize("mode", ["auto", "legacy"])
async def test_another_server_is_told_the_request_id_alone(ports, spans, mode):
    results = await overlapping_calls(f"http://127.0.0.1:{ports['trusting']}/mcp", mode=mode)
    assert [got["wire"] for got in results] == [
        [f"bagtag.request_id={got['request_id']}", None] for got in results
    ]


async def test_a_server_believes_no_client_unless_told_to(ports, spans):
    assert users(await overlapping_calls(f"http://localhost:{ports['wary']}/mcp")) == [None] * 4


@pytest.mark.parametrize(("hosts", "expected"), [("stdio", USERS), ("localhost", [None] * 4)])
async def test_a_subprocess_is_told_only_if_stdio_is_trusted(spans, hosts, expected):
    bagtag.setup(trusted_hosts=hosts)
    program, *args = services.command(services.run_mcp, "stdio")
    server = StdioServerParameters(command=program, args=args, env=environment(BAGTAG_TRUST_INBOUND=True))
    assert users(await overlapping_calls(stdio_client(server))) == expected


@pytest.mark.parametrize("mode", ["auto", "legacy"])
async def test_a_server_in_this_process_shares_the_request(spans, mode):
    assert users(await overlapping_calls(services.mcp_server(), mode=mode)) == USERS


@pytest.mark.parametrize("transport", ["http", "sse", "stdio", "in-process"])
async def test_a_shared_clients_callbacks_never_run_as_the_user_who_opened_it(ports, bagtag_spans, transport):
    program, *args = services.command(services.run_mcp, "stdio")
    server = {
        "http": lambda: f"http://localhost:{ports['wary']}/mcp",
        "sse": lambda: sse_client(f"http://localhost:{ports['sse']}/sse"),
        "stdio": lambda: stdio_client(StdioServerParameters(command=program, args=args, env=environment())),
        "in-process": services.mcp_server,
    }[transport]()
    progress, notifications = asyncio.Queue(), asyncio.Queue()

    async def on_progress(*_):
        progress.put_nowait(bagtag.current().user_id)

    async def on_message(message):
        if "list_changed" in repr(message):
            notifications.put_nowait(bagtag.current().user_id)

    async with AsyncExitStack() as stack:
        with bagtag.request(user_id="first"):
            client = await stack.enter_async_context(
                Client(server, mode="legacy", message_handler=on_message)
            )
            assert bagtag.current().user_id == "first"
        with bagtag.request(user_id="second"):
            # The stream for notifications may still be connecting.
            while notifications.empty():
                await client.call_tool("chatter", progress_callback=on_progress)
        # Only HTTP brings progress in the response to the call, and so can tell whose it is.
        assert await progress.get() in (("second",) if transport == "http" else ("second", None))
        assert await notifications.get() in ("second", None)
