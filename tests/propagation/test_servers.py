"""Many users over kept-alive connections to real servers."""

import json
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection

import pytest

from tests.support.processes import free_port, serving

USERS = 500
CONNECTIONS = 20
SERVERS = {
    "uvicorn": "uvicorn --factory tests.support.services:fastapi_app --host 127.0.0.1 --port {} "
    "--no-access-log --timeout-keep-alive 120",
    "gunicorn": "gunicorn tests.support.services:flask_app() --bind 127.0.0.1:{} --threads 4 "
    "--keep-alive 120 --no-control-socket",
}


def user_of(number):
    return None if number % 7 == 0 else f"u-{number % USERS}"


def send(port, numbers):
    with closing(HTTPConnection("127.0.0.1", port)) as connection:
        connection.connect()
        socket = connection.sock
        for number in numbers:
            user = user_of(number)
            headers = {"x-request-id": f"r-{number}", "baggage": "user.id=claimed"}
            # A large body makes uvicorn pause reading, and resume it from inside the request.
            body = b"x" * (200_000 if number % 97 == 0 else 0)
            path = "/sync" if number % 3 == 0 and not body else "/async"
            connection.request("POST", path, body, headers | ({"x-user": user} if user else {}))
            response = connection.getresponse()
            assert (response.read().decode(), response.headers["x-request-id"]) == (user or "", f"r-{number}")
        assert connection.sock is socket


@pytest.mark.parametrize(("server", "count"), [("uvicorn", 10_000), ("gunicorn", 2_000)])
def test_no_span_or_log_line_has_the_wrong_user(server, count, tmp_path):
    port, record = free_port(), tmp_path / "record"
    with (
        serving(*SERVERS[server].format(port).split(), port=port, RECORD=record),
        ThreadPoolExecutor(CONNECTIONS) as pool,
    ):
        list(pool.map(lambda first: send(port, range(first, count, CONNECTIONS)), range(CONNECTIONS)))

    lines = [json.loads(line) for line in record.read_text().splitlines()]
    wrong = [line for line in lines if not line[1] or line[2] != user_of(int(line[1].removeprefix("r-")))]
    assert not wrong
    counts = Counter(name if kind == "span" else kind for kind, _, _, name in lines)
    assert counts["work"] == counts["log"] == count
    assert len({user for _, _, user, _ in lines} - {None}) == USERS
