"""The HTTP interface of a Jaeger whose older search is gone, in front of a real one that still has it.

The real server stores the spans and writes the OTLP JSON. This front applies the newer server's rules for
a search: its parameter names, its matching of attributes, and its 404 when nothing matches.
"""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

import httpx


def _spans(resourced):
    return [span for scoped in resourced.get("scopeSpans", ()) for span in scoped.get("spans", ())]


def _has(span, wanted):
    pairs = span.get("attributes", ())
    held = {pair["key"]: "".join(map(str, pair.get("value", {}).values())) for pair in pairs}
    return wanted.items() <= held.items()


def _search(real, query):
    first, last = query.get("query.startTimeMin"), query.get("query.startTimeMax")
    if not first or not last or first >= last:
        return 400, {"error": {"message": "query.startTimeMin must be before query.startTimeMax"}}
    older_names = {
        "query.service_name": query["query.serviceName"],
        "query.start_time_min": first,
        "query.start_time_max": last,
        "query.num_traces": 100_000,
        "query.raw_traces": query.get("query.rawTraces", "false"),
    }
    reply = real.get("/api/v3/traces", params=older_names)
    resources = reply.json()["result"]["resourceSpans"] if reply.status_code == 200 else []
    wanted = json.loads(query.get("query.attributes", "{}"))
    matching = [span["traceId"] for each in resources for span in _spans(each) if _has(span, wanted)]
    chosen = list(dict.fromkeys(matching))[: int(query.get("query.searchDepth", 100))]
    if not chosen:
        return 404, {"error": {"httpCode": 404, "message": "No traces found"}}
    kept = [each for each in resources if any(span["traceId"] in chosen for span in _spans(each))]
    return 200, {"result": {"resourceSpans": kept}}


@contextmanager
def current_jaeger(real_url):
    """Yields the front's address."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            url = urlsplit(self.path)
            if not url.path.startswith("/api/v3/"):
                status, body = 404, b"404 page not found"
            elif url.path == "/api/v3/traces":
                status, found = _search(real, dict(parse_qsl(url.query)))
                body = json.dumps(found).encode()
            else:
                reply = real.get(self.path)
                status, body = reply.status_code, reply.content
            self.send_response(status)
            self.send_header("content-length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *args):
            pass

    with httpx.Client(base_url=real_url) as real, ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
