"""A stand-in for a Langfuse server, version 4 or 3, that answers queries about the spans sent to it.

It keeps what the real server keeps, in the same shapes: times to the millisecond, no links or events, a
tool's name in place of its span's, and attributes as text inside the metadata. Replies of version 4 are built
from the SDK's response types. The SDK has none for the traces of version 3.
"""

import base64
import json
from datetime import UTC, datetime, timedelta
from urllib.parse import parse_qsl, urlsplit

from langfuse.api import ObservationsV2Meta, ObservationsV2Response, ObservationV2

from tests.support.langfuse_ingest import LangfuseIngest

METADATA = "langfuse.trace.metadata."
INPUTS = ("langfuse.observation.input", "gen_ai.input.messages", "gen_ai.tool.call.arguments")
OUTPUTS = ("langfuse.observation.output", "gen_ai.output.messages", "gen_ai.tool.call.result")
FIELDS = {
    "core": ("id", "traceId", "startTime", "endTime", "projectId", "parentObservationId", "type"),
    "basic": ("name", "level", "statusMessage", "userId", "sessionId"),
    "io": ("input", "output"),
    "metadata": ("metadata",),
    "model": ("model",),
    "usage": ("usageDetails",),
}


def _text(value):
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return value if isinstance(value, str) else json.dumps(value, separators=",:", ensure_ascii=False)


def _parsed(text):
    try:
        return json.loads(text, parse_constant=str)
    except ValueError:
        return text


