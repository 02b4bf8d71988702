"""An ASGI app on a real uvicorn in this process, so that a test can see its spans."""

import socket
import threading
from contextlib import contextmanager

import uvicorn

from tests.support.processes import eventually


@contextmanager
def live(app):
    """Gives the server's `host:port`. When the block ends, every request has finished."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        server = uvicorn.Server(uvicorn.Config(app, log_config=None, lifespan="off", access_log=False))
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        eventually(lambda: server.started)
        try:
            yield f"127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            thread.join(60)
