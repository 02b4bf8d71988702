"""The agents of `tests.support.frameworks`, for the frameworks that need an environment of their own.

Each module imports its framework, so ask `load` for its class: it skips the test if that is not installed.
"""

from importlib import import_module

import pytest

MORE_FRAMEWORKS = {
    "OpenAIAgents": ("openai_agents", "agents"),
    "AgentFramework": ("agent_framework", "agent_framework"),
    "GoogleADK": ("google_adk", "google.adk"),
    "Strands": ("strands", "strands"),
}


def load(name):
    module, library = MORE_FRAMEWORKS[name]
    pytest.importorskip(library)
    return getattr(import_module(f"{__name__}.{module}"), name)
