"""Here a test that takes `framework` runs on all eight, and one that takes `newer` on the last four."""

import pytest

from tests.support.frameworks import FRAMEWORKS
from tests.support.more_frameworks import MORE_FRAMEWORKS, load

FIRST_FOUR = {framework.__name__: framework for framework in FRAMEWORKS}


@pytest.fixture(params=[*FIRST_FOUR, *MORE_FRAMEWORKS])
def framework(request, bagtag_spans):
    return FIRST_FOUR.get(request.param) or load(request.param)


@pytest.fixture(params=MORE_FRAMEWORKS)
def newer(request, bagtag_spans):
    return load(request.param)
