"""Reads a model call's messages and chunks for what its span records."""

from collections.abc import Iterator
from time import perf_counter
from typing import Any

from bagtag import names
from bagtag.context.streams import OnChunk
from bagtag.tracing import content, genai
from bagtag.tracing.steps import Attributes

_ROLES = {"human": "user", "ai": "assistant", "AIMessageChunk": "assistant", "HumanMessageChunk": "user"}
_FINISH_KEYS = ("finish_reason", "stop_reason", "stopReason", "done_reason")


class Reply:
    """Collects one model call's reply, whether it comes whole or in chunks."""

    __slots__ = ("_chunks", "_first_chunk", "_started")

    def __init__(self) -> None:
        self._started = perf_counter()
        self._first_chunk: float | None = None
        self._chunks: list[Any] = []

    def add_first(self, chunk: Any) -> OnChunk:
        self._first_chunk = perf_counter() - self._started
        self._chunks.append(chunk)
        return self._chunks.append

    def time_first_token(self, run_manager: Any) -> None:
        """A model may stream within `invoke`, and then tells only its run manager of each token."""
        own = run_manager.__dict__
        cls = type(run_manager)

        def once(name: str) -> Any:
            def first(*args: Any, **kwargs: Any) -> Any:
                self._first_chunk = perf_counter() - self._started
                self.forget(run_manager)
                return getattr(cls, name)(run_manager, *args, **kwargs)

            return first

        own["on_llm_new_token"], own["on_stream_event"] = once("on_llm_new_token"), once("on_stream_event")

    @staticmethod
    def forget(run_manager: Any) -> None:
        run_manager.__dict__.pop("on_llm_new_token", None)
        run_manager.__dict__.pop("on_stream_event", None)

    def describe(self, result: Any) -> Attributes:
        """`result` is a `ChatResult` or an `LLMResult`, or `None` if the reply came in chunks."""
        if result is None:
            return self.describe_messages(self._chunks, {})
        generations = result.generations
        if generations and isinstance(generations[0], list):
            generations = [generation for group in generations for generation in group]
        first = generations[0] if generations else None
        extra = {**(result.llm_output or {}), **(getattr(first, "generation_info", None) or {})}
        return self.describe_messages([getattr(first, "message", None) or first.text] if first else [], extra)

    def describe_messages(self, pieces: list[Any], metadata: dict[str, Any]) -> Attributes:
        """`pieces` together are one reply: a message, its chunks, or a text model's strings."""
        read = written = cached = 0
        for piece in pieces:
            if not isinstance(piece, str):
                fields = piece.__dict__
                if fields["response_metadata"]:
                    metadata.update(fields["response_metadata"])
                if usage := fields.get("usage_metadata"):
                    read += usage.get("input_tokens") or 0
                    written += usage.get("output_tokens") or 0
                    cached += (usage.get("input_token_details") or {}).get("cache_read") or 0
        if not read and isinstance(usage := metadata.get("token_usage"), dict):
            read, written = usage.get("prompt_tokens") or 0, usage.get("completion_tokens") or written
        finish_reason = next(filter(None, map(metadata.get, _FINISH_KEYS)), None) if metadata else None
        attributes = genai.reply(
            model=metadata.get("model_name") or metadata.get("model"),
            finish_reason=finish_reason,
            input_tokens=read,
            output_tokens=written,
            cached_tokens=cached,
            first_chunk=self._first_chunk,
        )
        if content.enabled() and pieces:
            whole = _as_message(_joined(pieces), "assistant") | {"finish_reason": finish_reason}
            attributes[names.OUTPUT_MESSAGES] = content.encode_messages([whole])
        return attributes


def _joined(pieces: list[Any]) -> Any:
    if len(pieces) == 1:
        return pieces[0]
    if isinstance(pieces[0], str):
        return "".join(pieces)
    if all(type(piece.content) is str and not getattr(piece, "tool_call_chunks", None) for piece in pieces):
        return "".join([piece.content for piece in pieces])  # Far cheaper than LangChain's own merge.
    return pieces[0] + pieces[1:]


def encode_prompt(messages: list[Any]) -> str:
    return content.encode_messages(_as_message(message, "user") for message in reversed(messages))


def _as_message(message: Any, role_of_text: str) -> dict[str, Any]:
    if isinstance(message, str):
        return content.message(role_of_text, [content.text_part(message)])
    if message.type == "tool":
        return content.message("tool", [content.tool_result_part(message.tool_call_id, message.content)])
    return content.message(_ROLES.get(message.type, message.type), list(_parts(message)))


def _parts(message: Any) -> Iterator[dict[str, Any]]:
    for block in message.content if isinstance(message.content, list) else (message.content,):
        if isinstance(block, str):
            if block:
                yield content.text_part(block)
        elif block.get("type") == "text":
            yield content.text_part(block.get("text"))
        else:
            yield {"type": block.get("type")}  # Images and files are named, and not copied.
    for call in message.__dict__.get("tool_calls", ()):
        yield content.tool_call_part(call.get("id"), call.get("name"), call.get("args"))
