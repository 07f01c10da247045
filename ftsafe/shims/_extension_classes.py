"""Wrap the members of a class that is written in C or Rust."""

from collections.abc import Callable
from functools import wraps

from ftsafe._patching.patch import Function, Patch

Decorator = Callable[[Function], Function]


def wrap_member(patch: Patch, kind: type, name: str, on_use: Decorator | None, on_store: Decorator) -> None:
    """Decorate a method or an attribute's getter with `on_use`, and the attribute's setter with `on_store`."""
    member = vars(kind)[name]
    if not callable(member):
        getter = on_use(member.__get__) if on_use else member.__get__
        patch.set(kind, name, property(getter, on_store(member.__set__), doc=member.__doc__))
    elif on_use:
        wrapper = wraps(member)(on_use(member))
        wrapper.__module__ = kind.__module__  # so that every pickler finds it by name
        patch.set(kind, name, wrapper)
