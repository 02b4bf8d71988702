"""Every framework gives the same replies, chunks and errors with bagtag on as with it off."""

import asyncio

import pytest

import bagtag
from tests.support.frameworks import FRAMEWORKS, Carrier, call
from tests.support.more_frameworks import MORE_FRAMEWORKS, load


def broken(carrier):
    raise LookupError("no such order")


def outcome_of(agent, way):
    try:
        with bagtag.request(user_id="u"):
            result = call(agent, way, Carrier())
    except (Exception, asyncio.CancelledError) as error:
        return type(error), str(error)
    if isinstance(result, str):
        return result
    return [(type(chunk), agent.text_of(chunk)) for chunk in result]


@pytest.mark.parametrize("name", [*(each.__name__ for each in FRAMEWORKS), *MORE_FRAMEWORKS])
def test_results_are_the_same_with_bagtag_off_and_on(name, request):
    framework = {each.__name__: each for each in FRAMEWORKS}.get(name) or load(name)

    def outcomes():
        agents = [framework(), framework(broken)]
        return [outcome_of(agent, way) for agent in agents for way in ("run", "arun", "astream")]

    off = outcomes()
    spans = request.getfixturevalue("bagtag_spans")
    assert outcomes() == off
    assert len(spans.runs) == 6
