"""A call's claim on the model lock.

One lock serves every model, because models overlap: they nest, and share layers and configs. A call has shared access
to its object's parts from the start, and gets exclusive access to one just before it changes it. Work that it hands to
another thread counts as a part of it.
"""

from _thread import get_ident
from collections.abc import Callable, Collection, Iterator, Sequence, Set
from functools import partial
from time import monotonic, thread_time
from types import FrameType
from typing import Any

from torch.nn import Module

from ftsafe._code.resolver import class_attribute
from ftsafe._errors import log, warn_and_go_on
from ftsafe._libraries import home_of_class, is_third_party
from ftsafe._models import backstop, facts, stream_order, watching
from ftsafe._models.history import histories
from ftsafe._models.lasting import warn_if_state_lasts
from ftsafe._models.likely_writes import likely_writes
from ftsafe._models.model_claim import ModelClaim, WaitOfACall
from ftsafe._models.mutexes import Taken
from ftsafe._models.notes import Notes
from ftsafe._models.parts import Parts, parts_of
from ftsafe._models.readers import names_read
from ftsafe._models.scan import possible_writes, scripted_writes
from ftsafe._models.tree import Tree
from ftsafe._process.fork import LeafLock
from ftsafe._sync.claims import Wait
from ftsafe._sync.lock import Claim, Lock
from ftsafe._sync.modes import Access
from ftsafe._sync.request import blocks
from ftsafe._sync.upgrades import upgrade
from ftsafe._sync.waits import graph
from ftsafe._torch import names
from ftsafe._torch.cuda import may_have_streams
from ftsafe._torch.eager import never_compiled
from ftsafe._torch.hook_lock import hook_lock

_REMEDY = (
    "If calls may share that, say so with ftsafe.share(model, harmless=[...]). If not, keep it in a local variable, or "
    "give each thread its own model with ftsafe.per_thread(model)."
)
_UNSEEN = (
    "{call} changes {name} in code that cannot be watched, and another call ran beside it, so their results may be "
    "wrong. Later calls take turns. Make one call before other threads start."
)
_MOST_TRIES, _FEW_WRITES = 3, 8
_FIRST_BUDGET, _LEAST_OVERHEAD = 0.02, 0.001
"""In seconds spent in barriers: when a call first considers going unwatched, and when the next one starts so."""
_MOST_THREADS_PER_CORE = 4
"""How busy a machine may be for a hot loop to be told. Beyond that, a call that uses little CPU counts as asleep."""

_ENTRIES = ("call_locked", "generate_locked", "_call_any_module")
"""The functions whose frames mark the start of a call."""
running_methods: dict[FrameType, Any] = {}
"""The frames of modules' own methods. Each marks the start of a call too, if its record has a `claim`."""
models = Lock("the model")
NOTHING = Access()
_NOBODY: Any = frozenset()
_widening = LeafLock()


class _Turn(Access):
    """The mode of a call that writes. What it writes only grows."""

    def __init__(self, parts: Parts, writes: Set[object]) -> None:
        self.parts, self.reads, self.writes, self.is_read = parts, parts.keys, set(writes), False

    def complete(self) -> None:
        self.parts.complete()


