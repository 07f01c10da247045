"""Exceptions that come from a signal, and so may appear between any two steps of ftsafe's own code.

A handler may raise any type: an alarm's TimeoutError is an OSError. So code that catches a common type asks here first.
"""

from __future__ import annotations

TYPE_CHECKING = False  # see ftsafe.auto
if TYPE_CHECKING:
    from types import TracebackType


def is_interruption(error: BaseException) -> bool:
    """A signal handler is known by its argument, which is the frame that it was called from."""
    if isinstance(error, KeyboardInterrupt):
        return True
    step = error.__traceback__
    while step is not None and (inner := step.tb_next) is not None:
        frame, code = inner.tb_frame, inner.tb_frame.f_code
        # ftsafe's own functions are given frames too.
        if not str(frame.f_globals.get("__name__")).startswith("ftsafe."):
            given = [frame.f_locals.get(name) for name in code.co_varnames[: code.co_argcount + 1]]
            given += given[-1] if given and type(given[-1]) is tuple else ()
            if any(value is step.tb_frame for value in given):
                return True
        step = inner
    return False


def pass_on_interruption(error: BaseException) -> None:
    """Call first in a handler that does not raise again."""
    if is_interruption(error):
        try:
            raise error
        finally:
            del error  # its traceback holds this frame


class suppress:
    """`contextlib.suppress`, which lets a signal handler's exception through."""

    def __init__(self, *kinds: type[BaseException]) -> None:
        self._kinds = kinds

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> bool:
        return isinstance(error, self._kinds) and not is_interruption(error)
