"""Posting to a server by the rules of OTLP/HTTP: what is retried, what is followed, and what went wrong."""

import base64
import encodings.idna  # noqa: F401 (sockets load it late, and a fork during an import hangs the child)
import json
import os
import re
import ssl
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from email.utils import mktime_tz, parsedate_tz
from ipaddress import ip_address, ip_network
from typing import NamedTuple
from urllib.parse import unquote, urljoin, urlsplit
from urllib.request import getproxies, proxy_bypass

import certifi
import urllib3
from google.protobuf.message import DecodeError
from google.rpc.status_pb2 import Status  # type: ignore[import-untyped]

from bagtag.export.errors import Advice, ExportError, Retry
from bagtag.export.sinks.otlp import replies
from bagtag.export.sinks.otlp.encoding import request_without_spans
from bagtag.settings import Environment
from bagtag.settings.otlp import DEFAULT_TIMEOUT, TlsFiles, certificate_bundle

_PROTOBUF = "application/x-protobuf"
_DEFAULT_HEADERS = {"content-type": _PROTOBUF, "user-agent": "bagtag OTel-OTLP-Exporter-Python"}
_PLAIN_HEADERS = ("content-type", "content-encoding", "user-agent")
_MAX_REDIRECTS = 5
_MAX_CONNECTIONS = 16


class Reply(NamedTuple):
    status: int
    headers: Mapping[str, str]
    """Its names may be asked for in any case."""
    data: bytes


class BadRequestError(ExportError):
    """HTTP 400."""


class HttpClient:
    """Makes one attempt at each call, and raises `ExportError` with the cause. Threads may share one.

    It follows the usual proxy and certificate variables, and none of OpenTelemetry's.
    """

    def __init__(self, *, timeout: float = DEFAULT_TIMEOUT, tls: TlsFiles | None = None) -> None:
        self._timeout = timeout
        self._tls = tls or TlsFiles()
        self._authorities = self._tls.certificate or certificate_bundle(Environment())
        self._ssl_context: ssl.SSLContext | None = None
        self._managers: dict[tuple[str, str], urllib3.PoolManager] = {}
        self._inherited: list[object] = []

    def export(self, url: str, headers: Mapping[str, str], body: bytes, advice: Advice) -> None:
        """Send an `ExportTraceServiceRequest`, and return if all its spans were accepted."""
        reply = self.post(url, headers, body, advice)
        if not reply.data:
            return
        content_type = reply.headers.get("content-type", "").lower()
        if content_type.startswith("text/html"):
            raise ExportError(f"it answered with a web page, not OTLP; check {advice.address}")
        if "protobuf" in content_type:
            replies.check_response(reply.data, advice, _secrets(url, headers))
        elif "json" in content_type:
            replies.check_partial_success(*_partial_success_in_json(reply.data), _secrets(url, headers))

    def check(self, url: str, headers: Mapping[str, str], advice: Advice) -> str | None:
        """Export no spans, to see whether the server answers and accepts the credentials."""
        try:
            self.export(url, headers, request_without_spans(), advice)
        except BadRequestError as error:
            if "https" in error.explanation.lower():  # A TLS port's answer to plain HTTP.
                raise
            said = f': "{error.explanation}"' if error.explanation else ""
            return f"it answers, but takes no request without spans (HTTP 400{said})"
        return None

    def post(self, url: str, headers: Mapping[str, str], body: bytes, advice: Advice) -> Reply:
        """The reply, if it is a success. The body is taken for protobuf unless `headers` say otherwise."""
        headers = _DEFAULT_HEADERS | _credentials_in(url) | {k.lower(): v for k, v in headers.items()}
        reply = self.request(url, headers, body, advice)
        for _ in range(_MAX_REDIRECTS):
            if reply.status not in (307, 308) or "location" not in reply.headers:
                break
            target = urljoin(url, reply.headers["location"])
            if _origin(target) != _origin(url):  # Another server must get neither the keys nor the spans.
                break
            url = target
            reply = self.request(url, headers, body, advice)
        if not 200 <= reply.status < 300:
            raise _refusal(reply, advice, replies.safe_to_print(_explanation(reply), _secrets(url, headers)))
        return reply

    def request(self, url: str, headers: Mapping[str, str], body: bytes, advice: Advice) -> Reply:
        """One exchange with the server. No error's own text is passed on, since it may quote the URL."""
        try:
            response = self._manager(url).urlopen(
                "POST", url, body=body, headers=headers, redirect=False, retries=False, timeout=self._timeout
            )
        except (urllib3.exceptions.SSLError, ssl.SSLError):
            problem = f"TLS failed; check that its certificate is trusted, and check {advice.address}"
            raise ExportError(problem, retry=Retry.UNTIL_DELIVERED) from None
        except urllib3.exceptions.ReadTimeoutError:
            raise timed_out() from None
        except (ValueError, urllib3.exceptions.DecodeError) as error:
            raise ExportError(
                f"the request failed ({type(error).__name__}); check {advice.address}"
            ) from None
        except (urllib3.exceptions.HTTPError, OSError):
            raise unreachable(advice) from None
        return Reply(response.status, response.headers, response.data)

    def close(self) -> None:
        for manager in list(self._managers.values()):
            manager.clear()

    def after_fork(self) -> None:
        # A pool that is freed takes its lock, which one of the parent's threads may have been holding.
        self._inherited.append(self._managers)
        self._managers = {}

    def _manager(self, url: str) -> urllib3.PoolManager:
        scheme, location = key = urlsplit(url)[:2]
        if key not in self._managers:
            context = self._context() if scheme == "https" else None
            proxies = getproxies()
            proxy = proxies.get(scheme) or proxies.get("all")
            if proxy and not _bypasses_proxy(location, proxies.get("no", "")):
                proxy = proxy if "://" in proxy else f"http://{proxy}"
                proxy_headers = {f"proxy-{name}": value for name, value in _credentials_in(proxy).items()}
                self._managers[key] = urllib3.ProxyManager(
                    proxy, proxy_headers=proxy_headers, maxsize=_MAX_CONNECTIONS, ssl_context=context
                )
            else:
                self._managers[key] = urllib3.PoolManager(maxsize=_MAX_CONNECTIONS, ssl_context=context)
        return self._managers[key]

    def _context(self) -> ssl.SSLContext:
        if self._ssl_context is None:
            context = urllib3.util.create_urllib3_context()
            if self._authorities is None:
                context.load_default_certs()
                context.load_verify_locations(certifi.where())
            elif os.path.isdir(self._authorities):
                context.load_verify_locations(capath=self._authorities)
            else:
                context.load_verify_locations(self._authorities)
            if self._tls.client_certificate:
                # With no password given, OpenSSL would ask for one at the terminal.
                context.load_cert_chain(self._tls.client_certificate, self._tls.client_key, password="")
            self._ssl_context = context
        return self._ssl_context


