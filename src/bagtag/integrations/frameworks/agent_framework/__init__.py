"""Microsoft Agent Framework. It makes its own model and tool spans, which bagtag adopts."""

from bagtag.compat.patching import Patches
from bagtag.integrations.frameworks.agent_framework import agents, calls, workflows


def install(patches: Patches) -> None:
    agents.install(patches)
    workflows.install(patches)
    calls.install(patches)
