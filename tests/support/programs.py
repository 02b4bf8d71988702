"""Programs that some tests need and that Python's packages do not bring."""

import os
import shutil

import pytest


def require(name):
    """The path of a program on PATH. Without it the test skips, or fails if CI_REQUIRE_PROGRAMS is set."""
    if path := shutil.which(name):
        return path
    if os.environ.get("CI_REQUIRE_PROGRAMS"):
        pytest.fail(f"{name} is not on PATH, and CI_REQUIRE_PROGRAMS is set", pytrace=False)
    pytest.skip(f"{name} is not on PATH; .ci/run shows how to get it")
