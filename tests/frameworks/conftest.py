import logging

import pytest

from tests.support.frameworks import FRAMEWORKS


@pytest.fixture(params=FRAMEWORKS, ids=lambda framework: framework.__name__)
def framework(request, bagtag_spans):
    return request.param


@pytest.fixture(autouse=True)
def _nothing_is_logged(caplog, request):
    yield
    noise = [
        record.getMessage()
        for record in caplog.get_records("call")
        if record.levelno >= logging.WARNING
        and record.name.startswith(("opentelemetry", "bagtag", "asyncio"))
    ]
    assert not noise or "caplog" in request.function.__code__.co_varnames, noise
