"""What a LangChain config says about a run: its name, its labels and its place in a graph."""

import sys
from collections.abc import Mapping, Sequence
from typing import Any

from bagtag.context.labels import Labels
from bagtag.context.scope import active_state
from bagtag.integrations.frameworks.model_apis.fields import items
from bagtag.tracing.operations import Run, current_run
from bagtag.tracing.records import Node, RunInfo

FRAMEWORK = "langchain"

Config = Mapping[str, Any]

_OWN_TAGS = (
    *("seq:step:", "graph:step:", "map:key:", "retry:attempt:", "langsmith:"),
    *("branch:", "condition:"),
)
_OWN_KEY_PREFIXES = ("ls_", "lc_", "langgraph_", "langfuse_", "langsmith_", "checkpoint_", "__")
_OWN_KEYS = frozenset({"model", "thread_id", "run_id", "assistant_id", "graph_id", "run_attempt"})
NODES_OF_AN_AGENT = ("model", "tools")


def own_run(name: str, config: Config | None, *, streaming: bool = False) -> RunInfo | None:
    """The run that a call makes of itself, or `None` if a run is already open around it."""
    if current_run() is not None:
        return None
    return RunInfo(
        name=run_name(config) or name,
        framework=FRAMEWORK,
        kind="workflow",
        streaming=streaming,
        labels=labels_of(config),
    )


def enclosing_config() -> Config | None:
    """The config of the runnable around this call, which LangChain hands down without being asked."""
    config: Config | None = sys.modules["langchain_core.runnables.config"].var_child_runnable_config.get()
    return config


def run_name(config: Config | None) -> str | None:
    name = config.get("run_name") if config else None
    return name if isinstance(name, str) else None


def labels_of(*configs: Config | None) -> Labels | None:
    """The caller's tags and metadata. A later config outranks an earlier one."""
    tags: list[Any] = []
    metadata: dict[Any, Any] = {}
    for config in configs:
        if config and config.get("tags"):
            tags += [tag for tag in items(config["tags"]) if not _is_own_tag(tag)]
        if config and config.get("metadata"):
            metadata |= _callers_metadata(config)
    if not (tags or metadata) or _is_an_untrusted_claim():
        return None
    return Labels(
        user_id=metadata.pop("langfuse_user_id", None),
        session_id=metadata.pop("langfuse_session_id", None),
        tags=[*tags, *items(metadata.pop("langfuse_tags", None))],
        metadata=metadata,
    )


def _is_own_tag(tag: object) -> bool:
    return isinstance(tag, str) and (tag.startswith(_OWN_TAGS) or tag == "nostream")


def _callers_metadata(config: Config) -> dict[str, Any]:
    metadata, configurable = config["metadata"], config.get("configurable") or {}
    found: dict[str, Any] = {}
    for key, value in metadata.items():
        if key in ("langfuse_user_id", "langfuse_session_id", "langfuse_tags"):
            found[key] = value
        elif not isinstance(key, str) or key in _OWN_KEYS or key.startswith(_OWN_KEY_PREFIXES):
            continue
        # The frameworks copy parts of `configurable`, which may hold secrets, into the metadata.
        elif isinstance(value, (str, int, float)) and configurable.get(key) is not value:
            found[key] = value
    return found


def _is_an_untrusted_claim() -> bool:
    """On the LangGraph server, the whole config comes from the caller."""
    state = active_state()
    if state is None:
        return False
    root = state.root or state
    return root.config_is_claim and not root.trusted


def common_to(configs: Sequence[Config | None]) -> Config:
    """What all the configs of a batch agree on. Its inputs share one run, and may be different users'."""
    first, *others = [config or {} for config in configs] or [{}]
    metadata = first.get("metadata") or {}
    return {
        "run_name": first.get("run_name"),
        "configurable": first.get("configurable"),
        "tags": [tag for tag in items(first, "tags") if all(tag in items(other, "tags") for other in others)],
        "metadata": {
            key: value
            for key, value in metadata.items()
            if all((other.get("metadata") or {}).get(key) == value for other in others)
        },
    }


def agent_node(run: Run | None, metadata: Mapping[str, Any] | None) -> Node | None:
    """An agent's `model` and `tools` nodes have no span, so the calls in them say where they are."""
    if run is None or not metadata or not getattr(run.detail, "is_agent", False):
        return None
    name = metadata.get("langgraph_node")
    return Node(name, metadata.get("langgraph_step")) if name in NODES_OF_AN_AGENT else None
