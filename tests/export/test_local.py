import os
import random
import sqlite3
import subprocess
import sys
import textwrap
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from opentelemetry.sdk.trace import Event, ReadableSpan

import bagtag.cli
from bagtag import guard, query
from bagtag.export.errors import Retry
from bagtag.export.sinks.sqlite import schema
from bagtag.export.sinks.sqlite.schema import StoreError
from bagtag.export.sinks.sqlite.writer import LocalExporter
from bagtag.settings import Settings
from tests.query.stories import Recording, ids, refund
from tests.support.processes import environment, eventually, run_python

PRELUDE = """
import os, sys
from bagtag.export.sinks.sqlite.writer import LocalExporter
from bagtag.export.sinks.sqlite.schema import StoreError
from tests.query.stories import Recording, ids

exporter = LocalExporter(sys.argv[1])

def write(request_id, **more):
    r = Recording()
    run = r.span("invoke_agent a", 0, 1, request=ids(request_id, **more))
    r.span("chat m", 0, 1, run)
    exporter.export(r.spans)
"""


@pytest.fixture
def path(tmp_path):
    return tmp_path / "data" / "spans.db"


@pytest.fixture
def exporter(path):
    exporter = LocalExporter(path)
    yield exporter
    exporter.shutdown()


def start(code, *args, **options):
    command = [sys.executable, "-c", PRELUDE + textwrap.dedent(code), *map(str, args)]
    return subprocess.Popen(command, env=environment(), **options)


def request(request_id, at=0, **more):
    r = Recording()
    run = r.span("invoke_agent a", at, at + 1, request=ids(request_id), **more)
    r.span("chat m", at, at + 1, run)
    return r.spans


def span_counts(path):
    return {
        found.request_id: found.span_count
        for found in query.search(url=str(path), limit=10**6, since="2000-01-01")
    }


def sql(path, script):
    with closing(sqlite3.connect(path)) as db:
        db.executescript(script)


def files(folder):
    return {file.name: (file.stat().st_mode, file.read_bytes()) for file in folder.iterdir()}


def test_the_default_path_is_in_the_data_folder_unless_one_is_named(monkeypatch, tmp_path):
    assert Settings().local_store.path.parts[-2:] == ("bagtag", "spans.db")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("BAGTAG_DB", " ~/mine.db ")
    assert Settings().local_store.path == LocalExporter().path == tmp_path / "mine.db"


def test_nothing_is_created_before_the_first_span(exporter, path):
    exporter.export([])
    assert query.search(url=str(path)) == []
    assert not path.parent.exists()


def test_the_folder_and_its_files_are_for_the_owner_only(exporter, path):
    exporter.export(request("a"))
    assert path.parent.stat().st_mode & 0o777 == 0o700
    modes = {file.name: file.stat().st_mode & 0o777 for file in path.parent.iterdir()}
    assert modes == {"spans.db": 0o600, "spans.db-wal": 0o600, "spans.db-shm": 0o600}


def test_an_empty_file_with_an_odd_name_becomes_a_private_store(tmp_path):
    path = tmp_path / "my spans?mode=ro#%20é.db"
    path.touch(0o644)
    refund(Recording()).save(path)
    assert path.stat().st_mode & 0o777 == 0o600
    assert set(span_counts(path)) == {"req-1", "req-2"}


def test_odd_attribute_values_do_not_cost_the_batch(exporter, path):
    values = {"nan": float("nan"), "surrogate": "\ud800", "nul": "a\0b", "list": (1, 2), "bytes": b"\xff"}
    exporter.export(request("a", attributes=values | {"user.id": "\udcff"}))
    stored = query.lookup("a", url=str(path)).spans
    [attributes] = [span.attributes for span in stored if span.name == "invoke_agent a"]
    assert [attributes[name] for name in ("nan", "surrogate", "nul", "list")] == [
        "NaN",
        "\ud800",
        "a\0b",
        [1, 2],
    ]
    assert len(stored) == 2


