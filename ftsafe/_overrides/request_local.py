"""Make an upstream save-replace-restore switch local to the request that uses it.

The function is recompiled on first use, so a shim costs next to nothing at import. Where its source cannot be
trusted, users of the switch take turns instead: that protects them and the restore, but not bystanders, and
`status()` says so.
"""

import sys
from collections.abc import Callable, Generator, Iterator
from contextlib import AbstractContextManager, contextmanager
from inspect import isgeneratorfunction
from types import FunctionType
from typing import Any

from ftsafe._overrides.flags import globals_stored_by, redirect_readers, unreachable_readers
from ftsafe._overrides.overrides import Overrides
from ftsafe._overrides.propagation import InheritedBlock
from ftsafe._overrides.proxies import ABSENT
from ftsafe._overrides.rewrite import Stores, rewritten
from ftsafe._patching.patch import Decorator, Function, Patch, describe, expect, innermost
from ftsafe._patching.redirect import unredirected
from ftsafe._patching.source import SourceUnusable
from ftsafe._sync import request
from ftsafe._sync.lock import EXCLUSIVE, Lock

# One lock for all switches: they replace the same attributes, and nest in any order.
_fallback = Lock("a library's process-wide switches")


def make_request_local(
    patch: Patch,
    owner: object,
    name: str,
    *stores: str,
    prepare: Callable[[], object] | None = None,
    only: Callable[[Decorator], Decorator] = lambda always: always,
) -> None:
    """Make the function or `@contextmanager` `owner.name` change `stores` for its own request only.

    `stores` lists the attributes and globals that it replaces, or "setattr" where it computes their names.
    `prepare` runs before each entry, and `only` can leave some calls to the stock function.
    """
    expect(owner, name, *stores)
    function = innermost(owner, name)

    def local(original: FunctionType) -> Function:
        switch = _Switch(patch, describe(owner, name), original, stores, prepare)

        def call(*args: Any, **kwargs: Any) -> Any:
            with switch.entry() as run:
                return run(*args, **kwargs)

        def generate(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
            with switch.entry() as run:
                return (yield from run(*args, **kwargs))

        return generate if isgeneratorfunction(original) else call

    patch.redirect_function(function, only(local))


class _Switch:
    def __init__(
        self,
        patch: Patch,
        label: str,
        original: FunctionType,
        stores: tuple[str, ...],
        prepare: Callable[[], object] | None,
    ) -> None:
        self._patch = patch
        self._label = label
        self._original = original
        self._stores = stores
        self._prepare = prepare
        self._twin: FunctionType | None = None
        self._flags: list[str] = []
        self._problem = ""

    def entry(self) -> AbstractContextManager[Function]:
        """Return the context of one entry, which gives the function to run in it."""
        if self._twin is None and not self._problem:
            try:  # threads that race here each compile an equal twin
                self._flags = _flags_of(function := unredirected(self._original), self._stores)
                self._twin = rewritten(function, self._stores)
            except SourceUnusable as error:
                self._problem = f"{self._label} takes turns and bystanders are exposed, because {error}"
        if self._prepare:
            self._prepare()
        return self._taking_turns() if self._twin is None else self._scoped(self._twin)

    @contextmanager
    def _scoped(self, twin: FunctionType) -> Iterator[Function]:
        enclosing = request.current()
        with Overrides() as scope:
            stores = Stores(scope, twin)
            for flag in self._flags:  # now, since a closure that reads one may be made before the first store
                redirect_readers(sys.modules[twin.__globals__["__name__"]], flag, scope)
            try:
                yield lambda *args, **kwargs: twin(stores, *args, **kwargs)
            finally:
                _pass_originals_on(scope, enclosing)

    @contextmanager
    def _taking_turns(self) -> Iterator[Function]:
        self._patch.fall_short(self._problem)
        with InheritedBlock(_fallback, EXCLUSIVE, self._label):
            yield self._original


def _pass_originals_on(scope: Overrides, enclosing: request.Stack) -> None:
    """Some switches end by putting back the real functions, not what they found, which ends an enclosing one too."""
    for key, value in list(scope.values.items()) if enclosing else ():
        if value is getattr(key, "covered", ABSENT) and value is not ABSENT:
            outer = next((block for block in enclosing if key in block.values), None)
            if outer is not None:
                outer.values[key] = value


def _flags_of(function: FunctionType, stores: tuple[str, ...]) -> list[str]:
    """Return the module globals among `stores`. Raises SourceUnusable if some reader would not see an override."""
    flags = sorted(globals_stored_by(function.__code__).intersection(stores))
    for flag in flags:
        if readers := unreachable_readers(sys.modules[function.__globals__["__name__"]], flag) - {
            function.__qualname__
        }:
            raise SourceUnusable(f"{', '.join(sorted(readers))} would not see its {flag}")
    return flags
