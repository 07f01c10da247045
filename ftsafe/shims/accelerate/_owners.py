"""Accelerators and Trainers keep the state that they were built with, whatever other threads do.

A reset empties accelerate's dicts in place, and making TrainingArguments is a reset. So:

- Dicts that another thread has used are replaced instead, and the objects that have them keep them.
- Dicts that only the caller has used are emptied as on stock, and a copy is kept. Their objects move to that copy if
  another thread ever uses them, as when a loop builds Trainers and hands each to a pool.
- The libraries also look the state up by its class. Inside a call of such an object, they find the object's own.
- A Trainer that starts while another thread's is running moves to a gradient state of its own.

A program with one thread meets none of this. All but `own_state` and `built_for` need the caller to hold `building`.
"""

import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakValueDictionary

from ftsafe._patching.side_table import SideTable
from ftsafe._sync import request
from ftsafe._sync.lock import EXCLUSIVE, Lock
from ftsafe._sync.request import Scope
from ftsafe.shims.accelerate._views import (
    ACCELERATOR,
    GRADIENT,
    KINDS,
    PARTIAL,
    VIEW,
    State,
    View,
    current_view,
    slots,
    state_class,
    visible,
)

# One for all three kinds: each builds or reads the others.
building = Lock("accelerate's shared state")


class _Use:
    """Who has used one dict since it was last emptied."""

    def __init__(self, state: State) -> None:
        self.state = state
        self.sole_thread: threading.Thread | None = threading.current_thread()
        self.copy: State | None = None
        """What it held when its sole thread emptied it."""
        self.former: State | None = None
        """The emptied dict, once the copy has taken its place."""
        self.trainers: dict[_Call, int] = {}
        """The running calls of Trainers, each with the id of its Accelerator."""

    def by_caller(self) -> "_Use":
        """Return the use that this one stands for in the calling thread."""
        if self.copy is not None and self.sole_thread is not threading.current_thread():
            self.former, self.state, self.copy = self.state, self.copy, None
            _uses[id(self.state)] = self
        return _use_of(self.state)


class _Origin:
    """The dicts that were visible when an instance of a state class was made."""

    def __init__(self) -> None:
        self.home = current_view().home
        self.uses = {kind: _use_of(visible(kind)) for kind in KINDS}


class _Call(Scope):
    """A call that sees an object's own dicts."""

    reaches_callers = False


_uses: WeakValueDictionary[int, _Use] = WeakValueDictionary()
_origins = SideTable(_Origin)


def _use_of(state: State) -> _Use:
    if (use := _uses.get(id(state))) is None:
        use = _uses[id(state)] = _Use(state)
    elif use.sole_thread is not threading.current_thread():
        use.sole_thread = None
    return use


def forget_uses() -> None:
    """For the shim's end, after which resets go unseen."""
    _uses.clear()
    current_view().home.last_built = None


def note_origin(state: object) -> None:
    origin = _origins[state]
    if isinstance(state, state_class(ACCELERATOR)):
        origin.home.last_built = origin.uses[ACCELERATOR]


def before_others_reset() -> State:
    """Return the dict of the AcceleratorState that another thread's reset took away, or an empty one."""
    home = current_view().home
    if home.last_built is None or home.reset_by is threading.current_thread():
        return {}
    use: _Use = home.last_built.by_caller()
    return use.state


def restore(kind: str, state: object) -> None:
    """Move an instance to the copy of its dict, if another thread has emptied that."""
    if (origin := _origins.get(state)) is not None:
        use = origin.uses[kind]
        use.by_caller()
        if use.former is vars(state):
            state.__dict__ = use.state


def must_replace(kind: str) -> bool:
    """Call before a reset. Say whether another thread needs the dict; if none does, keep a copy of it."""
    _leave_inherited_calls()
    current_view().home.reset_by = threading.current_thread()
    use = _use_of(state := visible(kind))
    if use.sole_thread is None:
        return True
    use.copy = state.copy()
    del _uses[id(state)]
    return False


