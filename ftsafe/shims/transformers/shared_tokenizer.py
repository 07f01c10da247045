"""A tokenizer call sets truncation, padding, special-token splitting and source or target mode on the shared object.

Every call runs on the tokenizer itself. What it sets on the backend is its own (see `_backends`). A call that may store
on the Python object, as a subclass with a counter does, or NLLB's tokenizer in target mode, has the tokenizer alone.
So does a change of its language or task (see `_languages`).
"""

import _thread
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

from ftsafe._code.reach import Store, reach, uses
from ftsafe._overrides.overrides import Overrides
from ftsafe._patching.patch import Function, Patch, names_in
from ftsafe._patching.side_table import SideTable
from ftsafe._patching.subclasses import wrap_in_subclasses
from ftsafe._settings import attributes, flows
from ftsafe._settings.callers import Spelling, is_being_built
from ftsafe._sync.modes import EXCLUSIVE, SHARED, Access, Mode
from ftsafe._sync.object_locks import hold_in_blocks
from ftsafe._sync.request import lookup
from ftsafe.shims.transformers._backends import Call, Leases
from ftsafe.shims.transformers._languages import (
    ATTRIBUTES,
    LANGUAGE,
    SETTERS,
    SIDES,
    concerns_language,
    has_language,
    places_of_language,
)

_STEPS = {"_encode_plus", "_batch_encode_plus", "set_truncation_and_padding", "_switch_to_target_mode"}
_STEPS |= {"encode_special_tokens", "encode_batch", "init_backend", "_tokenize"}
_SWITCHES = ("_switch_to_input_mode", "_switch_to_target_mode")
_SETS_LANGUAGE = {"_build_translation_inputs", "prepare_seq2seq_batch"}
# transformers' own stores that fill a cache, or that every call of the default kind makes with an equal value.
_HARMLESS = ("cache", "deprecation_warnings", "_normalizer", "ja_word_tokenizer", "language", "_decode_use_source")
_TARGET_BLOCK = Access(reads={*SHARED.reads, "target block"}, writes={"target block"})


class _Entry(NamedTuple):
    what: str
    mode: Mode
    target_mode: Mode
    """For a call that switches to target mode."""
    is_users: bool
    """It runs code that is not transformers', which may rely on options that it does not set itself."""
    has_language: bool = True
    """A change of language has to wait for every call, so none may go without a claim."""
    sets_language: bool = False


_entries = SideTable[dict[str, _Entry]](dict)


def apply(module: ModuleType, patch: Patch) -> None:
    leases = Leases(patch)
    base = module.PreTrainedTokenizerBase

    def choose(kind: type, name: str, method: FunctionType) -> Function | None:
        if name == "as_target_tokenizer":
            return _in_target_mode(method, leases)
        return _with_own_options(name, method, base, leases) if _begins_a_call(kind, name, method) else None

    flows.follow_flows(patch)
    wrap_in_subclasses(patch, base, choose, leave_out=base.__mro__[1:])
    patch.wrap(base, "__setattr__", partial(_as_a_setting, leases))
    patch.on_undo(hold_in_blocks(base, lambda tokenizer: leases.of(tokenizer)[0].claims_for_a_block()))


def _begins_a_call(kind: type, name: str, method: FunctionType) -> bool:
    if name in _SETS_LANGUAGE:
        return True
    if name == "__call__":
        return _is_upstream(kind.__module__) or not _only_delegates(kind, method)
    if name == "_decode":  # Marian's chooses the source or the target vocabulary
        return "_decode_use_source_tokenizer" in names_in(method.__code__)
    if name.startswith("_") or name in _STEPS:
        return False
    return not _STEPS.isdisjoint(names_in(method.__code__)) or concerns_language(name, method)


def _as_a_setting(leases: Leases, assign: Function) -> Function:
    def __setattr__(tokenizer: Any, name: str, value: Any) -> None:
        if name in SIDES and not is_being_built(type(tokenizer)):
            attributes.assign(attributes.Place(tokenizer, name), value, Spelling(name, {name}))
            return
        if name not in ATTRIBUTES or not has_language(type(tokenizer)):
            assign(tokenizer, name, value)
            return
        lease, backend = leases.of(tokenizer)
        with ExitStack() as held:
            if lookup(lease) is None:
                entry = _Entry(f"a change of {type(tokenizer).__name__}.{name}", EXCLUSIVE, EXCLUSIVE, is_users=False)
                claim = Call(lease, EXCLUSIVE, entry.what, None, is_upstreams=True)
                held.callback(_enter(claim, tokenizer, backend, entry, may_set=True).release)
                held.enter_context(_setting_language(tokenizer, leases, is_certain=True))
            assign(tokenizer, name, value)

    return __setattr__


