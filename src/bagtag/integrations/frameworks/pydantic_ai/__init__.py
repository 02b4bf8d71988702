"""PydanticAI."""

from bagtag.compat.patching import Patches
from bagtag.integrations.frameworks.pydantic_ai import direct, runs, steps, streams


def install(patches: Patches) -> None:
    runs.install(patches)
    streams.install(patches)
    steps.install(patches)
    patches.after_import("pydantic_ai.direct", lambda: direct.install(patches))
