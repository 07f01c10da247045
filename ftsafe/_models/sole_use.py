"""Modules that only one thread has called. Their calls hold the model lock too, but are not watched.

Such a call covers the modules below its own that are nobody else's. A module that a second thread calls is shared from
then on, and its calls pass the gate. A call that was in flight by then counts as a reader or a writer by the coarse
scan.
"""

from _thread import _count, get_ident
from collections.abc import Callable, Set
from functools import cache, partial
from typing import Any
from weakref import ref

from torch.nn import Module

from ftsafe._code.reach import Store, reach, uses
from ftsafe._libraries import home_of_class, is_third_party
from ftsafe._models import facts
from ftsafe._models.blocks import versions_of
from ftsafe._models.calls import NOTHING, ModelClaim, models
from ftsafe._models.exemptions import names_read
from ftsafe._models.gate import call_for
from ftsafe._models.history import histories
from ftsafe._models.interceptors import is_intercepted
from ftsafe._models.parts import Parts
from ftsafe._models.scan import possible_writes
from ftsafe._models.tree import Tree, weights_of
from ftsafe._models.watching import OWN, functions_behind
from ftsafe._sync.claims import Claim
from ftsafe._sync.modes import Access
from ftsafe._sync.request import blocks
from ftsafe._torch import names
from ftsafe._torch.eager import never_compiled

_NOBODY: Any = frozenset()
_READ_BY_TORCH = frozenset({*vars(Module()), *dir(Module), "weights", "*"})
_get_blocks = blocks.get


class _Use:
    __slots__ = ("modes", "module", "roots", "thread")

    def __init__(self, module: Module, thread: int | None) -> None:
        self.module = ref(module, partial(_forget, _uses, id(module)))
        self.thread = thread
        """The one that has called it, or None once it is shared."""
        self.modes: dict[str, _Mode] = {}
        """By method."""
        self.roots: list[ref[Module]] = []
        """The modules whose calls have covered it."""


_uses: dict[int, _Use] = {}


class _Mode(Access):
    """It is listed among the writers, since only another claim's arrival makes it worth finding out."""

    def __init__(self, module: Module, entry: str, inside: Set[int]) -> None:
        self.module, self.entry, self.inside = ref(module), entry, inside
        self.what = f"{type(module).__name__}.{entry}()"
        self.reads, self.writes, self.is_read = inside, _NOBODY, False
        self.is_complete = self.is_stale = False
        self.threads = 0
        """How many other threads there were at the last call."""
        self.reasons: list[str] = []
        self._needs: tuple[bool, bool] | None = None

    def only_reads(self) -> bool:
        return not self.writes

    def complete(self) -> None:
        if not self.is_complete and (module := self.module()) is not None:
            tree = Tree(module)
            own = [each for each in tree.modules if id(each) in self.inside]
            self.reads = {*self.inside, *weights_of(own), *versions_of(tree)}
            if _has_code_of_its_own(own):
                self.reasons = _possible_writes(module, Parts(self.module), self.entry, only_if_read=True)
            self.writes, self.is_complete = self.inside if self.reasons else _NOBODY, True

    def is_worth_watching(self, threads: int) -> bool:
        """Say whether the scan could make this call keep others out for nothing, or hide a wait for a mutex.

        A store is most likely to meet another request just after threads have started, and then the call is watched.
        """
        if self._needs is None and (module := self.module()) is not None:
            self._needs = False, False
            if _has_code_of_its_own([each for each in Tree(module).modules if id(each) in self.inside]):
                parts = Parts(self.module)
                stores = _possible_writes(module, parts, self.entry, only_if_read=False)
                self._needs = bool(stores), bool(_locks_in(module, parts, self.entry))
        may_store, takes_a_lock = self._needs or (False, False)
        is_news, self.threads = threads > self.threads, 0 if takes_a_lock else threads
        return takes_a_lock or (may_store and is_news)


class SoleCall(ModelClaim):
    __slots__ = ("inside", "target")

    mode: Any

    def __init__(self, target: Module, mode: _Mode) -> None:
        self.target, self.inside = target, _NOBODY
        Claim.__init__(self, models, mode, mode.what)

    @property
    def advice(self) -> str:  # type: ignore[override]
        reasons = "; ".join(getattr(self.mode, "reasons", ())[:3])
        remedy = "Give the model to ftsafe.share() before threads start."
        return reasons and f"That call began before the model was shared, and it may write: {reasons}. {remedy}"

    @never_compiled
    def begin(self) -> None:
        self.acquire()
        if not self.may_be_endless:
            self.inside = self.mode.inside

    @never_compiled
    def end(self, *, has_returned: bool) -> None:
        self.inside = _NOBODY
        self.release()
        self.target, self.mode = None, NOTHING  # a context may list the claim for long

    @never_compiled
    def abandon(self, error: BaseException) -> None:
        super().abandon(error)
        self.end(has_returned=False)


