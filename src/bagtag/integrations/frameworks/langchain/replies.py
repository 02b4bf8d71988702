"""Reads a model's reply, whether it comes whole or in chunks."""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from types import FrameType
from typing import Any

from bagtag.compat.cpython import calling_frame
from bagtag.context.streams import OnChunk
from bagtag.integrations.frameworks.langchain import messages, tools
from bagtag.integrations.frameworks.langchain.usage import Counts, read_streamed_usage, read_usage, unrepeated
from bagtag.integrations.frameworks.model_apis import blocks
from bagtag.integrations.frameworks.model_apis.fields import count, finish_reason, get, total_usage
from bagtag.integrations.frameworks.openai import chat
from bagtag.integrations.frameworks.openai import usage as openai_usage
from bagtag.tracing.operations import ModelCall
from bagtag.tracing.records import Message, ModelResponse, Usage

Metadata = dict[str, Any]

_FINISH_KEYS = ("normalized_finish_reason", "done_reason", "finish_reason", "stop_reason", "stopReason")
_MADE_UP_IDS = ("lc_", "run-")
_COLLECTORS = ("BaseChatModel._generate_with_cache", "BaseChatModel._agenerate_with_cache")


class Reply:
    """Collects what one call of a chat model says."""

    def __init__(self, call: ModelCall) -> None:
        self._call = call
        self._has_begun = False
        self._yielded: list[Any] = []
        """The messages, or for a text model the strings, that its stream gave."""
        self._announced: list[Any] = []
        """The generation chunks that it gave to its run manager."""
        self._collected: Sequence[Any] = ()
        """LangChain's own list of those, if it has one. It must not be changed."""
        self.dropped: Metadata = {}
        """What the provider said, and its LangChain package leaves out."""
        self._replaced: list[tuple[Any, Iterable[str]]] = []

    def add(self, chunk: Any) -> OnChunk | None:
        """Take a stream's chunk. Once one has held something, the rest go straight to the list."""
        self._yielded.append(chunk)
        return self._yielded.append if self._begins_with(chunk) else None

    def _begins_with(self, chunk: Any) -> bool:
        if _holds_something(chunk):
            self._has_begun = True
            self._call.first_chunk()
        return self._has_begun

    def listen_to(self, manager: Any) -> None:
        """A model may stream within `invoke`, and then tells only its run manager of each chunk."""
        cls = type(manager)
        announce = cls.on_llm_new_token

        def on_llm_new_token(token: Any = "", *, chunk: Any = None, **kwargs: Any) -> Any:
            if chunk is not None:
                self._announced.append(chunk)
            is_first = not self._has_begun and self._begins_with(getattr(chunk, "message", token))
            if is_first and (chunks := _langchains_own_list(calling_frame(1))) is not None:
                self._announced, self._collected = [], chunks
                vars(manager).pop("on_llm_new_token", None)
            return announce(manager, token, chunk=chunk, **kwargs)

        def on_stream_event(event: Any, *args: Any, **kwargs: Any) -> Any:
            if get(event, "event") == "content-block-delta":
                self._call.first_chunk()
                vars(manager).pop("on_stream_event", None)
            return cls.on_stream_event(manager, event, *args, **kwargs)

        def get_sync() -> Any:
            """A model with no async code of its own runs on a thread, with this manager."""
            self.listen_to(for_the_thread := cls.get_sync(manager))
            return for_the_thread

        self._replace(manager, on_llm_new_token=on_llm_new_token, on_stream_event=on_stream_event)
        if hasattr(cls, "get_sync"):
            self._replace(manager, get_sync=get_sync)

    def _replace(self, manager: Any, **methods: Any) -> None:
        vars(manager).update(methods)
        self._replaced.append((manager, methods))
        self._call.on_end = self._stop_listening

    def _stop_listening(self, _: object) -> None:
        while self._replaced:
            manager, names = self._replaced.pop()
            for name in names:
                vars(manager).pop(name, None)

    def read(self, result: Any) -> ModelResponse:
        """`result` is a `ChatResult` or an `LLMResult`, or `None` after a stream or a failure."""
        self._announced[:0], self._collected = self._collected, ()
        if result is not None:
            return self._read_result(result)
        # OpenAI's client raises when a structured reply is cut short, and the tokens were billed.
        if (completion := get(self._call.error, "completion")) is not None:
            return chat.read_response(completion)
        chunks = self._yielded or [get(chunk, "message") or chunk.text for chunk in self._announced]
        if not chunks:
            return ModelResponse()
        metadata, counts = self._read_chunks()
        is_chat = not isinstance(chunks[0], str)
        reason = _finish_reason(
            metadata, is_chat and any(vars(chunk).get("tool_calls") for chunk in reversed(chunks))
        )
        response = _response(metadata, chunks[-1])
        response.finish_reasons = [reason]
        response.usage = read_streamed_usage(counts)
        response.messages = lambda: [_as_reply(messages.joined(chunks), reason)]
        return response

    def _read_chunks(self) -> tuple[Metadata, list[Counts]]:
        """The latest metadata, and each chunk's usage. LangChain adds up even a repeated chunk."""
        metadata = self.dropped.copy()
        chunks = []
        for generation in self._announced:
            fields = generation.__dict__
            if fields["generation_info"]:
                metadata |= fields["generation_info"]
            if "message" in fields:
                chunks.append(fields["message"])
        if self._yielded and not isinstance(self._yielded[0], str):
            chunks = self._yielded
        counts = []
        for chunk in chunks:
            fields = chunk.__dict__
            if fields["response_metadata"]:
                metadata |= fields["response_metadata"]
            if fields.get("usage_metadata"):
                counts.append(fields["usage_metadata"])
        return metadata, counts

    def _read_result(self, result: Any) -> ModelResponse:
        streamed, counts = self._read_chunks() if self._announced else (self.dropped, [])
        response = None
        said: list[Any] = []
        reasons: list[str | None] = []
        for generation in _generations(result):
            fields = generation.__dict__
            message = fields.get("message")
            of_message = {} if message is None else message.__dict__
            metadata = {
                **(fields["generation_info"] or {}),
                **of_message.get("response_metadata", {}),
                **streamed,
            }
            if response is None:  # Each choice has the details and the usage of the whole request.
                details = {**(result.llm_output or {}), **metadata}
                response, first = _response(details, message), of_message
            said.append(generation.text if message is None else message)
            reasons.append(_finish_reason(metadata, bool(of_message.get("tool_calls"))))
        if response is None:
            return ModelResponse(usage=read_streamed_usage(counts), messages=list)
        response.finish_reasons = reasons
        response.messages = partial(map, _as_reply, said, reasons)

        reported = first.get("usage_metadata")
        if counts and (not reported or len(unrepeated(counts)) < len(counts)):
            response.usage = read_streamed_usage(counts)
        elif reported:
            response.usage = read_usage(reported)
            response.from_cache = reported.get("total_cost") == 0  # This is how LangChain marks a cache hit.
        else:
            response.usage = openai_usage.read_usage(details.get("token_usage") or details.get("usage"))

        # An agent never passes on a tool call whose arguments are not JSON.
        if self._call.request.node is not None:
            for call in first.get("invalid_tool_calls", ()):
                tools.record_refusal(call, tools.INVALID_ARGUMENTS)
        return response


