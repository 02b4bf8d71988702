"""Decides whether a request's content is recorded, and masks what is."""

import threading
from collections.abc import Callable
from typing import TypeVar

from bagtag import runtime
from bagtag.compat.langfuse_sdk import client_masks
from bagtag.context.model import RequestContext
from bagtag.guard import warn_once

A = TypeVar("A")
R = TypeVar("R")


class _Calling(threading.local):
    """A mask may itself ask a model. Recording that call's content would call the mask again, without end."""

    now = False


_calling = _Calling()


class MaskError(Exception):
    """A mask failed, so the content that it was given must not be recorded."""


class Policy:
    __slots__ = ("capture", "masks")

    def __init__(self, capture: bool, masks: tuple[Callable[[str], str], ...] = ()) -> None:
        self.capture = capture
        self.masks = masks

    def mask(self, text: str) -> str:
        """What may be recorded of `text`. Raises `MaskError`."""
        if self.masks and _calling.now:
            raise MaskError
        for mask in self.masks:
            try:
                text = _call(mask, text)
            except Exception as error:
                # The error's own words may quote the text.
                warn_once("The mask raised %s, so that content was not recorded", type(error).__name__)
                raise MaskError from None
            if not isinstance(text, str):
                warn_once("The mask returned %s and not text, so that content was not recorded", type(text))
                raise MaskError
        return text


_ON = Policy(capture=True)
_OFF = Policy(capture=False)


def decide(context: RequestContext) -> Policy:
    """Ask the settings, and so perhaps the application's function, about one request."""
    capture = runtime.current.settings.content.capture
    if not isinstance(capture, bool):
        capture = _ask(capture, context)
    masks = _masks()
    if masks:
        return Policy(capture, masks)
    return _ON if capture else _OFF


def covers_other_tracers() -> bool:
    """Whether the application has given a function or a mask, which hold for every span that bagtag sends."""
    return callable(runtime.current.settings.content.capture) or bool(_masks())


def mask_text(text: str) -> str | None:
    """For text that is recorded whether or not content is. Gives `None` if a mask failed."""
    try:
        return Policy(True, _masks()).mask(text)
    except MaskError:
        return None


def _masks() -> tuple[Callable[[str], str], ...]:
    mask = runtime.current.settings.content.mask
    try:
        theirs = client_masks()
    except Exception:  # A Langfuse client may have a mask that cannot be found.
        theirs = (_refuse,)
    return theirs if mask is None else (mask, *theirs)


def _refuse(text: str) -> str:
    raise LookupError


def _call(function: Callable[[A], R], argument: A) -> R:
    _calling.now = True
    try:
        return function(argument)
    finally:
        _calling.now = False


def _ask(function: Callable[[RequestContext], bool], context: RequestContext) -> bool:
    if _calling.now:
        return False
    try:
        answer: object = _call(function, context)
    except Exception as error:
        warn_once("capture_content raised %s, so that content was not recorded", type(error).__name__)
        return False
    # A value that only looks true, such as the metadata "false", must not switch recording on.
    if answer is not None and not isinstance(answer, bool):
        warn_once(
            "capture_content returned %s and not a bool, so that content was not recorded", type(answer)
        )
    return answer is True
