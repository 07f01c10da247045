"""A `set_stance` block is its request's own. Called as a plain function, `set_stance` still acts on the process.

Making the object sets the stance at once, since upstream cannot know whether a `with` will follow. Where the caller's
next instruction shows that one will, nothing is set. Otherwise it is set as on stock, and taken back on entry.
"""

import dis
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from copy import copy
from functools import lru_cache
from types import CodeType, FrameType, ModuleType
from typing import Any

from ftsafe._overrides.overrides import Overrides
from ftsafe._patching.block_classes import redirect_block_class
from ftsafe._patching.patch import Function, Patch, expect, expect_parameters
from ftsafe._sync.request import Scope, WhileInUse, block_with, lookup
from ftsafe._torch import names
from ftsafe._torch.eager import never_compiled, stays_eager

_GIVES_WAY_TO = "_ftsafe_gives_way_to"
"""On a stance that was taken back: the one from before it. Another thread's may have been set on top meanwhile."""


def apply(dynamo: ModuleType, patch: Patch) -> None:
    frames = names.find(names.EVAL_FRAME)
    expect_parameters(frames, names.SET_STANCE, "stance")
    expect(frames, names.SET_STANCE, names.STANCE)
    for method in ("__init__", "__enter__", "__exit__"):
        expect(dynamo.set_stance, method, names.SET_STANCE)
    stances = _Stances(frames)
    patch.redirect(frames, names.SET_STANCE, stances.setter)
    patch.wrap(dynamo.set_stance, "__init__", stances.constructor)
    redirect_block_class(patch, dynamo.set_stance, lambda instance, stock: stances.block(instance))


class _View:
    """Stands in dynamo's global while some block is open."""

    def __init__(self, stances: "_Stances") -> None:
        self._stances = stances

    @never_compiled
    def __getattr__(self, name: str) -> Any:
        return getattr(lookup(self._stances) or self._stances.covered, name)


class _Stances(WhileInUse):
    """Also the key of a request's own stance."""

    def __init__(self, frames: ModuleType) -> None:
        super().__init__()
        self._globals, self._view = vars(frames), _View(self)
        self.covered: Any = None

    def put_in_place(self) -> None:
        self.covered, self._globals[names.STANCE] = self._globals[names.STANCE], self._view

    def take_away(self) -> None:
        self._globals[names.STANCE] = self.covered

    def setter(self, stock: Function) -> Function:
        @stays_eager
        def set_stance(stance: Any) -> Any:
            with self.lock:
                stock(self._globals[names.STANCE])  # for its refusal to run inside a compiled function
                if (block := block_with(self)) is None:
                    return self._swap(stance)
                before, block.values[self] = block.values[self], stance
                return before

        return set_stance

    def constructor(self, stock: Function) -> Function:
        @stays_eager
        def construct(*args: Any, **kwargs: Any) -> None:
            if not _goes_to_a_with(sys._getframe(1)):
                stock(*args, **kwargs)
                return
            (aside := Scope({self: lookup(self) or self._of_the_process()})).open()
            try:
                stock(*args, **kwargs)
            finally:
                aside.close()

        return construct

    @contextmanager
    def block(self, instance: Any) -> Iterator[None]:
        own = copy(instance.stance)
        vars(own).pop(_GIVES_WAY_TO, None)
        with self.lock:
            if (outer := block_with(self)) is not None and outer.values[self] is instance.stance:
                outer.values[self] = instance.prev
            vars(instance.stance)[_GIVES_WAY_TO] = instance.prev
            self._swap(self._of_the_process())
        with Overrides({self: own}) as scope:
            self.use_for(scope)
            yield

    def _swap(self, stance: Any) -> Any:
        """Set the stance of the process, and return the last. Needs the lock."""
        while _GIVES_WAY_TO in vars(stance):
            stance = vars(stance)[_GIVES_WAY_TO]
        before = self._of_the_process()
        if self._globals[names.STANCE] is self._view:
            self.covered = stance
        else:
            self._globals[names.STANCE] = stance
        return before

    def _of_the_process(self) -> Any:
        return self.covered if (stance := self._globals[names.STANCE]) is self._view else stance


@never_compiled
def _goes_to_a_with(frame: FrameType | None) -> bool:
    """Say whether what `frame` is calling will be entered at once, there or in a caller that it is returned to."""
    while frame is not None and (step := _step_after(frame.f_code, frame.f_lasti)) == "RETURN_VALUE":
        frame = frame.f_back
    return frame is not None and step in ("BEFORE_WITH", "LOAD_SPECIAL")


@lru_cache(256)
def _step_after(code: CodeType, offset: int) -> str:
    later = (step.opname for step in dis.get_instructions(code) if step.offset > offset and step.opname != "COPY")
    return next(later, "")
