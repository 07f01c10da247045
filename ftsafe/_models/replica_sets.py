"""Which replicas belong to which model, so that `exclusive(model)` can keep their calls out and renew them.

A replica is held by its thread alone, so it goes when the thread or the original does.
"""

from threading import local
from typing import Any
from weakref import ref

from ftsafe._models.tree import Tree
from ftsafe._patching.side_table import SideTable


class ReplicaSet:
    def __init__(self) -> None:
        self.this_thread = local()
        self.ids: set[int] = set()
        """Of the original and its modules."""
        self.version = object()
        """Replaced whenever an exclusive block may have changed the original."""
        self._replicas: dict[int, ref[Any]] = {}

    def adopt(self, original: Any, replica: Any) -> None:
        self.ids = {id(original), *Tree(original).ids}
        _remember(self._replicas, replica)
        _remember(_with_replicas, self)

    def replicas(self) -> list[Any]:
        return _living(self._replicas)


replica_sets = SideTable(ReplicaSet)
_with_replicas: dict[int, ref[ReplicaSet]] = {}


def replica_sets_overlapping(*models: Any) -> list[ReplicaSet]:
    if not _with_replicas:
        return []
    ids = {*map(id, models), *Tree(*models).ids}
    return [replica_set for replica_set in _living(_with_replicas) if not ids.isdisjoint(replica_set.ids)]


def _remember(table: dict[int, Any], value: object) -> None:
    key, forget = id(value), table.pop
    table[key] = ref(value, lambda _: forget(key, None))


def _living(table: dict[int, Any]) -> list[Any]:
    return [value for reference in table.copy().values() if (value := reference()) is not None]
