"""LangGraph, and what is built on it: LangChain's `create_agent` and Deep Agents."""

from bagtag.integrations.patches import Patches


def install(patches: Patches) -> None:
    from bagtag.integrations.langgraph import checkpoints, graphs

    graphs.install(patches)
    checkpoints.install(patches)
