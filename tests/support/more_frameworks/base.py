"""What the four have in common."""

import asyncio

import pytest

from bagtag import RequestContext
from tests.support.frameworks import Carrier, Framework


class AsyncFramework(Framework):
    """Built with `approval=True`, its tool needs one.

    `pause(folder)` then gives text from which `resume(folder, text)` goes on, in any process. Whatever the
    framework keeps on the server is in `folder`.
    """

    def stream(self, carrier=None):
        pytest.skip(f"{self} has no sync stream")

    def run(self, carrier=None):
        return asyncio.run(self.arun(carrier))

    def aevents(self):
        return self.astream()


def as_dict(carrier):
    if carrier is None:
        return None
    return {"region": carrier.region, "request_context": carrier.request_context or RequestContext()}


def from_dict(given):
    return Carrier(given["region"], request_context=given["request_context"]) if "region" in given else None
