"""Google's Agent Development Kit. It makes its own model and tool spans, which bagtag adopts."""

from bagtag.compat.patching import Patches
from bagtag.integrations.frameworks.google_adk import calls, runs


def install(patches: Patches) -> None:
    runs.install(patches)
    calls.install(patches)
