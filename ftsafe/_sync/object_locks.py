"""A re-entrant lock for any object, which exists only while someone holds it or waits for it."""

from _thread import get_ident
from collections.abc import Iterator
from contextlib import contextmanager

from ftsafe._process.fork import LeafLock
from ftsafe._sync.gate import Gate

_table_lock = LeafLock()
_gates: dict[int, tuple[Gate, list[int]]] = {}


@contextmanager
def locked(owner: object) -> Iterator[None]:
    thread = get_ident()
    with _table_lock:
        gate, users = _gates.get(id(owner)) or _gates.setdefault(id(owner), (Gate(), []))
        users.append(thread)
    try:
        with gate.exclusive():
            yield
    finally:
        with _table_lock:
            users.remove(thread)
            if not users:
                del _gates[id(owner)]
