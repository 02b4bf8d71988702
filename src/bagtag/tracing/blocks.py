"""A stand-in for a library's context manager, sync or async, whose block is one operation."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from types import CoroutineType, TracebackType
from typing import Any

from bagtag.compat.like_importlib_bootstrap import starting
from bagtag.context.blocks import enter_block
from bagtag.context.scope import Scope, Snapshot, active_state
from bagtag.guard import Guard

_entering = Guard("following a library's block")


class TracedBlock:
    """The operation begins when the block is entered, in the request that made this object."""

    def __init__(
        self,
        begin: Callable[[], Any],
        make_native: Callable[[], Any],
        on_enter: Callable[[Any, Any], object] | None,
    ) -> None:
        self._begin, self._make_native, self._on_enter = begin, make_native, on_enter
        self._made_in = Snapshot()
        self._operation: Any = None
        self._value: Any = None

    def __enter__(self) -> Any:
        with self._its_request():
            with starting:
                self._operation = self._begin()
            inside = self._step_outside()
        self._scope = enter_block(inside)
        try:
            self._native = self._make_native()
            return self._entered(self._native.__enter__())
        except BaseException as error:
            self._end(error)
            raise

    async def __aenter__(self) -> Any:
        with self._its_request():
            with starting:
                begun = self._begin()
                self._operation = await begun if type(begun) is CoroutineType else begun
            inside = self._step_outside()
        self._scope = enter_block(inside)
        try:
            self._native = self._make_native()
            return self._entered(await self._native.__aenter__())
        except BaseException as error:
            self._end(error)
            raise

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> Any:
        try:
            suppressed = self._native.__exit__(kind, error, traceback)
        except BaseException as raised:
            self._end(_cause_of_leaving(error, raised))
            raise
        self._end(None if suppressed else error)
        return suppressed

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> Any:
        try:
            suppressed = await self._native.__aexit__(kind, error, traceback)
        except BaseException as raised:
            self._end(_cause_of_leaving(error, raised))
            raise
        self._end(None if suppressed else error)
        return suppressed

    def _its_request(self) -> AbstractContextManager[None]:
        return nullcontext() if self._made_in.state is active_state() else self._made_in.scope()

    def _step_outside(self) -> Scope:
        """Leave the operation, and give a scope that leads back into it.

        The block may lie in a generator, whose reader must not find itself in the operation. So it is
        entered as the application's own blocks are.
        """
        inside = Snapshot()
        if self._operation is not None:
            self._operation.leave()
        return inside.scope()

    def _entered(self, value: Any) -> Any:
        self._value = value
        if self._operation is not None and self._on_enter is not None:
            with _entering:
                self._on_enter(self._operation, value)
        return value

    def _end(self, error: BaseException | None) -> None:
        operation, scope, value = self._operation, self._scope, self._value
        self.__dict__.clear()  # The application may keep this object, which holds the call's arguments.
        scope.__exit__(None if error is None else type(error), error, None)
        if operation is not None:
            operation.end(error, value if error is None else None)


def _cause_of_leaving(error: BaseException | None, raised: BaseException) -> BaseException:
    """A library's clean-up may fail if another task closes the generator, which is still a reader leaving."""
    return error if isinstance(error, GeneratorExit) else raised
