"""A stand-in for a Langfuse server, version 4 or 3, that answers queries about what was sent to it.

Replies of version 4 are built from the SDK's response types. The SDK has none for the traces of version 3.
"""

import json
import operator
from datetime import UTC, datetime
from urllib.parse import parse_qsl, urlsplit

from langfuse.api import ObservationsV2Meta, ObservationsV2Response, ObservationV2

from tests.support.langfuse_ingest import LangfuseIngest
from tests.support.langfuse_records import as_text, parsed, traces

FIELDS = {
    "core": ("id", "traceId", "startTime", "endTime", "projectId", "parentObservationId", "type"),
    "basic": ("name", "level", "statusMessage", "environment", "userId", "sessionId"),
    "io": ("input", "output"),
    "metadata": ("metadata",),
    "model": ("model",),
    "usage": ("usageDetails",),
}
_BOUNDS = {"from": operator.ge, "to": operator.lt}


def _meets(row, condition):
    """Filters match the exact text that was sent."""
    have, wanted = row[condition["column"]], condition["value"]
    match condition["type"], condition["operator"]:
        case "string", "=":
            return have == wanted
        case "stringOptions", "any of" if wanted:
            return have in wanted
        case "arrayOptions", "any of" if wanted:
            return bool(set(have) & set(wanted))
        case "stringObject", "=":
            return have.get(condition["key"]) == wanted
        case "stringObject", "contains":
            return condition["key"] in have and wanted in have[condition["key"]]
    raise AssertionError(f"Langfuse has no such condition: {condition}")


def _select(rows, query, time):
    conditions = json.loads(query.get("filter", "[]"))
    rows = [row for row in rows if all(_meets(row, condition) for condition in conditions)]
    for side, holds in _BOUNDS.items():
        if bound := query.get(side + time[0].upper() + time[1:]):
            rows = [row for row in rows if holds(row[time], datetime.fromisoformat(bound))]
    return sorted(rows, key=lambda row: (row[time], row["id"]), reverse=True)


