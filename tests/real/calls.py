"""Every way to call a model through its real client, and a record of what the server sent back."""

import asyncio
import json
from contextlib import aclosing, closing
from dataclasses import dataclass, field
from itertools import islice
from time import time_ns

import httpx2
from pydantic_ai import direct
from pydantic_ai.messages import ModelRequest

from tests.support.frameworks import QUESTION, LangChain, PydanticAI
from tests.support.openai_server import langchain_client, pydantic_ai_client


@dataclass
class Exchange:
    """One request. The client is handed the reply a line at a time, so `lines` has when it read each."""

    sent: int = field(default_factory=time_ns)
    lines: list = field(default_factory=list)

    def hand_over(self, data):
        for line in data.splitlines(keepends=True):
            self.lines.append((time_ns(), line))
            yield line

    @property
    def events(self):
        """When each JSON object was read, and the object. A reply that is not streamed has one."""
        events, line = [], b""
        for index, (read, piece) in enumerate(self.lines, 1):
            line += piece
            if line.endswith(b"\n") or index == len(self.lines):
                if (text := line.removeprefix(b"data: ")).startswith(b"{"):
                    events.append((read, json.loads(text)))
                line = b""
        return events


class _Tee(httpx2.SyncByteStream, httpx2.AsyncByteStream):
    def __init__(self, stream, exchange):
        self.stream, self.exchange = stream, exchange

    def __iter__(self):
        for data in self.stream:
            yield from self.exchange.hand_over(data)

    async def __aiter__(self):
        async for data in self.stream:
            for line in self.exchange.hand_over(data):
                yield line

    def close(self):
        self.stream.close()

    async def aclose(self):
        await self.stream.aclose()


class Clients:
    """Both frameworks' clients for one model. `wire` has an `Exchange` for each request that they make."""

    def __init__(self, url, name="tiny"):
        self.wire = []
        self.url, self.name = url, name

    def _sent(self, request):
        self.wire.append(Exchange())

    def _answered(self, response):
        response.stream = _Tee(response.stream, self.wire[-1])

    def _http(self, cls, adapt=lambda hook: hook):
        hooks = {"request": [adapt(self._sent)], "response": [adapt(self._answered)]}
        # No connection is kept, as each call has an event loop of its own.
        limits = httpx2.Limits(max_keepalive_connections=0)
        return cls(event_hooks=hooks, limits=limits, timeout=120, verify=False, trust_env=False)

    def _async_http(self):
        def adapt(hook):
            async def call(message):
                hook(message)

            return call

        return self._http(httpx2.AsyncClient, adapt)

    @property
    def langchain(self):
        http = {"http_client": self._http(httpx2.Client), "http_async_client": self._async_http()}
        return langchain_client(self.url, self.name, temperature=0, max_tokens=8, **http)

    @property
    def pydantic_ai(self):
        return pydantic_ai_client(self.url, self.name, self._async_http(), temperature=0, max_tokens=8)


def _read(stream, limit):
    with closing(stream):
        list(islice(stream, limit))


def _aread(stream, limit):
    async def read():
        async with aclosing(stream):
            count = 0
            async for _ in stream:
                if (count := count + 1) == limit:
                    break

    asyncio.run(read())


async def _direct_stream(model):
    async with direct.model_request_stream(model, [ModelRequest.user_text_prompt(QUESTION)]) as stream:
        async for event in stream:
            yield event


def _direct_stream_sync(model):
    with direct.model_request_stream_sync(model, [ModelRequest.user_text_prompt(QUESTION)]) as stream:
        yield from stream


async def _agent_events(model):
    async with PydanticAI(model=model).native.run_stream_events(QUESTION) as events:
        async for event in events:
            yield event


PLAIN = {
    "langchain invoke": lambda c: c.langchain.invoke(QUESTION),
    "langchain ainvoke": lambda c: asyncio.run(c.langchain.ainvoke(QUESTION)),
    "langchain agent invoke": lambda c: LangChain(model=c.langchain).run(),
    "langchain agent ainvoke": lambda c: asyncio.run(LangChain(model=c.langchain).arun()),
    "pydantic_ai request": lambda c: asyncio.run(
        direct.model_request(c.pydantic_ai, [ModelRequest.user_text_prompt(QUESTION)])
    ),
    "pydantic_ai request_sync": lambda c: direct.model_request_sync(
        c.pydantic_ai, [ModelRequest.user_text_prompt(QUESTION)]
    ),
    "pydantic_ai agent run_sync": lambda c: PydanticAI(model=c.pydantic_ai).native.run_sync(QUESTION),
    "pydantic_ai agent run": lambda c: asyncio.run(PydanticAI(model=c.pydantic_ai).arun()),
}

# Each reads `limit` chunks and leaves, or reads them all.
STREAMED = {
    "langchain stream": lambda c, limit=None: _read(c.langchain.stream(QUESTION), limit),
    "langchain astream": lambda c, limit=None: _aread(c.langchain.astream(QUESTION), limit),
    "langchain agent stream": lambda c, limit=None: _read(LangChain(model=c.langchain).stream(), limit),
    "langchain agent astream": lambda c, limit=None: _aread(LangChain(model=c.langchain).astream(), limit),
    "pydantic_ai stream_sync": lambda c, limit=None: _read(_direct_stream_sync(c.pydantic_ai), limit),
    "pydantic_ai stream": lambda c, limit=None: _aread(_direct_stream(c.pydantic_ai), limit),
    "pydantic_ai agent run_stream_sync": lambda c, limit=None: _read(
        PydanticAI(model=c.pydantic_ai).stream(), limit
    ),
    "pydantic_ai agent run_stream": lambda c, limit=None: _aread(
        PydanticAI(model=c.pydantic_ai).astream(), limit
    ),
    "pydantic_ai agent run_stream_events": lambda c, limit=None: _aread(_agent_events(c.pydantic_ai), limit),
}

CALLS = PLAIN | STREAMED
