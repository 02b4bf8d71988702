import pytest
from hypothesis import given
from hypothesis import strategies as st

from bagtag.export.destinations import sinks_for
from bagtag.settings import SettingError, Settings

ENDPOINT = "OTEL_EXPORTER_OTLP_ENDPOINT"
TRACES_ENDPOINT = "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT"
PROTOCOL = "OTEL_EXPORTER_OTLP_PROTOCOL"
KEYS = {"LANGFUSE_PUBLIC_KEY": "pk", "LANGFUSE_SECRET_KEY": "hunter2"}


def destinations(variables):
    """Reading the settings connects to nothing."""
    with pytest.MonkeyPatch.context() as patch:
        for name, value in variables.items():
            patch.setenv(name, value)
        return sinks_for(Settings())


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
