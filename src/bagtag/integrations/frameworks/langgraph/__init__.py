"""LangGraph, and what is built on it: LangChain's `create_agent` and Deep Agents."""

from bagtag.compat.patching import Patches


def install(patches: Patches) -> None:
    # These import LangGraph, which calls this function, so the function must exist by then.
    from bagtag.integrations.frameworks.langgraph import checkpoints, graphs, nodes

    graphs.install(patches)
    nodes.install(patches)
    checkpoints.install(patches)
