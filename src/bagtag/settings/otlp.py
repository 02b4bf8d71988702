"""The `OTEL_EXPORTER_OTLP_*` variables. No error here quotes a value that could hold a secret."""

import os
import re
from dataclasses import dataclass
from typing import NamedTuple, Self
from urllib.parse import SplitResult, unquote, urlsplit

from bagtag.guard import warn_once
from bagtag.settings.environment import FLAGS, Environment, SettingError

DEFAULT_TIMEOUT = 10.0

_MOST_SECONDS = 300
"""The timeout is in milliseconds in the specification, and in seconds in Python's SDK. A number up to this
one is taken for seconds."""
_NO_TIMEOUT = 24 * 3600.0

_PROTOCOLS = {"grpc": "grpc", "http/protobuf": "http", "http": "http", "http/json": "json"}
_PORTS = {"grpc": 4317, "http": 4318}
_COMPRESSIONS = ("none", "gzip", "deflate")
_OTHER_SDKS_COMPRESSIONS = ("zstd", "snappy", "lz4", "zlib")
_LOOPBACK = ("localhost", "127.0.0.1", "::1")

_GRPC_TARGET = r"(?i)(dns|unix|unix-abstract|vsock|ipv4|ipv6|xds):(?![0-9]+$)\S+"
_HEADER = r"(?as)([\w!#$&'*+.^`|~-]+)\s*[=:]\s*(.*)"
_DURATION = r"(?i)\+?([0-9]{1,19}(?:\.[0-9]*)?|\.[0-9]+)\s*(ms|s|)"


class TlsFiles(NamedTuple):
    """Paths of PEM files."""

    certificate: str | None = None
    """The authorities to trust, in place of the usual ones."""
    client_certificate: str | None = None
    client_key: str | None = None


@dataclass(frozen=True, repr=False)
class OtlpSettings:
    protocol: str
    """`grpc` or `http`."""
    url: str
    """The URL to post to, or the target of the gRPC channel."""
    address: str
    """The same place, in a form that is safe to print."""
    insecure: bool
    headers: tuple[tuple[str, str], ...]
    timeout: float
    """In seconds."""
    compression: str
    tls: TlsFiles
    credential_provider: str | None
    """The name of an `opentelemetry_otlp_credential_provider` entry point."""
    endpoint_variable: str
    protocol_variable: str
    headers_variable: str

    def __repr__(self) -> str:
        return f"<OtlpSettings for {self.address}>"  # The URL and the headers may hold secrets.

    @classmethod
    def read(cls, environment: Environment, protocol: str | None = None) -> Self:
        endpoint = _endpoint(environment, protocol or _protocol(environment))
        prefix = f"OTEL_PYTHON_EXPORTER_OTLP_{endpoint.protocol.upper()}"
        credential_provider = environment.text(f"{prefix}_TRACES_CREDENTIAL_PROVIDER")
        return cls(
            protocol=endpoint.protocol,
            url=endpoint.url,
            address=endpoint.address,
            insecure=endpoint.insecure,
            headers=_headers(environment, endpoint.protocol),
            timeout=_timeout(environment),
            compression=_compression(environment),
            tls=TlsFiles(
                _file(environment, "CERTIFICATE"),
                _file(environment, "CLIENT_CERTIFICATE"),
                _file(environment, "CLIENT_KEY"),
            ),
            credential_provider=credential_provider or environment.text(f"{prefix}_CREDENTIAL_PROVIDER"),
            endpoint_variable=variable(environment, "ENDPOINT"),
            protocol_variable=variable(environment, "PROTOCOL"),
            headers_variable=variable(environment, "HEADERS"),
        )


def variable(environment: Environment, setting: str) -> str:
    """The name of the variable that decides a setting: the one for traces, if it is set."""
    specific = f"OTEL_EXPORTER_OTLP_TRACES_{setting}"
    if environment.text(specific):
        return specific
    return f"OTEL_EXPORTER_OTLP_{setting}"


def parse_url(name: str, value: str, example: str) -> SplitResult:
    """`value`, from the setting `name`, as an HTTP URL."""
    try:
        url = urlsplit(value)
        if url.scheme in ("http", "https") and url.hostname and url.port != 0 and " " not in url.netloc:
            return url
    except ValueError:
        pass
    raise SettingError(f"{name} is not an http:// or https:// address; write one such as {example}")


def printable(url: SplitResult) -> str:
    """The URL without its user, password and query."""
    return f"{url.scheme}://{url.netloc.rpartition('@')[2]}{url.path}"


def certificate_bundle(environment: Environment) -> str | None:
    """The file or folder of authorities that the `requests` library has been told to trust."""
    return environment.text("REQUESTS_CA_BUNDLE") or environment.text("CURL_CA_BUNDLE")


class _Endpoint(NamedTuple):
    protocol: str
    url: str
    address: str
    insecure: bool


