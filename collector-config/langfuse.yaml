# An OpenTelemetry Collector that takes plain OTLP and hands it to Langfuse, under the names that Langfuse reads.
#
#     LANGFUSE_PUBLIC_KEY=... LANGFUSE_SECRET_KEY=... otelcol-contrib --config langfuse.yaml

extensions:
  basicauth/langfuse:
    client_auth:
      username: ${env:LANGFUSE_PUBLIC_KEY}
      password: ${env:LANGFUSE_SECRET_KEY}

receivers:
  otlp:
    protocols:
      grpc:
        endpoint: 127.0.0.1:${env:COLLECTOR_GRPC_PORT:-4317}
      http:
        endpoint: 127.0.0.1:${env:COLLECTOR_HTTP_PORT:-4318}

processors:
  memory_limiter:
    check_interval: 1s
    limit_mib: 1000

  # Langfuse reads user.id and session.id as they are. What the application has set under Langfuse's names stays,
  # but for the ids.
  transform/langfuse:
    error_mode: ignore
    trace_statements:
      # Only metadata under langfuse.trace.metadata can be filtered on, as text of up to 200 characters.
      - statements:
          - set(span.cache["metadata"], span.attributes)
          - keep_matching_keys(span.cache["metadata"], "^bagtag[.]metadata[.]")
          - delete_matching_keys(span.cache["metadata"], "^bagtag[.]metadata[.](request|parent|agent)_id$$")
          - replace_all_patterns(span.cache["metadata"], "key", "^bagtag[.]", "langfuse.trace.")
          - stringify_all(span.cache["metadata"])
          - replace_all_patterns(span.cache["metadata"], "value", "(?s)^(.{200}).+", "$$1")
          - merge_maps(span.attributes, span.cache["metadata"], "insert")
          - set(span.attributes["langfuse.trace.metadata.request_id"], span.attributes["bagtag.request_id"])
            where span.attributes["bagtag.request_id"] != nil
          - set(span.attributes["langfuse.trace.metadata.parent_id"], span.attributes["bagtag.parent_id"])
            where span.attributes["bagtag.parent_id"] != nil
          - set(span.attributes["langfuse.trace.metadata.agent_id"], span.attributes["bagtag.agent_id"])
            where span.attributes["bagtag.agent_id"] != nil

      # OTTL cannot join two arrays, but it can join their JSON.
      - conditions:
          - IsList(span.attributes["bagtag.tags"])
        statements:
          - set(span.cache["tags"], span.attributes["bagtag.tags"])
          - set(span.cache["tags"], ParseJSON(Concat([
            TrimSuffix(String(span.attributes["langfuse.trace.tags"]), "]"),
            TrimPrefix(String(span.attributes["bagtag.tags"]), "[")], ",")))
            where IsList(span.attributes["langfuse.trace.tags"]) and Len(span.attributes["langfuse.trace.tags"]) > 0
          - set(span.attributes["langfuse.trace.tags"], span.cache["tags"])

      - conditions:
          - scope.name == "bagtag" and span.attributes["langfuse.observation.type"] == nil
        statements:
          - set(span.cache["operation"], span.attributes["gen_ai.operation.name"])
          - set(span.attributes["langfuse.observation.type"], "chain")
          - set(span.attributes["langfuse.observation.type"], "agent")
            where span.cache["operation"] == "invoke_agent"
          - set(span.attributes["langfuse.observation.type"], "tool")
            where span.cache["operation"] == "execute_tool"
          - set(span.attributes["langfuse.observation.type"], "generation")
            where span.cache["operation"] == "chat" or span.cache["operation"] == "text_completion"
          - set(span.attributes["langfuse.observation.type"], "retriever")
            where span.cache["operation"] == "retrieval"

      - statements:
          - set(span.attributes["langfuse.observation.input"], span.attributes["gen_ai.retrieval.query.text"])
            where span.attributes["gen_ai.retrieval.query.text"] != nil
            and span.attributes["langfuse.observation.input"] == nil
          - set(span.attributes["langfuse.observation.output"], span.attributes["gen_ai.retrieval.documents"])
            where span.attributes["gen_ai.retrieval.documents"] != nil
            and span.attributes["langfuse.observation.output"] == nil

      - conditions:
          - scope.name == "bagtag" and span.attributes["gen_ai.response.time_to_first_chunk"] != nil
            and span.attributes["langfuse.observation.completion_start_time"] == nil
        statements:
          - set(span.cache["wait"], Int(span.attributes["gen_ai.response.time_to_first_chunk"] * 1000000000.0))
          - set(span.cache["time"], FormatTime(Unix(0, span.start_time_unix_nano + span.cache["wait"]),
            "%Y-%m-%dT%H:%M:%S.%f%j"))
          - set(span.attributes["langfuse.observation.completion_start_time"], Format("%q", [span.cache["time"]]))

exporters:
  otlp_http/langfuse:
    endpoint: ${env:LANGFUSE_BASE_URL:-https://cloud.langfuse.com}/api/public/otel
    auth:
      authenticator: basicauth/langfuse
    headers:
      x-langfuse-ingestion-version: "4"
    retry_on_failure:
      initial_interval: 1s
      max_elapsed_time: 0
    sending_queue:
      sizer: bytes
      queue_size: 200000000
      # Langfuse's cloud refuses a body over 5 MB.
      batch:
        flush_timeout: 1s
        sizer: bytes
        min_size: 500000
        max_size: 4000000

service:
  extensions: [basicauth/langfuse]
  telemetry:
    metrics:
      level: none
  pipelines:
    traces:
      receivers: [otlp]
      processors: [memory_limiter, transform/langfuse]
      exporters: [otlp_http/langfuse]
