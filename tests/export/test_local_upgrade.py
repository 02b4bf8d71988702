"""A store of format 1 opens whole, before, during and after its upgrade."""

import sqlite3
import threading
from contextlib import closing
from pathlib import Path

import pytest

from bagtag import query
from bagtag.export.sinks.sqlite import schema
from bagtag.export.sinks.sqlite.writer import LocalExporter
from bagtag.query import progress
from bagtag.query.backends import sqlite
from tests.query.stories import Recording, ids
from tests.support.processes import eventually, run_python


@pytest.fixture
def path(tmp_path):
    with closing(sqlite3.connect(tmp_path / "spans.db")) as db:
        db.executescript(Path(__file__).with_name("local_format_1.sql").read_text())
    return tmp_path / "spans.db"


def value(path, sql):
    with closing(sqlite3.connect(path)) as db:
        return db.execute(sql).fetchone()[0]


def add_request(path):
    r = Recording()
    r.span("work", 0, 1, request=ids("new", "u-new"))
    r.save(path)


def assert_whole(path):
    url = str(path)
    story = query.lookup("req-1", url=url)
    assert (len(story.spans), story.summary.outcome, story.summary.input_tokens) == (10, "completed", 3970)
    assert [span.error for span in story.spans if span.error] == ["TimeoutError: orders took too long"]
    assert [len(span.links) for span in story.spans if span.links] == [1]
    assert query.lookup(story.spans[0].trace_id, url=url).spans == story.spans
    assert query.session("s-456", url=url).stories[0].spans == story.spans
    labels = {"user_id": "u-123", "tags": "beta", "tenant": "acme", "agent_id": "support"}
    [found] = query.search(**labels, outcome="resumed", until="2026-01-02", url=url)
    assert found.request_id == "req-1"
    [row] = query.usage("tenant", **labels, url=url)
    assert (row.key, row.requests, row.calls, row.input_tokens) == ("acme", 1, 2, 2550)


def test_reading_leaves_it_in_format_1(path):
    before = path.read_bytes()
    assert_whole(path)
    assert path.read_bytes() == before


def test_the_first_write_upgrades_it_and_catches_up(path):
    add_request(path)
    assert value(path, "PRAGMA user_version") == 2
    assert value(path, "SELECT count(*) FROM bundles WHERE stale") == 0
    assert_whole(path)
    assert query.lookup("new", url=str(path)).summary.user_id == "u-new"


@pytest.mark.parametrize("statements_done", [1, 5, len(schema.UPGRADES[1])])
def test_a_process_that_is_killed_while_upgrading_leaves_format_1(path, statements_done):
    code = """
        import os, sys
        from bagtag.export.sinks.sqlite import database, schema

        first, second = schema.UPGRADES
        schema.UPGRADES = first, (*second[: int(sys.argv[2])], "SELECT die()")
        store = database.Database(schema.Path(sys.argv[1]))
        store.run(lambda db: db.create_function("die", 0, lambda: os._exit(0)))
        store.run(lambda db: db.execute("PRAGMA cache_size = 1"))  # So that changes reach the log.
        store.write(lambda db: os._exit(1))
    """
    run_python(code, path, statements_done)
    assert value(path, "PRAGMA user_version") == 1
    assert_whole(path)
    add_request(path)
    assert_whole(path)


def test_all_that_an_older_release_stored_meanwhile_is_kept(path):
    """The older release is as it was: in each transaction it checks the format, and then inserts."""
    stored = []

    def write_as_format_1():
        with closing(sqlite3.connect(path, isolation_level=None, timeout=20)) as db:
            while True:
                with db:
                    db.execute("BEGIN IMMEDIATE")
                    if db.execute("PRAGMA user_version").fetchone()[0] > 1:
                        return
                    db.execute("INSERT INTO chunks SELECT 3, parent_key, spans FROM chunks WHERE rowid = 3")
                stored.append(1)
                threading.Event().wait(0.002)

    older = threading.Thread(target=write_as_format_1)
    older.start()
    eventually(lambda: len(stored) > 20)
    add_request(path)
    older.join()
    assert value(path, "SELECT count(*) FROM chunks") == 3 + len(stored) + 1
    assert value(path, "PRAGMA integrity_check") == "ok"
    assert_whole(path)


def test_usage_saves_a_large_backlog_with_progress_but_not_under_an_older_release(path, monkeypatch):
    monkeypatch.setattr(sqlite, "_LARGE_BACKLOG", 1)
    told = []
    monkeypatch.setattr(progress, "report", lambda doing, *counts: told.append(doing))
    with closing(sqlite3.connect(path)) as older_release:
        older_release.execute("SELECT * FROM bundles")
        unsaved = query.usage("user", url=str(path))
    assert (value(path, "PRAGMA user_version"), "Reading requests" in told) == (1, True)

    assert query.usage("user", url=str(path)) == unsaved
    assert value(path, "SELECT count(*) FROM bundles WHERE stale") == 0
    assert "Indexing the store, once" in told
    assert_whole(path)


def test_old_requests_make_way_first_once_it_is_full(path):
    exporter, r = LocalExporter(path, max_bytes=100_000), Recording()
    for i in range(300):
        exporter.export([r.span("work", i, i + 1, request=ids(f"new-{i}", "u-new"))])
    assert query.search(user_id="u-123", url=str(path)) == []
    assert [row.key for row in query.usage("user", url=str(path))] == ["u-new"]
