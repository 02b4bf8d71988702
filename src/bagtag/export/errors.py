"""How a sink says that a batch did not arrive."""

from enum import Enum, auto
from typing import NamedTuple


class Retry(Enum):
    NEVER = auto()
    FEW_TIMES = auto()
    """The server may have stored the batch, or may never take it."""
    UNTIL_DELIVERED = auto()


class ExportError(Exception):
    """Why a batch did not arrive and what to do about it, in words that hold no secret.

    Args:
        problem: The cause and the remedy. Each different one is logged once.
        retry: Whether to send the batch again.
        wait: The seconds for which the server asked to be left alone.
        divisible: Whether a part of the batch might be accepted, so that it is worth halving.
        rejected: How many items were refused, if the rest were accepted.
        explanation: What the server said.
    """

    def __init__(
        self,
        problem: str,
        *,
        retry: Retry = Retry.NEVER,
        wait: float = 0,
        divisible: bool = False,
        rejected: int = 0,
        explanation: str = "",
    ) -> None:
        super().__init__(f'{problem}. It said: "{explanation}"' if explanation else problem)
        self.problem = problem
        self.retry = retry
        self.wait = wait
        self.divisible = divisible
        self.rejected = rejected
        self.explanation = explanation


class Advice(NamedTuple):
    """The words that follow "check" in an error, such as the name of a variable."""

    address: str
    credentials: str
