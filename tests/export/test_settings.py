from urllib.parse import quote

import pytest
from hypothesis import given
from hypothesis import strategies as st

from bagtag.export.default_provider import DefaultTracerProvider
from bagtag.export.destinations import sinks_for
from bagtag.settings import Environment, SettingError, Settings
from bagtag.settings.otlp import OtlpSettings

ENDPOINT = "OTEL_EXPORTER_OTLP_ENDPOINT"
TRACES_ENDPOINT = "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT"
PROTOCOL = "OTEL_EXPORTER_OTLP_PROTOCOL"
KEYS = {"LANGFUSE_PUBLIC_KEY": "pk", "LANGFUSE_SECRET_KEY": "hunter2"}


def destinations(variables):
    """Reading the settings connects to nothing."""
    with pytest.MonkeyPatch.context() as patch:
        for name, value in variables.items():
            patch.setenv(name, value)
        # The Langfuse sink is always there, in case the application makes a client.
        return [sink for sink in sinks_for(Settings()) if getattr(sink, "is_configured", True)]


@pytest.mark.parametrize(
    ("variables", "address"),
    [
        ({ENDPOINT: "http://host:4317"}, "http://host:4317 (gRPC)"),
        ({ENDPOINT: " http://host:4318/ "}, "http://host:4318/v1/traces"),
        ({ENDPOINT: "https://host/otlp"}, "https://host/otlp/v1/traces"),
        ({ENDPOINT: "https://host/v1/traces"}, "https://host/v1/traces"),
        ({ENDPOINT: "localhost:4317"}, "http://localhost:4317 (gRPC)"),
        ({ENDPOINT: "localhost:4318"}, "http://localhost:4318/v1/traces"),
        ({ENDPOINT: "host:4317"}, "https://host:4317 (gRPC)"),
        ({ENDPOINT: "host:4317", "OTEL_EXPORTER_OTLP_INSECURE": "True"}, "http://host:4317 (gRPC)"),
        ({ENDPOINT: "http://host:4317", PROTOCOL: " HTTP/Protobuf"}, "http://host:4317/v1/traces"),
        ({ENDPOINT: "http://a", TRACES_ENDPOINT: "http://b/in"}, "http://b/in"),
        (
            {ENDPOINT: "http://a", PROTOCOL: "http", "OTEL_EXPORTER_OTLP_TRACES_PROTOCOL": "grpc"},
            "http://a (gRPC)",
        ),
        ({TRACES_ENDPOINT: "https://me:hunter2@host/in?key=hunter2"}, "https://host/in"),
        ({ENDPOINT: '"http://host:4318"', TRACES_ENDPOINT: "", PROTOCOL: ""}, "http://host:4318/v1/traces"),
        ({ENDPOINT: "dns:///host:4317"}, "dns:///host:4317 (gRPC)"),
        ({ENDPOINT: "dns:4317"}, "https://dns:4317 (gRPC)"),
        ({ENDPOINT: "unix:///run/otlp.sock"}, "unix:///run/otlp.sock (gRPC)"),
        ({ENDPOINT: "HTTP://[::1]:4318"}, "http://[::1]:4318/v1/traces"),
        ({ENDPOINT: "http://host", PROTOCOL: "http/json"}, "http://host/v1/traces"),
        ({ENDPOINT: "http://host", "OTEL_TRACES_EXPORTER": "zipkin"}, "http://host/v1/traces"),
        ({"OTEL_TRACES_EXPORTER": "logging"}, "the console exporter"),
        ({"OTEL_TRACES_EXPORTER": "otlp,OTLP"}, "http://localhost:4318/v1/traces"),
        ({"OTEL_TRACES_EXPORTER": "otlp"}, "http://localhost:4318/v1/traces"),
        ({"OTEL_TRACES_EXPORTER": "otlp", PROTOCOL: "grpc"}, "http://localhost:4317 (gRPC)"),
        (KEYS | {"LANGFUSE_BASE_URL": ""}, "https://cloud.langfuse.com"),
        (KEYS | {"LANGFUSE_BASE_URL": "", "LANGFUSE_HOST": "http://old/"}, "http://old"),
        (KEYS | {"LANGFUSE_BASE_URL": "http://new", "LANGFUSE_HOST": "http://old"}, "http://new"),
    ],
)
def test_the_address_is_what_the_variables_mean(variables, address):
    assert [each.address for each in destinations(variables)] == [address]


@pytest.mark.parametrize(
    ("variables", "kinds"),
    [
        ({}, ["local"]),
        ({ENDPOINT: " "}, ["local"]),
        (KEYS | {"LANGFUSE_TRACING_ENABLED": "False"}, ["local"]),
        (KEYS | {"OTEL_TRACES_EXPORTER": "none"}, ["langfuse"]),
        (KEYS | {ENDPOINT: "http://host", "BAGTAG_DB": "spans.db"}, ["otlp", "langfuse", "local"]),
    ],
)
def test_the_variables_choose_the_destinations(variables, kinds):
    assert [each.kind for each in destinations(variables)] == kinds


