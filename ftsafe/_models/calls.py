"""A call's way through the model lock.

One lock serves every model, because models overlap: they nest, and share layers and configs. A claim's mode is its
access set, which it gets all at once, so there is no order of locks to get wrong. Work that a call hands to another
thread counts as a part of it.

A call gets the access that its code and the earlier calls of its kind suggest. If it then comes to a store that this
does not cover, a barrier stops it there until it has the model to itself.

The lock stays outside compiled code. Under `torch.compile(model)` it is taken eagerly around the compiled forward;
traced as a part of a larger compiled function, it is left out.
"""

from _thread import get_ident
from collections.abc import Callable, Generator, Sequence, Set
from inspect import GEN_CREATED, getgeneratorstate
from time import monotonic
from types import GeneratorType
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from ftsafe._errors import log, warn_and_go_on
from ftsafe._models import barriers
from ftsafe._models.access_sets import Odds, Prediction, Tree, access_of_call, predict, tree_of_call
from ftsafe._models.conditions import may_write
from ftsafe._models.history import History, Kind, Write, histories
from ftsafe._models.lasting import warn_if_state_lasts
from ftsafe._models.state import ATOMS, State, picture
from ftsafe._overrides.propagation import LOAN
from ftsafe._process.fork import after_fork
from ftsafe._sync import request, stalls
from ftsafe._sync.generators import follow_generator
from ftsafe._sync.head_starts import give_way
from ftsafe._sync.lock import Claim, Lock
from ftsafe._sync.modes import Access
from ftsafe._sync.upgrades import upgrade
from ftsafe._torch.eager import never_compiled, stays_eager
from ftsafe._torch.hook_lock import hook_lock

ACCESS_SET_LIFETIME = 0.5
"""For how many seconds like calls may share one access set. It bounds how long a prediction overlooks a change that
no barrier has seen."""
_SECONDS_BETWEEN_LOOKS = 0.05
_PICTURES_TO_BE_SURE = 3
_MOST_VAIN_WALKS = 8

models = Lock("the model")
NOTHING = Access()
_NOBODY: Set[int] = frozenset()
_get_blocks = request.blocks.get
never_compiled(is_dynamo_compiling)


def state_of(target: Any, history: History) -> State:
    state = history.state
    return state if state is not None and state.made_in is State.version else _walk(target, history)


def _walk(target: Any, history: History) -> State:
    before, state = history.state, State(target)
    if before is None or (before.classes, before.harmless) != (state.classes, state.harmless):
        history.start_afresh()
    history.state = state
    return state


def reasons_to_wait(tree: Tree, target: Any, state: State, kind: Kind, options: dict[str, Any]) -> list[Prediction]:
    """Return why a call must run alone from its start."""
    is_blind = kind.is_compiled or not barriers.are_available()
    least = Odds.RARE if is_blind else Odds.POSSIBLE if kind.is_new else Odds.CERTAIN
    found = predict(tree, target, kind.entry, options, has_helpers=state.is_foreign and least < Odds.CERTAIN)
    predicted = [each for each in found if each.odds >= least and state.harmless.isdisjoint(each.path)]
    return [*predicted, *(Prediction(write, Odds.POSSIBLE) for write in kind.writes)]


class _Assessed(Access):
    def __init__(self, tree: Tree, state: State, reasons: list[Prediction]) -> None:
        self.reasons = tuple(each.write for each in reasons)
        self.is_certain = any(each.odds is Odds.CERTAIN for each in reasons)
        access = access_of_call(tree, state.objects, self.reasons)
        super().__init__(access.reads, access.writes)


