"""Process-wide state that only C code reads, and only during calls that we can name: flags, a random generator.

Each open block has a *view* of the state, and everyone else has the common one. The real state holds one view at a
time, which is *on stage*. A call that uses the state first puts its request's view there, and holds a lock that keeps
other views off until it returns. So calls wait for each other, and blocks never do.

A block puts its view on stage as it opens, and nothing takes that off but another request's call. So a program with
one flow of work has exactly the state that it has on stock, whatever reads it, and calls need no guard until there
may be a second flow.
"""

import sys
import threading
from _thread import get_ident
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from ftsafe._overrides.overrides import Overrides
from ftsafe._overrides.propagation import propagation_hooks
from ftsafe._patching.patch import Function
from ftsafe._process.fork import ForkAware, patching
from ftsafe._sync.lock import Claim, Lock
from ftsafe._sync.modes import Mode
from ftsafe._sync.request import blocks

Values = dict[Hashable, Any]
"""The parts of the state. One that cannot be read just now is left out."""


def others_may_run() -> bool:
    """Say whether there may be a flow of work beside the caller's, on another thread or on this one."""
    if threading.active_count() > 1 and sum(map(_may_do_work, threading.enumerate())) > 1:
        return True
    asyncio_loop = getattr(sys.modules.get("asyncio.events"), "_get_running_loop", bool)()
    is_in_trio = getattr(sys.modules.get("trio.lowlevel"), "in_trio_run", bool)()
    return bool(asyncio_loop or is_in_trio) or "gevent" in sys.modules


def _may_do_work(thread: threading.Thread) -> bool:
    return type(thread).__name__ != "TMonitor"  # tqdm's, which only redraws bars and is in nearly every script


class View(Mode):
    """It is also the mode in which its calls hold the lock."""

    is_inherited = True

    def __init__(self, outer: "View | None" = None, *, is_used_up: bool = False) -> None:
        self.outer, self.is_read, self.is_open, self._is_used_up = outer, outer is None, True, is_used_up
        self.values: Values = {}
        """Out of date while the view is on stage."""
        self.first_values: Values = {}

    def conflicts(self, other: "View") -> bool:
        if other is self or other is _ALONE:
            return other is _ALONE
        return self is _ALONE or self.is_read or other.is_read or self._is_used_up or self.values != other.values

    def nearest_open(self) -> "View":
        return self if self.is_open or self.outer is None else self.outer.nearest_open()


class _Viewing(Overrides):
    """Its view is not in `values`, on which dynamo guards, since a compilation has a view only while it traces."""

    state: "Staged | None" = None
    view: View


_ALONE = View(View())
_everything: list["Staged"] = []


class Staged(ForkAware):
    is_used_up = False
    """Whether a call changes the state, so that two views which are equal still cannot share it."""

    def __init__(self, name: str) -> None:
        self.lock = Lock(name, nests=True)
        self.common = self._on_stage = View()
        self.views: dict[View, None] = {}
        """Those of the open blocks."""
        self._changer: int | None = None
        """The thread that has the state to itself."""
        _everything.append(self)
        super().__init__()

    def after_fork(self) -> None:
        if not self.is_callers_alone():
            self._changer = None

    def read(self) -> Values:
        raise NotImplementedError

    def write(self, values: Values) -> None:
        raise NotImplementedError

    def guard(self) -> None:
        """See to it that, from now on, the calls which use the state go through `call` or `alone`."""
        raise NotImplementedError

    def own_view(self) -> View:
        for block in blocks.get():
            if type(block) is _Viewing and block.state is self and block.is_open:
                return block.view
        return self.common

    def is_callers_alone(self) -> bool:
        return self._changer == get_ident()

    def call(self, what: str, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._changer is not None and self.is_callers_alone():
            return function(*args, **kwargs)
        claim = Claim(self.lock, view := self.own_view(), what)
        try:
            claim.acquire()
            if self._on_stage is not view:
                self._stage(view)
            return function(*args, **kwargs)
        finally:
            claim.release()

    @contextmanager
    def alone(self, what: str, view: View | None = None) -> Iterator[View]:
        """Have the state to oneself, with `view` or else the caller's on stage, in order to change it."""
        if view is None and self.is_callers_alone():  # a block may be ending in another request than its own
            yield self._on_stage
            return
        with Claim(self.lock, _ALONE, what):
            self._stage(view := view or self.own_view())
            changer, self._changer = self._changer, get_ident()
            try:
                yield view
            finally:
                self._changer = changer
                self._on_stage.values = self.read()

    @contextmanager
    def block(self, what: str, stock: AbstractContextManager[Any], view: View | None = None) -> Iterator[Any]:
        """Be inside `stock`, upstream's block, with a view of one's own. What it does not undo passes outwards."""
        view = view or View(self.own_view(), is_used_up=self.is_used_up)
        with _Viewing() as scope:
            scope.is_inherited = view.is_inherited
            scope.on_close(lambda: self._forget(view))
            is_beside_a_block = bool(self.views) and view.outer is self.common  # as between greenlets
            self.views[view] = None
            if is_beside_a_block or others_may_run():
                self.guard()
            with self.alone(what) as outer:
                view.first_values = view.values = outer.values = self.read()
                self._on_stage = scope.view = view
                scope.state = self
                result = stock.__enter__()
                self.entered(view)
            try:
                yield result
            finally:
                with self.alone(what, view):
                    try:
                        stock.__exit__(None, None, None)
                    finally:
                        scope.state = None
                        self._leave(view)

    def entered(self, view: View) -> None:
        """A block has just opened, and the state is still the caller's alone."""

    def _leave(self, view: View) -> None:
        self._forget(view)
        first, outer = view.first_values, view.nearest_open()
        left = {name: value for name, value in self.read().items() if value != first.get(name)}
        # Unless another request has changed it there meanwhile.
        outer.values = outer.values | {
            name: value for name, value in left.items() if outer.values.get(name) == first.get(name)
        }
        self._stage(self.own_view())

    def _forget(self, view: View) -> None:
        view.is_open = False
        self.views.pop(view, None)

    def _stage(self, view: View) -> None:
        with patching:  # calls that share the lock come here together, and a fork must not come in the middle
            if (last := self._on_stage) is not view:
                last.values = self.read()
                self.write(view.values)
                self._on_stage = view


def _guarding_first(initialise: Function) -> Function:
    def make_thread(thread: threading.Thread, *args: Any, **kwargs: Any) -> Any:
        for state in _everything:
            if state.views and _may_do_work(thread):
                state.guard()
        return initialise(thread, *args, **kwargs)

    return make_thread


# Not `start`, whose own hook goes by who calls it. A thread that is only started inside a block is a part of it.
propagation_hooks.add(threading.Thread, "__init__", _guarding_first)
