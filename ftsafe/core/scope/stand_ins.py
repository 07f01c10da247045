"""What sits in an attribute while some thread overrides it.

A stand-in sends each use to the calling thread's override, and everyone else to what the attribute held before.
It is in place only while a block needs it: a permanent one would break `func is torch.linspace` and pickling.

Overrides are keyed by stand-in, not by attribute. If someone patches on top of a stand-in and another block then
begins, that block gets a second stand-in on top of theirs, and calls pass through all three in the order that
the stock library would give. A stand-in that someone else saved and put back simply passes through.
"""

from functools import update_wrapper
from types import FunctionType
from typing import Any

from ftsafe.core.scope.layers import WhileInUse, lookup

ABSENT: Any = object()
"""Stands for an attribute that the owner itself does not have."""


class StandIn(WhileInUse):
    def __init__(self, owner: object, name: str, covered: Any) -> None:
        super().__init__()
        self.owner = owner
        self.name = name
        self.covered = covered
        # A function where one will do, because save-and-restore code that we know nothing about then saves
        # the stand-in. Through a descriptor it would save, and later publish, one thread's override.
        is_method = isinstance(covered, FunctionType)
        self.placed = _Descriptor(self) if isinstance(owner, type) and not is_method else self._dispatcher()

    def put_in_place(self) -> None:
        setattr(self.owner, self.name, self.placed)

    def take_away(self) -> None:
        if vars(self.owner).get(self.name) is not self.placed:
            return
        if self.covered is ABSENT:
            delattr(self.owner, self.name)
        else:
            setattr(self.owner, self.name, self.covered)

    def visible(self, instance: object = None, kind: type | None = None) -> Any:
        """Return what the calling thread would read from the attribute if no stand-in were there."""
        value = lookup(self, self.covered)
        if not isinstance(self.owner, type):
            return value
        kind = kind or self.owner
        if value is ABSENT:
            return getattr(super(self.owner, kind if instance is None else instance), self.name)
        return type(value).__get__(value, instance, kind) if hasattr(type(value), "__get__") else value

    def _dispatcher(self) -> Any:
        covered = self.covered

        def dispatch(*args: Any, **kwargs: Any) -> Any:
            return lookup(self, covered)(*args, **kwargs)

        update_wrapper(dispatch, covered)
        _by_placed_id[id(dispatch)] = self
        return dispatch


class _Descriptor:
    def __init__(self, stand_in: StandIn) -> None:
        self._stand_in = stand_in
        _by_placed_id[id(self)] = stand_in

    def __get__(self, instance: object, kind: type | None = None) -> Any:
        return self._stand_in.visible(instance, kind)


# Stand-ins are kept and reused: tables built during a block may hold one for ever, and each keeps alive
# the objects whose ids are its keys.
_by_placed_id: dict[int, StandIn] = {}
_by_covered_id: dict[tuple[int, str, int], StandIn] = {}


def stand_in_behind(value: object) -> StandIn | None:
    return _by_placed_id.get(id(value))


def stand_in_for(owner: object, name: str) -> StandIn:
    """Return the stand-in for what the attribute holds now. Call it, and `use_for`, under `WhileInUse.lock`."""
    held = vars(owner).get(name, ABSENT)
    stand_in = stand_in_behind(held)
    if stand_in is not None and stand_in.owner is owner and stand_in.name == name:
        return stand_in
    key = (id(owner), name, id(held))
    if key not in _by_covered_id:
        _by_covered_id[key] = StandIn(owner, name, held)
    stand_in = _by_covered_id[key]
    stand_in.put_in_place()  # if it is in use already, someone has restored the attribute from under it
    return stand_in
