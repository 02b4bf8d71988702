"""A host on loopback that keeps what it is sent. It has two names, so that one can be trusted."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

COMPLETION = {
    "id": "c-1",
    "object": "chat.completion",
    "created": 0,
    "model": "stand-in",
    "choices": [{"index": 0, "finish_reason": "stop", "message": {"role": "assistant", "content": "Hello"}}],
}


def members(header):
    """A baggage header as the W3C specification reads it, without any of bagtag's code."""
    pairs = (entry.partition(";")[0].partition("=") for entry in (header or "").split(",") if entry)
    return {name.strip(): unquote(value.strip()) for name, _, value in pairs}


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        """`/to/URL` redirects, `/chat/completions` plays a model vendor, and the rest returns the headers."""
        headers = {name.lower(): ",".join(self.headers.get_all(name)) for name in self.headers}
        body = self.rfile.read(int(headers.get("content-length", 0)))
        self.server.seen.append({"headers": headers, "body": body.decode()})
        reply = json.dumps(COMPLETION if self.path.endswith("/chat/completions") else headers).encode()
        self.send_response(307 if self.path.startswith("/to/") else 200)
        if self.path.startswith("/to/"):
            self.send_header("location", self.path.removeprefix("/to/"))
        self.send_header("content-type", "application/json")
        self.send_header("content-length", str(len(reply)))
        self.end_headers()
        self.wfile.write(reply)

    do_POST = do_GET

    def log_message(self, *args):
        pass


class Echo(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.seen = []
        self.by_name = f"http://localhost:{self.server_port}"
        self.by_address = f"http://127.0.0.1:{self.server_port}"

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()
        return self

    def __exit__(self, *error):
        self.shutdown()
        self.server_close()
