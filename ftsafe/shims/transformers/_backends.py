"""Each call's own truncation, padding and post-processor on a shared `tokenizers.Tokenizer`.

One call at a time uses the backend itself, so a lone thread leaves it exactly as on stock. A call that overlaps is
lent a spare: a new backend over the same vocabulary, normalizer and other parts, which are not copied. Nothing that
the program holds is replaced. The members of `Tokenizer` that deal with a call's options turn to the caller's spare,
and every other change goes to the backend itself and renews the spares.
"""

import _thread
from collections.abc import Callable, Iterator
from contextvars import Context
from itertools import count
from typing import Any

from ftsafe._overrides.propagation import ExplicitBlock
from ftsafe._patching.patch import Function, Patch
from ftsafe._patching.side_table import SideTable
from ftsafe._process.fork import patching
from ftsafe._process.interrupts import suppress
from ftsafe._sync.lock import Claim, Lock
from ftsafe._sync.modes import EXCLUSIVE, SHARED, Mode
from ftsafe._sync.request import lookup
from ftsafe.shims._extension_classes import wrap_member

MAX_SPARES = 32
_PARTS = ("model", "normalizer", "pre_tokenizer", "decoder", "post_processor")
_CHANGES = ("add_tokens", "add_special_tokens", "train", "train_from_iterator", "__setstate__")
_PER_CALL = ("encode", "async_encode", "enable_", "no_", "truncation", "padding", "post_process", "num_special_tokens")
_installs = count()


class _Spares:
    """The spares of one state of a backend. Assumed atomic: `list.pop` and `list.append`."""

    def __init__(self) -> None:
        self.idle: list[Any] = []
        self.permits = [True] * MAX_SPARES


class Lease(Lock):
    """The lock of one backend, or of one Python tokenizer. Calls share it, unless they store on the tokenizer."""

    def __init__(self, before_lending: Callable[[], None] = lambda: None) -> None:
        self.before_lending = before_lending
        self.user: dict[None, Call | int] = {}
        """The call that has the backend itself, or its thread if it has no claim. Assumed atomic: `setdefault`."""
        self.claimed_for_user: list[Claim] = []
        self.displaced: tuple[Any, ...] = ()
        """The post-processor that this call found, once it has put in its own, as target mode does."""
        self.replacements = 0
        self.spares = _Spares()
        self.has_lent = False
        self.has_languages = False
        """Whether two requests have had their own."""
        super().__init__("a tokenizer")

    def claim_for_user(self) -> None:
        """Before waiting for the backend: list a call that has no claim, so that the lock knows whom to wait for."""
        if isinstance(thread := self.user.get(None), int):
            claim = self.hold(SHARED, "a tokenizer call")
            Context().run(claim.acquire)  # so that it is not the caller's own
            claim.thread = thread
            self.claimed_for_user.append(claim)
            if self.user.get(None) != thread:
                self._release_for(thread)

    def claims_for_a_block(self) -> Iterator[Claim]:
        """Yield what `exclusive` holds. Once the first is held, no call begins without a claim."""
        yield ExplicitBlock(self, SHARED, "")
        if self.user.get(None) != _thread.get_ident():
            self.claim_for_user()
        yield ExplicitBlock(self, EXCLUSIVE, "")

    def leave(self, thread: int) -> None:
        """End a call that has no claim of its own."""
        if self.user.get(None) is thread:
            self.user.clear()
        if self.claimed_for_user:
            self._release_for(thread)

    def _release_for(self, thread: int) -> None:
        for claim in self.claimed_for_user.copy():
            if claim.thread == thread:
                claim.release()
                with suppress(ValueError):
                    self.claimed_for_user.remove(claim)

    def after_fork(self) -> None:
        super().after_fork()
        if isinstance(thread := self.user.get(None), int) and thread != _thread.get_ident():
            self.user = {}

    def resting_post_processor(self, backend: Any) -> tuple[Any, bool]:
        """Return the post-processor from before the running call, and whether that call has replaced it."""
        while True:
            before = self.replacements
            current, displaced = backend.post_processor, self.displaced
            if before == self.replacements:
                return (displaced[0], True) if displaced else (current, False)

    def _copy(self, backend: Any) -> Any:
        from tokenizers import Tokenizer

        added = backend.get_added_tokens_decoder()
        spare = Tokenizer(backend.model)
        for name in _PARTS[1:-1]:
            if (part := getattr(backend, name)) is not None:
                setattr(spare, name, part)
        spare.add_tokens([added[number] for number in sorted(added)])
        return spare if _listing(spare.get_added_tokens_decoder()) == _listing(added) else None