def unreachable(advice: Advice) -> ExportError:
    problem = f"could not connect; check that it is running at {advice.address}"
    return ExportError(problem, retry=Retry.UNTIL_DELIVERED)


def timed_out() -> ExportError:
    return ExportError("it did not answer in time; check its load", retry=Retry.FEW_TIMES)


def _bypasses_proxy(location: str, no_proxy: str) -> bool:
    """Whether `NO_PROXY` covers a host. The standard library does not know its networks, as in 10.0.0.0/8."""
    host_and_port = location.rpartition("@")[2]
    for entry in no_proxy.split(","):
        with suppress(ValueError):
            if ip_address(urlsplit(f"//{host_and_port}").hostname or "") in ip_network(entry.strip(), False):
                return True
    return bool(proxy_bypass(host_and_port))


def _origin(url: str) -> tuple[str, str | None, int]:
    parts = urlsplit(url)
    return parts.scheme, parts.hostname, parts.port or (443 if parts.scheme == "https" else 80)


def _credentials_in(url: str) -> dict[str, str]:
    if "@" not in url or (parts := urlsplit(url)).username is None:
        return {}
    credentials = f"{unquote(parts.username)}:{unquote(parts.password or '')}"
    return {"authorization": "Basic " + base64.b64encode(credentials.encode()).decode()}


def _secrets(url: str, headers: Mapping[str, str]) -> Iterator[str]:
    yield urlsplit(url).query
    yield from _credentials_in(url).values()
    yield from (value for name, value in headers.items() if name.lower() not in _PLAIN_HEADERS)


def _refusal(reply: Reply, advice: Advice, explanation: str) -> ExportError:
    status = reply.status
    if status in (401, 403):
        problem = f"it refused the credentials (HTTP {status}); check {advice.credentials}"
        return ExportError(problem, explanation=explanation)
    if status == 413:
        problem = "it refused a span as too large (HTTP 413); raise its limit"
        return ExportError(problem, divisible=True, explanation=explanation)
    if status in (429, 502, 503, 504):
        problem = f"it is busy or down (HTTP {status}); spans wait for it"
        return ExportError(problem, retry=Retry.UNTIL_DELIVERED, wait=_wait(reply), explanation=explanation)
    if status in (408, 500):
        problem = f"it failed (HTTP {status})"
        return ExportError(problem, retry=Retry.FEW_TIMES, wait=_wait(reply), explanation=explanation)
    if status == 400:
        return BadRequestError(f"it answered HTTP 400; check {advice.address}", explanation=explanation)
    return ExportError(f"it answered HTTP {status}; check {advice.address}", explanation=explanation)


def _wait(reply: Reply) -> float:
    """The seconds that `Retry-After` asks for, as a number or a date."""
    value = reply.headers.get("retry-after", "").strip()
    with suppress(ValueError):
        return float(value)
    with suppress(ValueError, OverflowError):
        if (date := parsedate_tz(value)) is not None:
            # The server's own clock is the one to compare with, since ours may be set differently.
            server_time = parsedate_tz(reply.headers.get("date", ""))
            return mktime_tz(date) - (mktime_tz(server_time) if server_time else time.time())
    return 0


def _explanation(reply: Reply) -> str:
    content_type = reply.headers.get("content-type", "").lower()
    if "protobuf" in content_type:
        with suppress(DecodeError):
            return str(Status.FromString(reply.data).message)
    text = reply.data.decode(errors="replace")
    if "html" in content_type:
        title = re.search(r"<title>([^<]*)", text, re.IGNORECASE)
        return title[1] if title else ""
    with suppress(ValueError, AttributeError, RecursionError):
        fields = json.loads(text)
        return str(fields.get("message") or fields.get("detail") or fields.get("error") or text)
    return text


def _partial_success_in_json(data: bytes) -> tuple[int, str]:
    with suppress(ValueError, TypeError, KeyError, AttributeError):
        partial = json.loads(data)["partialSuccess"]
        return int(partial.get("rejectedSpans", 0)), str(partial.get("errorMessage", ""))
    return 0, ""
