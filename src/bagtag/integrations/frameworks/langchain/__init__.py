"""LangChain's chains, models, tools and retrievers. Its agents are graphs, and LangGraph's hooks run them.

`langchain_core` loads its modules one by one as they are used, and each is hooked when it has loaded.
"""

from bagtag.compat.patching import Patches
from bagtag.integrations.frameworks.langchain import chains, embeddings, models, other_tracers, prompts, tools


def install(patches: Patches) -> None:
    chains.install(patches)
    prompts.install(patches)
    models.install(patches)
    embeddings.install(patches)
    tools.install(patches)
    other_tracers.install(patches)