def test_a_burst_from_several_threads_loses_nothing(exporter, path):
    r = Recording()
    for i in range(20_000):
        r.span("work", i, i + 1, request=ids(f"req-{i % 1000}"))
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(exporter.export, (r.spans[i : i + 512] for i in range(0, 20_000, 512))))
    assert span_counts(path) == {f"req-{i}": 20 for i in range(1000)}


def test_processes_that_start_together_share_one_new_store(path):
    code = """
        print(flush=True)
        sys.stdin.read()
        for i in range(50):
            write(f"{sys.argv[2]}-{i}")
            write("shared")
    """
    writers = [start(code, path, n, stdin=subprocess.PIPE, stdout=subprocess.PIPE) for n in range(4)]
    for writer in writers:
        writer.stdout.readline()
    for writer in writers:
        writer.stdin.close()
    while any(writer.poll() is None for writer in writers):
        assert all(count % 2 == 0 for count in span_counts(path).values())
    assert [writer.returncode for writer in writers] == [0] * 4
    assert span_counts(path) == {f"{n}-{i}": 2 for n in range(4) for i in range(50)} | {"shared": 400}


def test_forked_children_keep_writing_after_their_parent_has_closed_the_store(path):
    code = """
        write("before")
        closed, tell = os.pipe()
        for n in range(3):
            if os.fork() == 0:
                os.close(tell)
                write(f"early-{n}")
                os.read(closed, 1)
                write(f"late-{n}")
                os._exit(0)
        write("after")
        exporter.shutdown()
        os.close(tell)
        assert [os.wait()[1] for _ in range(3)] == [0, 0, 0]
    """
    assert start(code, path).wait() == 0
    children = [f"{when}-{n}" for when in ("early", "late") for n in range(3)]
    assert span_counts(path) == dict.fromkeys(["before", "after", *children], 2)


def test_a_killed_writer_leaves_whole_batches_and_a_store_that_works(exporter, path):
    writer = start("for i in range(10**9): write(f'req-{i}')", path)
    try:
        eventually(lambda: len(query.search(url=str(path), limit=100)) == 100)
    finally:
        writer.kill()
        writer.wait()
    counts = span_counts(path)
    assert counts == {f"req-{i}": 2 for i in range(max(len(counts), 100))}
    exporter.export(request("next"))
    assert span_counts(path) == counts | {"next": 2}


def test_the_cap_removes_the_oldest_requests_whole(path):
    exporter = LocalExporter(path, max_bytes=200_000)
    for i in range(300):
        # Each request arrives in two batches, and one of them stays active throughout.
        for span in request(f"req-{i}", at=i, attributes={"filler": os.urandom(800).hex()}):
            exporter.export([span])
        if i % 20 == 0:
            exporter.export(request("active", at=i))
        exporter.export([Recording().span("health check", i, i)])
    exporter.shutdown()
    counts = span_counts(path)
    assert counts.pop("active") == 30
    assert 50 < len(counts) < 200
    assert counts == {f"req-{i}": 2 for i in range(300 - len(counts), 300)}
    assert path.stat().st_size < 220_000


def test_deleting_the_store_under_a_running_program_starts_a_new_one(exporter, path):
    exporter.export(request("old"))
    path.unlink()
    exporter.export(request("new"))
    assert span_counts(path) == {"new": 2}


def newer(path):
    refund(Recording()).save(path)
    sql(path, "PRAGMA user_version = 3")


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (newer, "from a newer bagtag"),
        (lambda path: sql(path, "CREATE TABLE orders (id)"), "not a bagtag store"),
        (lambda path: sql(path, "PRAGMA journal_mode = WAL; CREATE TABLE orders (id)"), "not a bagtag store"),
        (lambda path: path.write_text("my notes\n" * 200), "not a bagtag store"),
        (lambda path: path.write_text("x"), "not a bagtag store"),
    ],
)
def test_a_newer_or_foreign_file_is_refused_and_left_untouched(exporter, path, make, message):
    path.parent.mkdir()
    make(path)
    before = files(path.parent)
    with pytest.raises(StoreError, match=message):
        exporter.export(request("a"))
    with pytest.raises(query.BackendError, match=message):
        query.lookup("req-1", url=str(path))
    assert files(path.parent) == before


