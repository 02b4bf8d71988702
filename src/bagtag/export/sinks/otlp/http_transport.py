"""OTLP over HTTP, as the standard variables describe it."""

import gzip
import zlib
from collections.abc import Callable, Mapping
from typing import Any

from bagtag.export.errors import Advice
from bagtag.export.sinks.otlp.http import HttpClient, Reply, timed_out, unreachable
from bagtag.settings.otlp import OtlpSettings


class HttpTransport:
    def __init__(self, settings: OtlpSettings, client: HttpClient) -> None:
        self._url = settings.url
        self._compression = settings.compression
        self._client = client
        # HTTP's headers are bytes, which the client takes as Latin-1.
        self._headers = {name: value.encode().decode("latin-1") for name, value in settings.headers}
        self._advice = Advice(
            address=f"{settings.endpoint_variable} (a gRPC port needs {settings.protocol_variable}=grpc)",
            credentials=f"{settings.headers_variable}, and that {settings.endpoint_variable} is their server",
        )

    def send(self, body: bytes) -> None:
        headers = self._headers
        if self._compression != "none":
            headers = headers | {"content-encoding": self._compression}
            compress = gzip.compress if self._compression == "gzip" else zlib.compress
            body = compress(body, 1)  # Spans repeat so much that the quickest level does nearly as well.
        self._client.export(self._url, headers, body, self._advice)

    def check(self) -> str | None:
        return self._client.check(self._url, self._headers, self._advice)

    def close(self) -> None:
        self._client.close()

    def after_fork(self) -> None:
        self._client.after_fork()


class _SessionClient(HttpClient):
    """Sends through a credential provider's `requests.Session`, which signs each request."""

    def __init__(self, settings: OtlpSettings, new_session: Callable[[], Any]) -> None:
        super().__init__()
        self._new_session = new_session
        self._session: Any = None
        self._options: dict[str, object] = {"timeout": settings.timeout, "allow_redirects": False}
        if settings.tls.certificate:
            self._options["verify"] = settings.tls.certificate
        if settings.tls.client_certificate:
            self._options["cert"] = (settings.tls.client_certificate, settings.tls.client_key)

    def request(self, url: str, headers: Mapping[str, str], body: bytes, advice: Advice) -> Reply:
        if self._session is None:
            self._session = self._new_session()
        try:
            response = self._session.post(url, data=body, headers=headers, **self._options)
        except Exception as error:  # A session that cannot renew its token raises errors of its own.
            raise timed_out() if type(error).__name__ == "ReadTimeout" else unreachable(advice) from None
        return Reply(response.status_code, response.headers, response.content)

    def close(self) -> None:
        if self._session is not None:
            self._session.close()

    def after_fork(self) -> None:
        self._session = None


def open_transport(settings: OtlpSettings, new_session: Callable[[], Any] | None) -> HttpTransport:
    if new_session is not None:
        return HttpTransport(settings, _SessionClient(settings, new_session))
    return HttpTransport(settings, HttpClient(timeout=settings.timeout, tls=settings.tls))
