"""What is known of the libraries' models. Each library fills these tables in from `shims/<library>/_facts.py`.

A gap here costs some parallelism and never a result. A condition may be asked while another call is half way through
what it describes, so it must not depend on what calls write. An option can be any object, such as a tensor of scales,
so its value is read only through `is` and `differs`.
"""

import re
from collections.abc import Callable, Iterator, Mapping, Set
from contextlib import AbstractContextManager
from functools import reduce
from typing import Any, NamedTuple

from ftsafe._libraries import home_of_class, is_from_a_library

Options = Mapping[str, Any]
Condition = Callable[[Any, Options], object]
"""Is given the object whose method makes a store, and the call's keyword arguments."""


def always(owner: Any, options: Options) -> bool:
    return True


def never(owner: Any, options: Options) -> bool:
    return False


class KnownStore(NamedTuple):
    function: str
    """A part of the qualified name of the function that makes it, or "" for any."""
    attribute: str
    """What it stores, or "" for anything."""
    happens: Condition = always
    """For the coarse scan. A barrier sees for itself whether a store happens."""
    matters: Condition = always
    """If not, other calls do not depend on it, or the library has a lock of its own for it."""
    is_rare: bool = False
    """It happens only for unusual sizes, so `takes_turns` leaves it out until it has."""
    package: str = ""
    """Where the function is, if not in one of the libraries."""


stores: list[KnownStore] = []
"""The first that matches counts."""
indirect_writes: list[Callable[[Any, str, Options], Iterator[str]]] = []
"""For the coarse scan: given an object, a method's name and its options, yield what helper objects would write."""
hook_finders: list[Callable[[Any], list[Any]]] = []
"""Given a module whose `forward` has been replaced, return the objects that did it."""
hook_writes: list[Callable[[Any], object]] = []
"""For the coarse scan: say whether such an object moves weights or keeps state."""
moved_by_hook: list[Callable[[Any], Any]] = []
"""Return another module that such an object changes, or None."""
options_by_class: dict[str, str] = {}
"""The option that a positional argument of this class stands for."""
options_with_models: set[str] = set()
"""Options that name a second model, which the call may change as well."""

changes: dict[str, str] = {}
"""By library, a pattern for the names of the methods that make a lasting change to a module."""
is_so_already: dict[str, Callable[..., bool]] = {}
"""For some of those, by name. Given the modules and the method's arguments, say whether it would change nothing."""

settings: dict[str, Callable[[str, list[Any]], AbstractContextManager[object]]] = {}
"""For those that make a request's own setting. Given the name and the modules, return the block to make it in."""

made_for_each_call: set[str] = set()
"""Modules and classes, by full name, whose code changes only its own objects. It is watched once a model keeps one."""

only_functions: set[str] = set()
"""The qualified names of modules' classes that only wrap a function, and belong to no model. They need no claim."""

# These name classes, which count with their subclasses.
pipelines: set[str] = set()
pipeline_helpers: set[str] = set()
"""Components of a pipeline that are not modules, and keep state."""
configs: set[str] = set()
tokenizers: set[str] = set()
not_parts: set[str] = set()
"""They have a shim of their own, or are made for threads."""
shared_by_replicas: set[str] = set()
not_replicable: dict[str, str] = {}
"""With the reason."""

_ANY_STORE = KnownStore("", "")


def known_store(home: str, function: str, attribute: str) -> KnownStore:
    """`function` is a qualified name in the module `home`."""
    package, names = "" if is_from_a_library(home) else home.partition(".")[0] or "?", ("", *function.split("."))
    found = (each for each in stores if each.package == package and each.function in names)
    return next((each for each in found if each.attribute in ("", attribute)), _ANY_STORE)


def is_a_change(name: str) -> bool:
    return any(re.fullmatch(pattern, name) for pattern in changes.values())


def has_base(kind: type, names: Set[str]) -> bool:
    return any(base.__name__ in names and is_from_a_library(home_of_class(base)) for base in kind.__mro__)


def differs(value: object, *defaults: object) -> bool:
    """Say whether an option may be other than None and `defaults`, without running any code of its own."""
    return value is not None and not (type(value) in (bool, int, float, str) and value in defaults)


def has(*path: str) -> Condition:
    return lambda owner, options: reduce(lambda holder, name: getattr(holder, name, None), path, owner)