class Call(Claim):
    """One call's claim on a tokenizer, which `lookup(lease)` finds from inside the call."""

    is_inherited = True
    lock: Lease
    spare: Any = None
    lender: "Call | None" = None
    """The enclosing call whose backend or spare this one is using."""

    def __init__(self, lease: Lease, mode: Mode, what: str, outer: "Call | None", *, is_upstreams: bool) -> None:
        # An inner call asks for no more than it has: two requests that did would wait for each other.
        super().__init__(lease, mode if outer is None else SHARED, what)
        self.values = {lease: self}
        self.outer = outer
        self.is_upstreams = is_upstreams
        """It is transformers' own method, which makes its inner calls one after another."""
        self.user: dict[None, Call | int] = {}
        """The inner call, on this thread or another, that is using what this one has."""

    def covers_caller(self) -> bool:
        return self.is_upstreams and self.thread == _thread.get_ident()

    def take_backend(self) -> bool:
        """Take the backend itself or, inside another call, whatever that one has."""
        if (self.outer or self.lock).user.setdefault(None, self) is not self:
            return False
        self.lender = self.outer and (self.outer.lender or self.outer)
        return True

    def take_spare(self, backend: Any, *, with_options: bool, is_needed: bool = False) -> bool | None:
        """Return whether another call had replaced the post-processor, or None if there is no spare to be had."""
        lease = self.lock
        lease.before_lending()
        self._spares = spares = lease.spares
        spare = _popped(spares.idle)
        if spare is None and (_popped(spares.permits) or is_needed) and (spare := lease._copy(backend)) is None:
            spares.permits.clear()
        if spare is None:
            return None
        spare.post_processor, was_replaced = lease.resting_post_processor(backend)
        if with_options:
            _copy_options(backend, spare)
        self.spare, lease.has_lent = spare, True
        return was_replaced

    def current_spare(self, backend: Any) -> Any:
        """Return the call's spare, made anew if the backend has changed since it was lent."""
        spares = self.lock.spares
        if spares is not self._spares and (renewed := self.lock._copy(backend)) is not None:
            renewed.post_processor = self.spare.post_processor
            _copy_options(self.spare, renewed)
            self.spare, self._spares = renewed, spares
            _popped(spares.permits)
        return self.spare

    def release(self) -> None:
        lease, self.values = self.lock, {}
        source, self.outer, self.lender = self.outer or lease, None, None
        if source.user.get(None) is self:
            if source is lease and lease.displaced:
                lease.replacements += 1
                lease.displaced = ()
            source.user.clear()
        elif self.spare is not None:
            self._spares.idle.append(self.spare)
            self.spare = None
        super().release()


def _owner(lease: Lease) -> Call | None:
    """Return the call whose backend or spare the caller uses."""
    call: Call | None = lookup(lease)
    return call and (call.lender or call)


def _copy_options(source: Any, target: Any) -> None:
    truncation, padding = source.truncation, source.padding
    target.enable_truncation(**truncation) if truncation else target.no_truncation()
    target.enable_padding(**padding) if padding else target.no_padding()
    target.encode_special_tokens = source.encode_special_tokens


def _listing(added: dict[int, Any]) -> dict[int, str]:
    return {number: repr(token) for number, token in added.items()}


def _popped(values: list[Any]) -> Any:
    try:
        return values.pop()
    except IndexError:
        return None


class Leases:
    """The lease of each backend, or of a Python tokenizer, while the shim is on."""

    def __init__(self, patch: Patch) -> None:
        self._of_python_tokenizers = SideTable(Lease)
        self._patch = patch
        self._unwrapped_options: list[str] = []
        # An older backend cannot be weakly referenced, but every backend has a __dict__ that pickling ignores.
        # The key is new each time, since a lease from before an uninstall has missed changes.
        self._key = f"_ftsafe_lease_{next(_installs)}"
        try:
            from tokenizers import Tokenizer
        except ImportError:
            self._backend_class: Any = ()
            return
        self._backend_class = Tokenizer
        for name, member in vars(Tokenizer).copy().items():
            if name == "post_processor":
                wrap_member(patch, Tokenizer, name, self._on_own_backend, self._replacing)
            elif name.startswith(_PER_CALL) and not callable(member):
                self._unwrapped_options.append(name)
            elif name.startswith(_PER_CALL):
                wrap_member(patch, Tokenizer, name, self._on_own_backend, self._on_own_backend)
            elif name in (*_PARTS, *_CHANGES):
                wrap_member(patch, Tokenizer, name, self._renewing if callable(member) else None, self._renewing)
        patch.on_undo(self._unwrapped_options.clear)

    def of(self, tokenizer: Any) -> tuple[Lease, Any]:
        """Return the tokenizer's lease, and its backend if it has one."""
        backend = tokenizer.__dict__.get("_tokenizer")
        if not isinstance(backend, self._backend_class):
            return self._of_python_tokenizers[tokenizer], None
        return backend.__dict__.get(self._key) or backend.__dict__.setdefault(
            self._key, Lease(self._wrap_options)
        ), backend

    def _wrap_options(self) -> None:
        """Each call reads three options, so they stay in Rust until some call has a spare.

        Methods cannot wait as long, because a program may keep a bound one.
        """
        if self._unwrapped_options:
            with patching:
                for name in self._unwrapped_options:
                    wrap_member(self._patch, self._backend_class, name, self._on_own_backend, self._on_own_backend)
                self._unwrapped_options.clear()

    def _on_own_backend(self, member: Function) -> Function:
        key = self._key

        def on_own_backend(backend: Any, /, *args: Any, **kwargs: Any) -> Any:
            lease = backend.__dict__.get(key)
            if lease is not None and lease.has_lent and (call := _owner(lease)) and call.spare is not None:
                backend = call.current_spare(backend)
            return member(backend, *args, **kwargs)

        return on_own_backend

    def _replacing(self, set_post_processor: Function) -> Function:
        on_own_backend = self._on_own_backend(set_post_processor)

        def replace(backend: Any, part: Any) -> None:
            lease = backend.__dict__.get(self._key)
            if lease is not None and not lease.displaced and (call := _owner(lease)) and call is lease.user.get(None):
                lease.displaced = (backend.post_processor,)
            on_own_backend(backend, part)

        return replace

    def _renewing(self, change: Function) -> Function:
        def change_and_renew(backend: Any, /, *args: Any, **kwargs: Any) -> Any:
            try:
                return change(backend, *args, **kwargs)
            finally:
                if (lease := backend.__dict__.get(self._key)) is not None:
                    lease.spares = _Spares()

        return change_and_renew