def _setting_language(tokenizer: Any, leases: Leases, *, is_certain: bool) -> AbstractContextManager[None]:
    if is_being_built(type(tokenizer)):
        return nullcontext()
    return attributes.setting(places_of_language(tokenizer, *leases.of(tokenizer)), LANGUAGE, is_certain=is_certain)


def _only_delegates(kind: type, method: FunctionType) -> bool:
    """Say whether an override only reads plain attributes and calls what it overrides, and so can stay as it is."""
    code = method.__code__
    if not code.co_argcount or "__wrapped__" in vars(method) or "_tokenizer" in names_in(code):
        return False
    found = uses(code, code.co_varnames[0])
    members = {name for base in kind.__mro__ for name, value in vars(base).items() if hasattr(value, "__get__")}
    others = {path[0] for path in found.loads} & (members | _STEPS | {"*"})
    is_passed_on = any(not path for _, _, path in found.passed_to)
    return not (found.stores or is_passed_on or others or found.inherited - {"__call__"})


def _with_own_options(name: str, method: FunctionType, base: type, leases: Leases) -> Function:
    # Only transformers' own __call__ is known to switch just when its arguments say so.
    is_upstreams = _is_upstream(str(method.__globals__.get("__name__")))
    may_switch = name in _SETS_LANGUAGE or not is_upstreams
    may_switch |= name != "__call__" and "_switch_to_target_mode" in names_in(method.__code__)
    # The wrapper passes by position what it can, which is several microseconds quicker for `__call__`.
    positional = method.__code__.co_varnames[: method.__code__.co_argcount]
    option = "use_source_tokenizer" if name == "_decode" else "text_target"
    position = positional.index(option) if option in positional else None

    plain: set[type] = set()  # transformers' own classes, on which this method stores nothing

    def call(*args: Any, **kwargs: Any) -> Any:
        if flows.setters and name not in SETTERS:
            flows.note_use()
        if not args or type(args[0]) not in plain:
            return call_with_claim(*args, **kwargs)
        lease, backend = leases.of(args[0])
        thread = _thread.get_ident()
        if backend is None or lease.user.get(None) == thread:
            return method(*args, **kwargs)
        # A claim costs a tenth of a short call, so a call that is alone goes without. Whoever claims looks at `user`.
        try:
            try:
                if lease.user.setdefault(None, thread) is thread and not lease.holders:
                    return method(*args, **kwargs)
            finally:
                lease.leave(thread)
        except BaseException:  # an interruption may have cut that short
            lease.leave(thread)
            raise
        return call_with_claim(*args, **kwargs)

    def call_with_claim(*args: Any, **kwargs: Any) -> Any:
        if not args or not isinstance(tokenizer := args[0], base):  # a mixin serves other classes too
            return method(*args, **kwargs)
        lease, backend = leases.of(tokenizer)
        outer = lookup(lease)
        if (outer is not None and outer.covers_caller()) or lease.user.get(None) == _thread.get_ident():
            return method(*args, **kwargs)
        entry = _entry(type(tokenizer), name)
        if entry.target_mode is SHARED and not entry.is_users and not entry.has_language:
            plain.add(type(tokenizer))
        value = kwargs.get(option) if position is None else args[position]
        switches = may_switch or (value is not None and value is not False)
        claim = Call(lease, entry.target_mode if switches else entry.mode, entry.what, outer, is_upstreams=is_upstreams)
        try:
            try:
                may_set = entry.has_language and outer is None and claim.mode is EXCLUSIVE
                claim = _enter(claim, tokenizer, backend, entry, may_set=may_set)
                if not may_set:
                    return method(*args, **kwargs)
                with _setting_language(tokenizer, leases, is_certain=entry.sets_language):
                    result = method(*args, **kwargs)
                if name not in SETTERS:
                    flows.note_use()
                return result
            finally:
                claim.release()
        except BaseException as error:  # an interruption may have cut that short
            claim.abandon(error)
            raise

    return call


