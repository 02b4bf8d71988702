"""Reads a model's reply, whether it comes whole or in chunks."""

from collections.abc import Iterable, Mapping
from typing import Any

from bagtag.context.streams import OnChunk
from bagtag.integrations.frameworks.langchain import messages
from bagtag.integrations.frameworks.model_apis import blocks
from bagtag.integrations.frameworks.model_apis.fields import (
    count,
    finish_reason,
    get,
    text,
    total,
    total_usage,
)
from bagtag.integrations.frameworks.openai import chat
from bagtag.integrations.frameworks.openai.usage import read_usage
from bagtag.tracing.operations import ModelCall
from bagtag.tracing.records import Message, ModelResponse, Usage

_FINISH_KEYS = ("normalized_finish_reason", "done_reason", "finish_reason", "stop_reason", "stopReason")
_PRICED_TIERS = ("priority", "flex")
_MADE_UP_IDS = ("lc_", "run-")


class Reply:
    """Collects what one model call says."""

    __slots__ = ("_call", "_chunks", "_has_begun", "_infos", "result")

    def __init__(self, call: ModelCall) -> None:
        self._call = call
        self._chunks: list[Any] = []
        self._infos: list[Mapping[str, Any]] = []
        self._has_begun = False
        self.result: Any = None
        """For a stream, the result that LangChain gives its callbacks."""

    def add(self, chunk: Any) -> OnChunk | None:
        """Take a chunk. Once one has held something, the rest go straight to the list."""
        self._chunks.append(chunk)
        if not _holds_something(chunk):
            return None
        self._begin()
        return self._chunks.append

    def _begin(self) -> None:
        self._has_begun = True
        self._call.first_chunk()

    def listen_to(self, run_manager: Any) -> None:
        """A model may stream within `invoke`, and then tells only its run manager of each chunk."""
        on_token, on_event = run_manager.on_llm_new_token, run_manager.on_stream_event
        keep = self._chunks.append

        def on_llm_new_token(token: Any = "", *, chunk: Any = None, **kwargs: Any) -> Any:
            if chunk is not None:
                keep(message := getattr(chunk, "message", token))
                if chunk.generation_info:
                    self._infos.append(chunk.generation_info)
            if not self._has_begun and _holds_something(token if chunk is None else message):
                self._begin()
            return on_token(token, chunk=chunk, **kwargs)

        def on_stream_event(event: Any, *args: Any, **kwargs: Any) -> Any:
            if get(event, "event") == "content-block-delta":
                self._begin()
                vars(run_manager).pop("on_stream_event", None)
            return on_event(event, *args, **kwargs)

        vars(run_manager).update(on_llm_new_token=on_llm_new_token, on_stream_event=on_stream_event)

        def stop_listening(_: object) -> None:
            vars(run_manager).pop("on_llm_new_token", None)
            vars(run_manager).pop("on_stream_event", None)

        self._call.on_end = stop_listening

    def read(self, result: Any) -> ModelResponse:
        """`result` is a `ChatResult` or an `LLMResult`, or `None` after a stream or a failure."""
        # OpenAI's client raises when a structured reply is cut short, and the tokens were billed.
        if (completion := get(self._call.error, "completion")) is not None:
            return chat.read_response(completion)
        metadata: dict[str, Any] = {}
        usages = []
        for info in self._infos:
            metadata |= info
        for chunk in self._chunks:
            if not isinstance(chunk, str):
                fields = chunk.__dict__
                if fields["response_metadata"]:
                    metadata |= fields["response_metadata"]
                if fields.get("usage_metadata"):
                    usages.append(fields["usage_metadata"])
        result = result or self.result
        if result is None:
            return _read_chunks(self._chunks, metadata, usages)
        return _read_result(result, metadata, usages)


def _holds_something(chunk: Any) -> bool:
    if isinstance(chunk, (str, list)):
        return bool(blocks.parts(chunk))
    return bool(
        get(chunk, "tool_call_chunks")
        or get(chunk, "additional_kwargs", "reasoning_content")
        or blocks.parts(get(chunk, "content"))
    )


def _read_chunks(chunks: list[Any], metadata: dict[str, Any], usages: list[Any]) -> ModelResponse:
    if not chunks:
        return ModelResponse()
    reason = _finish_reason(metadata, reversed(chunks))
    response = _response(metadata, chunks[-1], _streamed_usage(usages), [reason])
    response.messages = lambda: [_as_reply(messages.joined(chunks), reason)]
    return response


