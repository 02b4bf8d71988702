"""What an exception means for a span, and how much of it may be recorded."""

from traceback import walk_tb
from typing import Any

from pydantic import ValidationError

from bagtag.registry import INTEGRATIONS
from bagtag.tracing import content

COMPLETED, INTERRUPTED, CANCELLED, FAILED = "completed", "interrupted", "cancelled", "failed"

_CONTROL_FLOW = {name: outcome for row in INTEGRATIONS.values() for name, outcome in row.control_flow.items()}

_PROVIDERS = ("openai", "anthropic", "google", "groq", "mistralai", "cohere", "botocore", "ollama", "litellm")
_FRAMEWORKS = ("langchain", "langgraph", "deepagents", "pydantic", "mcp")
_QUOTING_NAMES = (
    *("Validation", "Parser", "ParseError", "StructuredOutput", "InvalidUpdate", "ToolInvocation"),
    *("ToolRetryError", "ToolFailedError", "ModelRetry", "UnexpectedModelBehavior", "ModelAPIError"),
)
_WITHHELD = "[message withheld: it may quote content]"
_MAX_MESSAGE, _MAX_FRAMES, _MAX_CAUSES = 1024, 40, 4


def outcome_of(error: BaseException) -> str:
    if isinstance(error, BaseExceptionGroup):
        outcomes = {outcome_of(inner) for inner in error.exceptions}
        return next(outcome for outcome in (FAILED, INTERRUPTED, CANCELLED, COMPLETED) if outcome in outcomes)
    if not isinstance(error, Exception):
        return CANCELLED
    for cls in type(error).__mro__:
        if outcome := _CONTROL_FLOW.get(f"{cls.__module__.partition('.')[0]}.{cls.__name__}"):
            return outcome
    return FAILED


def describe(error: BaseException) -> tuple[str, dict[str, Any]]:
    """The status description, and the attributes of the `exception` event."""
    chain = [error]
    while len(chain) <= _MAX_CAUSES and (cause := _cause(chain[-1])) is not None and cause not in chain:
        chain.append(cause)
    messages = [_message(link, chain[index + 1 :]) for index, link in enumerate(chain)]
    traces = [
        f"Traceback (most recent call last):\n{_frames(link)}{type_name(link)}: {message}\n"
        for link, message in zip(chain, messages, strict=True)
    ]
    return f"{type(error).__name__}: {messages[0]}", {
        "exception.type": type_name(error),
        "exception.message": messages[0],
        "exception.stacktrace": "\nwhich led to:\n\n".join(reversed(traces)),
    }


def type_name(error: BaseException) -> str:
    cls = type(error)
    return cls.__qualname__ if cls.__module__ == "builtins" else f"{cls.__module__}.{cls.__qualname__}"


def _cause(error: BaseException) -> BaseException | None:
    if isinstance(error, BaseExceptionGroup):
        return error.exceptions[0]
    return error.__cause__ or error.__context__


def _frames(error: BaseException) -> str:
    """File, line and function. Source lines are left out: a prompt is often written in one."""
    lines = [
        f'  File "{frame.f_code.co_filename}", line {line}, in {frame.f_code.co_name}\n'
        for frame, line in walk_tb(error.__traceback__)
    ]
    return "".join(lines[-_MAX_FRAMES:])


def _message(error: BaseException, causes: list[BaseException]) -> str:
    message = str(error)
    if not content.enabled():
        if isinstance(error, ValidationError):
            problems = (f"{'.'.join(map(str, item['loc']))}: {item['type']}" for item in error.errors())
            message = f"{error.title} is invalid: {'; '.join(problems)}"
        elif _quotes_content(error):
            status = getattr(error, "status_code", None)
            message = f"status {status} {_WITHHELD}" if isinstance(status, int) else _WITHHELD
        else:
            # The application's own error may repeat the one that it caught.
            for cause in filter(_quotes_content, causes):
                for quoted in (repr(cause), str(cause)):
                    if quoted:
                        message = message.replace(quoted, _WITHHELD)
    return message[:_MAX_MESSAGE].encode(errors="replace").decode()


def _quotes_content(error: BaseException) -> bool:
    for cls in type(error).__mro__:
        if cls.__module__.startswith(_PROVIDERS) or any(name in cls.__name__ for name in _QUOTING_NAMES):
            return True
    if hasattr(error, "status_code") and hasattr(error, "body"):
        return True
    # Libraries refuse a bad message or reply with a plain ValueError that shows it.
    if isinstance(error, ValueError | KeyError | TypeError | NotImplementedError):
        frames = [frame for frame, _ in walk_tb(error.__traceback__)]
        return bool(frames) and frames[-1].f_globals.get("__name__", "").startswith(_PROVIDERS + _FRAMEWORKS)
    return False
