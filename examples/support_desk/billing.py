"""Billing: an internal service with a PydanticAI agent. Its tool knows the customer without being told."""

import logging
from dataclasses import dataclass
from typing import Annotated

from fastapi import Body, FastAPI
from pydantic_ai import Agent, RunContext

import bagtag
from bagtag.asgi import RequestContextMiddleware
from bagtag.cli.demo.models import Call, pydantic_ai_model

bagtag.setup()
logging.basicConfig(format="billing  [%(request_id).8s %(user_id)s] %(message)s")
log = logging.getLogger("billing")
log.setLevel(logging.INFO)


@dataclass
class Deps:
    request_context: bagtag.RequestContext = bagtag.RequestContext.EMPTY


agent = Agent(pydantic_ai_model(Call("list_charges", order=7), "{result}"), deps_type=Deps, name="billing")


@agent.tool
def list_charges(ctx: RunContext[Deps], order: int) -> str:
    """List the charges for one of the customer's orders."""
    log.info("listing the charges for order %d", order)
    return f"{ctx.deps.request_context.user_id} was charged twice for order {order}."


app = FastAPI()
# Only the desk can reach this service, so what its headers say about the customer is believed.
app.add_middleware(RequestContextMiddleware, trust=True)


@app.post("/ask")
async def ask(question: Annotated[str, Body()]) -> str:
    return (await agent.run(question, deps=Deps())).output