@pytest.mark.parametrize(
    ("name", "value"),
    [
        (ENDPOINT, "ftp://me:hunter2@host"),
        (ENDPOINT, "http://host:port"),
        (PROTOCOL, "thrift"),
        ("OTEL_TRACES_EXPORTER", "otpl"),
        ("OTEL_EXPORTER_OTLP_COMPRESSION", "zip"),
        ("OTEL_EXPORTER_OTLP_CERTIFICATE", "missing.pem"),
        ("OTEL_EXPORTER_OTLP_CLIENT_KEY", "-----BEGIN PRIVATE KEY----- hunter2"),
        ("OTEL_EXPORTER_OTLP_HEADERS", "hunter2"),
        ("OTEL_EXPORTER_OTLP_HEADERS", "Authorization%3DBasic%2520hunter2"),
        ("OTEL_EXPORTER_OTLP_HEADERS", "key=hunter2%0D%0Ahost: other"),
        ("OTEL_EXPORTER_OTLP_TIMEOUT", "-1"),
        ("OTEL_BSP_MAX_QUEUE_SIZE", "0"),
        ("OTEL_BSP_SCHEDULE_DELAY", "5s"),
        ("LANGFUSE_SECRET_KEY", ""),
        ("LANGFUSE_BASE_URL", "cloud.langfuse.com"),
        ("LANGFUSE_SAMPLE_RATE", "10%"),
    ],
)
def test_a_bad_setting_is_named_and_no_secret_shown(name, value):
    with pytest.raises(SettingError, match=name) as caught:
        destinations(KEYS | {ENDPOINT: "http://host", name: value})
    assert "hunter2" not in str(caught.value)


@given(st.text("htps:/[]@.?#% 14é", min_size=1), st.sampled_from(["", "http://"]))
def test_any_endpoint_is_used_or_refused_by_name(text, scheme):
    try:
        (destination,) = destinations({ENDPOINT: scheme + text})
    except SettingError as error:
        assert ENDPOINT in str(error)
    else:
        assert destination.kind == "local" or destination.address.startswith(("http://", "https://"))


def otlp(**settings):
    return OtlpSettings.read(Environment({f"OTEL_EXPORTER_OTLP_{k}": v for k, v in settings.items()}))


@pytest.mark.parametrize(
    ("value", "seconds"),
    [
        ("", 10),
        ("10000", 10),
        ("500", 0.5),
        ("30", 30),
        ("2.5", 2.5),
        ("250 ms", 0.25),
        ("600s", 600),
        ("0", 86400),
    ],
)
def test_a_timeout_is_in_milliseconds_unless_it_can_only_be_seconds(value, seconds):
    assert otlp(TIMEOUT=value).timeout == seconds


@pytest.mark.parametrize(
    "value",
    [
        "Authorization=Basic%20a2V5%3D,x-team=a",
        " authorization = Basic a2V5= , X-Team=a, ",
        '"Authorization=Basic a2V5=,x-team=a"',
        "Authorization=\"Basic a2V5=\",x-team='a'",
        '"Authorization=Basic a2V5=","x-team=a"',
        "Authorization: Basic a2V5=, x-team: a",
    ],
)
def test_headers_as_people_write_them(value):
    settings = otlp(HEADERS=value)
    assert settings.headers == (("authorization", "Basic a2V5="), ("x-team", "a"))
    assert "a2V5" not in repr(settings)


@given(st.dictionaries(st.text("abc-_1", min_size=1), st.text().filter(str.isprintable).map(str.strip)))
def test_any_percent_encoded_headers_are_read_back(headers):
    written = ",".join(f"{name}={quote(value)}" for name, value in headers.items())
    assert dict(otlp(HEADERS=written).headers) == headers


def test_a_header_that_grpc_would_refuse_and_print_is_refused_first():
    with pytest.raises(SettingError, match="HEADERS") as caught:
        otlp(PROTOCOL="grpc", HEADERS="key=hunter2,odd!=1")
    assert "hunter2" not in str(caught.value)


def provider_for(**variables):
    provider = DefaultTracerProvider(Settings(environment=Environment(variables)).export.provider)
    provider.shutdown()
    return provider


@pytest.mark.parametrize(
    ("sampler", "argument", "described"),
    [
        ('"ALWAYS_OFF"', "", "AlwaysOff"),
        ("traceidratio", '"0.25"', "TraceIdRatioBased{0.25}"),
        ("parentbased_traceidratio", "half", "ParentBased{root:TraceIdRatioBased{1.0}"),
        ("parentbased_jaeger_remote", "endpoint=here", "ParentBased{root:AlwaysOn"),
    ],
)
def test_every_sampler_of_the_specification_starts(sampler, argument, described):
    provider = provider_for(OTEL_TRACES_SAMPLER=sampler, OTEL_TRACES_SAMPLER_ARG=argument)
    assert provider.sampler.get_description().startswith(described)


def test_quoted_and_empty_values_for_the_provider(monkeypatch):
    variables = {
        "OTEL_SERVICE_NAME": '"shop"',
        "OTEL_RESOURCE_ATTRIBUTES": '"team=a%20b,zone=eu"',
        "OTEL_ATTRIBUTE_VALUE_LENGTH_LIMIT": '"4"',
        "OTEL_SPAN_ATTRIBUTE_COUNT_LIMIT": "",
    }
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    span = provider_for(**variables).get_tracer("app").start_span("work")
    span.set_attributes({str(number): "abcdef" for number in range(129)})
    assert (span.dropped_attributes, span.attributes["9"]) == (1, "abcd")
    resource = {name: value for name, value in span.resource.attributes.items() if "." not in name}
    assert (resource, span.resource.attributes["service.name"]) == ({"team": "a b", "zone": "eu"}, "shop")
