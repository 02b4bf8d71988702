"""The SDK's OTLP/HTTP exporter, with failures that name their cause."""

import logging
from typing import Any

import requests
from opentelemetry.exporter.otlp.proto.http import Compression, _common, trace_exporter
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse

from bagtag.export.destination import ExportError
from bagtag.export.sinks.otlp import RaisingExporter, from_application, partly_refused, variable

logging.getLogger(trace_exporter.__name__).addFilter(from_application)

_PROTOBUF = "application/x-protobuf"


def exporter(url: str) -> RaisingExporter:
    """An exporter that takes its headers, certificates and the rest from the standard variables."""
    provided = _common._load_session_from_envvar("OTEL_PYTHON_EXPORTER_OTLP_HTTP_TRACES_CREDENTIAL_PROVIDER")
    session = provided or requests.Session()
    where = f"{variable('ENDPOINT')} (a gRPC port needs {variable('PROTOCOL')}=grpc)"
    explained = _explain(session, where, variable("HEADERS"), {})
    explained.exporter = trace_exporter.OTLPSpanExporter(url, session=session)
    return explained


def isolated_exporter(url: str, headers: dict[str, str], where: str, keys: str) -> RaisingExporter:
    """An exporter that takes nothing from the standard variables, which are for another back end."""
    session = requests.Session()
    own = {"headers": {"content-type": _PROTOBUF, **headers}, "verify": True, "cert": None}
    explained = _explain(session, where, keys, own)
    explained.exporter = trace_exporter.OTLPSpanExporter(
        url, timeout=10, compression=Compression.NoCompression, session=session
    )
    # The exporter has put the standard variables' headers or client certificate on the session.
    session.headers, session.cert = requests.utils.default_headers(), None
    session.auth = lambda request: request  # Or `requests` would put a .netrc entry in place of the keys.
    return explained


def _explain(session: Any, where: str, keys: str, overrides: dict[str, Any]) -> RaisingExporter:
    explained = RaisingExporter()

    def request(*args: Any, **options: Any) -> Any:
        # Unless it is given with each request, REQUESTS_CA_BUNDLE overrides the certificate that was set.
        options = {"verify": session.verify, **options, "allow_redirects": False, **overrides}
        try:
            response = type(session).request(session, *args, **options)
        except requests.RequestException as error:
            raise explained.fail(_unanswered(error, where)) from None
        if failure := _refusal(response, where, keys):
            raise explained.fail(failure)
        return response

    session.request = request
    return explained


def _unanswered(error: Exception, where: str) -> ExportError:
    # The error's own text quotes the URL, which may hold a secret.
    if isinstance(error, requests.exceptions.SSLError):
        return ExportError(
            f"TLS failed; check that its certificate is trusted, and check {where}", retry_in=1
        )
    if isinstance(error, requests.ConnectionError):
        return ExportError(f"could not connect; check that it is running at {where}", retry_in=0)
    if isinstance(error, requests.Timeout):
        # It may have stored the batch, so sending that again could double it.
        return ExportError("it did not answer in time; check its load")
    return ExportError(f"the request failed ({type(error).__name__}); check {where}")


def _refusal(response: requests.Response, where: str, keys: str) -> ExportError | None:
    status = response.status_code
    kind = response.headers.get("content-type", "")
    if status in (401, 403):
        return ExportError(f"it refused the credentials (HTTP {status}); check {keys}")
    if status == 413:
        return ExportError("it refused a span as too large (HTTP 413); raise its limit", divisible=True)
    if status in (429, 502, 503, 504):
        wait = response.headers.get("retry-after", "").strip()
        retry_in = min(int(wait), 60) if wait.isdecimal() else 0
        return ExportError(f"it is busy or down (HTTP {status}); spans wait for it", retry_in=retry_in)
    if status >= 500:
        return ExportError(f"it failed (HTTP {status}); its own log says why")
    if status >= 300:
        return ExportError(f"it answered HTTP {status}; check {where}")
    if kind.startswith("text/html") and response.content:
        return ExportError(f"it answered with a web page, not OTLP; check {where}")
    if kind.startswith(_PROTOBUF):
        try:
            rejected = ExportTraceServiceResponse.FromString(response.content).partial_success.rejected_spans
        except Exception:
            return ExportError(f"its answer is not OTLP; check {where}")
        if rejected:
            return partly_refused(rejected)
    return None
