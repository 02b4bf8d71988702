"""LangChain's chains, models, tools and retrievers. Its agents are graphs, and LangGraph's hooks run them.

`langchain_core` loads its modules one by one as they are used, and each is hooked when it has loaded.
"""

from bagtag.integrations.langchain import chains, models, neighbours, tools
from bagtag.integrations.patches import Patches


def install(patches: Patches) -> None:
    chains.install(patches)
    models.install(patches)
    tools.install(patches)
    neighbours.install(patches)