class _Deferred(Access):
    """An access set that is worked out only once a second request is inside some model."""

    reads = writes = frozenset()
    is_read = False

    def __init__(self, target: Any, state: State, kind: Kind, args: Any, options: dict[str, Any]) -> None:
        self.target = target
        self.state = state
        self.kind = kind
        self.args = args
        self.options = options
        self.found: _Assessed | None = None

    def resolved(self) -> _Assessed:
        return self.found or self.assess()

    def assess(self) -> _Assessed:
        options = dict(self.options)
        for argument in self.args:
            if type(argument).__name__.endswith("GenerationConfig"):
                options["generation_config"] = argument
        # Walking modules that another thread is running costs a small model several percent, in contended
        # reference counts. So take over what a like call has just found.
        kind, now = self.kind, monotonic()
        likeness = (kind.version, State.settings, self.state, *(_likeness(*option) for option in options.items()))
        if (last := kind.assessed) and last[0] == likeness and now < last[1]:
            found: _Assessed = last[2]
        else:
            tree = tree_of_call(self.target, options)
            if not tree.hooks and "assistant_model" not in options and not tree.ids <= self.state.modules:
                self.state = _walk(self.target, histories[self.target])  # it has gained a layer unseen
            found = _Assessed(tree, self.state, reasons_to_wait(tree, self.target, self.state, kind, options))
            kind.assessed = likeness, now + ACCESS_SET_LIFETIME, found
        self.found = found
        return found


def _likeness(name: str, value: object) -> object:
    """Return something that is equal for two options only if they are sure to lead to the same prediction."""
    kind = type(value)
    return name if kind is torch.Tensor else (name, kind, value) if kind in ATOMS else object()


