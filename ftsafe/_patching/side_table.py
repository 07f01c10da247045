"""Per-object locks and state, kept outside the object so that deepcopy and pickle never meet them.

Keyed by identity, since models and configs define `__eq__` or lack a hash. An entry goes when its object does,
so a value must not refer to its object. Assumed atomic: `dict.get`, `setdefault` and `pop` with an int key.
"""

from collections.abc import Callable
from typing import Generic, TypeVar
from weakref import ref

Value = TypeVar("Value")


class SideTable(Generic[Value]):
    def __init__(self, make: Callable[[], Value]) -> None:
        self._make = make
        self._entries: dict[int, tuple[Value, ref[object]]] = {}

    def __getitem__(self, owner: object) -> Value:
        """Return the owner's value, making it on first use. Threads that race all get the same one."""
        entry = self._entries.get(id(owner))
        return self.setdefault(owner, self._make()) if entry is None else entry[0]

    def setdefault(self, owner: object, value: Value) -> Value:
        key, forget = id(owner), self._entries.pop
        return self._entries.setdefault(key, (value, ref(owner, lambda _: forget(key, None))))[0]

    def get(self, owner: object) -> Value | None:
        entry = self._entries.get(id(owner))
        return None if entry is None else entry[0]

    def __len__(self) -> int:
        return len(self._entries)
