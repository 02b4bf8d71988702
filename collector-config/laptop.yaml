# An OpenTelemetry Collector for one machine: it takes OTLP and hands it to the Jaeger of jaeger.yaml.
#
#     otelcol-contrib --config laptop.yaml

receivers:
  otlp:
    protocols:
      grpc:
        endpoint: ${env:COLLECTOR_HOST:-127.0.0.1}:${env:COLLECTOR_GRPC_PORT:-4317}
      http:
        endpoint: ${env:COLLECTOR_HOST:-127.0.0.1}:${env:COLLECTOR_HTTP_PORT:-4318}

processors:
  memory_limiter:
    check_interval: 1s
    limit_mib: 1000

exporters:
  otlp_http/jaeger:
    endpoint: http://${env:JAEGER_HOST:-127.0.0.1}:${env:JAEGER_OTLP_PORT:-14318}
    retry_on_failure:
      initial_interval: 1s
      max_elapsed_time: 0

service:
  telemetry:
    metrics:
      level: none
  pipelines:
    traces:
      receivers: [otlp]
      processors: [memory_limiter]
      exporters: [otlp_http/jaeger]
