"""Reads Langfuse, server version 4 or 3."""

from collections.abc import Callable, Iterator
from typing import TypeVar

from bagtag import names
from bagtag.query.backends.langfuse.api import OlderServerError
from bagtag.query.backends.langfuse.version3 import Version3
from bagtag.query.backends.langfuse.version4 import Version4
from bagtag.query.backends.remote import Remote
from bagtag.query.model import BackendError, Filters, Span
from bagtag.settings import SettingError, Settings
from bagtag.settings.langfuse import CLOUD, PUBLIC_KEY, SECRET_KEY, Project

T = TypeVar("T")


class LangfuseReader:
    """Reads `project`, or else the one in Langfuse's variables, at `url` if that is given."""

    def __init__(self, url: str | None = None, project: Project | None = None) -> None:
        project = project or _project_of_variables(url)
        self._remote = Remote(
            "Langfuse",
            project.base_url,
            setting=project.address_setting,
            example=CLOUD,
            denied=f"check {project.advice}",
        )
        self._remote.auth = (project.public_key, project.secret_key)
        self._server: Version4 | Version3 = Version4(self._remote)

    @property
    def where(self) -> str:
        return f"{self._remote.name} (since {self._remote.start:%Y-%m-%d}; new spans can take 30 s to appear)"

    def spans(self, request_id: str) -> list[Span]:
        return self._ask(lambda: self._server.spans(request_id))

    def own_spans(self, request_id: str) -> list[Span]:
        """The spans with this id and perhaps others, without their content, in as few calls as can be."""
        return self._ask(lambda: self._server.own_spans(request_id))

    def children(self, request_id: str) -> set[str]:
        spans = self._ask(lambda: self._server.children(request_id))
        return {s.request_id for s in spans if s.request_id and s.text(names.PARENT_ID) == request_id}

    def in_trace(self, trace_id: str) -> set[str]:
        spans = self._ask(lambda: self._server.in_traces({trace_id}))
        return {span.request_id for span in spans if span.request_id}

    def recent(self, filters: Filters) -> Iterator[str]:
        self._remote.start = min(self._remote.start, filters.since or self._remote.start)
        with self._remote.reading():
            try:
                yield from self._server.recent(filters)
            except OlderServerError:
                self._server = Version3(self._remote)
                yield from self._server.recent(filters)

    def close(self) -> None:
        self._remote.close()

    def _ask(self, question: Callable[[], T]) -> T:
        """Calls are rationed, so the first real query is also what tells the server's version."""
        with self._remote.reading():
            try:
                return question()
            except OlderServerError:
                self._server = Version3(self._remote)
                return question()


def _project_of_variables(url: str | None) -> Project:
    try:
        settings = Settings().langfuse
    except SettingError as error:
        raise BackendError(str(error)) from None
    if not (settings.public_key and settings.secret_key):
        raise BackendError(f"To read from Langfuse, set {PUBLIC_KEY} and {SECRET_KEY} to the project's keys")
    if url:
        return Project(settings.public_key, settings.secret_key, url, "--url")
    return Project(settings.public_key, settings.secret_key, settings.base_url, settings.address_setting)
