"""The store's shortcuts for adding up give what the general rules give, for any shape of request."""

import random
from collections import Counter

import pytest

from bagtag import names, query
from tests.query.stories import Recording, ids


def random_request(r, chance, request_id):
    spans = []
    people = [ids(request_id, user, tenant="t") for user in chance.choice([["a"], ["a"], ["a", "b", None]])]
    for _ in range(chance.randint(1, 7)):
        parent = chance.choice([None, *spans, *spans])
        start = chance.randrange(20)
        times = start, start + chance.randrange(5), parent
        options = {"request": chance.choice(people), "error": chance.choice([*[None] * 6, KeyError()])}
        kind = chance.choice(["invoke_agent", "invoke_agent", "chat", "chat", "execute_tool", "GET"])
        if kind == "invoke_agent" and not options["error"]:
            options["outcome"] = chance.choice([*["completed"] * 5, "cancelled", "interrupted"])
        if chance.random() < (0.8 if kind == "chat" else 0.1):
            options["tokens"] = chance.randrange(3) * 150_000, chance.randrange(3)
        model = {names.REQUEST_MODEL: chance.choice(["gemini-2.5-pro", "unknown"])}
        spans.append(r.span(f"{kind} x", *times, attributes=model, **options))
    if chance.random() < 0.1:
        r.spans.remove(spans[0])


def test_usage_by_user_is_the_sum_of_what_find_lists(tmp_path):
    r, chance = Recording(), random.Random(0)
    for number in range(400):
        random_request(r, chance, f"req-{number}")
    url = r.save(tmp_path / "spans.db")
    found = query.search(url=url, limit=10**6)
    for row in query.usage("user", url=url):
        own = [each for each in found if each.user_id == row.key]
        times = sorted(each.duration.total_seconds() for each in own)
        assert (row.requests, row.failed) == (len(own), sum(each.outcome == "failed" for each in own))
        assert (row.p50, row.p95) == (times[len(times) // 2], times[len(times) * 95 // 100])
        assert row.input_tokens == sum(each.input_tokens for each in own)
        assert row.unpriced_calls == sum(each.unpriced_calls for each in own)
        assert row.cost == pytest.approx(sum(each.cost or 0 for each in own))
    for outcome, count in Counter(each.outcome for each in found).items():
        assert sum(row.requests for row in query.usage("day", outcome=outcome, url=url)) == count
        assert (
            sum(each.outcome == outcome for each in query.search(outcome=outcome, url=url, limit=999))
            >= count
        )
