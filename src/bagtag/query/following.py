"""Watches a back end for requests that are new or have changed."""

import time
from collections.abc import Iterator
from dataclasses import replace

from bagtag.analysis.summary import Summary
from bagtag.guard import logger
from bagtag.query.backends.sqlite import LocalReader
from bagtag.query.matching import find, matches
from bagtag.query.model import BackendError, Filters
from bagtag.query.reader import opened

LOCAL_PAUSE_SECONDS = 0.25
REMOTE_PAUSE_SECONDS = 15.0
"""Langfuse's cloud allows a whole organisation 30 calls a minute."""

_REMOTE_PAGE = 50
_REMEMBERED = 50_000


def follow(filters: Filters, source: str, url: str | None) -> Iterator[list[Summary]]:
    """The latest matches, and then for ever what each look at the back end finds. Oldest come first."""
    seen: dict[object, object] = {}
    with opened(source, url) as reader:
        if isinstance(reader, LocalReader):
            looks = _local_looks(reader, filters, reader.last_write())
            latest = find(reader, filters)
        else:
            looks = _remote_looks(replace(filters, limit=max(filters.limit, _REMOTE_PAGE)), source, url)
            latest = next(looks)
        yield _changed(latest, seen)[-filters.limit :]
        for found in looks:
            yield _changed(found, seen)


def _local_looks(reader: LocalReader, filters: Filters, position: int) -> Iterator[list[Summary]]:
    while True:
        # An open reader keeps the log from being emptied, which `forget` waits for.
        reader.close()
        time.sleep(LOCAL_PAUSE_SECONDS)
        reader.reopen()
        candidates = list(reader.written_since(position, filters))
        position = reader.last_write()
        found = [match.summary for match in matches(reader, filters, candidates)]
        reader.close()
        yield found


def _remote_looks(filters: Filters, source: str, url: str | None) -> Iterator[list[Summary]]:
    has_answered = False
    while True:
        try:
            with opened(source, url) as reader:
                found = find(reader, filters)
        except BackendError as error:
            if not has_answered:
                raise
            logger.warning("%s; trying again", error)
        else:
            has_answered = True
            yield found
        time.sleep(REMOTE_PAUSE_SECONDS)


def _changed(found: list[Summary], seen: dict[object, object]) -> list[Summary]:
    changed = []
    for summary in sorted(found, key=lambda summary: summary.start):
        # A run that is still going is told once, and not again with each of its steps.
        end = None if summary.outcome == "unfinished" else summary.end
        key, state = (summary.request_id, summary.user_id), (summary.outcome, end, summary.feedback)
        if seen.pop(key, None) != state:
            changed.append(summary)
        seen[key] = state
    while len(seen) > _REMEMBERED:
        del seen[next(iter(seen))]
    return changed
