"""Scripted models, for running real agents with no keys and no network.

A script lists the model's replies within one turn. Each is text, a `Call`, or a list of calls.
In text, `{result}` stands for the last tool result. The model keeps no state, so runs can share it.

Each function imports its own framework, because the other one may not be installed.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from bagtag.cli.demo.scripted_replies import NAME, Call, Reply

if TYPE_CHECKING:
    from langchain_core.language_models import BaseChatModel
    from pydantic_ai.models import Model

__all__ = ["Call", "Reply", "langchain_model", "pydantic_ai_model"]


def langchain_model(
    *script: Reply, delay: float = 0, name: str = NAME, provider: str | None = None
) -> BaseChatModel:
    """A LangChain chat model that follows a script.

    Args:
        *script: Its replies within one turn.
        delay: The seconds that each reply takes.
        name: The model's name on its spans.
        provider: The provider's name on its spans.

    Example:
        create_agent(langchain_model(Call("find_order", number=7), "It is {result}"), [find_order])
    """
    from bagtag.cli.demo.scripted_langchain import ScriptedModel

    return ScriptedModel(script=script, delay=delay, model=name, provider=provider)


def pydantic_ai_model(
    *script: Reply, delay: float = 0, name: str = NAME, provider: str | None = None
) -> Model:
    """A PydanticAI model that follows a script.

    Args:
        *script: Its replies within one turn.
        delay: The seconds that each reply takes.
        name: The model's name on its spans.
        provider: The provider's name on its spans.

    Example:
        Agent(pydantic_ai_model(Call("find_order", number=7), "It is {result}"), tools=[find_order])
    """
    from bagtag.cli.demo.scripted_pydantic_ai import scripted_model

    return scripted_model(script, delay, name, provider)
