"""Deep Agents are LangGraph graphs, so LangGraph's hooks trace them. This row decides whether they may."""

from bagtag.integrations.patches import Patches


def install(patches: Patches) -> None:
    patches.find("deepagents:create_deep_agent")
