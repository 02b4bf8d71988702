"""Recordings recent enough for a remote back end's search, and ways to put them there."""

import time

import httpx

from bagtag import names
from bagtag.export.sinks.langfuse.mapper import Mapper
from bagtag.settings import Environment, Settings
from tests.query.stories import DAY, T0, Recording
from tests.support.processes import eventually
from tests.support.servers import post


class Recent(Recording):
    """Times are seconds after a moment `days` ago."""

    def __init__(self, days=5):
        super().__init__()
        self.zero = int(time.time()) - days * DAY

    def span(self, name, start, end, *args, **options):
        if error := options.get("error"):
            options["attributes"] = {names.ERROR_TYPE: type(error).__name__}
        return super().span(name, self.zero - T0 + start, self.zero - T0 + end, *args, **options)

    def to_jaeger(self, jaeger):
        assert jaeger.post(self.spans) == 200
        last = f"{jaeger.ui_url}/api/v3/traces/{self.spans[-1].context.trace_id:032x}"
        eventually(lambda: httpx.get(last).is_success)

    def to_langfuse(self, server):
        mapper = Mapper(Settings(environment=Environment({})).langfuse)
        spans = [mapper.for_exporter(span) for span in self.spans]
        assert post(server.url + server.path, spans, auth=(server.public_key, server.secret_key)) == 200
