"""The changes that one shim makes to one module, recorded so that they can be undone.

An attribute is restored only if it still holds our value, because others (`mock.patch`, DeepSpeed) may have
patched on top. A wrapper that cannot be taken out passes its calls through for ever.
"""

from __future__ import annotations

from _collections_abc import Callable
from types import CodeType, FunctionType

from ftsafe._errors import ShimError, warn_and_go_on
from ftsafe._patching.redirect import Redirect, redirect_of, unredirected
from ftsafe._process.fork import patching

TYPE_CHECKING = False  # see ftsafe.auto
if TYPE_CHECKING:
    from contextlib import AbstractContextManager
    from typing import Any

Function = Callable[..., "Any"]
Decorator = Callable[["Any"], Function]

_ABSENT: Any = object()


class Patch:
    def __init__(self, strict: bool = False) -> None:
        self.notes: list[str] = []
        self._strict = strict
        self._undo_steps: list[Callable[[], object]] = []

    def set(self, owner: object, name: str, value: object) -> None:
        """Set an attribute of a module or class."""
        previous = vars(owner).get(name, _ABSENT)

        def restore() -> None:
            if vars(owner).get(name, _ABSENT) is not value:
                return
            before = _without_retired_wrappers(previous)
            with patching:
                if before is _ABSENT:
                    delattr(owner, name)
                else:
                    setattr(owner, name, before)

        with patching:
            setattr(owner, name, value)
        self.on_undo(restore)

    def wrap(self, owner: object, name: str, decorator: Decorator) -> None:
        """Replace a method or function with `decorator(original)`.

        One plain call dearer than stock and traceable by dynamo, but aliases made earlier keep the original.
        """
        from functools import update_wrapper

        self.wrap_as_it_is(owner, name, lambda original: update_wrapper(decorator(original), original))

    def wrap_as_it_is(self, owner: object, name: str, decorator: Decorator) -> None:
        """`wrap` that leaves the wrapper its own name and docstring, and so imports nothing."""
        found = _find(owner, name)
        kind = type(found) if isinstance(found, classmethod | staticmethod) else None
        original = found.__func__ if kind else found
        wrapper = decorator(original)
        wrapper.__wrapped__ = original  # type: ignore[attr-defined]
        if isinstance(wrapper, FunctionType):
            self.on_undo(lambda: _retire(wrapper, original))
        self.set(owner, name, kind(wrapper) if kind else wrapper)

    def redirect(self, owner: object, name: str, decorator: Decorator) -> None:
        """Make a Python function behave as `decorator(original)`, in place, so that every alias follows."""
        self.redirect_function(python_function(owner, name), decorator)

    def redirect_function(self, function: FunctionType, decorator: Decorator) -> None:
        redirect = Redirect(function)
        redirect.open(decorator(redirect.original))
        self.on_undo(redirect.close)

    def redirect_context(
        self,
        owner: object,
        name: str,
        decorator: Callable[[Callable[..., AbstractContextManager[Any]]], Callable[..., AbstractContextManager[Any]]],
    ) -> None:
        """`redirect` for a `@contextmanager`, reaching also the functions that it already decorates."""
        from contextlib import contextmanager

        def as_generator(original: Function) -> Function:
            replacement = decorator(contextmanager(original))

            def generator(*args: Any, **kwargs: Any) -> Any:
                with replacement(*args, **kwargs) as value:
                    yield value

            return generator

        function = python_function(owner, name)
        if (body := context_body(function)) is None:
            raise ShimError(f"{describe(owner, name)} is no longer a @contextmanager")
        self.redirect_function(body, as_generator)

    def on_undo(self, step: Callable[[], object]) -> None:
        self._undo_steps.append(step)

    def fall_short(self, note: str) -> None:
        """Say, once and in `status()`, that a part of the job could not be done. Raises under `strict=True`."""
        if is_new := note not in self.notes:
            self.notes.append(note)
        if self._strict:
            raise ShimError(note)
        if is_new:
            warn_and_go_on(f"ftsafe falls short: {note}. Do this before starting threads, or under a lock of your own.")

    def undo(self) -> None:
        while self._undo_steps:
            self._undo_steps.pop()()


def out_of_sight(function: Function) -> Function:
    """Hide a wrapper's frame from `warnings`, which looks past import machinery, so that they still name its caller."""
    function.__code__ = function.__code__.replace(co_filename="<frozen importlib._bootstrap>")
    return function


def describe(owner: object, name: str) -> str:
    return f"{getattr(owner, '__name__', owner)}.{name}"


def python_function(owner: object, name: str) -> FunctionType:
    """Return the Python function behind an attribute, be it a plain, class or static method."""
    found = _find(owner, name)
    function = getattr(found, "__func__", found)
    if not isinstance(function, FunctionType):
        raise ShimError(f"{describe(owner, name)} is not a Python function")
    return function


def context_body(function: FunctionType) -> FunctionType | None:
    """Return the generator function inside a `@contextmanager`, looking through other decorators."""
    from contextlib import contextmanager

    while isinstance(inner := getattr(function, "__wrapped__", None), FunctionType):
        if function.__code__ is contextmanager(inner).__code__:
            return inner
        function = inner
    return None


def names_in(code: CodeType) -> set[str]:
    """Return the globals, attributes and string constants that `code` mentions, nested functions included."""
    names = set(code.co_names)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            names |= names_in(constant)
        elif isinstance(constant, str):
            names.add(constant)
        elif isinstance(constant, tuple):  # keyword names, among others
            names.update(item for item in constant if isinstance(item, str))
    return names


def innermost(owner: object, name: str) -> FunctionType:
    """Return the Python function under all of an attribute's decorators, such as `lru_cache` or a shim's wrapper."""
    found = _find(owner, name)
    function = getattr(found, "__func__", found)
    while inner := getattr(
        unredirected(function) if isinstance(function, FunctionType) else function, "__wrapped__", None
    ):
        function = inner
    if not isinstance(function, FunctionType):
        raise ShimError(f"{describe(owner, name)} is not a Python function")
    return function


def mentions(owner: object, name: str) -> set[str]:
    """Return `names_in` a function, under all its decorators."""
    return names_in(unredirected(innermost(owner, name)).__code__)


def expect(owner: object, name: str, *expected: str) -> None:
    """Check for the code that a shim relies on: the function must still mention each of `expected`."""
    if missing := set(expected) - mentions(owner, name):
        raise ShimError(f"{describe(owner, name)} has changed: it no longer uses {', '.join(sorted(missing))}")


def expect_parameters(owner: object, name: str, *expected: str) -> None:
    """For a shim that does a function's work itself, and so could not pass a new argument on."""
    code = unredirected(innermost(owner, name)).__code__
    if (found := code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]) != expected:
        raise ShimError(f"{describe(owner, name)} has changed: it takes ({', '.join(found)})")


def _find(owner: object, name: str) -> Any:
    for holder in owner.__mro__ if isinstance(owner, type) else [owner]:
        if name in vars(holder):
            return vars(holder)[name]
    raise ShimError(f"{describe(owner, name)} does not exist in this version")


def _retire(wrapper: FunctionType, original: Function) -> None:
    Redirect(wrapper).open(original)


def _without_retired_wrappers(value: Any) -> Any:
    """Skip our own retired wrappers, so that shims turned on and off in any order leave no chain behind."""
    function = value.__func__ if isinstance(value, classmethod | staticmethod) else value
    if isinstance(function, FunctionType):
        redirect = redirect_of(function)
        if redirect is not None and redirect.target is vars(function).get("__wrapped__"):
            return _without_retired_wrappers(redirect.target if function is value else type(value)(redirect.target))
    return value
