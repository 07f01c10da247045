"""A request's own copy of some environment variables, for library calls that write one only to read it back.

Only Python code sees the copy. The overrides go on the class of `os.environ`, which `os.getenv` and
`from os import environ` also go through.
"""

import os
from collections.abc import Collection, Iterator, MutableMapping
from contextlib import contextmanager
from typing import Any

from ftsafe._overrides.overrides import Overrides, read
from ftsafe._sync import request

_KEY = "private environment"


def is_private(names: Collection[str] | None) -> bool:
    """Say whether the calling request has its own copy of `names` (None: of every variable)."""
    private = request.lookup(_KEY, ())
    return private is None or (bool(names) and all(name in private for name in names or ()))


@contextmanager
def private_environment(names: Collection[str] | None) -> Iterator[Overrides]:
    """Keep this request's writes to `names` to itself, and drop them at the end.

    With None, the request gets a whole environment of its own, which starts empty.
    """
    environ, kind = os.environ, os._Environ
    get, put, delete, iterate = (read(kind, f"__{name}__") for name in ("getitem", "setitem", "delitem", "iter"))
    own = {name: value for name in names or () if (value := environ.get(name)) is not None}

    def is_own(mapping: object, name: str) -> bool:
        return mapping is environ and (names is None or name in names)

    def get_own(mapping: object, name: str) -> Any:
        return own[name] if is_own(mapping, name) else get(mapping, name)

    def put_own(mapping: object, name: str, value: str) -> Any:
        return own.__setitem__(name, value) if is_own(mapping, name) else put(mapping, name, value)

    def delete_own(mapping: object, name: str) -> Any:
        return own.__delitem__(name) if is_own(mapping, name) else delete(mapping, name)

    def iterate_own(mapping: object) -> Iterator[str]:
        shared = [name for name in iterate(mapping) if not is_own(mapping, name)]
        return iter([*shared, *own] if mapping is environ else shared)

    with Overrides({_KEY: names}) as scope:
        scope.override(kind, "__getitem__", get_own)
        scope.override(kind, "__setitem__", put_own)
        scope.override(kind, "__delitem__", delete_own)
        scope.override(kind, "__iter__", iterate_own)
        scope.override(kind, "__len__", lambda mapping: sum(1 for _ in iterate_own(mapping)))
        if "clear" in vars(kind):  # from Python 3.15 it empties the real environment directly
            scope.override(kind, "clear", MutableMapping.clear)
        yield scope