def _time(nanoseconds):
    return datetime.fromtimestamp(0, UTC) + timedelta(milliseconds=nanoseconds // 10**6)


def _observation(span):
    held = span["attributes"]

    def first(*names):
        return next((held[name] for name in names if held.get(name)), None)

    kept = {k: _text(v) for k, v in held.items() if k not in INPUTS + OUTPUTS and not k.startswith(METADATA)}
    usage = {kind: held.get(f"gen_ai.usage.{kind}_tokens") for kind in ("input", "output")}
    return {
        "id": span["span_id"],
        "traceId": span["trace_id"],
        "parentObservationId": span["parent_span_id"],
        "projectId": "project",
        "type": held.get("langfuse.observation.type", "span").upper(),
        "name": held.get("gen_ai.tool.name") or span["name"],
        "startTime": _time(span["start"]),
        "endTime": _time(span["end"]),
        "level": "ERROR" if span["status"] == "error" else "DEFAULT",
        "statusMessage": first("langfuse.observation.status_message") or span["status_message"],
        "userId": first("langfuse.user.id", "user.id"),
        "sessionId": first("langfuse.session.id", "session.id", "gen_ai.conversation.id"),
        "tags": held.get("langfuse.trace.tags", []),
        "input": first(*INPUTS),
        "output": first(*OUTPUTS),
        "model": first("gen_ai.response.model", "gen_ai.request.model"),
        "usageDetails": {kind: count for kind, count in usage.items() if count},
        "traceMetadata": {
            k.removeprefix(METADATA): _text(v) for k, v in held.items() if k.startswith(METADATA)
        },
        "sections": {"resourceAttributes": span["resource"]}
        | ({} if span["scope"] == "langfuse-sdk" else {"attributes": kept}),
    }


def _meets(row, condition):
    have, wanted = row[condition["column"]], condition["value"]
    match condition["type"], condition["operator"]:
        case "string", "=":
            return have == wanted
        case "stringOptions", "any of":
            return have in wanted
        case "arrayOptions", "any of":
            return bool(set(have) & set(wanted))
        case "stringObject", "=":
            return have.get(condition["key"]) == wanted
        case "stringObject", "contains":
            return wanted in have.get(condition["key"], "")
    raise AssertionError(f"Langfuse has no such condition: {condition}")


def _select(rows, query, time, bound):
    since, conditions = datetime.fromisoformat(query[bound]), json.loads(query.get("filter", "[]"))
    rows = [row for row in rows if row[time] >= since and all(_meets(row, c) for c in conditions)]
    return sorted(rows, key=lambda row: (row[time], row["id"]), reverse=True)


class LangfuseServer(LangfuseIngest):
    """`queries` holds the path and parameters of each query.

    Set `page_size` to cap pages, `awkward` to get repeated rows and empty pages, and `widest` to the longest
    stretch of time that it agrees to search. `interfere(path, query)` may return a status and headers.
    """

    def __init__(self, version=4):
        super().__init__()
        self.version = version
        self.queries = []
        self.page_size = 1000
        self.awkward = False
        self.widest = None
        self.interfere = lambda path, query: None

    def __enter__(self):
        super().__enter__()
        server = self

        def do_get(handler):
            url = urlsplit(handler.path)
            status, headers, body = server._get(url.path, dict(parse_qsl(url.query)), handler.headers)
            body = body if isinstance(body, str) else json.dumps(body, default=datetime.isoformat)
            handler.send_response(status)
            for name, value in {"content-length": len(body.encode()), **headers}.items():
                handler.send_header(name, str(value))
            handler.end_headers()
            handler.wfile.write(body.encode())

        self._server.RequestHandlerClass.do_GET = do_get
        return self

    def _get(self, path, query, headers):
        self.queries.append((path, query))
        keys = base64.b64encode(f"{self.public_key}:{self.secret_key}".encode()).decode()
        if headers.get("authorization") != f"Basic {keys}":
            return 401, {}, {"message": "Invalid credentials"}
        if reply := self.interfere(path, query):
            return *reply, {"message": "Not now"}
        rows = [_observation(span) for span in self.spans]
        match self.version, path.removeprefix("/api/public/").split("/"):
            case 4, ["v2", "observations"]:
                since = datetime.fromisoformat(query["fromStartTime"])
                if self.widest and datetime.now(UTC) - since > self.widest:
                    return 422, {}, {"message": "Narrow the time range"}
                return 200, {}, self._observations_v4(rows, query)
            case 3, ["traces"]:
                return (
                    200,
                    {},
                    self._page_v3(_select(_traces(rows), query, "timestamp", "fromTimestamp"), query),
                )
            case 3, ["observations"]:
                rows = [row | {"metadata": {k: _text(v) for k, v in row["sections"].items()}} for row in rows]
                return 200, {}, self._page_v3(_select(rows, query, "startTime", "fromStartTime"), query)
            case 3, ["traces", trace_id]:
                found = [_observation_v3(row) for row in rows if row["traceId"] == trace_id]
                return 200, {}, {"id": trace_id, "observations": found}
        return 404, {}, {"message": "Not found"}

    def _observations_v4(self, rows, query):
        for row in rows:
            flat = {
                f"{name}.{k}": _text(v) for name, part in row["sections"].items() for k, v in part.items()
            }
            row["metadata"] = flat | row["traceMetadata"]
        rows = _select(rows, query, "startTime", "fromStartTime")
        size = min(int(query["limit"]), self.page_size)
        turn, start = map(int, query.get("cursor", "0 0").split())
        end = start if self.awkward and turn % 2 == 0 else start + size
        page = rows[max(start - self.awkward, 0) : end] if end > start else []
        names = [name for group in ("core", *query["fields"].split(",")) for name in FIELDS[group]]
        whole = query.get("expandMetadata", "").split(",")
        for row in page:
            row["metadata"] = {k: _parsed(v if k in whole else v[:200]) for k, v in row["metadata"].items()}
        reply = ObservationsV2Response(
            data=[ObservationV2(**{_snake(name): row[name] for name in names}) for row in page],
            meta=ObservationsV2Meta(cursor=f"{turn + 1} {end}" if end < len(rows) else None),
        )
        return json.dumps(reply.dict(by_alias=True), default=datetime.isoformat)

    def _page_v3(self, rows, query):
        size, page = min(int(query["limit"]), self.page_size), int(query["page"])
        data = rows[max((page - 1) * size - self.awkward, 0) : page * size]
        data = [row | {"metadata": {k: _parsed(v) for k, v in row["metadata"].items()}} for row in data]
        meta = {"page": page, "limit": size, "totalItems": len(rows), "totalPages": -(-len(rows) // size)}
        return {"data": data, "meta": meta}


def _snake(name):
    return "".join(f"_{letter.lower()}" if letter.isupper() else letter for letter in name)


def _traces(rows):
    """Each span overwrites what the one before it said about their trace, but tags add up."""
    traces = {}
    for row in sorted(rows, key=lambda row: row["startTime"]):
        new = {"id": row["traceId"], "timestamp": row["startTime"], "tags": [], "metadata": {}}
        trace = traces.setdefault(row["traceId"], new | {"userId": None, "sessionId": None})
        trace |= {name: row[name] for name in ("userId", "sessionId") if row[name]}
        trace["tags"] = sorted({*trace["tags"], *row["tags"]})
        trace["metadata"] |= row["traceMetadata"]
    return list(traces.values())


def _observation_v3(row):
    hidden = ("userId", "sessionId", "tags", "traceMetadata", "sections", "projectId")
    content = {name: row[name] and _parsed(row[name]) for name in ("input", "output")}
    return (
        {k: v for k, v in row.items() if k not in hidden}
        | content
        | {"metadata": row["sections"], "inputPrice": 1e-6}
    )