class LangfuseServer(LangfuseIngest):
    """`queries` holds the path and parameters of each query.

    `version` is 4, 3, or `"legacy"`: a server 4 that still writes only the tables of version 3. Set
    `page_size` to cap pages, `awkward` to get repeated rows and empty pages, and `widest` to the longest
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
            if len(handler.path) > 8000:  # What a proxy in front of it allows by default.
                status = 414
            body = json.dumps(body, default=datetime.isoformat).encode()
            handler.send_response(status)
            for name, value in {"content-length": len(body), **headers}.items():
                handler.send_header(name, str(value))
            handler.end_headers()
            handler.wfile.write(body)

        self._server.RequestHandlerClass.do_GET = do_get
        return self

    def _get(self, path, query, headers):
        self.queries.append((path, query))
        project = self.project_of(headers)
        if project is None:
            return 401, {}, {"message": "Invalid credentials"}
        if reply := self.interfere(path, query):
            return *reply, {"message": "Not now"}
        rows = [row for row in self.observations if row["projectId"] == project]
        scores = [score for score in self.scores if score["project"] == project]
        match self.version, path.removeprefix("/api/public/").split("/"):
            case "legacy", ["v2", "observations"]:
                return 200, {}, {"data": [], "meta": {}}
            case 4, ["v2", "observations"]:
                since = datetime.fromisoformat(query["fromStartTime"])
                if self.widest and datetime.now(UTC) - since > self.widest:
                    return 422, {}, {"message": "Narrow the time range"}
                return 200, {}, self._observations_v4(rows, query)
            case 4 | "legacy", ["v3", "scores"]:
                return 200, {}, self._scores_v4(scores, query)
            case 3 | "legacy", ["traces"]:
                return 200, {}, self._page_v3(_select(traces(rows), query, "timestamp"), query)
            case 3 | "legacy", ["observations"]:
                rows = [
                    row | {"metadata": {k: as_text(v) for k, v in row["metadata"].items()}} for row in rows
                ]
                return 200, {}, self._page_v3(_select(rows, query, "startTime"), query)
            case 3 | "legacy", ["traces", trace_id]:
                found = [_observation_v3(row) for row in rows if row["traceId"] == trace_id]
                rated = [_score_v3(score) for score in scores if score["traceId"] == trace_id]
                return 200, {}, {"id": trace_id, "observations": found, "scores": rated}
        return 404, {}, {"message": "Not found"}

    def _page_v4(self, rows, query, most):
        assert int(query["limit"]) <= most
        size = min(int(query["limit"]), self.page_size)
        turn, start = map(int, query.get("cursor", "0 0").split())
        end = start if self.awkward and turn % 2 == 0 else start + size
        page = rows[max(start - self.awkward, 0) : end] if end > start else []
        return page, f"{turn + 1} {end}" if end < len(rows) else None

    def _observations_v4(self, rows, query):
        rows = [row | {"metadata": _flat(row["metadata"])} for row in rows]
        if query.get("isRootObservation") == "true":
            rows = [row for row in rows if row["isRootObservation"]]
        page, cursor = self._page_v4(_select(rows, query, "startTime"), query, 1000)
        names = [name for group in ("core", *query["fields"].split(",")) for name in FIELDS[group]]
        whole = query.get("expandMetadata", "").split(",")
        for row in page:
            row["metadata"] = {k: parsed(v if k in whole else v[:200]) for k, v in row["metadata"].items()}
        reply = ObservationsV2Response(
            data=[ObservationV2(**{_snake(name): row[name] for name in names}) for row in page],
            meta=ObservationsV2Meta(cursor=cursor),
        )
        return reply.dict(by_alias=True)

    def _scores_v4(self, scores, query):
        for name in ("traceId", "name"):
            if name in query:
                scores = [score for score in scores if score[name] in query[name].split(",")]
        scores = [score | {"timestamp": datetime.fromisoformat(score["timestamp"])} for score in scores]
        page, cursor = self._page_v4(_select(scores, query, "timestamp"), query, 100)
        assert set(query["fields"].split(",")) == {"details", "subject"}
        data = [
            {name: score.get(name) for name in ("id", "name", "dataType", "timestamp", "comment")}
            | {"value": bool(score["value"]) if score["dataType"] == "BOOLEAN" else score["value"]}
            | {"subject": {"kind": "trace", "id": score["traceId"]}, "metadata": _score_metadata(score)}
            for score in page
        ]
        return {"data": data, "meta": {"limit": 100} | ({"cursor": cursor} if cursor else {})}

    def _page_v3(self, rows, query):
        size, page = min(int(query["limit"]), self.page_size), int(query["page"])
        data = rows[max((page - 1) * size - self.awkward, 0) : page * size]
        data = [row | {"metadata": {k: parsed(v) for k, v in row["metadata"].items()}} for row in data]
        meta = {"page": page, "limit": size, "totalItems": len(rows), "totalPages": -(-len(rows) // size)}
        return {"data": data, "meta": meta}


def _snake(name):
    return "".join(f"_{letter.lower()}" if letter.isupper() else letter for letter in name)


def _flat(metadata):
    flat = {}
    for key, value in metadata.items():
        if isinstance(value, dict):
            flat |= {f"{key}.{name}": as_text(each) for name, each in value.items()}
        else:
            flat[key] = as_text(value)
    return flat


def _observation_v3(row):
    shown = ("id", "traceId", "parentObservationId", "type", "startTime", "endTime", "model", "usageDetails")
    return (
        {name: row[name] for name in (*shown, "name", "level", "statusMessage", "environment")}
        | {name: row[name] and parsed(row[name]) for name in ("input", "output")}
        | {"metadata": {k: parsed(as_text(v)) for k, v in row["metadata"].items()}, "inputPrice": 1e-6}
    )


def _score_metadata(score):
    return {key: parsed(as_text(value)) for key, value in score.get("metadata", {}).items()}


def _score_v3(score):
    """A word is in `stringValue`."""
    word = {"value": 0, "stringValue": score["value"]} if score["dataType"] == "CATEGORICAL" else {}
    return score | word | {"metadata": _score_metadata(score)}
