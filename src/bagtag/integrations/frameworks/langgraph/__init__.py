"""LangGraph, and what is built on it: LangChain's `create_agent` and Deep Agents."""

from bagtag.compat.patching import Patches


def install(patches: Patches) -> None:
    # `bagtag.Agent` imports `checkpoints` through this package, and needs none of the hooks.
    from bagtag.integrations.frameworks.langgraph import checkpoints, graphs, nodes

    graphs.install(patches)
    nodes.install(patches)
    checkpoints.install(patches)
