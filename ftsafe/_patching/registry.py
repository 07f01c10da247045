"""Which shims are wanted, and bringing each target module in line with that.

Two locks. A leaf lock guards what is wanted. A module's own import lock guards the shims applied to it: the
import hook holds that lock already, and `install()` has to wait for a running import anyway. Every change to
what is wanted is followed by a pass over all modules that reads the latest wishes, so concurrent changes
end in the right state whatever their order.
"""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from types import ModuleType

from ftsafe._errors import NotNeeded, ShimError
from ftsafe._patching.import_hook import ImportDeadlock, ImportHook, exists, finished_module, import_lock
from ftsafe._patching.patch import Patch
from ftsafe._patching.shim import Apply, Shim
from ftsafe._process.fork import LeafLock

TYPE_CHECKING = False  # see ftsafe.auto
if TYPE_CHECKING:
    from ftsafe._patching.status import ShimStatus, State


class _Outcome:
    def __init__(self, module: ModuleType, patch: Patch, state: State, reason: str = "") -> None:
        self.module = module
        self.patch = patch
        self.state = state
        self.reason = reason


class Registry:
    def __init__(self, shims: Sequence[Shim], load_apply: Callable[[Shim], Apply]) -> None:
        self._shims = shims
        self._load_apply = load_apply
        self._shims_by_module: dict[str, list[Shim]] = {}
        for shim in shims:
            for module_name in shim.modules:
                self._shims_by_module.setdefault(module_name, []).append(shim)
        self._hook = ImportHook(self._shims_by_module, self._on_import)

        self._lock = LeafLock()
        self._installed: frozenset[str] = frozenset()
        self._strict: frozenset[str] = frozenset()
        self._held: Counter[str] = Counter()
        self._wanted: frozenset[str] = frozenset()

        self._outcomes: dict[tuple[str, str], _Outcome] = {}
        self._unfinished: set[str] = set()

    def install(self, wanted: frozenset[str], skipped: frozenset[str] = frozenset(), *, strict: bool = False) -> None:
        with self._lock:
            before = self._installed, self._strict
            self._installed = (self._installed | wanted) - skipped
            self._strict = (self._strict | wanted if strict else self._strict) - skipped
        self._sync_all()
        if strict and (problems := self._problems(wanted)):
            with self._lock:
                self._installed, self._strict = before
            self._sync_all()
            raise ShimError(problems)

    def uninstall(self) -> None:
        with self._lock:
            self._installed = self._strict = frozenset()
        self._sync_all()

    @contextmanager
    def holding(self, wanted: frozenset[str]) -> Iterator[None]:
        with self._lock:
            self._held += Counter(wanted)
        try:
            self._sync_all()
            yield
        finally:
            with self._lock:
                self._held -= Counter(wanted)
            self._sync_all()

    def status(self) -> dict[str, ShimStatus]:
        from ftsafe._patching.status import ShimStatus

        self._sync_unfinished()
        return {shim.name: ShimStatus(shim.name, *self._state(shim), shim.hazard, shim.report) for shim in self._shims}

    def _sync_all(self) -> None:
        with self._lock:
            self._wanted = self._installed.union(self._held)
            # Hook first: an import that starts later meets the hook, and one that started earlier is waited for.
            if self._wanted:
                self._hook.attach()
            else:
                self._hook.detach()
        for module_name in self._shims_by_module:
            self._sync(module_name)

    def _sync(self, module_name: str) -> None:
        try:
            with import_lock(module_name):
                if (module := finished_module(module_name)) is not None:
                    self._reconcile(module_name, module)
                elif module_name in sys.modules:  # we were called from inside its import
                    self._unfinished.add(module_name)
        except ImportDeadlock:
            self._unfinished.add(module_name)

    def _sync_unfinished(self) -> None:
        for module_name in self._unfinished.copy():
            if finished_module(module_name) is not None:
                self._sync(module_name)

    def _on_import(self, module_name: str, module: ModuleType) -> None:
        self._reconcile(module_name, module, is_fresh=True)
        self._sync_unfinished()
        names = frozenset(shim.name for shim in self._shims_by_module[module_name])
        if problems := self._problems(names & self._strict):
            raise ShimError(problems)

    def _reconcile(self, module_name: str, module: ModuleType, *, is_fresh: bool = False) -> None:
        """Needs the module's import lock. `is_fresh` says that its code has just run, perhaps in a reload."""
        self._unfinished.discard(module_name)
        shims, wanted = self._shims_by_module[module_name], self._wanted
        for shim in reversed(shims):
            outcome = self._outcomes.get((shim.name, module_name))
            if outcome and (shim.name not in wanted or is_fresh or outcome.module is not module):
                self._outcomes.pop((shim.name, module_name)).patch.undo()
        for shim in shims:
            if shim.name in wanted and (shim.name, module_name) not in self._outcomes:
                self._outcomes[shim.name, module_name] = self._apply(shim, module)

    def _apply(self, shim: Shim, module: ModuleType) -> _Outcome:
        patch = Patch(strict=shim.name in self._strict)
        try:
            self._load_apply(shim)(module, patch)
        except BaseException as error:
            patch.undo()
            if not isinstance(error, Exception):
                raise
            reason = str(error) if isinstance(error, NotNeeded | ShimError) else f"{type(error).__name__}: {error}"
            return _Outcome(module, patch, "not needed" if isinstance(error, NotNeeded) else "failed", reason)
        return _Outcome(module, patch, "active")

    def _outcomes_of(self, shim: Shim) -> list[_Outcome]:
        return [outcome for name in shim.modules if (outcome := self._outcomes.get((shim.name, name)))]

    def _problems(self, names: frozenset[str]) -> str:
        return "; ".join(
            f"{shim.name} cannot apply: {outcome.reason}"
            for shim in self._shims
            if shim.name in names
            for outcome in self._outcomes_of(shim)
            if outcome.state == "failed"
        )

    def _state(self, shim: Shim) -> tuple[State, str]:
        if shim.name not in self._wanted:
            return "off", "left out by only or skip" if self._wanted else "ftsafe is not installed"
        outcomes = self._outcomes_of(shim)
        if failures := [outcome.reason for outcome in outcomes if outcome.state == "failed"]:
            return "failed", "; ".join(failures)
        if active := [outcome for outcome in outcomes if outcome.state == "active"]:
            return "active", "; ".join(note for outcome in active for note in outcome.patch.notes)
        for name in shim.modules:
            if (shim.name, name) not in self._outcomes and exists(name):
                return "waiting", f"{name} is not imported yet"
        if outcomes:
            return "not needed", outcomes[0].reason
        library = shim.modules[0].partition(".")[0]
        if exists(library):
            return "not needed", f"this version has no {shim.modules[0]}"
        return "not needed", f"{library} is not installed"
