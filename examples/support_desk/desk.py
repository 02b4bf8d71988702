"""The front desk: signs the customer in, and streams a LangGraph agent that asks before it refunds."""

import logging
import os
from typing import Annotated

import httpx
from fastapi import Body, Depends, FastAPI, HTTPException
from fastapi.responses import StreamingResponse
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from langchain.agents import create_agent
from langchain.messages import AIMessageChunk
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import Command, interrupt
from mailer import send_receipt

import bagtag
from bagtag.cli.demo.models import Call, langchain_model

bagtag.setup(trusted_hosts="127.0.0.1")  # Billing runs there, and is told who is asking.
logging.basicConfig(format="desk     [%(request_id).8s %(user_id)s] %(message)s")
log = logging.getLogger("desk")
log.setLevel(logging.INFO)

CUSTOMERS = {"example-token": {"user_id": "u-123", "session_id": "s-456", "metadata": {"tenant": "acme"}}}


def sign_in(credentials: Annotated[HTTPAuthorizationCredentials, Depends(HTTPBearer())]) -> None:
    if credentials.credentials not in CUSTOMERS:
        raise HTTPException(401, "Unknown token")
    bagtag.identify(**CUSTOMERS[credentials.credentials], tags="support")


async def ask_billing(question: str) -> str:
    """Ask the billing service about an order."""
    log.info("asking billing")
    async with httpx.AsyncClient(base_url=os.environ["BILLING_URL"], timeout=60) as billing:
        return (await billing.post("/ask", json=question)).raise_for_status().json()


def refund(order: int) -> str:
    """Refund an order, once the customer has confirmed."""
    if not interrupt(f"Refund order {order}?"):
        return f"Order {order} was not refunded."
    log.info("refunding order %d", order)
    send_receipt.delay(order)
    return f"Order {order} is refunded, and a receipt is on its way."


# A scripted model, so that no key is needed. Any LangChain chat model can take its place.
model = langchain_model(
    Call("ask_billing", question="Was order 7 charged twice?"), Call("refund", order=7), "{result}"
)
agent = create_agent(model, [ask_billing, refund], checkpointer=InMemorySaver(), name="desk")
app = FastAPI(dependencies=[Depends(sign_in)])


async def answer(given: object):
    config = {"configurable": {"thread_id": bagtag.current().session_id}}
    async for mode, item in agent.astream(given, config, stream_mode=["messages", "updates"]):
        if mode == "messages" and isinstance(item[0], AIMessageChunk):
            yield item[0].text
        elif mode == "updates" and "__interrupt__" in item:
            yield item["__interrupt__"][0].value


@app.post("/chat")
async def chat(message: Annotated[str, Body()]) -> StreamingResponse:
    return StreamingResponse(answer({"messages": [("user", message)]}), media_type="text/plain")


@app.post("/approve")
async def approve(approved: Annotated[bool, Body()]) -> StreamingResponse:
    return StreamingResponse(answer(Command(resume=approved)), media_type="text/plain")