class Call(barriers.Watched):
    """One call of a shared object, from `begin` to `end`. A call that an outer one covers gets none of its own."""

    __slots__ = ("_access", "_is_first", "history", "inside", "is_nested", "kind", "own_values", "state", "target")

    is_inherited = True
    inside: Set[int]
    """The ids of the objects whose calls this one covers."""
    own_values: dict[int, dict[str, Any]] | None
    """For shims that give each call its own value of an attribute."""
    has_company = False
    """It and another call went on together before the first had shown what it writes."""
    _access: _Deferred | None
    _is_too_late = False
    _next_look = 0.0
    _picture: dict[int, object] | None = None
    _turns: tuple[Write, ...] = ()
    _news: Sequence[str] = ()
    _has_walked = False
    _settings: object = None
    _written: Set[object] = _NOBODY

    def __init__(self, target: Any, entry: str, args: Any, options: dict[str, Any], is_nested: bool = False) -> None:
        self.target, self.is_nested, self.inside = target, is_nested, _NOBODY
        self._is_first, self.own_values = False, None
        self.history = history = histories.by_id.get(id(target)) or histories[target]
        self.state = state = state_of(target, history)
        self.kind = kind = (not options and history.kinds.get(entry)) or history.kind_of(entry, options)
        self._access = access = _Deferred(target, state, kind, args, options)
        Claim.__init__(self, models, access, kind.what)

    @never_compiled
    def begin(self) -> None:
        """Call `end` afterwards, even if this raises."""
        access, kind = self._access, self.kind
        assert access is not None
        if not self.is_nested and (self.history.first_calls or (kind.is_new and self.state.is_foreign)):
            self._give_a_head_start()
        version, settings = kind.version, State.settings
        if models.holders and not self.is_nested:
            self.mode = access.resolved()  # a known reader needs no mutex
        self.acquire()
        while version is not kind.version or settings is not State.settings:  # others have taught us more meanwhile
            version, settings, held = kind.version, State.settings, access.found
            self.state = access.state = state_of(self.target, self.history)
            fresh = held and access.assess()
            if held and fresh and (fresh.reads, fresh.writes) != (held.reads, held.writes):
                self.release()
                self.mode = fresh
                self.acquire()
        self.inside = self.state.objects if barriers.are_available() and not kind.is_compiled else _NOBODY
        if kind.is_new or 0 < kind.unseen_writes < _PICTURES_TO_BE_SURE:
            self._begin_as_first()
        elif self.history.first_calls:
            self.history.first_calls.pop(self, None)

    @never_compiled
    def end(self, *, has_returned: bool) -> None:
        access = self._access
        try:
            if self.is_open and (self._is_first or self._turns or self.kind.writes or (access and access.found)):
                self._learn(has_returned)
        finally:
            if self._is_first or self.history.first_calls:
                barriers.first_calls.pop(self, None)
                self.history.first_calls.pop(self, None)
            self.inside = _NOBODY
            self.release()
            # A context may list the claim for long, and must not keep the model alive.
            self.mode, self._access, self.target, self.own_values = NOTHING, None, None, None
        if self._news:
            log("turns", f"{self.what} takes turns: {'; '.join(self._news)}")
        if self._is_too_late:
            warn_and_go_on(
                f"{self.what} changes its object in code that cannot be watched, and did so only after another call "
                "had joined its first one, so their results may be wrong. Later calls take turns. Make one call before "
                "other threads start."
            )
        if self.stored and self.has_written and has_returned and self.history.is_shared:
            warn_if_state_lasts(self.history, self.kind.entry, self.stored)

    def _give_a_head_start(self) -> None:
        """Let a first call show whether it writes in C."""
        calls, began = self.history.first_calls, monotonic()
        if self.kind.is_new:
            calls[self] = None
        for first in list(calls):
            if first is self:
                return
            if first in calls and first.kind.is_new:
                give_way(first.thread, first.is_worth_waiting_for, began)
            if first in calls and first.is_open and not first.look_for_unseen_writes():
                first.has_company = self.has_company = True
            calls.pop(first, None)

    def is_worth_waiting_for(self) -> bool:
        """A first call that is not computing may be waiting for the one that asks."""
        if self not in self.history.first_calls or not self.kind.is_new:
            return False
        if not self.is_open or monotonic() < self._next_look:
            return True
        self._next_look = monotonic() + _SECONDS_BETWEEN_LOOKS  # one waiter looks for all: a look stops every thread
        return stalls.is_running(self.thread)

    def _begin_as_first(self) -> None:
        self._is_first = True
        barriers.watch(self, (self.kind.entry, self.state.is_foreign and self.kind.flags))
        if self.state.is_foreign:
            self._settings = State.settings
            self._picture = picture(self.target, self.state.harmless)

    def look_for_unseen_writes(self) -> bool:
        """Compare the object with how this call found it, unless something else explains a difference."""
        before, target = self._picture, self.target
        if before is None or target is None or self.has_written or self._settings is not State.settings:
            return False
        now = picture(target, self.state.harmless)
        changed = [key for key in now.keys() & before.keys() - self.excused if now[key] != before[key]]
        if changed:
            name = self.state.name_of(changed[0])
            self.kind.wrote(Write(f"{self.what} changes {name} in code that cannot be watched", reaches_config=True))
        return bool(changed)

    def _learn(self, has_returned: bool) -> None:
        kind, found = self.kind, self._access and self._access.found
        has_unseen_writes = self.look_for_unseen_writes()
        if reasons := (*self._turns, *(found.reasons if found else ()), *kind.writes):
            self._news = kind.count_turn(reasons)
        if has_unseen_writes:
            self._is_too_late = self.has_company and not kind.unseen_writes and not (found and found.reasons)
            kind.unseen_writes += 1
        elif has_returned and not self.has_written and kind.unseen_writes < _PICTURES_TO_BE_SURE:
            kind.only_read()
        if kind.is_new and has_returned and self._is_first:
            kind.is_new, kind.version = False, object()

    def before_write(self, write: Write, *, is_rare: bool) -> None:
        if (access := self._access) is None:
            return
        self._picture = None
        self._turns = self._turns or (write,)
        if not is_rare:
            self.has_written = True
            # If its options were known to make it write, that says nothing about the others of its kind.
            if self.kind.writes or not access.resolved().is_certain:
                self.kind.wrote(write)
        state = self.state
        wanted = {id(access.target), *write.objects}
        if write.reaches_modules or write.reaches_config:
            wanted |= state.modules | (state.configs if write.reaches_config else _NOBODY)
        self._hold(wanted)

    def before_compiled_code(self) -> None:
        if not self.kind.is_compiled and (access := self._access):
            self.kind.is_compiled, self.kind.version = True, object()
            self._hold(_Deferred(self.target, self.state, self.kind, access.args, access.options).assess().writes)

    def _hold(self, wanted: Set[object]) -> None:
        held = self.mode.writes if isinstance(self.mode, _Assessed) else _NOBODY
        if not (wanted <= held or wanted <= self._written):
            with hook_lock.set_aside():
                upgrade(self, Access(wanted, wanted))
            self._written = self._written | wanted

    def walk_again(self) -> bool:
        history, state, target = self.history, self.state, self.target
        is_due = history.vain_walks < _MOST_VAIN_WALKS or monotonic() - state.made_at > 1000 * state.seconds
        if self._has_walked or target is None or not is_due:
            return False
        self._has_walked = True
        history.vain_walks += 1
        self.state = _walk(target, history)
        if self.state.classes != state.classes:
            self._is_first = True
            barriers.watch(self, self.kind.entry)
        return True

    def covers(self, inner: Any, options: dict[str, Any]) -> bool:
        """Say whether a forward of `inner` needs no more than this call has, or will get from a barrier."""
        if id(inner) in self.inside:
            return True
        if (access := self._access) is None:
            return False
        if may_write(options):
            return id(inner) in access.resolved().writes
        return id(inner) in self.state.modules


