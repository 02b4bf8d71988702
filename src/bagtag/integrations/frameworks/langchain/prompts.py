"""Links a model call to the managed prompt that it was made from.

Langfuse's users put the prompt in a template's `langfuse_prompt` metadata. That reaches no later step, so
the run remembers what each such template gave, and a model call that is sent the same has that prompt.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from bagtag.compat.patching import Patches
from bagtag.guard import Guard
from bagtag.integrations.frameworks.model_apis.fields import get
from bagtag.tracing import wrappers
from bagtag.tracing.operations import Run, current_run
from bagtag.tracing.records import ModelRequest
from bagtag.tracing.wrappers import Args, Kwargs

_KEY = "langfuse_prompt"
_TEMPLATES = "langchain_core.prompts.base"
_guard = Guard("noting a managed prompt")


def install(patches: Patches) -> None:
    def hook() -> None:
        for method in ("invoke", "ainvoke"):
            wrappers.trace(patches, f"{_TEMPLATES}:BasePromptTemplate.{method}", _begin)

    patches.after_import(_TEMPLATES, hook)


class _Formatting:
    def __init__(self, run: Run, prompt: object) -> None:
        self._run, self._prompt = run, prompt

    def end(self, error: BaseException | None = None, result: Any = None) -> None:
        if result is not None:
            with _guard:
                self._run.managed_prompts[_fingerprint(result.to_messages())] = self._prompt


def _begin(template: Any, args: Args, kwargs: Kwargs) -> _Formatting | None:
    prompt = template.metadata and template.metadata.get(_KEY)
    if prompt and (run := current_run()) is not None:
        return _Formatting(run, prompt)
    return None


def _fingerprint(messages: Sequence[Any]) -> int:
    ends = (*messages[:1], *messages[-1:])
    return hash(tuple(each if isinstance(each, str) else str(each.text) for each in ends))


def link(run: Run | None, request: ModelRequest, metadata: Mapping[str, Any]) -> None:
    """Name the managed prompt in `request`, if a template or the call's own `metadata` has one."""
    prompt = metadata.get(_KEY)
    if run is not None and run.managed_prompts and request.messages is not None:
        sent = request.messages.items
        prompt = run.managed_prompts.get(_fingerprint(sent() if callable(sent) else sent), prompt)
    # A fallback is the application's own text, used when the managed prompt could not be fetched.
    if prompt is not None and not get(prompt, "is_fallback"):
        request.prompt_name, request.prompt_version = get(prompt, "name"), get(prompt, "version")
