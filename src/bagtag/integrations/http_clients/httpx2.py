"""httpx2, which model vendors' clients and MCP use, is hooked as httpx is."""

from bagtag.compat.patching import Patches
from bagtag.integrations.http_clients import httpx


def install(patches: Patches) -> None:
    httpx.install(patches, "httpx2")
