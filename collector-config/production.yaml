# An OpenTelemetry Collector for production: TLS and a token in front, a queue on disk behind, and sampling by
# request in between. docs/collector.md explains the variables.
#
#     COLLECTOR_TOKEN=... COLLECTOR_CERT_FILE=... COLLECTOR_KEY_FILE=... \
#     BACKEND_URL=https://... BACKEND_AUTHORIZATION="Bearer ..." otelcol-contrib --config production.yaml

extensions:
  bearertokenauth:
    token: ${env:COLLECTOR_TOKEN}
  file_storage:
    directory: ${env:COLLECTOR_QUEUE_DIR:-/var/lib/otelcol-contrib/queue}
    create_directory: true
    directory_permissions: "0700"
    fsync: true

receivers:
  otlp:
    protocols:
      grpc:
        endpoint: ${env:COLLECTOR_HOST:-0.0.0.0}:${env:COLLECTOR_GRPC_PORT:-4317}
        max_recv_msg_size_mib: 20
        auth: &auth
          authenticator: bearertokenauth
        tls: &tls
          cert_file: ${env:COLLECTOR_CERT_FILE:-/etc/otelcol-contrib/tls.crt}
          key_file: ${env:COLLECTOR_KEY_FILE:-/etc/otelcol-contrib/tls.key}
          reload_interval: 1h
      http:
        endpoint: ${env:COLLECTOR_HOST:-0.0.0.0}:${env:COLLECTOR_HTTP_PORT:-4318}
        auth: *auth
        tls: *tls

processors:
  memory_limiter:
    check_interval: 1s
    limit_percentage: 80
    spike_limit_percentage: 20

  # Sorts each span into one of three kinds:
  #   chosen    its request is among the KEEP_PERCENT, or it belongs to no request
  #   notable   it failed, paused or resumed, which keeps its request
  #   ordinary  its fate depends on the rest of its request
  # The choice is a hash of the request id, so every Collector makes the same one, also after a restart.
  transform/sort:
    error_mode: ignore
    trace_statements:
      - set(span.attributes["bagtag.sampling.kind"], "chosen")
      - set(span.attributes["bagtag.sampling.kind"], "ordinary")
        where IsString(span.attributes["bagtag.request_id"])
        and Double(ParseInt(Substring(SHA256(span.attributes["bagtag.request_id"]), 0, 8), 16)) / 42949672.96
        >= ${env:KEEP_PERCENT:-100}
      - set(span.attributes["bagtag.sampling.kind"], "notable")
        where span.attributes["bagtag.sampling.kind"] == "ordinary"
        and (span.status.code == STATUS_CODE_ERROR
        or span.attributes["bagtag.run.outcome"] == "interrupted"
        or span.attributes["bagtag.run.mode"] == "resume")

  filter/drop_ordinary:
    trace_conditions: ['span.attributes["bagtag.sampling.kind"] == "ordinary"']
  filter/drop_chosen:
    trace_conditions: ['span.attributes["bagtag.sampling.kind"] == "chosen"']
  filter/drop_notable:
    trace_conditions: ['span.attributes["bagtag.sampling.kind"] == "notable"']

  # The tail sampler groups by trace id and decides early on seeing a root span. A request can be several traces,
  # and it is a notable span that settles its fate, so the sampler is shown those in their place.
  transform/disguise:
    error_mode: ignore
    trace_statements:
      - set(span.attributes["bagtag.sampling.arrived"], UnixNano(Now()))
      - set(span.attributes["bagtag.sampling.root"], IsRootSpan())
      - set(span.attributes["bagtag.sampling.trace_id"], span.trace_id.string)
      - set(span.attributes["bagtag.sampling.parent_id"], span.parent_span_id.string)
      - set(span.trace_id.string, Substring(SHA256(span.attributes["bagtag.request_id"]), 0, 32))
      - set(span.parent_span_id, span.span_id)
      - set(span.parent_span_id, SpanID(0x0000000000000000))
        where span.attributes["bagtag.sampling.kind"] == "notable"

  # A request is dropped only when it is known to be over and ordinary. In any doubt it is kept: when it is still
  # running, when another Collector has its end, and when this Collector is being stopped.
  tail_sampling:
    decision_wait: ${env:DECISION_WAIT:-4m}
    decision_wait_after_root_received: 1s
    num_traces: ${env:WAITING_REQUESTS:-100000}
    block_on_overflow: true
    decision_cache:
      sampled_cache_size: 1000000
      # Late spans of a dropped request should be judged afresh. With no cache at all, the sampler would remember
      # a drop for as long as it had room.
      non_sampled_cache_size: 1
    policies:
      - name: notable
        type: string_attribute
        string_attribute: {key: bagtag.sampling.kind, values: [notable]}
      - name: no-root-seen
        type: not
        not:
          not_sub_policy:
            name: root
            type: boolean_attribute
            boolean_attribute: {key: bagtag.sampling.root, value: true}
      - name: no-finished-run-seen
        type: not
        not:
          not_sub_policy:
            name: finished-run
            type: string_attribute
            string_attribute: {key: bagtag.run.outcome, values: [completed, cancelled]}
      - name: recently-active
        type: ottl_condition
        ottl_condition:
          error_mode: ignore
          span:
            - UnixNano(Now()) - span.attributes["bagtag.sampling.arrived"]
              < Nanoseconds(Duration("${env:DECISION_WAIT:-4m}")) / 2

  transform/restore:
    error_mode: ignore
    trace_statements:
      - set(span.trace_id, TraceID(span.attributes["bagtag.sampling.trace_id"]))
      - set(span.parent_span_id, SpanID(span.attributes["bagtag.sampling.parent_id"]))

  transform/tidy:
    error_mode: ignore
    trace_statements:
      - delete_matching_keys(span.attributes, "^bagtag[.]sampling[.]")

exporters:
  otlp_http/backend:
    endpoint: ${env:BACKEND_URL}
    headers:
      Authorization: ${env:BACKEND_AUTHORIZATION}
    retry_on_failure:
      initial_interval: 1s
      max_elapsed_time: 0
    sending_queue:
      storage: file_storage
      sizer: bytes
      queue_size: ${env:QUEUE_BYTES:-10000000000}
      # The sampler cannot hand an error back to the sender, so a full queue must make it wait.
      block_on_overflow: true
      batch:
        flush_timeout: 1s
        sizer: bytes
        min_size: 500000
        max_size: 4000000

service:
  extensions: [bearertokenauth, file_storage]
  telemetry:
    metrics:
      readers:
        - pull:
            exporter:
              prometheus:
                host: 127.0.0.1
                port: ${env:COLLECTOR_METRICS_PORT:-8888}
  pipelines:
    # Chosen and notable spans are on disk before the sender gets its answer.
    traces/decided:
      receivers: [otlp]
      processors: [memory_limiter, transform/sort, filter/drop_ordinary, transform/tidy]
      exporters: [otlp_http/backend]
    # Ordinary spans wait in memory. Notable ones come along only to release them.
    traces/undecided:
      receivers: [otlp]
      processors:
        - memory_limiter
        - transform/sort
        - filter/drop_chosen
        - transform/disguise
        - tail_sampling
        - filter/drop_notable
        - transform/restore
        - transform/tidy
      exporters: [otlp_http/backend]