def test_a_writer_stops_when_a_newer_version_upgrades_the_store(exporter, path):
    exporter.export(request("a"))
    sql(path, "PRAGMA user_version = 3")
    with pytest.raises(StoreError, match="from a newer bagtag"):
        exporter.export(request("b"))


def test_a_path_that_cannot_be_written_names_the_file_and_the_fix(tmp_path):
    (tmp_path / "file").touch()
    for path in (tmp_path, tmp_path / "file" / "spans.db"):
        with pytest.raises(StoreError, match="set BAGTAG_DB") as raised:
            LocalExporter(path).export(request("a"))
        assert str(path) in str(raised.value)


def test_a_full_disk_fails_one_batch_and_no_later_one(path):
    code = """
        import resource
        write("before")
        limit = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limit[1]))
        try:
            write("lost", filler=os.urandom(200_000).hex())
        except StoreError as error:
            assert "cannot write to" in str(error)
        resource.setrlimit(resource.RLIMIT_FSIZE, limit)
        write("after")
    """
    assert start(code, path).wait() == 0
    assert span_counts(path) == {"before": 2, "after": 2}


def test_reading_changes_nothing_and_leaves_nothing(path):
    url = refund(Recording()).save(path)
    before = files(path.parent)
    assert len(query.lookup("req-1", url=url).spans) == 10
    assert files(path.parent) == before


def test_a_read_only_store_can_be_read():
    done = run_python("""
        import os, pathlib, tempfile
        from bagtag import query
        from bagtag.query.backends import sqlite
        from tests.query.stories import Recording, refund

        story = refund(Recording())
        if os.getuid() == 0:
            os.setuid(65534)  # File modes do not hold root back.
        with tempfile.TemporaryDirectory(dir="/tmp") as folder:
            url = story.save(pathlib.Path(folder, "spans.db"))
            for path, mode in ((url, 0o400), (folder, 0o500)):
                os.chmod(path, mode)
                print(len(query.lookup("req-1", url=url).spans), os.listdir(folder))
    """)
    assert done.stdout == "10 ['spans.db']\n" * 2


def test_a_damaged_store_is_a_back_end_error(path):
    url = refund(Recording()).save(path)
    sql(path, "UPDATE chunks SET spans = x'00'")
    with pytest.raises(query.BackendError, match="Cannot read the local store"):
        query.lookup("req-1", url=url)
    os.truncate(path, 5000)
    with pytest.raises(query.BackendError, match="Cannot read the local store"):
        query.search(url=url)


