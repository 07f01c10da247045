"""`torch.load` lists the sparse tensors that it has yet to check in a global. Each thread gets a list of its own."""

import threading
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from ftsafe._errors import NotNeeded
from ftsafe._patching.patch import Patch, expect
from ftsafe._torch import names


class _OwnList(threading.local):
    def __init__(self) -> None:
        self._items: list[Any] = []

    def __getattr__(self, name: str) -> Any:
        return getattr(self._items, name)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._items)

    def __len__(self) -> int:
        return len(self._items)


def apply(torch: ModuleType, patch: Patch) -> None:
    home, unpickler = names.find(names.UTILITIES), names.find(names.UNPICKLER)
    if not hasattr(home, names.UNCHECKED_SPARSE):
        expect(home, names.OWN_UNCHECKED_SPARSE, names.LOAD_STATE)
        raise NotNeeded("this version keeps a list for each thread")
    own = _OwnList()
    own.extend(getattr(unpickler, names.UNCHECKED_SPARSE))
    for module in (home, unpickler):
        patch.set(module, names.UNCHECKED_SPARSE, own)
