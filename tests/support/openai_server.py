"""A stand-in for OpenAI's chat completions on loopback, and the frameworks' real clients for it.

Offered the tool `work`, the model calls it once. Otherwise it says `REPLY`. The model's name can ask for
a fault: `status-400` and the like refuse the request, `cut` drops the connection in the middle of the
reply, and `broken` ends a stream with an error event. Refusals quote the prompt, as providers' do.
"""

import json
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

REPLY = "a private reply in six words"
INPUT_TOKENS, OUTPUT_TOKENS, CACHED_TOKENS = 31, 7, 16

_USAGE = {
    "prompt_tokens": INPUT_TOKENS,
    "completion_tokens": OUTPUT_TOKENS,
    "total_tokens": INPUT_TOKENS + OUTPUT_TOKENS,
    "prompt_tokens_details": {"cached_tokens": CACHED_TOKENS},
}
_CALL = {"id": "call-1", "type": "function", "function": {"name": "work", "arguments": '{"topic": "tides"}'}}


def _calls_tool(request):
    offered = [tool["function"]["name"] for tool in request.get("tools", ())]
    return "work" in offered and request["messages"][-1]["role"] != "tool"


def _reply(request, kind, **fields):
    return {"id": "chatcmpl-1", "object": kind, "created": 1, "model": f"{request['model']}-0125", **fields}


def _whole(request):
    message, reason = (
        ({"content": None, "tool_calls": [_CALL]}, "tool_calls")
        if _calls_tool(request)
        else ({"content": REPLY}, "stop")
    )
    choice = {"index": 0, "message": {"role": "assistant", **message}, "finish_reason": reason}
    return _reply(request, "chat.completion", choices=[choice], usage=_USAGE)


def _chunks(request):
    def chunk(delta, reason=None):
        choice = {"index": 0, "delta": delta, "finish_reason": reason}
        return _reply(request, "chat.completion.chunk", choices=[choice])

    yield chunk({"role": "assistant", "content": None})
    if _calls_tool(request):
        yield chunk({"tool_calls": [{"index": 0, **_CALL}]})
        yield chunk({}, "tool_calls")
    else:
        first, *rest = REPLY.split()
        yield from (chunk({"content": word}) for word in (first, *(f" {word}" for word in rest)))
        yield chunk({}, "stop")
    if request.get("stream_options", {}).get("include_usage"):
        yield _reply(request, "chat.completion.chunk", choices=[], usage=_USAGE)


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["content-length"])))
        model, status, kind = request["model"], 200, "application/json"
        error = {"error": {"message": f"Cannot answer {request['messages']}", "type": "error"}}
        if model.startswith("status-"):
            status, body = int(model.removeprefix("status-")), json.dumps(error)
        elif request.get("stream"):
            events = [*map(json.dumps, _chunks(request)), "[DONE]"]
            if model == "broken":
                events[3:] = [json.dumps(error)]
            kind, body = "text/event-stream", "".join(f"data: {event}\n\n" for event in events)
        else:
            body = json.dumps(_whole(request))
        self.send_response(status)
        self.send_header("content-type", kind)
        self.send_header("content-length", str(len(body)))
        with suppress(ConnectionError):  # A reader may leave early.
            self.end_headers()
            self.wfile.write(body[: len(body) // 2 if model == "cut" else None].encode())

    def log_message(self, *args):
        pass


@contextmanager
def openai_server():
    """Yields the base URL."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/v1"
        finally:
            server.shutdown()


def langchain_client(url, name="tiny", **options):
    from langchain_openai import ChatOpenAI

    return ChatOpenAI(model=name, base_url=url, api_key="none", max_retries=0, stream_usage=True, **options)


def pydantic_ai_client(url, name="tiny", http_client=None, **settings):
    from openai import AsyncOpenAI
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    client = AsyncOpenAI(base_url=url, api_key="none", max_retries=0, http_client=http_client)
    return OpenAIChatModel(name, provider=OpenAIProvider(openai_client=client), settings=settings)