def _leave_inherited_calls() -> None:
    """A thread that a Trainer's callback starts sees that Trainer's state, until it sets up its own."""
    thread = threading.get_ident()
    request.blocks.set(tuple(b for b in request.current() if not isinstance(b, _Call) or b.thread == thread))


@contextmanager
def own_state(accelerator: Any, trainer: Any = None) -> Iterator[None]:
    """Have the caller see the state of `accelerator`, on behalf of `trainer` if there is one."""
    origin = _origins.get(getattr(accelerator, "state", None))
    if origin is None:  # a copy, a mock, or one from before the shim
        yield
        return
    call = _Call()
    try:
        with building.hold(EXCLUSIVE, "a call of an Accelerator or Trainer"):
            holders = [accelerator, *_prepared_by(accelerator), *_held_by(trainer)]
            dicts = _dicts_of(origin, holders)
            gradient = _use_of(vars(accelerator.gradient_state))
            if trainer is not None:
                if _has_rival(gradient, accelerator):
                    gradient = _use_of(_move(holders, gradient.state, at_rest(gradient.state)))
                gradient.trainers[call] = id(accelerator)
                call.on_close(lambda: gradient.trainers.pop(call, None))
            _open(call, dicts | {GRADIENT: gradient.state})
        yield
    finally:
        call.close()


@contextmanager
def built_for(arguments: Any) -> Iterator[None]:
    """Have the caller build an Accelerator on the state that was set up with these TrainingArguments."""
    call = _Call()
    try:
        with building.hold(EXCLUSIVE, "Trainer()"):
            _leave_inherited_calls()
            origin = _origins.get(getattr(arguments, "distributed_state", None))
            if origin is None or origin.home is not current_view().home:
                origin = _Origin()
            dicts, gradient = _dicts_of(origin, [arguments]), _use_of(visible(GRADIENT))
            _open(call, dicts | {GRADIENT: {} if _has_rival(gradient, None) else gradient.state})
        yield
    finally:
        call.close()


def _dicts_of(origin: _Origin, holders: list[object]) -> dict[str, State]:
    dicts = {}
    for kind in (PARTIAL, ACCELERATOR):
        use = origin.uses[kind]
        dicts[kind] = use.by_caller().state
        if use.former is not None:
            _move(holders, use.former, use.state)
    return dicts


def _open(call: _Call, dicts: dict[str, State]) -> None:
    # Kept by the call, so that a reset finds them however few objects do.
    call.values = {VIEW: View(dicts, current_view().home), call: [_use_of(state) for state in dicts.values()]}
    is_different = any(dicts[kind] is not visible(kind) for kind in KINDS)
    call.open()
    if is_different:
        slots.use_for(call)


def _has_rival(gradient: _Use, accelerator: object) -> bool:
    thread = threading.get_ident()
    return any(call.thread != thread and other != id(accelerator) for call, other in gradient.trainers.copy().items())


def at_rest(gradient: State) -> State:
    """Return a gradient state with the same settings, and in no step and no data loader."""
    return gradient | {"sync_gradients": True, "_dataloader_references_ref": [None]}


def _prepared_by(accelerator: Any) -> list[object]:
    lists = (getattr(accelerator, name, ()) for name in ("_optimizers", "_schedulers", "_dataloaders"))
    return [holder for each in lists for holder in each]


def _held_by(trainer: Any) -> list[object]:
    """An Accelerator forgets what it has prepared when its memory is freed, but a Trainer goes on using these."""
    held = [getattr(trainer, name, None) for name in ("args", "optimizer", "lr_scheduler")]
    return [*held, *getattr(trainer, "_eval_dataloaders", {}).values()]


def _move(holders: Iterable[object], old: State, new: State) -> State:
    classes = tuple(map(state_class, KINDS))
    for holder in holders:
        for value in getattr(holder, "__dict__", {}).copy().values():
            if issubclass(type(value), classes) and vars(value) is old:
                value.__dict__ = new
    return new