def _protocol(environment: Environment) -> str | None:
    name = variable(environment, "PROTOCOL")
    protocol = environment.choice(name, _PROTOCOLS, None)
    if protocol == "json":
        warn_once("%s is http/json, which bagtag does not write; it sends http/protobuf instead", name)
        return "http"
    return protocol


def _endpoint(environment: Environment, protocol: str | None) -> _Endpoint:
    name = variable(environment, "ENDPOINT")
    value = environment.text(name) or f"http://localhost:{_PORTS[protocol or 'http']}"
    if protocol != "http" and (target := re.fullmatch(_GRPC_TARGET, value)):
        scheme = target[1].lower()
        host = value[len(scheme) + 1 :].rpartition("/")[2].rpartition(":")[0].strip("[]")
        insecure = _is_insecure(
            environment, default=scheme.startswith(("unix", "vsock")) or host in _LOOPBACK
        )
        value = scheme + value[len(scheme) :]
        return _Endpoint("grpc", value, f"{value} (gRPC)", insecure)

    has_scheme = "://" in value
    url = parse_url(name, value if has_scheme else f"https://{value}", "http://localhost:4318")
    if not has_scheme and _is_insecure(environment, default=url.hostname in _LOOPBACK):
        url = url._replace(scheme="http")
    insecure = url.scheme == "http"
    is_host_and_port = not has_scheme and not url.path and url.port != _PORTS["http"]
    if protocol == "grpc" or (protocol is None and (url.port == _PORTS["grpc"] or is_host_and_port)):
        host_and_port = url.netloc.rpartition("@")[2]
        if url.port is None:
            host_and_port += ":80" if insecure else ":443"
        return _Endpoint("grpc", host_and_port, f"{printable(url._replace(path=''))} (gRPC)", insecure)
    if "TRACES" not in name:
        url = url._replace(path=url.path.rstrip("/").removesuffix("/v1/traces") + "/v1/traces")
    return _Endpoint("http", url.geturl(), printable(url), insecure)


def _is_insecure(environment: Environment, *, default: bool) -> bool:
    name = variable(environment, "INSECURE")
    value = environment.text(name) or environment.text("OTEL_EXPORTER_OTLP_SPAN_INSECURE")
    if value is None:
        return default
    if value.lower() not in FLAGS:
        warn_once("%s is neither true nor false, so bagtag uses TLS", name)
    return FLAGS.get(value.lower(), False)


def _headers(environment: Environment, protocol: str) -> tuple[tuple[str, str], ...]:
    name = variable(environment, "HEADERS")
    headers = {}
    # If each pair has quotes of its own, only the outermost two have been removed.
    entries = re.split(r'"\s*,\s*"|,', environment.text(name) or "")
    for position, entry in enumerate(entries, start=1):
        if not entry.strip():
            continue
        found = re.fullmatch(_HEADER, _without_quotes(entry))
        value = unquote(_without_quotes(found[2])).strip() if found else ""
        if found is None or not value.replace("\t", " ").isprintable():
            raise SettingError(
                f"{name} cannot be read at its entry number {position}; write name=value pairs with commas "
                "between them, and percent-encode only the values, as in Authorization=Bearer%20abc"
            )
        if protocol == "grpc" and not re.fullmatch(r"[\w.-]+", found[1]):
            # gRPC's own error would quote every header.
            raise SettingError(f"{name} has a name that gRPC does not allow, at its entry number {position}")
        headers[found[1].lower()] = value
    return tuple(headers.items())


def _without_quotes(text: str) -> str:
    text = text.strip()
    if len(text) >= 2 and text[0] == text[-1] and text[0] in "\"'":
        return text[1:-1]
    return text


def _timeout(environment: Environment) -> float:
    name = variable(environment, "TIMEOUT")
    value = environment.text(name)
    if value is None:
        return DEFAULT_TIMEOUT
    found = re.fullmatch(_DURATION, value)
    if found is None:
        raise SettingError(f"{name} is {value!r}; set it to a number of milliseconds, such as 10000")
    number, unit = float(found[1]), found[2].lower()
    if unit == "ms" or (not unit and number > _MOST_SECONDS):
        number /= 1000
    return min(number, _NO_TIMEOUT) or _NO_TIMEOUT  # The specification takes 0 for no limit.


def _compression(environment: Environment) -> str:
    name = variable(environment, "COMPRESSION")
    value = (environment.text(name) or "").lower()
    if value in _OTHER_SDKS_COMPRESSIONS:
        warn_once("%s is %s, which bagtag does not write; it sends spans uncompressed", name, value)
        return "none"
    return environment.choice(name, {each: each for each in _COMPRESSIONS}, "none")


def _file(environment: Environment, setting: str) -> str | None:
    name = variable(environment, setting)
    path = environment.text(name)
    if path is not None and not os.path.exists(path):
        # People paste the key itself here, so the value is not shown.
        raise SettingError(f"{name} names no file that exists; set it to the path of a PEM file")
    return path
