"""Langfuse's usage, until its reader has moved to `analysis.calls`."""

from typing import Any


def langfuse_tokens(usage: dict[str, Any]) -> tuple[int | None, int | None]:
    def total(*starts: str) -> int | None:
        counts = [count for name, count in usage.items() if name.startswith(starts) and type(count) is int]
        return sum(counts) if counts else None

    return total("input", "prompt"), total("output", "completion")