class Call(ModelClaim):
    """One call of a shared object, from `begin` to `end`. A call that an outer one covers gets none of its own."""

    __slots__ = ("arguments", "history", "inside", "mutexes", "options", "overhead", "parts", "signature", "target")

    mode: Access
    parts: Parts
    own_values: dict[int, dict[str, Any]] | None = None
    """For shims that give each call its own value of an attribute."""
    is_unwatched = False
    """It has all of its object to itself, and so does without barriers."""
    notes: Notes | None = None
    has_looked = False
    """It has had its second look for new parts, and is inside no other call. So what its parts lack is no part."""
    needs_no_judging: Set[object] = _NOBODY
    """Once it is plain that the call writes a lot, all that it has to itself."""
    budget = _FIRST_BUDGET
    _began_alone = _is_blind = _is_precaution = False
    _versions: tuple[object, backstop.Versions] | None = None
    _cpu_began: float | None = None

    def __init__(self, target: Any, entry: str, arguments: Any, options: dict[str, Any], outer: "Call | None") -> None:
        self.target, self.arguments, self.options, self.inside, self.overhead = target, arguments, options, _NOBODY, 0.0
        self.mutexes: list[Taken] = [] if outer is None else outer.mutexes
        self.history = history = histories.by_id.get(id(target)) or histories[target]
        self.signature = (not options and history.signatures.get(entry)) or history.signature_of(entry, options)
        Claim.__init__(self, models, NOTHING, self.signature.what)

    def make_wait(self, claim: Claim, frame: FrameType) -> Wait:
        return WaitOfACall(claim, frame, self, self.mutexes)

    def modules(self) -> Collection[int]:
        return self.parts.modules

    def names_read(self) -> Set[str]:
        derived, entry = self.parts.derived, self.signature.entry
        if (found := derived.get(key := (names_read, entry))) is None:
            found = derived[key] = names_read(self.parts, [entry], frozenset())
        return found

    def take_notes(self) -> Notes:
        notes: Notes = self.notes or vars(self).setdefault("notes", Notes())
        return notes

    def clears(self, value: object) -> bool:
        """Say, quickly, whether the call may go on to change `value`. If not, the change has to be judged."""
        if id(value) in self.needs_no_judging and (notes := self.notes):
            notes.repeated.add(id(value))
            return True
        return self.has_looked and self.parts.lacks(value)

    def has_cleared(self, value: object) -> bool:
        return (notes := self.notes) is not None and id(value) in notes.temporaries

    def note_temporary(self, value: object) -> None:
        """Remember that `value` is no part. That keeps it alive, so it is done only in a loop, and for a few."""
        if self.overhead > _LEAST_OVERHEAD and self.has_looked and (notes := self.notes):
            notes.temporaries = {**dict([*notes.temporaries.items()][-3:]), id(value): value}

    @never_compiled
    def begin(self) -> None:
        history, signature, tries = self.history, self.signature, _MOST_TRIES
        while True:
            parts, holds = history.parts, signature.holds
            if parts is not None and parts.may_hide_a_cache:
                parts.look_again()  # for a cache that was put into a container, whose stores would not be seen
            if holds or signature.is_new or parts.changed or parts.derived.get(Call, True):
                parts = self._choose_mode(holds)
            else:
                self.parts = self.mode = parts
            self.acquire()
            is_outdated = self.is_a_guess and not (signature.is_new and self._likely_writes())
            if holds is signature.holds and not parts.changed and history.parts is parts and not is_outdated:
                break
            # While it waited, a holder has changed the object, or shown that such calls write or no longer do.
            is_outdated |= parts_of(history) is not parts or bool(holds) != bool(signature.holds)
            if not is_outdated or not (tries := tries - 1):
                break
            self.release()
            self._began_alone = self._is_precaution = self.is_a_guess = self.is_unwatched = False
        if may_have_streams():
            self._order_streams()
        if not (self._is_blind or self.may_be_endless):  # blind, an inner call's options may make it write unseen
            self.inside = parts.covered
        if watching.switched_off and not self.is_unwatched:
            watching.switch_on()
        if (signature.is_new or signature.has_written_unseen) and _has_third_party_code(parts):
            self._versions = history.last_write, backstop.versions_in(parts)
        if signature.is_new:
            self._cpu_began = thread_time()

    def _order_streams(self) -> None:
        streams = stream_order.begin(self.target, self.mode)
        self.streams = streams if self.streams is None else self.streams
        if self.mode.writes:
            stream_order.keep_memory_of(self.parts.among(self.mode.writes))

    def _choose_mode(self, holds: Set[int]) -> Parts:
        signature, target = self.signature, self.target
        self.parts = self.mode = parts = parts_of(self.history)
        if not watching.is_available():
            parts, self._is_blind = self.find_new_layers(), True
            parts.complete()
            parts.look_again()
            reasons = possible_writes(target, parts, signature.entry, self.named_options(), with_rare=True)
        elif (reasons := (derived := parts.derived).get(Call)) is None or signature.is_new:  # type: ignore[assignment]
            watching.watch_parts(parts)
            watching.watch_callee(class_attribute(type(target), signature.entry))
            reasons = derived[Call] = dict.fromkeys(scripted_writes(parts), True)
        self.is_unwatched = bool(signature.overhead and holds)
        self._began_alone = bool(holds or reasons)
        self.written = None if reasons or self.is_unwatched else signature.written if holds else frozenset()
        if self._began_alone:
            has_all = any(reasons.values()) or self.is_unwatched or signature.has_written_unseen
            if reasons and not has_all:  # a pipeline that shares only its models with others
                holds = {*holds, *map(id, Tree(target).owners)}
            self.mode = _Turn(parts, parts.everything() if has_all else holds)
            self._is_precaution = not (has_all or reasons)
            self.advice = _advice((*reasons, *signature.why))
            self.take_notes().reasons = dict.fromkeys(reasons)
        elif signature.is_new and not self.is_open_ended and (likely := self._likely_writes()):
            # Or the first calls, which often come together, would all have begun when they came to the write.
            self.mode, self.advice = _Turn(parts, {id(target)}), _advice(likely)
            self._is_precaution = self.is_a_guess = True
        return parts

    def _likely_writes(self) -> list[str]:
        signature = self.signature
        if signature.waits_for_threads or self._is_blind or not _has_third_party_code(self.parts):
            return []
        if signature.likely_writes is None:
            signature.likely_writes = likely_writes(self.target, self.parts, signature.entry)
        return signature.likely_writes

    def before_a_wait(self, frame: FrameType) -> None:
        """It is about to wait for another thread, whose own call it must not keep out for nothing."""
        self.signature.waits_for_threads = True
        if self.is_inside is None and self.thread == get_ident() and not self.is_unwatched:
            calls = (each for each in _callers(frame) if each.f_code.co_name in (names.CALL, names.OUTER_CALL))
            self.inside, self.is_inside = _NOBODY, {id(each.f_locals.get("self")) for each in calls}
            if self.is_a_guess:
                self.shrink()
            with graph:
                graph.departures.append(self)
                for wait in filter(None, [waiter.wait for waiter in models.queue]):
                    wait.wake()

    def named_options(self) -> dict[str, Any]:
        named = {facts.options_by_class.get(type(each).__name__): each for each in self.arguments}
        return {**{name: value for name, value in named.items() if name}, **self.options}

    def find_new_layers(self) -> Parts:
        """Look for a layer that was put straight into a module's table, which nothing announces."""
        parts = self.parts
        tops = [module for module in [parts.root()] if isinstance(module, Module)]
        if not Tree(*tops).ids <= parts.modules.keys():
            parts.expire()
            self.parts = fresh = parts_of(self.history)
            fresh.complete()
            with _widening:
                self.mode = _Turn(fresh, self.mode.writes) if type(self.mode) is _Turn else fresh
        return self.parts

    def write(
        self, reason: str, keys: Set[int], holds: Set[int] = _NOBODY, *, is_known: bool = False, name: str = ""
    ) -> None:
        """Return once `keys` are this call's alone. `is_known` says that the store is a library's own.

        `name` is the attribute, if only third-party code can read it, and only by that name.
        """
        notes, signature, root = self.take_notes(), self.signature, id(self.parts.root())
        with _widening:
            if self.is_a_guess:
                self.advice = _advice([reason])
            before, self._is_precaution, self.is_a_guess = self.written, False, False
            if before is not None and name not in before:
                self.written = before | {name} if name else None
        if signature.written is not None and name not in signature.written:
            signature.written = signature.written | {name} if name else None
        notes.reasons[reason] = None
        notes.holds.update(holds, [root])
        if not signature.holds:  # before the wait, so that those who come meanwhile need no upgrade
            signature.holds, signature.why = frozenset(notes.holds), (reason,)
        # A call that handed this one off has put the two in that order itself.
        passed = [
            each
            for each in self.hold({root, *keys}, reason, again=self.written is not before)
            if each not in self.strangers
        ]
        self.history.last_write = object()
        if len(notes.judged) == _FEW_WRITES and self.written is None and running_calls() == [self]:
            self.needs_no_judging = self.mode.writes
        skipped, notes.skipped = notes.skipped, {}
        for store_again in list(skipped.values()):
            store_again()
        if passed and not is_known and self.history.is_first_warning("passed"):
            warn_and_go_on(
                f"{self.what} and {passed[0].what} had both begun when they came to a write ({reason}), so they go on "
                "one after the other. That is right for a cache. If one relies on what it read before, make one such "
                "call before other threads start, or give each thread its own model with ftsafe.per_thread(model)."
            )

    def hold(self, keys: Set[int], reason: str, *, again: bool = False) -> tuple[Claim, ...]:
        """Return the calls that it had to pass. `again` also waits for those that have gone past it by names."""
        if not (again and (models.queue or len(models.holders) > 1)) and not (keys := keys - self.mode.writes):
            return ()

        def widen() -> None:
            with _widening:
                self.parts.keys.update(keys)
                if type(self.mode) is _Turn:
                    self.mode.writes |= keys
                else:
                    self.mode, self.advice = _Turn(self.parts, keys), advice

        with hook_lock.set_aside():
            passed = upgrade(self, keys, advice := _advice([reason]), widen)
        if may_have_streams():
            self._order_streams()
        return passed

    def shrink(self) -> bool:
        """A call that began alone only because the last one wrote, and has not written, may be waiting for company."""
        with _widening:
            was_precaution, self._is_precaution = self._is_precaution, False
            if was_precaution:
                self.mode = self.parts
                if self.is_a_guess:  # and the calls that wait for it need not guess in their turn
                    self.is_a_guess, self.signature.likely_writes = False, []
                else:
                    self.signature.holds = _NOBODY
                models.writers.pop(self, None)
        return was_precaution

    def is_mostly_overhead(self) -> bool:
        """A call that may be waiting for other threads keeps its barriers: a turn that it can do without could hang."""
        if self.signature.waits_for_threads:
            return False
        seconds = monotonic() - models.holders.get(self, 0)
        if self._cpu_began is not None:  # on a busy machine, much of that was spent in line for a core
            seconds = min(seconds, max(thread_time() - self._cpu_began, seconds / _MOST_THREADS_PER_CORE))
        return 2 * self.overhead > seconds

    def why_hot(self) -> str:
        return f"{self.what} runs a loop whose stores would cost more to watch than the call takes"

    @never_compiled
    def end(self, *, has_returned: bool) -> None:
        messages: list[Callable[[], object]] = []
        try:
            if self.is_open and (
                self.notes or self.signature.is_new or self._versions or self.overhead > _LEAST_OVERHEAD
            ):
                self._learn(has_returned, messages)
            if may_have_streams() and self.is_open:
                stream_order.end(self.target, self.mode, self.streams or ())
        finally:
            self._close()
        for say in messages:  # only now, because a handler is the program's code and may call the model
            say()

    @never_compiled
    def abandon(self, error: BaseException) -> None:
        super().abandon(error)
        self._close()

    def _close(self) -> None:
        self.inside = _NOBODY
        if self.notes:
            if self.notes.touched or self.notes.repeated:  # an interruption came before they were walked
                self.history.parts.expire()
            for claim in filter(None, [claim for *_, claim in self.notes.additions]):
                claim.release()
        self.release()
        # A context may list the claim for long, and must not keep the model alive.
        self.target = self.arguments = self.options = None  # type: ignore[assignment]
        if self.notes or self.own_values:
            self.notes = self.own_values = None

    def _learn(self, has_returned: bool, messages: list[Callable[[], object]]) -> None:
        history, signature, notes, root = self.history, self.signature, self.take_notes(), id(self.target)
        if notes.touched or notes.repeated:
            with history.walking:
                history.parts.walk_again(notes.repeated.copy())
                for location, keys in list(notes.touched.values()):
                    history.parts.walk_below(location, keys)
            notes.holds |= signature.holds & history.parts.keys if notes.repeated else _NOBODY
            notes.touched, notes.repeated = {}, set()
        is_unexplained = self._versions and self._versions[0] is history.last_write and not self.is_unwatched
        if is_unexplained and self._versions and (name := backstop.changed_since(self._versions[1], self.parts)):
            notes.reasons[f"{self.what} changes {name} in code that cannot be watched"] = None
            notes.holds.add(root)
            signature.has_written_unseen = True
            if not self._began_alone and self._has_company() and history.is_first_warning("unseen"):
                messages.append(partial(warn_and_go_on, _UNSEEN.format(call=self.what, name=name)))
        is_hot = self._stays_unwatched()
        reasons = tuple(notes.reasons) or (signature.why if self._began_alone else ())
        if notes.holds or is_hot:
            signature.holds, signature.why = frozenset([root, *notes.holds]), tuple(notes.reasons) or (self.why_hot(),)
        elif self._began_alone and has_returned:
            signature.holds, signature.why = _NOBODY, ()
        signature.is_new &= not has_returned
        if reasons and (news := signature.count_turn(reasons)):
            messages.append(partial(log, "turns", f"{self.what} takes turns: {'; '.join(news)}"))
        if notes.stored and has_returned and history.is_shared:
            messages.append(partial(warn_if_state_lasts, history, signature.entry, notes.stored))

    def _stays_unwatched(self) -> bool:
        """Decide for the next call. Once they are unwatched, they stay so until one takes longer than barriers did."""
        signature = self.signature
        if not (self.is_unwatched and self._began_alone):
            is_hot = self.is_unwatched or (self.overhead > _LEAST_OVERHEAD and self.is_mostly_overhead())
            signature.overhead = self.overhead * is_hot
        elif monotonic() - models.holders.get(self, 0) > signature.overhead:
            signature.overhead = 0
        return signature.overhead > 0

    def _has_company(self) -> bool:
        return any(
            other is not self and getattr(other, "history", None) is self.history for other in list(models.holders)
        )


def _advice(reasons: Sequence[str]) -> str:
    return f"Calls take turns because {'; '.join(reasons[:3])}. {_REMEDY}"


def _has_third_party_code(parts: Parts) -> bool:
    return any(kind and is_third_party(home_of_class(kind)) for kind in (each() for each in parts.own_classes.copy()))


def running_calls() -> list[Call]:
    """Return the calls that the running code is inside, outermost first."""
    return [block for block in blocks.get() if type(block) is Call and block.is_open][::-1]


def _callers(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def frames_of_the_call(frame: FrameType | None) -> Iterator[FrameType]:
    """Yield `frame` and its callers, up to where the innermost call began."""
    while frame is not None and frame.f_code.co_name not in _ENTRIES:
        yield frame
        frame = None if getattr(running_methods.get(frame), "claim", None) else frame.f_back


def has_an_endless_call() -> bool:
    return any(getattr(holder, "may_be_endless", False) for holder in list(models.holders))


def depends_on_barriers() -> bool:
    return any(type(holder) is Call and not holder.is_unwatched for holder in list(models.holders))
