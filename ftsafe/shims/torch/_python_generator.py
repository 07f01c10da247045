"""dynamo also rewinds Python's generator after each frame that it looks at.

Draws from that one cannot be intercepted, so it can have no views. But only tracing a call of `random` makes dynamo
draw. Beside other flows of work, a rewind after a frame with no such call could only undo theirs, and is left out.
"""

import random
import sys
from threading import local
from types import ModuleType, SimpleNamespace
from typing import Any

from ftsafe._overrides.staged import others_may_run
from ftsafe._patching.patch import Function, Patch, mentions
from ftsafe._torch import names
from ftsafe._torch.eager import never_compiled

_GENERATOR = random.random.__self__  # type: ignore[attr-defined]


class _Frame(local):
    has_drawn = False
    needless_rewind: object = None
    """Where it will come from, so that no call of the program's own is taken for it."""


_frame = _Frame()


def spare_pythons_generator(convert_frame: ModuleType, patch: Patch) -> None:
    if "setstate" in mentions(convert_frame, "preserve_global_state"):  # up to torch 2.11
        getters = SimpleNamespace(getstate=_beginning(random.getstate), setstate=_rewinding)
        patch.set(convert_frame, "random", getters)
    else:
        patch.redirect(convert_frame.CatchErrorsWrapper, "__call__", _before_a_rewind)
        patch.redirect(random.Random, "setstate", _unless_skipped)
    patch.wrap(sys.modules[names.DYNAMO_SOURCES].RandomValueSource, "__init__", _noting_a_draw)


def _is_needless() -> bool:
    return not _frame.has_drawn and others_may_run()


def _beginning(stock: Function) -> Function:
    def begin(*args: Any, **kwargs: Any) -> Any:
        _frame.has_drawn = False
        return stock(*args, **kwargs)

    return begin


def _noting_a_draw(stock: Function) -> Function:
    def make(*args: Any, **kwargs: Any) -> Any:
        _frame.has_drawn = True
        return stock(*args, **kwargs)

    return make


def _rewinding(state: Any) -> None:
    if not _is_needless():
        random.setstate(state)


def _place() -> tuple[int, int]:
    """Return the instruction that is being run by the caller of a redirected function."""
    caller = sys._getframe(2).f_back  # past this, the redirect's target and its trampoline
    return (0, 0) if caller is None else (id(caller), caller.f_lasti)


def _before_a_rewind(stock: Function) -> Function:
    """This is dynamo's callback, and its caller in C++ rewinds as soon as it returns."""

    def convert(*args: Any, **kwargs: Any) -> Any:
        _frame.has_drawn = False
        try:
            return stock(*args, **kwargs)
        finally:
            _frame.needless_rewind = _place() if _is_needless() else None

    return convert


def _unless_skipped(stock: Function) -> Function:
    @never_compiled
    def setstate(generator: random.Random, state: Any) -> None:
        needless, _frame.needless_rewind = _frame.needless_rewind, None
        if needless is None or generator is not _GENERATOR or needless != _place():
            stock(generator, state)

    return setstate