def _enter(claim: Call, tokenizer: Any, backend: Any, entry: _Entry, *, may_set: bool = False) -> Call:
    """Return the claim that is held in the end: with no spare to be had, a call waits until it has the backend.

    One that `may_set` the language has it put in place by its caller.
    """
    lease, outer = claim.lock, claim.outer
    try:
        claim.acquire()
        if (
            lease.has_languages
            and outer is None
            and not may_set
            and _take_own_language(claim, tokenizer, backend, entry)
        ):
            return claim
        while backend is not None and not _take_a_backend(claim, tokenizer, backend, entry) and outer is None:
            claim.release()
            lease.claim_for_user()
            claim = Call(lease, EXCLUSIVE, entry.what, None, is_upstreams=claim.is_upstreams)
            claim.acquire()
            if isinstance(lease.user.get(None), Call):  # the lock has let it in beside a holder that waits for it
                break
    except BaseException as error:
        claim.abandon(error)
        raise
    return claim


def _take_own_language(claim: Call, tokenizer: Any, backend: Any, entry: _Entry) -> bool:
    if (own := lookup((id(tokenizer), "post-processor"), attributes.REAL)) is attributes.REAL:
        return False
    if claim.take_spare(backend, with_options=entry.is_users, is_needed=True) is None:
        raise RuntimeError(
            f"Two requests have set languages on this {type(tokenizer).__name__}, and its backend cannot be copied to "
            "keep them apart. Give each its own tokenizer."
        )
    claim.spare.post_processor = own
    return True


def _take_a_backend(claim: Call, tokenizer: Any, backend: Any, entry: _Entry) -> bool:
    """Give the call the backend or a spare, in the mode that it would find if it ran alone."""
    is_in_block = vars(tokenizer).get("_in_target_context_manager")
    is_target = is_in_block and lookup((_in_target_mode, id(tokenizer)), False)
    needs_switch: object = is_in_block
    # A block's own thread is using what the block has. So is transformers' own method, which hands no work off.
    is_beside_outer = is_target or (claim.outer is not None and claim.outer.is_upstreams)
    if is_beside_outer or not claim.take_backend():
        was_replaced = claim.take_spare(backend, with_options=entry.is_users)
        if was_replaced is None and (is_target or not claim.take_backend()):
            return False
        needs_switch = needs_switch or was_replaced
    if needs_switch and (switch := getattr(type(tokenizer), _SWITCHES[bool(is_target)], None)):
        switch(tokenizer)
    return True


def _in_target_mode(block: Function, leases: Leases) -> Function:
    @contextmanager
    def target_block(self: Any, /, *args: Any, **kwargs: Any) -> Iterator[None]:
        (lease, backend), entry = leases.of(self), _entry(type(self), "as_target_tokenizer")
        outer = lookup(lease)
        mode = _TARGET_BLOCK if entry.target_mode is SHARED else EXCLUSIVE
        with Overrides({(_in_target_mode, id(self)): True}):
            if (outer is not None and outer.covers_caller()) or lease.user.get(None) == _thread.get_ident():
                with block(self, *args, **kwargs):
                    yield
                return
            claim = _enter(Call(lease, mode, entry.what, outer, is_upstreams=True), self, backend, entry)
            try:
                with block(self, *args, **kwargs):
                    yield
            finally:
                claim.release()

    return target_block


def _entry(kind: type, name: str) -> _Entry:
    entries = _entries[kind]
    if (entry := entries.get(name)) is None:
        of_switches = {store for switch in _SWITCHES for store in reach(kind, switch).stores}
        stores = [store for store in reach(kind, name).stores | of_switches if not _is_harmless(store, of_switches)]
        # In source mode transformers' switches store the same values in every call.
        always = any(store not in of_switches or not _is_upstream(store.module) for store in stores)
        is_users = not all(_is_upstream(base.__module__) for base in kind.__mro__[:-1])
        always |= name in SETTERS
        sets_language = name in SETTERS or any(
            store.path[0] in ATTRIBUTES for store in reach(kind, name).stores - of_switches
        )
        always |= sets_language and has_language(kind)
        modes = EXCLUSIVE if always else SHARED, EXCLUSIVE if always or stores else SHARED
        entry = entries[name] = _Entry(f"{kind.__name__}.{name}()", *modes, is_users, has_language(kind), sets_language)
    return entry


def _is_harmless(store: Store, of_switches: set[Store]) -> bool:
    if store.path[0] in ("_tokenizer", "backend_tokenizer") and len(store.path) == 2:
        return store.path[1] == "encode_special_tokens" or (store.path[1] == "post_processor" and store in of_switches)
    return _is_upstream(store.module) and store.path[0].startswith((*_HARMLESS, "_in_target_context_manager"))


def _is_upstream(module: str) -> bool:
    return module.startswith("transformers.")
