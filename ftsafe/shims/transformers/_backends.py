"""Spare backends for a fast tokenizer, made only when two calls overlap.

A spare is a new `tokenizers.Tokenizer` over the same vocabulary, normalizer and other parts, which are not copied. It
has its own truncation, padding and table of added tokens. Every way of changing a backend is watched, so that spares
are dropped when it changes, even if the change is made on `backend_tokenizer` directly.
"""

from _thread import RLock
from collections.abc import Iterator
from contextlib import contextmanager
from functools import wraps
from itertools import count
from typing import Any

from ftsafe._patching.patch import Function, Patch
from ftsafe._patching.side_table import SideTable
from ftsafe._process.fork import ForkAware, renewed

MAX_SPARES = 32
_PARTS = ("model", "normalizer", "pre_tokenizer", "post_processor", "decoder")
_CHANGES = ("add_tokens", "add_special_tokens", "train", "train_from_iterator", "__setstate__")
_installs = count()


class _Spares:
    """The spares of one state of a backend. Assumed atomic: `list.pop` and `list.append`."""

    def __init__(self) -> None:
        self.idle: list[Any] = []
        self.permits = [True] * MAX_SPARES


class Lease(ForkAware):
    def __init__(self) -> None:
        super().__init__()
        self.lock: Any = RLock()
        """Held by the call that is using the backend itself."""
        self.at_rest: dict[str, Any] = {}
        """What each part was before a call replaced it for its own use, as target mode does."""
        self.spares = _Spares()

    @contextmanager
    def spare(self, backend: Any) -> Iterator[Any]:
        """Lend a backend that nobody else is using, or give None if the caller has to wait for the lock."""
        spares = self.spares
        spare = _popped(spares.idle)
        if spare is None and _popped(spares.permits) and (spare := self._copy(backend)) is None:
            spares.permits.clear()
        try:
            yield spare
        finally:
            if spare is not None:
                spares.idle.append(spare)

    def after_fork(self) -> None:
        self.lock = renewed(self.lock)

    def _copy(self, backend: Any) -> Any:
        # In this order: a part is recorded in at_rest before it is replaced.
        parts = {name: getattr(backend, name) for name in _PARTS} | self.at_rest.copy()
        added = backend.get_added_tokens_decoder()
        spare = type(backend)(parts.pop("model"))
        for name, part in parts.items():
            if part is not None:
                setattr(spare, name, part)
        spare.add_tokens([added[number] for number in sorted(added)])
        return spare if _listing(spare.get_added_tokens_decoder()) == _listing(added) else None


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
        # An older backend cannot be weakly referenced, but every backend has a __dict__ that pickling ignores.
        # The key is new each time, since a lease from before an uninstall has missed changes.
        self._key = f"_ftsafe_lease_{next(_installs)}"
        try:
            from tokenizers import Tokenizer
        except ImportError:
            self._backend_class: Any = ()
            return
        self._backend_class = Tokenizer
        for name in _PARTS:
            part = vars(Tokenizer)[name]
            patch.set(Tokenizer, name, property(part.__get__, self._watched(name, part.__set__), doc=part.__doc__))
        for name in _CHANGES:
            patch.set(Tokenizer, name, wraps(method := vars(Tokenizer)[name])(self._watched(name, method)))

    def of(self, tokenizer: Any) -> Lease:
        backend = tokenizer.__dict__.get("_tokenizer")
        if not isinstance(backend, self._backend_class):
            return self._of_python_tokenizers[tokenizer]
        lease: Lease = backend.__dict__.get(self._key) or backend.__dict__.setdefault(self._key, Lease())
        return lease

    def is_fast(self, tokenizer: Any) -> bool:
        return isinstance(vars(tokenizer).get("_tokenizer"), self._backend_class)

    def _watched(self, name: str, change: Function) -> Function:
        def change_watched(backend: Any, /, *args: Any, **kwargs: Any) -> Any:
            lease = vars(backend).get(self._key)
            if lease is not None and name in _PARTS and lease.lock._is_owned():
                if name not in lease.at_rest:
                    lease.at_rest[name] = getattr(backend, name)
                return change(backend, *args, **kwargs)
            try:
                return change(backend, *args, **kwargs)
            finally:
                if (lease := vars(backend).get(self._key)) is not None:
                    lease.at_rest.pop(name, None)
                    lease.spares = _Spares()

        return change_watched
