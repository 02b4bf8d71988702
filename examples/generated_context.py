"""The three agents beside this file, with `request_context` left unset: bagtag makes one."""

import asyncio

import with_langchain
import with_langgraph
import with_pydantic_ai

import bagtag


async def main() -> None:
    for agent, carrier in (
        (with_pydantic_ai.agent, with_pydantic_ai.AppDeps(user_id="u-123", region="eu")),
        (with_langchain.agent, with_langchain.AppContext(user_id="u-123", region="eu")),
        (with_langgraph.agent, with_langgraph.AppContext(user_id="u-123", region="eu")),
    ):
        result = await agent.run("Which request is this?", context=carrier)
        if result.is_interrupted():
            result = await agent.resume("approve", context=carrier)
        made = result.request_context
        print(f"{result.output}: agent {made.agent_id}, thread {made.thread_id}")


if __name__ == "__main__":
    bagtag.setup()
    asyncio.run(main())
