"""httpx2, which model vendors' clients and MCP use, is hooked as httpx is."""

from bagtag.integrations import httpx
from bagtag.integrations.patches import Patches


def install(patches: Patches) -> None:
    httpx.install(patches, "httpx2")
