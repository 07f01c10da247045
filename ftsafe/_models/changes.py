"""Lasting changes to a model, such as `load_state_dict`, `to` and `train`.

One has the modules that it is made on to itself, so it waits for the calls in flight, and later calls see all of it or
none. One that would change nothing, as the `eval()` before each request, only keeps other changes out.
"""

import re
from _thread import _count, get_ident
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from time import monotonic
from types import FrameType, FunctionType
from typing import Any

from torch.compiler import is_dynamo_compiling
from torch.nn import Module

from ftsafe._libraries import home_of_class, is_from_a_library
from ftsafe._models import facts
from ftsafe._models.blocks import Writer, versions_of
from ftsafe._models.calls import NOTHING, Call, models
from ftsafe._models.gate import inherited_calls
from ftsafe._models.model_claim import ModelClaim
from ftsafe._models.mutexes import WaitWithMutexes
from ftsafe._models.parts import forget_parts
from ftsafe._models.sole_use import renew_uses
from ftsafe._models.tree import Tree, is_pipeline, weights_of
from ftsafe._overrides.propagation import propagation_hooks
from ftsafe._patching.patch import Function, Patch
from ftsafe._patching.subclasses import wrap_in_subclasses
from ftsafe._process.interrupts import pass_on_interruption
from ftsafe._sync import stalls
from ftsafe._sync.claims import Claim, Wait
from ftsafe._sync.modes import Access
from ftsafe._sync.request import Stack, blocks, call_seeing, current
from ftsafe._sync.waits import graph
from ftsafe._torch.eager import never_compiled, stays_eager

TIMEOUT = 600
"""In seconds, as for `exclusive`."""
_OF_MODE = ("train", "eval")
_WITHOUT_KERNELS = (*_OF_MODE, "requires_grad_")


class _Everything(Access):
    """What a change needs is worked out only once another claim is about."""

    def __init__(self, tree: Tree, name: str, steady: list[Any]) -> None:
        self._tree, self._name, self._steady = tree, name, steady
        self.reads = self.writes = tree.ids
        self.is_read = False

    def complete(self) -> None:
        if self.writes is (tree := self._tree).ids:
            versions = versions_of(tree)
            for mode in self._steady:  # a request that holds a version steady, as `shared` does, may still change it
                mode.complete()
                versions -= mode.reads
            weights = () if self._name in _OF_MODE else weights_of(tree.modules)
            self.reads = self.writes = {*tree.everything(), *versions, *weights}


class _Change(Writer):
    is_inherited = True
    advice = "To choose how long a change may wait, make it inside ftsafe.exclusive(model, timeout=...)."

    def __init__(self, target: Any, name: str, tree: Tree, *, changes_nothing: bool) -> None:
        self.covers, self.name = {*tree.ids, *map(id, tree.owners)} if tree.owners else tree.ids, name
        own = [each for each in current() if isinstance(each, Claim) and each.lock is models]
        steady = [each.mode for each in own if each.thread == get_ident()]
        mode = Access(versions_of(tree)) if changes_nothing else _Everything(tree, name, steady)
        super().__init__(models, mode, f"{type(target).__name__}.{name}()")
        if not (changes_nothing or name in _WITHOUT_KERNELS):
            self.target, self.tree = target, tree
        self.timeout, self.deadline = TIMEOUT, monotonic() + TIMEOUT
        if own:  # a thread that a call has started is not thereby allowed to change the model under it
            self.strangers = tuple(each for each in inherited_calls() if each.thread != self.thread)

    def make_wait(self, claim: Claim, frame: FrameType) -> Wait:
        wait = (_WaitBetweenLayers if self.name in _OF_MODE else WaitWithMutexes)(claim, frame)
        wait.taken = []
        return wait

    def release(self) -> None:
        try:
            if self.is_open and not self.mode.is_read and self.name not in _WITHOUT_KERNELS:
                forget_parts(self.covers)
                renew_uses(self.covers)
        finally:
            super().release()
            self.covers, self.mode = set(), NOTHING


