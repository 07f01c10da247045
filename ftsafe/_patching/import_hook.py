"""Call back when a watched module has run, before its import returns.

The callback runs inside `exec_module`, under the module's import lock, so no other thread can see the
module unpatched. Afterwards the module has its real loader and shows no trace of the hook.
"""

from __future__ import annotations

import sys
from _thread import _local
from importlib import _bootstrap

from ftsafe._process.interrupts import suppress

TYPE_CHECKING = False  # see ftsafe.auto
if TYPE_CHECKING:
    from collections.abc import Callable, Collection, Sequence
    from contextlib import AbstractContextManager
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

ImportDeadlock: type[Exception] = _bootstrap._DeadlockError  # type: ignore[attr-defined]


class ImportHook:
    def __init__(self, watched: Collection[str], on_import: Callable[[str, ModuleType], None]) -> None:
        self._watched = watched
        self._on_import = on_import
        self._searching = _local()

    # Both replace sys.meta_path: a thread that is walking the old list would skip a finder if it shrank.
    def attach(self) -> None:
        if self not in sys.meta_path:
            sys.meta_path = [self, *sys.meta_path]

    def detach(self) -> None:
        if self in sys.meta_path:
            sys.meta_path = [finder for finder in sys.meta_path if finder is not self]

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        searching = vars(self._searching)
        if name not in self._watched or name in searching:  # other hooks delegate too, and may come back here
            return None
        searching[name] = True
        try:
            finders = (finder for finder in sys.meta_path if hasattr(finder, "find_spec"))
            spec = next(filter(None, (finder.find_spec(name, path, target) for finder in finders)), None)
        finally:
            del searching[name]
        if spec is not None and hasattr(spec.loader, "exec_module"):
            spec.loader = _NotifyingLoader(spec, self._on_import)  # type: ignore[assignment]
        return spec


class _NotifyingLoader:
    def __init__(self, spec: ModuleSpec, on_import: Callable[[str, ModuleType], None]) -> None:
        self._spec = spec
        self._loader: Any = spec.loader
        self._on_import = on_import

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_loader"), name)

    def exec_module(self, module: ModuleType) -> None:
        if self._spec.loader is self:  # type: ignore[comparison-overlap]
            self._spec.loader = module.__loader__ = self._loader
        self._loader.exec_module(module)
        # A module may put another object in its own place, as lazy packages do.
        self._on_import(self._spec.name, sys.modules.get(self._spec.name, module))


def import_lock(name: str) -> AbstractContextManager[None]:
    """Return the re-entrant lock under which `name` is imported. Entering it waits for another thread's import.

    Raises ImportDeadlock where that thread is itself waiting for an import of ours.
    """
    lock: AbstractContextManager[None] = _bootstrap._ModuleLockManager(name)  # type: ignore[attr-defined]
    return lock


def finished_module(name: str) -> ModuleType | None:
    """Return the module if its import has ended."""
    module = sys.modules.get(name)
    return None if getattr(getattr(module, "__spec__", None), "_initializing", False) else module


def exists(name: str) -> bool:
    """Say whether `name` could be imported, without importing it or its parents."""
    if sys.modules.get(name) is not None:
        return True
    from importlib.machinery import PathFinder
    from importlib.util import find_spec

    library, *parts = name.split(".")
    spec = None
    with suppress(ImportError, ValueError):
        spec = find_spec(library)
    for part in parts:
        if spec is None or not spec.submodule_search_locations:
            return False
        spec = PathFinder.find_spec(part, list(map(str, spec.submodule_search_locations)))
    return spec is not None
