"""Deep Agents are LangGraph graphs, so LangGraph's hooks trace them. This row decides whether they may."""

from bagtag.compat.patching import Patches


def install(patches: Patches) -> None:
    patches.find("deepagents:create_deep_agent")