class _WaitBetweenLayers(WaitWithMutexes):
    """After the stall time, a change of mode waits only for the layers' calls of a method that may never end."""

    def sleep(self, seconds: float) -> None:
        claim, has_stalled = self.claim, monotonic() - self.began >= stalls.stall_time()
        # A loop that sets its mode as it starts may be what the calls in flight are waiting for.
        is_by_a_loop = any(
            getattr(each, "is_open_ended", False) and each.thread == claim.thread for each in claim.owned
        )
        with graph:
            for holder in [each for each in claim.blockers() if isinstance(each, ModelClaim)]:
                holder.lets_modes_change |= has_stalled and holder.may_be_endless
                is_waiting = holder.is_inside is not None or holder.thread in graph.waits
                claim.owned += (holder,) * (holder.lets_modes_change or (is_by_a_loop and is_waiting))
            if self.blocker in claim.owned:
                models.examine(claim)
        super().sleep(seconds)


@stays_eager
def _call_as_a_change(name: str, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    held: list[Claim] = []
    try:
        try:
            outside_calls = _begin(held, args[0], name, args[1:], kwargs)
            with _as_a_setting(args[0], name):
                if outside_calls is not None:
                    return call_seeing(outside_calls, function, args, kwargs)
                return function(*args, **kwargs)
        finally:
            _end(held)
    except BaseException as error:  # an interruption may have cut that short
        _end(held, error)
        raise


@never_compiled
def _as_a_setting(target: Any, name: str) -> AbstractContextManager[object]:
    return facts.settings[name](name, Tree(target).modules) if name in facts.settings else nullcontext()


@never_compiled
def _is_covered(target: Any) -> bool:
    """Inside a watched call, a change is that call's own write, which its barriers see.

    Not in one that may never end, since that would keep its turn.
    """
    key = id(target)
    for block in blocks.get():
        if type(block) is _Change and key in block.covers:
            return True
        is_watched = type(block) is Call and block.is_open and not block.is_open_ended
        if is_watched and key in block.parts.keys and block.thread == get_ident():  # type: ignore[attr-defined]
            return True
    return not (isinstance(target, Module) or is_pipeline(target))  # a mixin serves other classes too


@never_compiled
def _begin(held: list[Claim], target: Any, name: str, args: Any, kwargs: Any) -> Stack | None:
    """Return the blocks to make the change in, if that is to be out of the sight of a call's barriers."""
    tree = Tree(target)
    changes_nothing = partial(_changes_nothing, name, tree.modules, args, kwargs)
    if (_count() or models.holders) and changes_nothing():  # with nobody about, there is nothing to wait for
        held.append(claim := _Change(target, name, tree, changes_nothing=True))
        claim.acquire()
        if not changes_nothing():  # another change came in between
            claim.release()
    if not (held and held[0].is_open):
        held.append(claim := _Change(target, name, tree, changes_nothing=False))
        claim.acquire()
    stack = blocks.get()
    endless = [each for each in stack if type(each) is Call and each.is_open_ended]
    return tuple(each for each in stack if each not in endless) if endless else None


@never_compiled
def _end(held: list[Claim], error: BaseException | None = None) -> None:
    for claim in held:
        claim.release() if error is None else claim.abandon(error)


def _changes_nothing(name: str, modules: list[Module], args: Any, kwargs: Any) -> bool:
    try:
        return name in facts.is_so_already and facts.is_so_already[name](modules, *args, **kwargs)
    except Exception as error:  # the method itself says what is wrong with its arguments, or takes others
        pass_on_interruption(error)
        return False


def hold_changes(patch: Patch, base: type) -> None:
    """Wrap the methods that `facts.changes` names, in `base`, its subclasses and their mixins."""

    def choose(kind: type, name: str, method: FunctionType) -> Function | None:
        homes = (home_of_class(each) for each in kind.__mro__ if name in vars(each))
        libraries = {"torch", *(home.partition(".")[0] for home in homes if is_from_a_library(home))}
        if any(re.fullmatch(facts.changes.get(library, ""), name) for library in libraries):
            return _as_a_change(name, method)
        return None

    patch.on_undo(propagation_hooks.use())
    wrap_in_subclasses(patch, base, choose, (object,), by_name=True, mark=stays_eager, purpose=" changes")


def hold_change_of_argument(patch: Patch, owner: object, *functions: str) -> None:
    """The same for functions that change their first argument. Those that this release lacks are passed over."""
    for name in filter(partial(hasattr, owner), functions):
        patch.redirect(owner, name, partial(_as_a_change, name))


def _as_a_change(name: str, function: Function) -> Function:
    @stays_eager
    def change(*args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() or not args or _is_covered(args[0]):
            return function(*args, **kwargs)
        return _call_as_a_change(name, function, args, kwargs)

    return change
