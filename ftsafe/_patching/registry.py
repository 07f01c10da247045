"""Which shims are wanted, and bringing each target module in line with that.

Two locks. A leaf lock guards what is wanted. A module's own import lock guards the shims applied to it: the
import hook holds that lock already, and `install()` has to wait for a running import anyway. Every change to
what is wanted is followed by a pass over all modules that reads the latest wishes, so concurrent changes
end in the right state whatever their order.
"""

from __future__ import annotations

import sys

from ftsafe._errors import NotNeeded, ShimError, warn_and_go_on
from ftsafe._patching.import_hook import ImportDeadlock, ImportHook, exists, finished_module, import_lock
from ftsafe._patching.patch import Patch
from ftsafe._process.fork import LeafLock
from ftsafe._process.interrupts import pass_on_interruption

TYPE_CHECKING = False  # see ftsafe.auto
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator, Sequence
    from contextlib import AbstractContextManager
    from types import ModuleType

    from ftsafe._patching.shim import Apply, Shim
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
                self._shims_by_module.setdefault(_library_of(module_name), [])  # to notice a module that has moved
        self._hook = ImportHook(self._shims_by_module, self._on_import)

        self._lock = LeafLock()
        self._installed: frozenset[str] = frozenset()
        self._strict: frozenset[str] = frozenset()
        self._held: list[frozenset[str]] = []
        self._wanted: frozenset[str] = frozenset()

        self._outcomes: dict[tuple[str, str], _Outcome] = {}
        self._unfinished: set[str] = set()
        self._has_torch = False
        self._reported: set[str] = set()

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

    def holding(self, wanted: frozenset[str]) -> AbstractContextManager[None]:
        from contextlib import contextmanager

        @contextmanager
        def block() -> Iterator[None]:
            with self._lock:
                self._held.append(wanted)
            try:
                self._sync_all()
                yield
            finally:
                with self._lock:
                    self._held.remove(wanted)
                self._sync_all()

        return block()

    def status(self) -> dict[str, ShimStatus]:
        from ftsafe._patching.status import ShimStatus

        self._sync_unfinished()
        return {shim.name: ShimStatus(shim.name, *self._state(shim), shim.hazard, shim.report) for shim in self._shims}

    def _sync_all(self) -> None:
        with self._lock:
            self._wanted = self._installed.union(*self._held)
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
        names = frozenset(shim.name for shim in self._shims_under(module_name))
        if problems := self._problems(names & self._strict):
            raise ShimError(problems)

    def _reconcile(self, module_name: str, module: ModuleType, *, is_fresh: bool = False) -> None:
        """Needs the module's import lock. `is_fresh` says that its code has just run, perhaps in a reload."""
        self._has_torch |= module_name == "torch"
        if module_name.startswith("torch.") and not self._has_torch and finished_module("torch") is None:
            self._unfinished.add(module_name)  # shims import torch, so those that it loads itself wait for its end
            return
        self._unfinished.discard(module_name)
        shims, wanted = self._shims_by_module[module_name], self._wanted
        for shim in reversed(shims):
            outcome = self._outcomes.get((shim.name, module_name))
            if outcome and (shim.name not in wanted or is_fresh or outcome.module is not module):
                self._outcomes.pop((shim.name, module_name)).patch.undo()
        for shim in shims:
            if shim.name in wanted and (shim.name, module_name) not in self._outcomes:
                self._outcomes[shim.name, module_name] = self._apply(shim, module_name, module)
        for shim in self._shims_under(module_name):
            if shim.name in wanted - self._strict - self._reported and (problem := self._problem(shim, module_name)):
                self._reported.add(shim.name)
                warn_and_go_on(
                    f"ftsafe's shim {shim.name} cannot apply ({problem[1]}), so this hazard may be open: {shim.hazard} "
                    f"Use a release that ftsafe supports, or accept it with FTSAFE_SKIP={shim.name}."
                )

    def _shims_under(self, module_name: str) -> list[Shim]:
        """Return the shims that target this module or, if it is a library, any module of it."""
        if "." in module_name:
            return self._shims_by_module[module_name]
        return [shim for shim in self._shims if module_name in map(_library_of, shim.modules)]

    def _apply(self, shim: Shim, module_name: str, module: ModuleType) -> _Outcome:
        patch = Patch(strict=shim.name in self._strict)
        try:
            self._load_apply(shim)(module, patch)
        except BaseException as error:
            patch.undo()
            pass_on_interruption(error)
            if not isinstance(error, Exception):
                raise
            reason = str(error) if isinstance(error, NotNeeded | ShimError) else f"{type(error).__name__}: {error}"
            if isinstance(error, NotNeeded):
                return _Outcome(module, patch, "not needed", reason)
            if not isinstance(error, ShimError | AttributeError):
                return _Outcome(module, patch, "failed", reason)
            absent = shim.why_absent(module_name)
            return _Outcome(module, patch, "not needed" if absent else "unknown", absent or reason)
        return _Outcome(module, patch, "active")

    def _outcomes_of(self, shim: Shim) -> list[_Outcome]:
        return [outcome for name in shim.modules if (outcome := self._outcomes.get((shim.name, name)))]

    def _problem(self, shim: Shim, loaded: str = "") -> tuple[State, str] | None:
        """Return what keeps a shim from its job. Modules that are missing count within the `loaded` library, or all."""
        for outcome in self._outcomes_of(shim):
            if outcome.state in ("failed", "unknown"):
                return outcome.state, outcome.reason
        for name in shim.modules:
            library = _library_of(name)
            if loaded in ("", library) and exists(library) and not exists(name) and not shim.why_absent(name):
                return "unknown", f"this version has no {name}"
        return None

    def _problems(self, names: frozenset[str]) -> str:
        found = ((shim.name, self._problem(shim)) for shim in self._shims if shim.name in names)
        return "; ".join(f"{name} cannot apply: {problem[1]}" for name, problem in found if problem)

    def _state(self, shim: Shim) -> tuple[State, str]:
        if shim.name not in self._wanted:
            return "off", "left out by only or skip" if self._wanted else "ftsafe is not installed"
        if problem := self._problem(shim):
            return problem
        outcomes = self._outcomes_of(shim)
        if active := [outcome for outcome in outcomes if outcome.state == "active"]:
            return "active", "; ".join(note for outcome in active for note in outcome.patch.notes)
        for name in shim.modules:
            if (shim.name, name) not in self._outcomes and exists(name):
                return "waiting", f"{name} is not imported yet"
        if outcomes:
            return "not needed", outcomes[0].reason
        library = _library_of(shim.modules[0])
        return "not needed", shim.why_absent(shim.modules[0]) if exists(library) else f"{library} is not installed"


def _library_of(module_name: str) -> str:
    return module_name.partition(".")[0]
