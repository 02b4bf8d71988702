"""The OpenAI Agents SDK. It makes no OpenTelemetry spans, so bagtag makes them all.

Its trace processors are of no use here: they hear nothing once its tracing is off, which is how an
application stops the upload to OpenAI.
"""

from bagtag.compat.patching import Patches
from bagtag.integrations.frameworks.openai_agents import models, runs, states, tools


def install(patches: Patches) -> None:
    # Many applications have a package named `agents`, so the row waits for a module that only the SDK has.
    # The rest of the SDK is still being imported then.
    patches.after_import("agents", lambda: _install(patches))


def _install(patches: Patches) -> None:
    runs.install(patches)
    models.install(patches)
    tools.install(patches)
    states.install(patches)
