"""Where one of the SDK's OTLP exporters sends, which it keeps in private fields."""

from collections.abc import Mapping


def otlp_target(exporter: object) -> tuple[str, Mapping[str, str]] | None:
    """The URL and the headers, or `None` for any other exporter. If the headers have moved they are empty."""
    url = getattr(exporter, "_endpoint", None)
    if not isinstance(url, str):
        return None
    # Newer releases keep the headers in a client object.
    for holder in (getattr(exporter, "_client", None), exporter):
        headers = getattr(holder, "_headers", None)
        if isinstance(headers, Mapping):
            return url, headers
    return url, {}
