"""Scripted models, for running real agents with no keys and no network.

A script lists the model's replies within one turn. Each is text, a `Call`, or a list of calls.
In text, `{result}` stands for the last tool result. The model keeps no state, so runs can share it.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from langchain_core.language_models import BaseChatModel
    from pydantic_ai.models import Model

NAME = "scripted-1"


class Call:
    def __init__(self, tool: str, /, **arguments: Any) -> None:
        self.tool, self.arguments = tool, arguments


Reply = str | Call | list[Call]


def reply_at(script: Sequence[Reply], index: int, result: object) -> tuple[str, list[Call]]:
    reply = script[min(index, len(script) - 1)]
    if isinstance(reply, str):
        return reply.replace("{result}", str(result)), []
    return "", reply if isinstance(reply, list) else [reply]


def tokens(text: str) -> list[str]:
    return re.findall(r"\s*\S+", text)


def langchain_model(*script: Reply, delay: float = 0) -> BaseChatModel:
    """`delay` is the seconds that each reply takes."""
    from bagtag.cli.demo.scripted_langchain import ScriptedModel

    return ScriptedModel(script=script, delay=delay)


def pydantic_ai_model(*script: Reply, delay: float = 0) -> Model:
    """`delay` is the seconds that each reply takes."""
    from bagtag.cli.demo.scripted_pydantic_ai import scripted_model

    return scripted_model(script, delay)
