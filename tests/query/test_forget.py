import os
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest
import zstandard

from bagtag import names, query
from bagtag.export.sinks.sqlite import schema
from bagtag.export.sinks.sqlite.chunks import decode
from bagtag.export.sinks.sqlite.writer import LocalExporter
from tests.query.stories import DAY, Recording, ids, refund


@pytest.fixture
def path(tmp_path):
    return tmp_path / "spans.db"


def left(path):
    found = query.search(url=str(path), since="2000-01-01", limit=10**6)
    return sorted(f"{each.request_id} {each.user_id}" for each in found)


def names_left(path):
    with closing(sqlite3.connect(path)) as db:
        return sorted(
            span.name for (chunk,) in db.execute("SELECT spans FROM chunks") for span in decode(chunk)
        )


def legible(folder):
    """The files' bytes, and whatever can be decompressed from them. Another process reads the files, since
    closing one here would drop this process's locks on it."""
    read = "import pathlib, sys; [sys.stdout.buffer.write(f.read_bytes()) for f in pathlib.Path().iterdir()]"
    data = subprocess.check_output([sys.executable, "-S", "-c", read], cwd=folder)
    found = [data]
    for piece in data.split(zstandard.FRAME_HEADER)[1:]:
        try:
            found.append(
                zstandard.ZstdDecompressor().decompressobj().decompress(zstandard.FRAME_HEADER + piece)
            )
        except zstandard.ZstdError:
            continue
    return b"".join(found)


def test_nothing_of_the_person_is_left_in_any_file_while_a_writer_has_it_open(path):
    exporter, r = LocalExporter(path), Recording()
    for i in range(300):
        who = "SECRET-user" if i % 3 == 0 else "other"
        server = r.span(f"GET /{who}", i, i + 1)
        r.span(f"SELECT {who}", i, i + 0.1, server)
        run = r.span(
            "invoke_agent a", i, i + 1, server, request=ids(f"{who}-{i}", who, f"s-{who}", tags=[who])
        )
        r.span(f"execute_tool {who}", i, i + 1, run, attributes={"filler": os.urandom(300).hex()})
        r.feedback(i + 2, run, "helpful", False, f"said {who}")
    r.span("login", 0, 1, attributes={names.USER_ID: "SECRET-user"})
    for first in range(0, len(r.spans), 7):
        exporter.export(r.spans[first : first + 7])
    assert b"SECRET" in legible(path.parent)

    assert query.forget(user_id="SECRET-user", url=str(path), dry_run=True) == 100
    assert len(left(path)) == 300
    assert query.forget(user_id=" SECRET-user", url=str(path)) == 100
    assert b"SECRET" not in legible(path.parent)
    assert len(names_left(path)) == 200 * 5
    assert [(row.key, row.requests) for row in query.usage("user", url=str(path))] == [("other", 200)]
    exporter.export([r.span("work", 0, 1, request=ids("later", "other"))])
    assert "later other" in left(path)


def test_what_the_size_limit_removed_earlier_is_wiped_too(path):
    exporter, r = LocalExporter(path, max_bytes=150_000), Recording()
    exporter.export([r.span("work", 0, 1, request=ids(f"a-{i}", "SECRET")) for i in range(100)])
    exporter.export([r.span("work", 0, 1, request=ids(f"b-{i}", "other")) for i in range(600)])
    assert query.forget(user_id="SECRET", url=str(path)) == 0
    assert b"SECRET" not in legible(path.parent)


def test_the_resumes_of_a_pause_go_with_it_but_a_pause_stays_without_its_resume(tmp_path):
    first, second = (refund(Recording()).save(tmp_path / name) for name in "ab")
    assert (query.forget(user_id="u-123", url=first), names_left(first)) == (2, [])
    assert (query.forget(user_id="u-900", url=second), left(second)) == (1, ["req-1 u-123"])
    assert len(names_left(second)) == 7


def test_a_chain_of_resumes_goes_and_other_children_stay(path):
    r = Recording()
    run = r.span("invoke_agent a", 0, 1, request=ids("r-0", "u-0"), outcome="interrupted")
    for n in (1, 2):
        request, paused_by = (
            ids(f"r-{n}", f"u-{n}", parent=f"r-{n - 1}"),
            {names.PAUSED_USER_ID: f"u-{n - 1}"},
        )
        options = {"mode": "resume", "link": run, "outcome": "interrupted", "attributes": paused_by}
        run = r.span("invoke_agent a", n * 9, n * 9 + 1, request=request, **options)
    r.span("invoke_agent b", 2, 3, request=ids("notice", "u-9", parent="r-0"))
    assert (query.forget(user_id="u-0", url=r.save(path)), left(path)) == (3, ["notice u-9"])