def claim_for(module: Module, entry: str, args: Any, options: Any, *, lasts: bool = False) -> ModelClaim | None:
    """Return the claim that a call of any module needs, if it needs one. One that `lasts` may never end."""
    thread, key = get_ident(), id(module)
    if not lasts:
        for block in _get_blocks():
            if key in block.inside and block.thread == thread:
                return None
    use = _uses.get(key) or _first_use(module, thread)
    if use.thread == thread:
        if (mode := use.modes.get(entry)) is None or mode.is_stale:
            mode = use.modes[entry] = _Mode(module, entry, _claim_tree(module, thread))
        # A method that goes on for long will meet whatever threads start meanwhile.
        threads = _count() + (mode.threads + 1 if lasts else 0)
        if threads <= mode.threads or not mode.is_worth_watching(threads):
            return SoleCall(module, mode)
    elif use.thread is not None:
        mark_shared(module)
    return call_for(module, entry, args, options, lasts=lasts)


def mark_shared(module: Module) -> None:
    use = _uses.get(id(module)) or _first_use(module, None)
    use.thread = None
    _renew(use)


def renew_uses(keys: Set[int]) -> None:
    """These modules have been changed."""
    for key in keys:
        if (use := _uses.get(key)) is not None:
            _renew(use)


def _first_use(module: Module, thread: int | None) -> _Use:
    return _uses.setdefault(id(module), _Use(module, None if is_intercepted(module) else thread))


def _renew(use: _Use, uses: dict[int, _Use] = _uses) -> None:
    """Have later calls that covered the module look at their trees again, and those in flight be scanned again."""
    for root in (use, *(uses.get(id(each())) for each in use.roots.copy())):
        for mode in list(root.modes.values()) if root else ():
            mode.is_stale, mode.is_complete = True, False


def _forget(uses: dict[int, _Use], key: int, _: object, renew: Callable[[_Use], None] = _renew) -> None:
    """Its id may pass to another module. The arguments stand for globals, which may have gone by now."""
    if (use := uses.pop(key, None)) is not None and use.roots:
        renew(use)


def _claim_tree(root: Module, thread: int) -> Set[int]:
    """Make the modules below `root` this thread's, and return their ids. Those that another has used become shared."""
    inside, pending, reference = {id(root)}, [root], ref(root)
    for module in pending:
        for child in list(module.__dict__.get(names.CHILDREN, {}).values()):
            if child is None or id(child) in inside:
                continue
            use = _uses.get(id(child)) or _first_use(child, thread)
            if reference not in use.roots:  # first, so that whoever shares it from now on finds this root
                use.roots = [*(each for each in use.roots if each() is not None), reference]
            if use.thread == thread:
                inside.add(id(child))
                pending.append(child)
            elif use.thread is not None:
                mark_shared(child)
    return inside


def _has_code_of_its_own(modules: list[Module]) -> bool:
    """What torch's own layers store is meant to outlive a call, so the scan would find nothing in them."""
    return any(
        not home_of_class(type(each)).startswith("torch.nn.") or any(map(each.__dict__.get, names.FORWARD_HOOKS))
        for each in modules
    )


def _possible_writes(module: Module, parts: Parts, entry: str, *, only_if_read: bool) -> list[str]:
    @cache
    def read() -> set[str]:
        known = getattr(histories.get(module), "signatures", {})
        entries = {entry, *(each.entry for each in list(known.values()))}
        return names_read(parts, entries, _locks_in(module, parts, entry))

    def matters(store: Store) -> bool:
        is_own_attribute = is_third_party(store.module) and len(store.path) == 1 and not store.is_in_place
        if only_if_read and is_own_attribute and store.path[0] not in _READ_BY_TORCH:
            return not read().isdisjoint(("*", *store.path))
        return True

    reasons = [*possible_writes(module, parts, entry, {}, with_rare=True, matters=matters)]
    name, found = f"{type(module).__name__}.{entry}()", reach(type(module), entry)
    if found.is_passed_on and is_third_party(home_of_class(type(module))):
        reasons.append(f"{name} gives the model to other code")
    reasons += [f"{name} calls {path[-1]}()" for path, _ in found.calls if path and facts.is_a_change(path[-1])]
    for function in (each for held in list(parts.functions.values()) for each in functions_behind(held())):
        code = function.__code__
        layer = [each for each in code.co_varnames[: code.co_argcount] if each != "self"][:1]
        if layer and not str(function.__module__).startswith(OWN) and uses(code, layer[0]).stores:
            reasons.append(f"{code.co_qualname}() stores on what it is given")
    return reasons


def _locks_in(module: Module, parts: Parts, entry: str) -> frozenset[str]:
    kinds = (kind for each in parts.own_classes.copy() if (kind := each()) and is_third_party(home_of_class(kind)))
    return reach(type(module), entry).locks.union(*(reach(kind, "forward").locks for kind in kinds))
