"""Saved contexts."""

from bagtag.compat.patching import Patches


def install(patches: Patches) -> None:
    pass
