"""Starts the desk, billing and the mailer on loopback, asks for a refund, and shows the request."""

import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

import httpx

import bagtag.cli

HERE = Path(__file__).parent


class Services(ExitStack):
    """Processes that stop at the end of the `with` block."""

    def __init__(self) -> None:
        super().__init__()
        self.folder = Path(self.enter_context(tempfile.TemporaryDirectory()))
        self.env = {**os.environ, "DESK_FOLDER": str(self.folder), "PYDANTIC_AI_NO_BANNER": "1"}
        self.processes: list[subprocess.Popen] = []

    def start(self, name: str, command: str) -> None:
        env = {**self.env, "OTEL_SERVICE_NAME": name}
        process = self.enter_context(subprocess.Popen([sys.executable, *command.split()], cwd=HERE, env=env))
        self.callback(process.terminate)
        self.processes.append(process)

    def serve(self, name: str) -> str:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        self.start(name, f"-m uvicorn {name}:app --host 127.0.0.1 --port {port} --log-level warning")
        return f"http://127.0.0.1:{port}"

    def wait_until(self, condition: Callable[[], bool], what: str) -> None:
        deadline = time.monotonic() + 120
        while not condition():
            if time.monotonic() > deadline or any(each.poll() is not None for each in self.processes):
                sys.exit(f"Gave up waiting for {what}. README.md in {HERE} lists what to install.")
            time.sleep(0.1)


def answers(url: str) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", httpx.URL(url).port)) == 0


def say(desk: httpx.Client, path: str, body: object, shown: str) -> str:
    print(f"customer> {shown}", flush=True)
    response = desk.post(path, json=body).raise_for_status()
    print(f"desk>     {response.text}", flush=True)
    return response.headers["X-Request-ID"]


def main() -> None:
    print("Starting the desk, billing and the mailer...", flush=True)
    with Services() as services:
        billing_url = services.env["BILLING_URL"] = services.serve("billing")
        desk_url = services.serve("desk")
        services.start("mailer", "-m celery --quiet --app mailer worker --pool solo")
        services.wait_until(lambda: answers(billing_url) and answers(desk_url), "the services to start")

        signed_in = {"Authorization": "Bearer example-token"}
        with httpx.Client(base_url=desk_url, headers=signed_in, timeout=60) as desk:
            complaint = "I was charged twice for order 7."
            request_id = say(desk, "/chat", complaint, complaint)
            say(desk, "/approve", True, "Yes.")
        services.wait_until((services.folder / "receipt.txt").exists, "the receipt")

    print(f"\n$ bagtag show {request_id}", flush=True)
    bagtag.cli.main(["show", request_id])


if __name__ == "__main__":
    main()
