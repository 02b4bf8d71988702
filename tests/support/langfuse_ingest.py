"""A stand-in for Langfuse's ingestion of spans and scores, which checks the keys and the size as it does."""

import base64
import json
import threading
from collections import defaultdict

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from tests.support import langfuse_records
from tests.support.otlp import HttpReceiver, decode


class LangfuseIngest(HttpReceiver):
    """Any secret key that starts with `sk-lf-` and is not `sk-lf-wrong` opens the project of that name.

    The secret key alone picks the project, as on the real server. `spans` holds those of all projects, and
    each says its `project`. `scores` holds the latest of each id. `refusals` maps a project to a status.
    """

    path = "/api/public/otel/v1/traces"
    public_key = "pk-lf-test"
    secret_key = "sk-lf-test"

    def __init__(self, port=0):
        super().__init__(port)
        self.limit = 5_000_000
        self.refusals = {}
        self.stalled = defaultdict(threading.Event)
        """Touch a project's event to make it hang, and set the event to let it go on."""
        self._scores = {}

    @property
    def env(self):
        return {
            "LANGFUSE_BASE_URL": self.url,
            "LANGFUSE_PUBLIC_KEY": self.public_key,
            "LANGFUSE_SECRET_KEY": self.secret_key,
        }

    def keys(self, project):
        return {"public_key": f"pk-lf-{project}", "secret_key": f"sk-lf-{project}", "base_url": self.url}

    @property
    def scores(self):
        return list(self._scores.values())

    @property
    def observations(self):
        return [langfuse_records.observation(span) for span in self.spans]

    @property
    def traces(self):
        return langfuse_records.traces(self.observations)

    @property
    def orphans(self):
        """The names of spans whose parent is missing and that are not marked as a root."""
        known = {None, *(span["span_id"] for span in self.spans)}
        return [
            span["name"]
            for span in self.spans
            if span["parent_span_id"] not in known
            and not span["attributes"].get("langfuse.internal.is_app_root")
        ]

    def project_of(self, headers):
        scheme, _, keys = headers.get("authorization", "").partition(" ")
        secret_key = base64.b64decode(keys).decode().partition(":")[2] if scheme == "Basic" else ""
        if secret_key.startswith("sk-lf-") and secret_key != "sk-lf-wrong":
            return secret_key.removeprefix("sk-lf-")
        return None

    def answer(self, path, headers, body):
        project = self.project_of(headers)
        if project is None:
            return _json(401, {"message": "Invalid credentials"})
        if project in self.stalled:
            self.stalled[project].wait(60)
        if status := self.refuse or self.refusals.get(project):
            return _json(status, {"message": "Not now"})
        if len(body) > self.limit:
            return _json(413, {"message": "Body exceeded 5mb limit"})
        if path == "/api/public/ingestion":
            return _json(207, self._ingest(project, json.loads(body)["batch"]))
        if path != self.path:
            return _json(404, {"message": "Not found"})
        self.spans.extend(
            span | {"project": project} for span in decode(ExportTraceServiceRequest.FromString(body))
        )
        return _json(200, {})

    def _ingest(self, project, events):
        reply = {"successes": [], "errors": []}
        for event in events:
            if event["type"] == "score-create" and langfuse_records.is_score(event["body"]):
                score = langfuse_records.score(event) | {"project": project}
                self._scores[project, score["id"]] = score
                reply["successes"].append({"id": event["id"], "status": 201})
            else:
                reply["errors"].append({"id": event["id"], "status": 400, "message": "Invalid request data"})
        return reply

    def __exit__(self, *error):
        for event in self.stalled.values():
            event.set()
        super().__exit__(*error)


def _json(status, body):
    return status, "application/json", json.dumps(body).encode()
