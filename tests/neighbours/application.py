"""An application with other tracers on. It serves one request for each way to run an agent.

Each line of input is a plan: `url`, `env`, a `log` file and `steps`, which are done in order. `bagtag` sets
bagtag up, and the other steps are in `tracers.py`. A plan gets a fork of this process, so that the
frameworks are imported once for all of them, and its exit status is printed. A request's id is
`<agent>.<way>`.
"""

import asyncio
import json
import logging
import multiprocessing
import os
import sys
from importlib import import_module

import httpx
from fastapi import FastAPI
from fastapi.responses import StreamingResponse
from opentelemetry import trace

import bagtag
from bagtag import guard
from tests.neighbours import tracers
from tests.support.openai_server import REPLY

WAYS = ("run", "arun", "stream", "astream")


def serve(app, agents):
    def agent_for(name):
        bagtag.identify(user_id="u-123", session_id="s-456", tags=["beta"])
        return agents[name]()

    @app.get("/run")
    def run(name: str):
        return agent_for(name).run()

    @app.get("/arun")
    async def arun(name: str):
        return await agent_for(name).arun()

    @app.get("/stream")
    def stream(name: str):
        agent = agent_for(name)
        return "".join(map(agent.text_of, agent.stream()))

    @app.get("/astream")
    async def astream(name: str):
        agent = agent_for(name)
        return StreamingResponse(agent.text_of(chunk) async for chunk in agent.astream())


async def ask(app, agents):
    async with httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://app") as client:
        for name in agents:
            for way in WAYS:
                headers = {"x-request-id": f"{name}.{way}"}
                response = await client.get(f"/{way}", params={"name": name}, headers=headers)
                assert REPLY in response.text, response.text
                assert not trace.get_current_span().get_span_context().is_valid


def follow(url, env, log, steps):
    os.environ.update(env)
    os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_TRUNC), 2)
    os.dup2(2, 1)
    logging.basicConfig()
    guard.strict = True
    app, agents = FastAPI(), tracers.Agents(url)
    for step in steps:
        bagtag.setup() if step == "bagtag" else getattr(tracers, step)(app, agents)
    serve(app, agents)
    asyncio.run(ask(app, agents))
    assert bagtag.flush(120)


if __name__ == "__main__":
    for module in ("langchain.agents", "langchain_openai", "openai.resources", "pydantic_ai.models.openai"):
        import_module(module)
    for line in sys.stdin:
        process = multiprocessing.get_context("fork").Process(target=follow, kwargs=json.loads(line))
        process.start()
        process.join()
        print(process.exitcode, flush=True)
