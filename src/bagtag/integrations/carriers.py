"""The descriptor that a carrier's class gets at its first run."""

from bagtag.compat.patching import Patches
from bagtag.context import carriers


def install(patches: Patches) -> None:
    patches.on_undo(carriers.release)
