"""A stand-in for each model provider's HTTP API, on loopback. Each writes one `Reply` in its own format."""

import json
import struct
import threading
import zlib
from base64 import b64encode
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

RESPONSE_ID, RESPONSE_MODEL = "reply-1", "tiny-0125"


@dataclass(frozen=True)
class Reply:
    """What a server means to say. The token counts include their parts, as the conventions' do."""

    text: str = "It is on its way"
    reasoning: str = ""
    arguments: str | None = None
    """If there are any, the reply calls the tool `find_order`."""
    finish: str = "stop"
    input: int = 120
    output: int = 30
    cache_read: int = 0
    cache_write: int = 0
    cache_write_1h: int = 0
    reasoning_tokens: int = 0
    tier: str | None = None
    second_choice: tuple[str, str] | None = None
    """Its text and finish reason."""
    running_totals: bool = False
    repeats_last_chunk: bool = False
    odd_usage: dict = field(default_factory=dict)
    """Fields that OpenAI's formats send in place of the right ones."""

    @property
    def uncached(self):
        return self.input - self.cache_read - self.cache_write


def halves(text):
    return [half for half in (text[: len(text) // 2], text[len(text) // 2 :]) if half]


def openai_usage(reply, read="prompt_tokens", written="completion_tokens", output=None):
    output = reply.output if output is None else output
    return {
        read: reply.input,
        written: output,
        "total_tokens": reply.input + output,
        f"{read}_details": {"cached_tokens": reply.cache_read, "cache_write_tokens": reply.cache_write},
        f"{written}_details": {"reasoning_tokens": reply.reasoning_tokens},
    } | reply.odd_usage


def openai_chat(reply, stream):
    head = {"id": RESPONSE_ID, "created": 1, "model": RESPONSE_MODEL, "service_tier": reply.tier}
    finish = {"tool_call": "tool_calls"}.get(reply.finish, reply.finish)
    function = {"name": "find_order", "arguments": reply.arguments}
    call = {"index": 0, "id": "call-1", "type": "function", "function": function}
    if not stream:
        message = {"role": "assistant", "content": reply.text or None}
        if reply.reasoning:
            message["reasoning_content"] = reply.reasoning
        if reply.arguments:
            message["tool_calls"] = [call]
        choices = [{"index": 0, "message": message, "finish_reason": finish}]
        if reply.second_choice:
            text, reason = reply.second_choice
            choices.append(
                {"index": 1, "message": {"role": "assistant", "content": text}, "finish_reason": reason}
            )
        return head | {"object": "chat.completion", "choices": choices, "usage": openai_usage(reply)}

    head["object"] = "chat.completion.chunk"
    deltas = [(0, {"role": "assistant", "content": ""}, None)]
    deltas += [(0, {"reasoning_content": half}, None) for half in halves(reply.reasoning)]
    deltas += [(0, {"content": half}, None) for half in halves(reply.text)]
    if reply.second_choice:
        deltas.insert(2, (1, {"role": "assistant", "content": reply.second_choice[0]}, None))
        deltas.insert(3, (1, {}, reply.second_choice[1]))
    if reply.arguments:
        deltas.append((0, {"tool_calls": [call | {"function": function | {"arguments": ""}}]}, None))
        for half in halves(reply.arguments):
            deltas.append((0, {"tool_calls": [{"index": 0, "function": {"arguments": half}}]}, None))
    deltas.append((0, {}, finish))
    chunks = [
        head | {"choices": [{"index": i, "delta": delta, "finish_reason": end}]} for i, delta, end in deltas
    ]
    if reply.running_totals:
        for left, chunk in enumerate(reversed(chunks)):
            chunk["usage"] = openai_usage(reply, output=reply.output - left)
    elif reply.repeats_last_chunk:
        chunks[-1]["usage"] = openai_usage(reply)
        chunks.append(chunks[-1])
    else:
        chunks.append(head | {"choices": [], "usage": openai_usage(reply)})
    return [*chunks, "[DONE]"]


def openai_text(reply, stream):
    head = {"id": RESPONSE_ID, "object": "text_completion", "created": 1, "model": RESPONSE_MODEL}

    def saying(text, finish):
        return head | {"choices": [{"index": 0, "text": text, "finish_reason": finish, "logprobs": None}]}

    if not stream:
        return saying(reply.text, reply.finish) | {"usage": openai_usage(reply)}
    chunks = [saying(half, None) for half in halves(reply.text)]
    return [*chunks, saying("", reply.finish), head | {"choices": [], "usage": openai_usage(reply)}, "[DONE]"]


def openai_responses(reply, stream):
    items, events = [], []

    def add(item, empty, *steps):
        where = {"output_index": len(items), "item_id": item["id"]}
        items.append(item)
        events.append({"type": "response.output_item.added", "item": item | empty} | where)
        events.extend(step | where | {"type": f"response.{step['type']}"} for step in steps)
        events.append({"type": "response.output_item.done", "item": item} | where)

    if reply.reasoning:
        part = {"type": "summary_text", "text": reply.reasoning}
        add(
            {"type": "reasoning", "id": "rs_1", "summary": [part]},
            {"summary": []},
            {"type": "reasoning_summary_part.added", "summary_index": 0, "part": part | {"text": ""}},
            {"type": "reasoning_summary_text.delta", "summary_index": 0, "delta": reply.reasoning},
        )
    if reply.text:
        part = {"type": "output_text", "text": reply.text, "annotations": []}
        first = {"content_index": 0, "logprobs": []}
        add(
            {"type": "message", "id": "msg_1", "role": "assistant", "status": "completed", "content": [part]},
            {"content": []},
            {"type": "content_part.added", "part": part | {"text": ""}} | first,
            *({"type": "output_text.delta", "delta": half} | first for half in halves(reply.text)),
        )
    if reply.arguments:
        call = {"type": "function_call", "id": "fc_1", "call_id": "call-1", "name": "find_order"}
        add(
            call | {"arguments": reply.arguments},
            {"arguments": ""},
            *({"type": "function_call_arguments.delta", "delta": half} for half in halves(reply.arguments)),
        )
    cut = {"length": "max_output_tokens", "content_filter": "content_filter"}.get(reply.finish)
    head = {"id": RESPONSE_ID, "object": "response", "created_at": 1, "model": RESPONSE_MODEL}
    head |= {"parallel_tool_calls": True, "tool_choice": "auto", "tools": []}
    whole = head | {
        "status": "incomplete" if cut else "completed",
        "incomplete_details": cut and {"reason": cut},
        "output": items,
        "service_tier": reply.tier,
        "usage": openai_usage(reply, "input_tokens", "output_tokens"),
    }
    if not stream:
        return whole
    events.insert(0, {"type": "response.created", "response": head | {"status": "in_progress", "output": []}})
    events += [{"type": f"response.{whole['status']}", "response": whole}] * (1 + reply.repeats_last_chunk)
    return [event | {"sequence_number": number} for number, event in enumerate(events)]


def anthropic(reply, stream):
    words = {"stop": "end_turn", "length": "max_tokens", "tool_call": "tool_use", "content_filter": "refusal"}
    usage = {
        "input_tokens": reply.uncached,
        "output_tokens": reply.output,
        "cache_read_input_tokens": reply.cache_read,
        "cache_creation_input_tokens": reply.cache_write,
        "cache_creation": {
            "ephemeral_5m_input_tokens": reply.cache_write - reply.cache_write_1h,
            "ephemeral_1h_input_tokens": reply.cache_write_1h,
        },
        "output_tokens_details": {"thinking_tokens": reply.reasoning_tokens},
        "service_tier": reply.tier,
    }
    head = {"id": RESPONSE_ID, "type": "message", "role": "assistant", "model": RESPONSE_MODEL}
    blocks = []  # Each is how it starts, the field that grows, its text, and the type and key of its deltas.
    if reply.reasoning:
        start = {"type": "thinking", "thinking": "", "signature": "c2ln"}
        blocks.append((start, "thinking", reply.reasoning, "thinking_delta", "thinking"))
    if reply.text:
        blocks.append(({"type": "text", "text": ""}, "text", reply.text, "text_delta", "text"))
    if reply.arguments:
        start = {"type": "tool_use", "id": "call-1", "name": "find_order", "input": {}}
        blocks.append((start, "input", reply.arguments, "input_json_delta", "partial_json"))
    if not stream:
        content = [
            start | {key: json.loads(text) if key == "input" else text} for start, key, text, *_ in blocks
        ]
        return head | {"content": content, "stop_reason": words[reply.finish], "usage": usage}

    events = [
        {"type": "message_start", "message": head | {"content": [], "usage": usage | {"output_tokens": 1}}}
    ]
    for index, (start, _, text, kind, key) in enumerate(blocks):
        events.append({"type": "content_block_start", "index": index, "content_block": start})
        for half in halves(text):
            events.append({"type": "content_block_delta", "index": index, "delta": {"type": kind, key: half}})
        events.append({"type": "content_block_stop", "index": index})
    # The input is counted at the start alone, as on Bedrock and Vertex.
    last = {key: value for key, value in usage.items() if key.startswith("output")}
    end = {"type": "message_delta", "delta": {"stop_reason": words[reply.finish]}, "usage": last}
    if reply.running_totals:
        events.append(end | {"delta": {"stop_reason": None}, "usage": {"output_tokens": reply.output - 1}})
    return [*events, *[end] * (1 + reply.repeats_last_chunk), {"type": "message_stop"}]


def bedrock(reply, stream):
    words = {"stop": "end_turn", "length": "max_tokens", "tool_call": "tool_use"}
    stop = {"stopReason": words.get(reply.finish, "content_filtered")}
    usage = {
        "inputTokens": reply.uncached,
        "outputTokens": reply.output,
        "totalTokens": reply.input + reply.output,
        "cacheReadInputTokens": reply.cache_read,
        "cacheWriteInputTokens": reply.cache_write,
    }
    if reply.cache_write:
        short = {"ttl": "5m", "inputTokens": reply.cache_write - reply.cache_write_1h}
        usage["cacheDetails"] = [short, {"ttl": "1h", "inputTokens": reply.cache_write_1h}]
    metadata = {"usage": usage, "metrics": {"latencyMs": 1}}
    if reply.tier:
        metadata["serviceTier"] = {"type": reply.tier}
    call = {"toolUseId": "call-1", "name": "find_order"}
    if not stream:
        content = []
        if reply.reasoning:
            content.append(
                {"reasoningContent": {"reasoningText": {"text": reply.reasoning, "signature": "c2ln"}}}
            )
        if reply.text:
            content.append({"text": reply.text})
        if reply.arguments:
            content.append({"toolUse": call | {"input": json.loads(reply.arguments)}})
        return {"output": {"message": {"role": "assistant", "content": content}}} | stop | metadata

    events = [("messageStart", {"role": "assistant"})]
    blocks = [
        [{"reasoningContent": {"text": half}} for half in halves(reply.reasoning)],
        [{"text": half} for half in halves(reply.text)],
        [{"toolUse": {"input": half}} for half in halves(reply.arguments or "")],
    ]
    for index, deltas in enumerate(filter(None, blocks)):
        where = {"contentBlockIndex": index}
        if "toolUse" in deltas[0]:
            events.append(("contentBlockStart", where | {"start": {"toolUse": call}}))
        events += [
            *(("contentBlockDelta", where | {"delta": delta}) for delta in deltas),
            ("contentBlockStop", where),
        ]
    return [*events, ("messageStop", stop), *[("metadata", metadata)] * (1 + reply.repeats_last_chunk)]


def gemini(reply, stream):
    finish = {"length": "MAX_TOKENS", "content_filter": "SAFETY"}.get(reply.finish, "STOP")
    cut = halves if stream else lambda text: [text] if text else []
    parts = [{"text": text, "thought": True} for text in cut(reply.reasoning)]
    parts += [{"text": text} for text in cut(reply.text)]
    if reply.arguments:
        parts.append(
            {"functionCall": {"id": "call-1", "name": "find_order", "args": json.loads(reply.arguments)}}
        )

    def saying(parts, left):
        candidate = {"index": 0, "content": {"role": "model", "parts": parts}}
        usage = {
            "promptTokenCount": reply.input,
            "candidatesTokenCount": reply.output - reply.reasoning_tokens - left,
            "thoughtsTokenCount": reply.reasoning_tokens,
            "cachedContentTokenCount": reply.cache_read,
            "totalTokenCount": reply.input + reply.output - left,
        }
        return {
            "responseId": RESPONSE_ID,
            "modelVersion": RESPONSE_MODEL,
            "candidates": [candidate if left else candidate | {"finishReason": finish}],
            "usageMetadata": usage,  # Gemini always sends running totals.
        }

    if not stream:
        return saying(parts, 0)
    chunks = [saying([part], len(parts) - number) for number, part in enumerate(parts, 1)]
    return chunks + [saying([], 0)] * reply.repeats_last_chunk


def ollama(reply, stream, text_only=False):
    def saying(content="", **more):
        said = (
            {"response": content}
            if text_only
            else {"message": {"role": "assistant", "content": content} | more}
        )
        return {"model": RESPONSE_MODEL, "created_at": "2026-01-01T00:00:00Z", "done": False} | said

    chunks = [saying(thinking=half) for half in halves(reply.reasoning)]
    chunks += map(saying, halves(reply.text))
    if reply.arguments:
        function = {"name": "find_order", "arguments": json.loads(reply.arguments)}
        chunks.append(saying(tool_calls=[{"function": function}]))
    reason = "length" if reply.finish == "length" else "stop"
    end = {"done": True, "done_reason": reason, "prompt_eval_count": reply.input, "eval_count": reply.output}
    return chunks + [saying() | end] * (1 + reply.repeats_last_chunk)


def bedrock_invoke(reply, stream, text_only=False):
    """Bedrock's older API passes on each model's own format, and counts the tokens beside it."""
    if not stream and text_only:
        return {"generation": reply.text, "stop_reason": reply.finish}
    if not stream:
        return anthropic(reply, False)
    *first, last = anthropic(reply, True)
    if text_only:
        first = [{"generation": half, "stop_reason": None} for half in halves(reply.text)]
        last = {"generation": "", "stop_reason": reply.finish}
    counts = {
        "inputTokenCount": reply.uncached,
        "outputTokenCount": reply.output,
        "cacheReadInputTokenCount": reply.cache_read,
        "cacheWriteInputTokenCount": reply.cache_write,
    }
    events = [*first, last | {"amazon-bedrock-invocationMetrics": counts}]
    return [("chunk", {"bytes": b64encode(json.dumps(event).encode()).decode()}) for event in events]


def _server_sent(events):
    for event in events:
        name = f"event: {event['type']}\n" if isinstance(event, dict) and "type" in event else ""
        yield f"{name}data: {event if isinstance(event, str) else json.dumps(event)}\n\n".encode()


def _amazon_frames(events):
    for kind, event in events:
        fields = {":event-type": kind, ":message-type": "event", ":content-type": "application/json"}
        headers = b"".join(
            bytes([len(name)]) + name.encode() + struct.pack(">BH", 7, len(value)) + value.encode()
            for name, value in fields.items()
        )
        payload = json.dumps(event).encode()
        frame = struct.pack(">II", 16 + len(headers) + len(payload), len(headers))
        frame += struct.pack(">I", zlib.crc32(frame)) + headers + payload
        yield frame + struct.pack(">I", zlib.crc32(frame))


def _answer(reply, path, request):
    """The content type and the pieces of the body."""
    if path.endswith("/embeddings"):
        inputs = request["input"] if isinstance(request["input"], list) else [request["input"]]
        data = [
            {"object": "embedding", "index": index, "embedding": [0.5, 0.25]} for index in range(len(inputs))
        ]
        usage = {"prompt_tokens": reply.input, "total_tokens": reply.input}
        body = {"object": "list", "model": RESPONSE_MODEL, "data": data, "usage": usage}
        return "application/json", [json.dumps(body).encode()]
    if path in ("/api/chat", "/api/generate"):
        lines = ollama(reply, True, text_only=path == "/api/generate")
        return "application/x-ndjson", [f"{json.dumps(line)}\n".encode() for line in lines]
    if path.endswith("/converse-stream"):
        return "application/vnd.amazon.eventstream", _amazon_frames(bedrock(reply, True))
    if path.endswith("/invoke-with-response-stream"):
        return "application/vnd.amazon.eventstream", _amazon_frames(
            bedrock_invoke(reply, True, "prompt" in request)
        )
    formats = {
        "/invoke": partial(bedrock_invoke, text_only="prompt" in request),
        "/chat/completions": openai_chat,
        "/completions": openai_text,
        "/responses": openai_responses,
        "/messages": anthropic,
        "/converse": bedrock,
        "enerateContent": gemini,
    }
    write = next(write for ending, write in formats.items() if path.endswith(ending))
    if request.get("stream") or "streamGenerate" in path:
        return "text/event-stream", _server_sent(write(reply, True))
    return "application/json", [json.dumps(write(reply, False)).encode()]


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["content-length"])))
        self.server.requests.append((self.headers, request))
        reply = self.server.replies.pop(0) if len(self.server.replies) > 1 else self.server.replies[0]
        if isinstance(reply, Reply):
            status, (kind, pieces) = 200, _answer(reply, self.path.partition("?")[0], request)
            body = b"".join(pieces)
        else:
            status, kind, body = reply
        self.send_response(status)
        self.send_header("content-type", kind)
        self.send_header("content-length", str(len(body)))
        self.send_header("x-amzn-requestid", RESPONSE_ID)
        if self.path.endswith("/invoke") and isinstance(reply, Reply):
            counts = {"input": reply.uncached, "output": reply.output}
            counts |= {"cache-read-input": reply.cache_read, "cache-write-input": reply.cache_write}
            for name, count in counts.items():
                self.send_header(f"x-amzn-bedrock-{name}-token-count", str(count))
        with suppress(ConnectionError):  # A reader may leave early.
            self.end_headers()
            self.wfile.write(body)

    def log_message(self, *args):
        pass


class Provider(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.will_say(Reply())

    def will_say(self, *replies):
        """Each is a `Reply`, or a status, content type and body. The last one is repeated."""
        self.replies, self.requests = list(replies), []


def refusal(status, message="overloaded"):
    return status, "application/json", json.dumps({"error": {"message": message, "type": "error"}}).encode()


def events(*items):
    return 200, "text/event-stream", b"".join(_server_sent(items))


@contextmanager
def provider():
    with Provider() as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
