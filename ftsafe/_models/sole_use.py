"""Modules that only one thread has called. Their calls hold the model lock too, but are not watched.

Such a call covers the modules below its own that are nobody else's. A module that a second thread calls is shared from
then on, and its calls pass the gate. A call that was in flight by then counts as a reader or a writer by the coarse
scan.
"""

from _thread import _count, get_ident
from collections.abc import Callable, Collection, Set
from functools import partial
from types import FrameType
from typing import Any
from weakref import ref

from torch.nn import Module

from ftsafe._libraries import home_of_class
from ftsafe._models import stream_order
from ftsafe._models.blocks import versions_of
from ftsafe._models.calls import NOTHING, models
from ftsafe._models.gate import call_for
from ftsafe._models.interceptors import is_intercepted
from ftsafe._models.likely_writes import likely_writes, locks_in, may_wait
from ftsafe._models.model_claim import ModelClaim, WaitOfACall
from ftsafe._models.parts import Parts
from ftsafe._models.readers import names_read
from ftsafe._models.tree import Tree, weights_of
from ftsafe._sync.claims import Claim, Wait
from ftsafe._sync.modes import Access
from ftsafe._sync.request import blocks
from ftsafe._torch import names
from ftsafe._torch.cuda import may_have_streams
from ftsafe._torch.eager import never_compiled

_NOBODY: Any = frozenset()
_MOST_LISTED = 64
"""Of a plain list's items. The calls of other modules take claims of their own."""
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

    def _modules(self) -> list[Module]:
        return [module for key in self.inside if (use := _uses.get(key)) and (module := use.module()) is not None]

    def complete(self) -> None:
        if not self.is_complete and (module := self.module()) is not None:
            own = self._modules()
            self.reads = {*self.inside, *weights_of(own), *versions_of(Tree(*own))}
            if _has_code_of_its_own(own):
                self.reasons = likely_writes(module, Parts(self.module), self.entry)
            self.writes, self.is_complete = self.inside if self.reasons else _NOBODY, True

    def is_worth_watching(self, threads: int) -> bool:
        """Say whether the scan could make this call keep others out for nothing, or hide a wait for another thread.

        A store is most likely to meet another request just after threads have started, and then the call is watched.
        """
        if self._needs is None and (module := self.module()) is not None:
            self._needs = False, False
            if _has_code_of_its_own(self._modules()):
                parts = Parts(self.module)
                stores = likely_writes(module, parts, self.entry, only_if_read=False)
                self._needs = bool(stores), bool(locks_in(module, parts, self.entry)) or may_wait(module, self.entry)
        may_store, waits = self._needs or (False, False)
        is_news, self.threads = threads > self.threads, 0 if waits else threads
        return waits or (may_store and is_news)


class SoleCall(ModelClaim):
    __slots__ = ("inside", "target")

    mode: Any

    def __init__(self, target: Module, mode: _Mode) -> None:
        self.target, self.inside = target, _NOBODY
        Claim.__init__(self, models, mode, mode.what)

    def modules(self) -> Collection[int]:
        return getattr(self.mode, "inside", ())

    def names_read(self) -> Set[str]:
        mode = self.mode
        if not isinstance(mode, _Mode) or (module := mode.module()) is None:  # it has ended
            return frozenset()
        return names_read(Parts(ref(module)), [mode.entry], frozenset())

    def make_wait(self, claim: Claim, frame: FrameType) -> Wait:
        return WaitOfACall(claim, frame, self, [])

    @property
    def advice(self) -> str:  # type: ignore[override]
        reasons = "; ".join(getattr(self.mode, "reasons", ())[:3])
        remedy = "Give the model to ftsafe.share() before threads start."
        return reasons and f"That call began before the model was shared, and it may write: {reasons}. {remedy}"

    @never_compiled
    def begin(self) -> None:
        self.acquire()
        if may_have_streams():
            self.streams = stream_order.begin(self.target, self.mode)
        if not self.may_be_endless:
            self.inside = self.mode.inside

    @never_compiled
    def end(self, *, has_returned: bool) -> None:
        self.inside = _NOBODY
        try:
            if may_have_streams() and self.is_open:
                stream_order.end(self.target, self.mode, self.streams or ())
        finally:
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
        state = module.__dict__.copy()
        lists = (each[:_MOST_LISTED] for each in state.values() if type(each) in (list, tuple))  # as in `Compose`
        children = dict(list(state.get(names.CHILDREN, {}).items()))  # a scripted module's table is no dict
        for child in (*children.values(), *(item for each in lists for item in each)):
            if not issubclass(type(child), Module) or id(child) in inside:
                continue
            use = _uses.get(id(child)) or _first_use(child, thread)
            if all(each() is not root for each in use.roots):  # first, so that whoever shares it later finds this root
                use.roots = [*(each for each in use.roots if each() is not None), reference]
            if use.thread == thread:
                inside.add(id(child))
                pending.append(child)
            elif use.thread is not None:
                mark_shared(child)
    return inside


def _has_code_of_its_own(modules: list[Module]) -> bool:
    """What torch's own layers store is meant to outlive a call, so the scan would find nothing in them."""
    additions = ("forward", *names.FORWARD_HOOKS)
    return any(
        not home_of_class(type(each)).startswith("torch.nn.") or any(map(each.__dict__.get, additions))
        for each in modules
    )
