"""The queues and threads that every sink shares, with a function in place of a server."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from bagtag.export import batch, retries
from bagtag.export.errors import ExportError, Retry
from bagtag.export.sink import Sink
from bagtag.settings.export import Batching
from tests.support.processes import eventually

NEVER = 3600


@pytest.fixture
def new_sink():
    made = []

    def new(threads=1, **batching):
        made.append(Sink("test", "the test", Batching(**batching), threads))
        return made[-1]

    yield new
    for sink in made:
        sink.close()


@pytest.fixture
def hang():
    released = threading.Event()
    yield lambda items: released.wait()
    released.set()


def flushed(sink):
    deadline = time.monotonic() + 60
    return sink.flush(deadline).wait(deadline)


def refuse(items):
    raise ExportError("it is down", retry=Retry.UNTIL_DELIVERED)


def test_many_threads_adding_to_many_queues_lose_and_mix_nothing(new_sink):
    sink = new_sink(threads=8, delay=0.001, max_batch=7)
    received = [[] for _ in range(300)]
    queues = [sink.new_queue(each.extend) for each in received]

    def add(thread):
        for number, queue in enumerate(queues):
            for _ in range(10):
                queue.add_lazily(number, lambda item: (item, 10))
        return flushed(sink)

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(add, range(4)))
    assert received == [[number] * 40 for number in range(300)]
    assert (sink.delivered, sink.pending) == (12_000, 0)
    assert sum(thread.name == "bagtag-export-test" for thread in threading.enumerate()) <= 8


def test_queues_that_hang_or_fail_hold_up_no_other(new_sink, hang):
    sink, received, tried = new_sink(threads=4, delay=0), [], set()

    def fail_then_hang(items):
        if items[0] not in tried:
            tried.add(items[0])
            refuse(items)
        hang(items)

    for number in range(20):
        sink.new_queue(fail_then_hang).add(number, 1)
    sink.new_queue(hang).add("first", 1)
    eventually(lambda: len(tried) == 20)
    healthy = sink.new_queue(received.extend)
    for count in range(1, 8):
        healthy.add("span", 1)
        eventually(lambda: len(received) == count)  # noqa: B023
    assert sink.is_failing


@pytest.mark.parametrize("queues", [1, 500])
def test_the_memory_limit_holds_when_large_items_follow_small_ones(new_sink, queues):
    sink = new_sink(threads=min(queues, 16))
    down = [sink.new_queue(refuse) for _ in range(queues)]
    for number in range(1000):
        down[number % queues].add("small", 10)
    for number in range(1000):
        down[number % queues].add_lazily("large", lambda item: (item, 1_000_000))
    assert 220 <= sink.pending - 1000 <= 256
    assert sink.pending + sink.dropped == 2000


def test_a_queue_in_an_outage_leaves_room_for_the_others(new_sink):
    sink, received = new_sink(threads=4, delay=0), []
    down = sink.new_queue(refuse)
    down.add("first", 1)
    eventually(lambda: down.is_slow)
    for _ in range(3000):
        down.add("stuck", 100_000)
    assert sink.dropped
    sink.new_queue(received.extend).add("span", 100_000)
    eventually(lambda: received)


def test_a_sender_that_raises_anything_costs_only_that_batch(new_sink, caplog):
    def send(items):
        if items == ["odd"]:
            raise SystemExit

    sink = new_sink(max_batch=1)
    queue = sink.new_queue(send)
    for item in ("a", "odd", "b"):
        queue.add(item, 1)
    assert not flushed(sink)
    assert (sink.delivered, sink.failed) == (2, 1) and "SystemExit" in caplog.text


def test_an_item_that_cannot_be_prepared_costs_only_itself(new_sink, caplog):
    sink, received = new_sink(delay=NEVER), []
    queue = sink.new_queue(received.extend)
    for text in ("1", "odd", "2"):
        queue.add_lazily(text, lambda text: (int(text), 1))
    assert not flushed(sink)
    assert (received, sink.failed, sink.pending) == ([1, 2], 1, 0) and "ValueError" in caplog.text


def test_a_flush_waits_for_an_item_that_another_thread_is_preparing(new_sink):
    sink, received, begun = new_sink(delay=NEVER), [], threading.Event()
    queue = sink.new_queue(received.extend)
    queue.add_lazily("slow", lambda item: (begun.set(), time.sleep(0.05), (item, 1))[-1])
    threading.Thread(target=queue.add, args=["other", 1]).start()
    begun.wait()
    assert flushed(sink) and "slow" in received


def test_a_finished_request_is_sent_at_once_only_after_a_quiet_time(new_sink, monkeypatch):
    monkeypatch.setattr(batch, "QUIET_SECONDS", NEVER)
    sink, received = new_sink(delay=NEVER), []
    queue = sink.new_queue(received.extend)
    queue.add("first", 1)
    time.sleep(0.15)
    assert received == []
    sink.request_finished(time.monotonic())
    eventually(lambda: received)

    queue.add("busy", 1)
    sink.request_finished(time.monotonic())
    time.sleep(0.15)
    assert received == ["first"]


def test_a_span_that_ends_just_after_its_request_is_sent_at_once_too(new_sink):
    sink, received = new_sink(delay=NEVER), []
    sink.request_finished(time.monotonic() + 60)  # So that no pause of this machine can be too long.
    sink.new_queue(received.extend).add("the server's span", 1)
    eventually(lambda: received)


def test_the_pauses_of_an_outage_grow_and_differ():
    assert len({retries.pause_after(3) for _ in range(10)}) == 10
    assert retries.pause_after(1) <= 0.1 < retries.pause_after(4) < retries.pause_after(10**6) <= 5


def test_a_wait_that_nobody_hears_of_does_not_excuse_a_loss(new_sink):
    def send(items):
        if items == ["odd"]:
            raise ExportError("it is odd")

    sink = new_sink()
    queue = sink.new_queue(send)
    for item in ("odd", "good"):
        queue.add(item, 1)
        deadline = time.monotonic() + 60
        assert sink.flush(deadline, reports=False).wait(deadline)
    assert not flushed(sink)