def test_another_user_of_the_same_id_or_trace_keeps_everything(path):
    r = Recording()
    batch = r.span("batch", 0, 9)
    for n, user in enumerate(("SECRET", "bob")):
        run = r.span("invoke_agent a", n * 2, n * 2 + 1, batch, request=ids("same", user, f"s-{user}"))
        r.span(f"GET {user}", n * 2, n * 2 + 1, run, request={})
        r.feedback(20, run, "stars", n, user)
    assert query.forget(user_id="SECRET", url=r.save(path)) == 1
    assert names_left(path) == ["GET bob", "batch", "feedback stars", "invoke_agent a"]
    assert [(row.key, row.requests) for row in query.usage("session", url=str(path))] == [("s-bob", 1)]
    assert b"SECRET" not in legible(path.parent)


def test_what_ran_before_the_user_was_identified_goes_too(path):
    r = Recording()
    r.span("invoke_agent triage", 0, 1, request=ids("r"))
    r.span("invoke_agent support", 2, 3, request=ids("r", "ann"))
    query.forget(user_id="ann", url=r.save(path))
    assert names_left(path) == []


@pytest.mark.parametrize(
    ("subject", "expected"),
    [
        ({"tenant": "acme"}, ["3 ann", "4 ann"]),
        ({"tenant": "acme", "user_id": "ann"}, ["2 bob", "3 ann", "4 ann"]),
        ({"tenant": 7}, ["1 ann", "2 bob", "3 ann"]),
        ({"before": "2026-01-05"}, ["3 ann", "4 ann"]),
        ({"before": "2026-01-05", "user_id": "bob"}, ["1 ann", "3 ann", "4 ann"]),
        ({"user_id": "an%"}, ["1 ann", "2 bob", "3 ann", "4 ann"]),
    ],
)
def test_a_request_must_meet_all_that_is_given(path, subject, expected):
    r = Recording()
    r.span("old probe", 0, 1)
    r.span("work", 0, 1, request=ids("1", "ann", tenant="acme"))
    r.span("work", 0, 1, request=ids("2", "bob", tenant="acme"))
    for day in (0, 9):
        r.span("work", day * DAY, day * DAY + 1, request=ids("3", "ann", tenant="globex"))
    r.span("work", 9 * DAY, 9 * DAY + 1, request=ids("4", "ann", tenant=7))
    assert query.forget(**subject, url=r.save(path)) == 4 - len(expected)
    assert left(path) == expected
    assert ("old probe" in names_left(path)) == (subject.keys() != {"before"})


def test_a_store_of_format_1_is_erased_from(path):
    with closing(sqlite3.connect(path)) as db:
        db.executescript((Path(__file__).parents[1] / "export" / "local_format_1.sql").read_text())
    assert (query.forget(user_id="u-123", url=str(path)), names_left(path)) == (2, [])
    assert b"u-123" not in legible(path.parent)


def test_a_reader_that_keeps_old_pages_alive_is_reported(path, monkeypatch):
    url = refund(Recording()).save(path)
    monkeypatch.setattr(schema, "BUSY_SECONDS", 0.2)
    with closing(sqlite3.connect(path, isolation_level=None)) as reader:
        reader.execute("BEGIN")
        reader.execute("SELECT * FROM bundles").fetchall()
        with pytest.raises(query.BackendError, match=r"may still be in the file.*again"):
            query.forget(user_id="u-123", url=url)
    assert query.forget(user_id="u-123", url=url) == 0
    assert b"u-123" not in legible(path.parent)


@pytest.mark.parametrize("subject", [{}, {"user_id": " "}, {"tenant": ""}, {"before": "2999-01-01"}])
def test_a_subject_that_would_match_everyone_is_refused(path, subject):
    with pytest.raises(ValueError, match=r"Say what|blank|future"):
        query.forget(**subject, url=refund(Recording()).save(path))
    assert len(left(path)) == 2


def test_with_no_store_none_is_made(path):
    assert (query.forget(user_id="u", url=str(path)), path.exists()) == (0, False)
