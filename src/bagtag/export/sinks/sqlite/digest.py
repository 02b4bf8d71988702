"""What the store needs to know about each span that it adds up.

This runs for every span that is written. A program makes few kinds of span, so each kind's attributes are
examined once, and after that a span costs a few lookups.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from operator import itemgetter
from typing import Any, NamedTuple

from bagtag import names
from bagtag.analysis import calls
from bagtag.analysis.spans import as_text
from bagtag.analysis.summary import NOTABLE_NAMES
from bagtag.export.sinks.sqlite.chunks import StoredSpan
from bagtag.export.sinks.sqlite.labels import is_labelled
from bagtag.export.sinks.sqlite.schema import storable

Attributes = Mapping[str, Any]

_KIND_NAMES = frozenset(
    (
        *(names.OPERATION, names.AGENT_ID, names.TOOL_NAME, names.RUN_OUTCOME, names.RUN_MODE),
        *(*calls.MODEL_NAMES, *calls.PROVIDER_NAMES, *calls.TIER_NAMES),
    )
)
_UNUSUAL_NAMES = frozenset((names.REQUEST_OUTCOME, names.PAUSED_USER_ID, names.FEEDBACK_REQUEST_ID))


class Kind(NamedTuple):
    """What spans share if they have the same attribute names, operation, agent, model, tool and outcome."""

    label_names: tuple[str, ...]
    label_values: Callable[[Attributes], tuple[Any, ...]]
    """Gives a span's values for `label_names`."""
    tokens: Callable[[Attributes], calls.Tokens | None] | None
    """Gives a span's usage. It is `None` if no such span can have any."""
    agent: str | None
    tool: str | None
    """Set for a tool call, though it may be empty."""
    model: str | None
    pricing: tuple[str, str, str]
    """The provider, the model and the service tier."""
    is_run: bool
    is_step: bool
    """Whether it is a part of a run."""
    is_model_call: bool
    is_notable: bool
    is_plain: bool
    """False for what can change an outcome: a pause, a resume, a run or response that did not succeed."""


def kinds_of(spans: Sequence[StoredSpan]) -> list[Kind]:
    kinds = []
    for span in spans:
        attributes = span.attributes
        all_names = tuple(attributes)
        values_of, known = _layout(all_names)
        values = values_of(attributes)
        try:
            kind = known[values]
        except KeyError:
            if len(known) > 500:
                known.clear()
            kind = known[values] = _kind(attributes)
        except TypeError:  # A list, where a name belongs.
            kind = _kind(attributes)
        kinds.append(kind)
    return kinds


@lru_cache(maxsize=500)
def _layout(all_names: tuple[str, ...]) -> tuple[Callable[[Attributes], object], dict[object, Kind]]:
    """How to get the values that tell kinds with these names apart, and the kinds seen so far."""
    return _getter([name for name in all_names if name in _KIND_NAMES]), {}


def _getter(wanted: Sequence[str]) -> Callable[[Attributes], tuple[Any, ...]]:
    if len(wanted) > 1:
        return itemgetter(*wanted)
    return lambda attributes: tuple([attributes[name] for name in wanted])


def _kind(attributes: Attributes) -> Kind:
    operation = str(attributes.get(names.OPERATION))
    outcome = attributes.get(names.RUN_OUTCOME)
    label_names = tuple(sorted(filter(is_labelled, attributes)))
    provider, model, tier = map(storable, calls.priced_by(attributes))
    tool = text_of(attributes.get(names.TOOL_NAME)) or ""
    return Kind(
        label_names=label_names,
        label_values=_getter(label_names),
        tokens=calls.token_reader(attributes.keys()),
        agent=text_of(attributes.get(names.AGENT_ID)),
        tool=tool if operation == "execute_tool" else None,
        model=model or None,
        pricing=(provider, model, tier),
        is_run=bool(outcome),
        is_step=not outcome and (names.OPERATION in attributes or names.NODE in attributes),
        is_model_call=operation in names.MODEL_OPERATIONS,
        is_notable=not NOTABLE_NAMES.isdisjoint(attributes),
        is_plain=(
            outcome in (None, "completed")
            and attributes.get(names.RUN_MODE) != "resume"
            and _UNUSUAL_NAMES.isdisjoint(attributes)
        ),
    )


def text_of(value: object) -> str | None:
    if type(value) is str and value.isascii():
        return value or None
    return None if value is None else storable(as_text(value))