def _read_result(result: Any, streamed: dict[str, Any], usages: list[Any]) -> ModelResponse:
    """`streamed` and `usages` are from the chunks. LangChain's sum of those is wrong if any is repeated."""
    groups = [each if isinstance(each, list) else [each] for each in result.generations]
    generations = [generation for group in groups for generation in group]
    if not generations:
        return ModelResponse()
    said = [generation.__dict__.get("message", generation.text) for generation in generations]
    details = [
        {**(generation.generation_info or {}), **(get(message, "response_metadata") or {}), **streamed}
        for generation, message in zip(generations, said, strict=True)
    ]
    reasons = [_finish_reason(each, [message]) for each, message in zip(details, said, strict=True)]
    metadata = {**(result.llm_output or {}), **details[0]}

    # Each choice has the usage of the whole request.
    reported = get(said[0], "usage_metadata")
    if len(_unrepeated(usages)) < len(usages):
        usage = _streamed_usage(usages)
    elif reported:
        usage = _read_usage(reported)
    else:
        usage = read_usage(metadata.get("token_usage") or metadata.get("usage")) or _ollama_usage(details)
    response = _response(metadata, said[0], usage, reasons)
    # This is how LangChain marks a reply from its own cache.
    response.from_cache = get(reported, "total_cost") == 0
    response.messages = lambda: map(_as_reply, said, reasons)
    return response


def _response(
    metadata: dict[str, Any], message: Any, usage: Usage | None, reasons: list[str | None]
) -> ModelResponse:
    message_id = text(message, "id")
    return ModelResponse(
        model=metadata.get("model_name") or metadata.get("model"),
        id=(
            metadata.get("id")
            or metadata.get("response_id")
            or get(metadata, "ResponseMetadata", "RequestId")
            or (None if message_id.startswith(_MADE_UP_IDS) else message_id)
        ),
        finish_reasons=reasons,
        usage=usage,
        service_tier=(
            metadata.get("service_tier")
            or get(metadata, "usage", "service_tier")
            or get(metadata, "serviceTier", "type")
        ),
    )


def _finish_reason(metadata: Mapping[str, Any], pieces: Iterable[Any]) -> str | None:
    word = next(filter(None, (text(metadata, key) for key in _FINISH_KEYS)), None)
    calls_tools = any(not isinstance(piece, str) and piece.__dict__.get("tool_calls") for piece in pieces)
    return finish_reason(word, calls_tools=calls_tools)


def _as_reply(said: Any, reason: str | None) -> Message:
    return Message(
        "assistant", blocks.parts(said) if isinstance(said, str) else messages.parts_of(said), reason
    )


def _unrepeated(usages: list[Any]) -> list[Any]:
    """LangChain means each chunk's usage as an addition, but many servers send the totals so far.

    The input is billed once, so a chunk that counts all of it again replaces the chunks before it.
    """
    kept: list[Any] = []
    input_so_far = 0
    for usage in usages:
        input_tokens = count(usage, "input_tokens") or 0
        if input_tokens and input_tokens == input_so_far:
            kept = [usage]
        else:
            kept.append(usage)
            input_so_far += input_tokens
    return kept


def _streamed_usage(usages: list[Any]) -> Usage | None:
    return total_usage(map(_read_usage, _unrepeated(usages)))


def _read_usage(usage: Mapping[str, Any]) -> Usage:
    read, written = usage.get("input_token_details"), usage.get("output_token_details")
    # Where writes are counted by how long they are kept, the plain count may be zero.
    for_an_hour = count(read, "ephemeral_1h_input_tokens")
    by_lifetime = total(count(read, "ephemeral_5m_input_tokens"), for_an_hour)
    return Usage(
        input_tokens=count(usage, "input_tokens"),
        output_tokens=count(usage, "output_tokens"),
        cache_read_tokens=_in_any_tier(read, "cache_read"),
        cache_write_tokens=by_lifetime or _in_any_tier(read, "cache_creation"),
        reasoning_tokens=_in_any_tier(written, "reasoning"),
        cache_write_1h_tokens=for_an_hour,
    )


def _in_any_tier(details: object, name: str) -> int | None:
    """For OpenAI's other prices, LangChain puts the tier before the name."""
    if not details:
        return None
    return total(count(details, name), *(count(details, f"{tier}_{name}") for tier in _PRICED_TIERS))


def _ollama_usage(details: list[dict[str, Any]]) -> Usage | None:
    """Ollama's text model makes a request for each prompt, and leaves the counts in its own words."""
    return total_usage(
        Usage(count(each, "prompt_eval_count"), count(each, "eval_count"))
        for each in details
        if "eval_count" in each
    )
