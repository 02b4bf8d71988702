"""What a script says, whichever framework's model reads it."""

import re
from collections.abc import Sequence
from typing import Any

NAME = "scripted-1"


class Call:
    """A reply that calls a tool.

    Args:
        tool: The tool's name.
        **arguments: What the model passes to it.

    Example:
        Call("find_order", number=7)
    """

    def __init__(self, tool: str, /, **arguments: Any) -> None:
        self.tool = tool
        self.arguments = arguments


Reply = str | Call | list[Call]


def reply_at(script: Sequence[Reply], index: int, result: object) -> tuple[str, list[Call]]:
    """The text and the tool calls of one reply. The script's last reply is repeated."""
    reply = script[min(index, len(script) - 1)]
    if isinstance(reply, str):
        return reply.replace("{result}", str(result)), []
    if isinstance(reply, Call):
        return "", [reply]
    return "", reply


def tokens(text: str) -> list[str]:
    """A scripted model's tokens are words."""
    return re.findall(r"\s*\S+", text)
