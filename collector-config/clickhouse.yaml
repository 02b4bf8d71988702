# An OpenTelemetry Collector that stores spans in ClickHouse, where `bagtag show --from clickhouse` reads them.
# It makes the table `otel_traces` itself, and keeps spans for CLICKHOUSE_TTL.
#
#     CLICKHOUSE_URL=http://127.0.0.1:8123 CLICKHOUSE_PASSWORD=... otelcol-contrib --config clickhouse.yaml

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
  clickhouse:
    endpoint: ${env:CLICKHOUSE_URL:-http://127.0.0.1:8123}
    database: ${env:CLICKHOUSE_DATABASE:-default}
    username: ${env:CLICKHOUSE_USER:-default}
    password: ${env:CLICKHOUSE_PASSWORD:-}
    ttl: ${env:CLICKHOUSE_TTL:-2160h}
    timeout: 30s
    retry_on_failure:
      initial_interval: 1s
      max_elapsed_time: 0
    sending_queue:
      # A full queue refuses new spans, and bagtag then keeps them and tries again.
      sizer: items
      queue_size: 200000
      # ClickHouse wants few, large inserts.
      batch:
        min_size: 5000
        flush_timeout: 1s

service:
  telemetry:
    metrics:
      level: none
  pipelines:
    traces:
      receivers: [otlp]
      processors: [memory_limiter]
      exporters: [clickhouse]