@never_compiled
def is_covered(target: Any) -> bool:
    """Say, quickly, whether a call of `target` is a part of the call that this thread is in."""
    stack: Any = _get_blocks()
    return bool(stack) and type(top := stack[0]) is Call and id(target) in top.inside and top.thread == get_ident()


def outermost_call_with(target: Any) -> Call | None:
    for block in reversed(_get_blocks()):
        if type(block) is Call and block.is_open and id(target) in block.state.objects:
            return block
    return None


@never_compiled
def _call_for(target: Any, entry: str, args: Any, options: dict[str, Any]) -> Call | None:
    """Return the claim that a call needs, if any."""
    for outer in _get_blocks():
        if outer.is_open and isinstance(outer, Claim) and outer.lock is models:
            break
    else:
        return Call(target, entry, args, options)
    is_own = outer.thread == get_ident()
    if is_own and type(outer) is Call and entry == "forward" and outer.covers(target, options):
        return None
    call = Call(target, entry, args, options, is_nested=True)
    if not is_own and type(outer) is Call:
        # Handed off. A call of a layer is a part of the caller's work, but a call of the whole model is a new request.
        stack = request.current()
        calls = [block for block in stack[: stack.index(LOAN) if LOAN in stack else None] if type(block) is Call]
        for position, above in enumerate(calls):
            if above.target is target:
                call.strangers = tuple(calls[: position + 1])
    return call


@stays_eager
def call_locked(target: Any, entry: str, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """Return `function(target, *args, **kwargs)`, called under the lock as `target`'s method `entry`."""
    call = None if is_dynamo_compiling() else _call_for(target, entry, args, kwargs)
    if call is None:
        return function(target, *args, **kwargs)
    has_returned = False
    try:
        call.begin()
        result = function(target, *args, **kwargs)
        has_returned = True
    finally:
        call.end(has_returned=has_returned)
    if type(result) is GeneratorType and getgeneratorstate(result) == GEN_CREATED:  # its work is still to come
        return generate_locked(target, entry, lambda *_, **__: result, (), {"iterating": True})
    return result


class _ForAGenerator:
    @never_compiled
    def __init__(self, call: Call) -> None:
        self._call = call

    @never_compiled
    def __enter__(self) -> None:
        try:
            self._call.begin()
            follow_generator(self._call)
        except BaseException:
            self._call.end(has_returned=False)
            raise

    @never_compiled
    def __exit__(self, error: object, *_: object) -> None:
        self._call.end(has_returned=error in (None, GeneratorExit))


@stays_eager
def generate_locked(
    target: Any, entry: str, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]
) -> Generator[Any, Any, Any]:
    """`call_locked` for a generator, whose call lasts from its first step until it ends or is closed."""
    call = None if is_dynamo_compiling() else _call_for(target, entry, args, kwargs)
    if call is None:
        return (yield from function(target, *args, **kwargs))
    with _ForAGenerator(call):
        return (yield from function(target, *args, **kwargs))


@after_fork
def _forget_first_calls() -> None:
    for history in list(histories.by_id.values()):
        history.first_calls = {}
