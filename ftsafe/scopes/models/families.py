"""Which replicas belong to which model, so that `exclusive(model)` can keep their calls out and renew them.

A replica is held by its thread alone, so it goes when the thread or the original does.
"""

from threading import local
from typing import Any
from weakref import ref

from ftsafe.core.side_table import SideTable
from ftsafe.scopes.models.survey import Tree


class Family:
    def __init__(self) -> None:
        self.this_thread = local()
        self.module_ids: set[int] = set()
        """Of the original's tree."""
        self.version = object()
        """Replaced whenever an exclusive block may have changed the original."""
        self._replicas: dict[int, ref[Any]] = {}

    def adopt(self, original: Any, replica: Any) -> None:
        self.module_ids = Tree(original).ids
        _remember(self._replicas, replica)
        _remember(_with_replicas, self)

    def replicas(self) -> list[Any]:
        return _living(self._replicas)


families = SideTable(Family)
_with_replicas: dict[int, ref[Family]] = {}


def families_overlapping(*models: Any) -> list[Family]:
    if not _with_replicas:
        return []
    ids = Tree(*models).ids
    return [family for family in _living(_with_replicas) if not ids.isdisjoint(family.module_ids)]


def _remember(table: dict[int, Any], value: object) -> None:
    key, forget = id(value), table.pop
    table[key] = ref(value, lambda _: forget(key, None))


def _living(table: dict[int, Any]) -> list[Any]:
    return [value for reference in table.copy().values() if (value := reference()) is not None]
