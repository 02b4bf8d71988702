"""PydanticAI."""

from bagtag.compat.patching import Patches
from bagtag.integrations.frameworks.pydantic_ai import embeddings, models, runs, streams, tools


def install(patches: Patches) -> None:
    runs.install(patches)
    streams.install(patches)
    models.install(patches)
    embeddings.install(patches)
    tools.install(patches)
