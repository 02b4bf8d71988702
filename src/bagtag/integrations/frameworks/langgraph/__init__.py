"""LangGraph, and what is built on it: LangChain's `create_agent` and Deep Agents."""

from bagtag.compat.patching import Patches


def install(patches: Patches) -> None:
    from bagtag.integrations.frameworks.langgraph import checkpoints, graphs

    graphs.install(patches)
    checkpoints.install(patches)
