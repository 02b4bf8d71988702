"""The spans of libraries that trace themselves as soon as a provider exists, which count as bagtag's own."""

from functools import lru_cache

from opentelemetry.sdk.trace import Span

from bagtag import names, runtime
from bagtag.compat import otel_spans
from bagtag.registry import INTEGRATIONS
from bagtag.tracing import conventions, dedupe
from bagtag.tracing.current import model_operation

_STANDARD_USAGE = (
    names.INPUT_TOKENS,
    names.OUTPUT_TOKENS,
    names.CACHED_TOKENS,
    names.CACHE_WRITE_TOKENS,
    names.REASONING_TOKENS,
)
_OLDER_CACHE_WRITE = "gen_ai.usage.cache_creation.input_tokens"


@lru_cache(maxsize=256)
def integration_of(scope: str) -> str | None:
    """The name of the registry's row that has this instrumentation scope, or one that it is within."""
    for row in INTEGRATIONS.values():
        if any(scope == native or scope.startswith(f"{native}.") for native in row.native_scopes):
            return row.name
    return None


def normalize(span: Span, integration: str) -> None:
    """Make an ending span count each token once, under the usual names, unless its row is switched off."""
    patches = runtime.current.patches.get(integration)
    if patches is None:
        return
    if patches.on_native_span_ending is not None:
        patches.on_native_span_ending(span)
    attributes = otel_spans.attributes_of(span)
    if model_operation(attributes) is None:
        dedupe.remove_usage(span)  # Totals on an agent's span would be counted again.
        return
    if _OLDER_CACHE_WRITE in attributes and names.CACHE_WRITE_TOKENS not in attributes:
        otel_spans.set_attributes(span, {names.CACHE_WRITE_TOKENS: attributes[_OLDER_CACHE_WRITE]})
    dedupe.remove_usage(span, keep=_STANDARD_USAGE)
    if provider := conventions.text(attributes.get(names.PROVIDER) or attributes.get("gen_ai.system")):
        otel_spans.set_attributes(span, {names.PROVIDER: conventions.provider_name(provider)})