class TextReply(Reply):
    """A text model gives bare strings. Its finish reason and usage often go only to its run manager."""

    def __init__(self, call: ModelCall) -> None:
        super().__init__(call)
        self._results: list[Any] = []

    def listen_to(self, manager: Any) -> None:
        def on_llm_end(response: Any, **kwargs: Any) -> Any:
            self._results.append(response)
            return type(manager).on_llm_end(manager, response, **kwargs)

        super().listen_to(manager)
        self._replace(manager, on_llm_end=on_llm_end)

    def read(self, result: Any) -> ModelResponse:
        response = super().read(result or next(reversed(self._results), None))
        # These results are of the prompts that were sent. LangChain's cache answered any others.
        response.usage = response.usage or total_usage(map(_usage_of_text, self._results))
        response.from_cache = result is not None and not result.run
        if not any(response.finish_reasons):
            reasons = (_finish_reason(each.llm_output or {}, False) for each in self._results)
            response.finish_reasons = [*filter(None, reasons)] or response.finish_reasons
        return response


def _usage_of_text(result: Any) -> Usage | None:
    for generation in _generations(result):
        info = generation.generation_info or {}
        if info.get("usage_metadata"):  # Gemini and Bedrock.
            return read_usage(info["usage_metadata"])
        if "eval_count" in info:  # Ollama.
            return Usage(count(info, "prompt_eval_count"), count(info, "eval_count"))
    return openai_usage.read_usage(get(result.llm_output, "usage"))


def _generations(result: Any) -> list[Any]:
    """An `LLMResult` has a list of them for each prompt."""
    generations: list[Any] = result.generations
    if generations and isinstance(generations[0], list):
        return [generation for group in generations for generation in group]
    return generations


def _langchains_own_list(announcer: FrameType | None) -> list[Any] | None:
    """When LangChain streams within `invoke`, it keeps the chunks itself, so nobody need listen for them."""
    if announcer is None or announcer.f_code.co_qualname not in _COLLECTORS:
        return None
    chunks = announcer.f_locals.get("chunks")
    return chunks if isinstance(chunks, list) else None


def _holds_something(chunk: Any) -> bool:
    if isinstance(chunk, (str, list)):
        return bool(blocks.parts(chunk))
    return bool(
        blocks.parts(get(chunk, "content"))
        or get(chunk, "tool_call_chunks")
        or get(chunk, "additional_kwargs", "reasoning_content")
    )


def _response(metadata: Metadata, message: Any) -> ModelResponse:
    response = ModelResponse(
        model=metadata.get("model_name") or metadata.get("model"),
        id=metadata.get("id") or metadata.get("response_id"),
        service_tier=metadata.get("service_tier"),
    )
    if "ResponseMetadata" in metadata:  # Bedrock.
        response.id = get(metadata, "ResponseMetadata", "RequestId")
        response.service_tier = get(metadata, "serviceTier", "type")
    message_id = getattr(message, "id", None)
    if not response.id and message_id and not message_id.startswith(_MADE_UP_IDS):
        response.id = message_id
    return response


def _finish_reason(metadata: Mapping[str, Any], calls_tools: bool) -> str | None:
    for key in _FINISH_KEYS:
        if key in metadata and (reason := finish_reason(metadata[key], calls_tools=calls_tools)):
            return reason
    return None


def _as_reply(said: Any, reason: str | None) -> Message:
    parts = blocks.parts(said) if isinstance(said, str) else messages.parts_of(said)
    return Message("assistant", parts, reason)
