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
  # but for the ids. production.yaml has a copy of these statements.
  transform/langfuse:
    error_mode: ignore
    trace_statements:
      - statements:
          # The application's own variables win, where it has sent them.
          - set(span.cache["environment"], ToLowerCase("${env:LANGFUSE_TRACING_ENVIRONMENT:-}"))
          - replace_pattern(span.cache["environment"], "[^a-z0-9_-]+", "-")
          - set(span.attributes["langfuse.environment"], span.cache["environment"])
            where span.cache["environment"] != "" and span.attributes["langfuse.environment"] == nil
            and resource.attributes["langfuse.environment"] == nil
          - set(span.attributes["langfuse.release"], "${env:LANGFUSE_RELEASE:-}")
            where "${env:LANGFUSE_RELEASE:-}" != "" and span.attributes["langfuse.release"] == nil
            and resource.attributes["langfuse.release"] == nil

          # Only metadata under langfuse.trace.metadata can be filtered on, as text of up to 200 characters.
          # Keys that mean something to the server are renamed.
          - set(span.cache["metadata"], span.attributes)
          - keep_matching_keys(span.cache["metadata"], "^bagtag[.]metadata[.]")
          - delete_matching_keys(span.cache["metadata"], "^bagtag[.]metadata[.](request|parent|agent)_id$$")
          - replace_all_patterns(span.cache["metadata"], "key",
            "^bagtag[.]metadata[.]((attributes|scope|resourceAttributes)([.]|$$)|langfuse_|langgraph_|bagtag_exact)",
            "bagtag.metadata.metadata.$$1")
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

          # Langfuse hands back text that reads as JSON changed, as 1.1 for "1.10". Inside an object it stays.
          - set(span.cache["exact"], span.attributes)
          - keep_matching_keys(span.cache["exact"],
            "^(bagtag[.](metadata[.].*|(request|parent|agent|paused_user)_id)|gen_ai[.]conversation[.]id)$$")
          - set(span.attributes["langfuse.observation.metadata.bagtag_exact"], String(span.cache["exact"]))
            where IsMatch(String(span.cache["exact"]),
            "\":\" *(\\\\\"|[\\[{]|(-?[0-9][0-9.eE+-]*|true|false|null) *\")")

          # OTTL cannot join two arrays, but it can join their JSON.
          - set(span.cache["tags"], span.attributes["bagtag.tags"]) where IsList(span.attributes["bagtag.tags"])
          - set(span.cache["tags"], ParseJSON(Concat([
            TrimSuffix(String(span.attributes["langfuse.trace.tags"]), "]"),
            TrimPrefix(String(span.attributes["bagtag.tags"]), "[")], ",")))
            where span.cache["tags"] != nil and IsList(span.attributes["langfuse.trace.tags"])
            and Len(span.attributes["langfuse.trace.tags"]) > 0
          - set(span.attributes["langfuse.trace.tags"], span.cache["tags"]) where span.cache["tags"] != nil

          # What is put in span.cache["new"] is added at the end, unless the application has set it.
          - set(span.cache["new"], {})
          - set(span.cache["operation"], span.attributes["gen_ai.operation.name"])
            where span.attributes["gen_ai.operation.name"] != nil
          - set(span.cache["new"]["langfuse.observation.type"], "chain") where scope.name == "bagtag"
          - set(span.cache["new"]["langfuse.observation.type"], "agent")
            where scope.name == "bagtag" and span.cache["operation"] == "invoke_agent"
          - set(span.cache["new"]["langfuse.observation.type"], "tool")
            where scope.name == "bagtag" and span.cache["operation"] == "execute_tool"
          - set(span.cache["new"]["langfuse.observation.type"], "generation")
            where scope.name == "bagtag" and (span.cache["operation"] == "chat"
            or span.cache["operation"] == "text_completion" or span.cache["operation"] == "generate_content")
          - set(span.cache["new"]["langfuse.observation.type"], "embedding")
            where scope.name == "bagtag" and span.cache["operation"] == "embeddings"
          - set(span.cache["new"]["langfuse.observation.type"], "retriever")
            where scope.name == "bagtag" and span.cache["operation"] == "retrieval"
          - set(span.cache["new"]["langfuse.observation.type"], "event")
            where span.attributes["bagtag.feedback.request_id"] != nil

          - set(span.cache["new"]["langfuse.observation.prompt.name"], span.attributes["bagtag.prompt.name"])
            where span.attributes["bagtag.prompt.name"] != nil
          - set(span.cache["new"]["langfuse.observation.prompt.version"], span.attributes["bagtag.prompt.version"])
            where span.attributes["bagtag.prompt.version"] != nil
          - set(span.cache["new"]["langfuse.observation.metadata.langgraph_node"], span.attributes["bagtag.node"])
            where span.attributes["bagtag.node"] != nil and span.attributes["bagtag.node.step"] != nil
          - set(span.cache["new"]["langfuse.observation.metadata.langgraph_step"], span.attributes["bagtag.node.step"])
            where span.attributes["bagtag.node"] != nil and span.attributes["bagtag.node.step"] != nil
          - set(span.cache["new"]["langfuse.observation.status_message"], "Paused, waiting for an answer")
            where span.attributes["bagtag.run.outcome"] == "interrupted"
          - set(span.cache["new"]["langfuse.observation.status_message"], "Cancelled")
            where span.attributes["bagtag.run.outcome"] == "cancelled"
          - set(span.cache["new"]["langfuse.observation.level"], "WARNING")
            where span.cache["new"]["langfuse.observation.status_message"] != nil
          - set(span.cache["first chunk"], FormatTime(Unix(0, span.start_time_unix_nano
            + Int(span.attributes["gen_ai.response.time_to_first_chunk"] * 1000000000.0)), "%Y-%m-%dT%H:%M:%S.%f%j"))
            where scope.name == "bagtag" and span.attributes["gen_ai.response.time_to_first_chunk"] != nil
          - set(span.cache["new"]["langfuse.observation.completion_start_time"], Format("%q", [span.cache["first chunk"]]))
            where span.cache["first chunk"] != nil

          # A run that no other run called names the trace. Beneath a server's span, it also gives the trace
          # its input and output.
          - set(span.cache["outermost"], true)
            where span.attributes["bagtag.run.mode"] != nil and (span.attributes["bagtag.run.caller"] == nil or IsRootSpan())
          - set(span.cache["new"]["langfuse.trace.name"], span.attributes["gen_ai.workflow.name"])
            where span.cache["outermost"] == true and span.attributes["gen_ai.workflow.name"] != nil
          - set(span.cache["new"]["langfuse.trace.name"], span.attributes["gen_ai.agent.name"])
            where span.cache["outermost"] == true and span.attributes["gen_ai.agent.name"] != nil
          - set(span.cache["outermost"], false) where IsRootSpan() or span.attributes["bagtag.run.mode"] == "resume"
          - set(span.cache["new"]["langfuse.trace.input"], span.attributes["gen_ai.input.messages"])
            where span.cache["outermost"] == true and span.attributes["gen_ai.input.messages"] != nil
          - set(span.cache["new"]["langfuse.trace.output"], span.attributes["gen_ai.output.messages"])
            where span.cache["outermost"] == true and span.attributes["gen_ai.output.messages"] != nil

          # Once either of Langfuse's own names is set it ignores the conventions', so both are set together.
          - set(span.cache["new"]["langfuse.observation.input"], span.attributes["gen_ai.retrieval.query.text"])
            where span.attributes["gen_ai.retrieval.query.text"] != nil
          - set(span.cache["new"]["langfuse.observation.output"], span.attributes["gen_ai.retrieval.documents"])
            where span.attributes["gen_ai.retrieval.documents"] != nil
          - set(span.cache["new"]["langfuse.observation.input"], span.attributes["bagtag.resume.answer"])
            where span.attributes["bagtag.resume.answer"] != nil
          - set(span.cache["new"]["langfuse.observation.output"], span.attributes["bagtag.pause.question"])
            where span.attributes["bagtag.pause.question"] != nil
          - set(span.cache["new"]["langfuse.observation.input"], span.attributes["gen_ai.input.messages"])
            where span.attributes["gen_ai.input.messages"] != nil
            and (span.attributes["bagtag.pause.question"] != nil or span.attributes["bagtag.resume.answer"] != nil)
          - set(span.cache["new"]["langfuse.observation.output"], span.attributes["gen_ai.output.messages"])
            where span.attributes["gen_ai.output.messages"] != nil
            and (span.attributes["bagtag.pause.question"] != nil or span.attributes["bagtag.resume.answer"] != nil)

          # Beside tool definitions Langfuse does not read `parts` as text, so plain messages get OpenAI's shape.
          - replace_pattern(span.attributes["gen_ai.input.messages"],
            "\"parts\":\\[\\{\"type\":\"text\",\"content\":(\"(?:[^\"\\\\]|\\\\.)*\")\\}\\]", "\"content\":$$1")
            where span.attributes["gen_ai.tool.definitions"] != nil and span.attributes["gen_ai.input.messages"] != nil

          # Langfuse adds to the total every gen_ai.usage key that it does not know, and counts a workflow's
          # total again. Google ADK wraps each model call in a span with the same counts.
          - set(span.cache["usage"], span.attributes)
          - replace_all_patterns(span.cache["usage"], "key",
            "^gen_ai[.]usage[.]cache_write[._]input_tokens$$", "gen_ai.usage.cache_creation.input_tokens")
          - keep_matching_keys(span.cache["usage"], "^gen_ai[.]usage[.]")
          - keep_matching_keys(span.cache["usage"],
            "^gen_ai[.]usage[.](cost|(input|output|prompt|completion|total)_tokens|reasoning[.]output_tokens|input_cached_tokens|(details[.])?cache_(read|creation|write)([._]input)?_tokens)$$")
            where scope.name != "pydantic-ai"
          - delete_matching_keys(span.attributes, "^gen_ai[.]usage[.]")
          - set(span.cache["new"]["langfuse.observation.type"], "span")
            where scope.name == "gcp.vertex.agent" and span.cache["operation"] == nil
          - merge_maps(span.attributes, span.cache["usage"], "insert")
            where span.cache["operation"] != "invoke_workflow" and span.cache["new"]["langfuse.observation.type"] != "span"

          # Writes to an hour's cache are dearer. Langfuse can be told of them only by counts that do not overlap.
          - >-
            merge_maps(span.cache["usage"], {"gen_ai.usage.cache_read.input_tokens": 0, "gen_ai.usage.output_tokens": 0,
            "gen_ai.usage.cache_creation.input_tokens": 0}, "insert")
            where span.attributes["bagtag.usage.cache_write_1h.input_tokens"] != nil
          - >-
            set(span.cache["new"]["langfuse.observation.usage_details"], String({
            "input": span.cache["usage"]["gen_ai.usage.input_tokens"]
            - span.cache["usage"]["gen_ai.usage.cache_read.input_tokens"]
            - span.cache["usage"]["gen_ai.usage.cache_creation.input_tokens"],
            "input_cache_creation": span.cache["usage"]["gen_ai.usage.cache_creation.input_tokens"]
            - span.attributes["bagtag.usage.cache_write_1h.input_tokens"],
            "input_cache_creation_1h": span.attributes["bagtag.usage.cache_write_1h.input_tokens"],
            "input_cached_tokens": span.cache["usage"]["gen_ai.usage.cache_read.input_tokens"],
            "output": span.cache["usage"]["gen_ai.usage.output_tokens"]}))
            where span.attributes["bagtag.usage.cache_write_1h.input_tokens"] != nil
            and span.attributes["gen_ai.usage.input_tokens"] != nil

          - merge_maps(span.attributes, span.cache["new"], "insert")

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