def test_a_locked_store_holds_up_no_fork_and_loses_nothing(exporter, path):
    exporter.export(request("before"))
    hold = (
        "import sqlite3; db = sqlite3.connect(sys.argv[1]); db.execute('BEGIN IMMEDIATE'); print(); input()"
    )
    with start(hold, path, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as holder:
        eventually(lambda: is_locked(path))
        writing = threading.Thread(target=exporter.export, args=(request("during"),))
        writing.start()
        subprocess.run(["true"], preexec_fn=lambda: None, check=True)  # This runs the fork hooks.
        assert writing.is_alive()
        holder.communicate(b"\n")
    writing.join()
    assert span_counts(path) == {"before": 2, "during": 2}


def is_locked(path):
    try:
        with closing(sqlite3.connect(path, timeout=0)) as db:
            db.execute("BEGIN IMMEDIATE")
    except sqlite3.OperationalError:
        return True
    return False


def test_a_lock_that_outlasts_the_wait_asks_for_a_retry(exporter, path, monkeypatch):
    exporter.export(request("a"))
    monkeypatch.setattr(schema, "BUSY_SECONDS", 0)
    with closing(sqlite3.connect(path)) as db:
        db.execute("BEGIN IMMEDIATE")
        with pytest.raises(StoreError, match="locked") as raised:
            exporter.export(request("b"))
    assert raised.value.retry is Retry.UNTIL_DELIVERED
    exporter.export(request("b"))
    assert span_counts(path) == {"a": 2, "b": 2}


def filler(size):
    return {"filler": os.urandom(size).hex()}


def test_the_cap_holds_for_any_mix_of_sizes_and_removes_no_more_than_it_must(path):
    exporter, chance = LocalExporter(path, max_bytes=400_000), random.Random(1)
    for i in range(150):
        exporter.export(request(f"req-{i}", at=i, attributes=filler(chance.choice([10, 10, 500, 60_000]))))
        assert used_bytes(path) <= 400_000
        assert i < 30 or used_bytes(path) > 250_000
    exporter.export(request("too large", attributes=filler(500_000)))
    assert used_bytes(path) <= 400_000
    assert "req-149" in span_counts(path)


def used_bytes(path):
    with closing(sqlite3.connect(path)) as db:
        pages, free = db.execute("SELECT * FROM pragma_page_count, pragma_freelist_count").fetchone()
    return (pages - free) * 4096


def test_an_endless_request_loses_its_own_start_and_not_the_other_requests(path):
    exporter, r = LocalExporter(path, max_bytes=400_000), Recording()
    exporter.export(request("other"))
    for i in range(400):
        exporter.export([r.span(f"step {i}", i, i + 1, request=ids("endless"), attributes=filler(3000))])
    assert used_bytes(path) <= 400_000
    kept = [span.name for span in query.lookup("endless", url=str(path)).spans]
    assert 30 < len(kept) < 100
    assert kept == [f"step {i}" for i in range(400 - len(kept), 400)]
    assert span_counts(path)["other"] == 2


def test_after_the_clock_goes_back_the_newest_writes_are_still_the_ones_kept(path):
    exporter = LocalExporter(path, max_bytes=200_000)
    for i in range(200):
        exporter.export(request(f"req-{i}", at=i if i < 100 else i - 10**6, attributes=filler(2000)))
    assert {f"req-{i}" for i in range(180, 200)} <= span_counts(path).keys()


@pytest.mark.parametrize(
    "odd",
    [
        {"start_time": 10**30, "end_time": 10**31},
        {"start_time": -5, "end_time": 1.5},
        {"start_time": 10**18, "end_time": 5},
        {"name": None},
        {"events": [Event(None, {"a": b"\xff"}, 10**30)]},
        {"attributes": {"bagtag.tags": 7, "user.id": ("a", "b"), "bagtag.more_metadata": "[" * 5000}},
        {"attributes": {"gen_ai.operation.name": ("chat",), "bagtag.run.outcome": ("x",)}},
        {"attributes": {"gen_ai.usage.input_tokens": 10**5000, "gen_ai.request.model": "\ud800"}},
        {"attributes": {"gen_ai.usage.input_tokens": 10**4400}},
        {"attributes": {"gen_ai.usage.input_tokens": 2**63, "gen_ai.usage.output_tokens": float("nan")}},
        {"context": None},
    ],
)
def test_one_odd_span_costs_at_most_itself(exporter, path, monkeypatch, odd):
    monkeypatch.setattr(guard, "strict", False)
    spans = request("a") + request("b")
    fields = {"name": "odd", "context": Recording().span("odd", 0, 1).context, "parent": spans[0].context}
    fields |= {"start_time": spans[0].start_time, "end_time": spans[0].end_time} | odd
    fields["attributes"] = ids("a") | odd.get("attributes", {})
    exporter.export([ReadableSpan(**fields), *spans])
    assert len(query.lookup("a", url=str(path)).spans) >= 2
    assert span_counts(path)["b"] == 2
    assert sum(row.requests for row in query.usage("day", url=str(path))) >= 2
    for arguments in (["find"], ["show", "a"], ["show", "a", "--json"]):
        with pytest.raises(SystemExit) as exited:
            bagtag.cli.main([*arguments, "--url", str(path)])
        assert exited.value.code == 0
