"""What a call stores on the modules of a tree, decided from their classes' code.

From each class's `forward`, and from the method that was called, every method, property, decorator and helper that
is given `self` is followed. A method that one class calls on a child is followed in every class of the tree that has
it. torch's own code is left out: what its layers store, such as BatchNorm's statistics, is meant to outlive a call.
"""

from collections.abc import Iterator
from functools import lru_cache
from types import CodeType, FunctionType
from typing import NamedTuple
from weakref import ref

from ftsafe._models.bytecode import Path, uses
from ftsafe._patching.redirect import unredirected

_LOOKED_UP_BY_NAME = {"generate": ("_sample", "_beam_search", "_assisted_decoding")}


class Store(NamedTuple):
    function: str
    """The qualified name of the function that makes it."""
    path: Path
    is_in_place: bool
    module: str
    """The name of the module that defines the function."""


class Reach(NamedTuple):
    stores: frozenset[Store]
    loads: frozenset[Path]
    functions: frozenset[tuple[CodeType, str]]
    """The code that is given `self` as its first argument, with the name of its module."""


def stores_by_class(root: type, entry: str, classes: frozenset[type]) -> dict[type, set[Store]]:
    """Return the stores that `root.entry` may lead to, in a tree whose objects are of `classes`."""
    found: dict[type, set[Store]] = {}
    for kind, reached in reach_by_class(root, entry, classes):
        if reached.stores:
            found.setdefault(kind, set()).update(reached.stores)
    return found


def reach_by_class(root: type, entry: str, classes: frozenset[type]) -> Iterator[tuple[type, Reach]]:
    from torch.nn import Module  # not at the top, because tokenizers are judged here too and need no torch

    pending = [(root, entry), *((kind, "forward" if issubclass(kind, Module) else "__call__") for kind in classes)]
    if not issubclass(root, Module):
        pending = [item for item in pending if item[0] is not root or item[1] == entry]
    followed = {*dir(Module), *dir(dict)}  # `self.weight.to(...)` is no call of a model's `to`
    while pending:
        kind, method = pending.pop()
        yield kind, (reached := reach(kind, method))
        names = {path[-1] for path in reached.loads if len(path) > 1 and path[-2] != "config"} - followed
        followed |= names
        pending += [(other, name) for name in names for other in classes if _definitions(other, name)]


def reach(kind: type, method: str) -> Reach:
    """Return what `method` and all that it calls do to `self`."""
    return _reach(ref(kind), method)  # weakly: a class can own weights, as those that parametrizations make do


@lru_cache(maxsize=4096)
def _reach(weak_kind: ref[type], method: str) -> Reach:
    kind = weak_kind()
    assert kind is not None
    stores: set[Store] = set()
    loads: set[Path] = set()
    functions = set()
    pending = [(function, 0) for function in _definitions(kind, method)[:1]]
    seen = set()
    while pending:
        function, position = item = pending.pop()
        if item in seen:
            continue
        seen.add(item)
        function = unredirected(function)
        code = function.__code__
        pending += [(inner, position) for inner in _decorated_by(function)]
        home = str(function.__globals__.get("__name__"))
        if position >= code.co_argcount or home.startswith(("torch.", "ftsafe._", "ftsafe.shims.")):
            continue
        found = uses(code, code.co_varnames[position])
        stores.update(Store(code.co_qualname, path, path in found.in_place, home) for path in found.stores)
        loads |= found.loads
        functions |= {(code, home)} if position == 0 else set()
        for name in {path[0] for path in found.loads}.union(_LOOKED_UP_BY_NAME.get(code.co_name, ())):
            pending += [(own, 0) for own in _definitions(kind, name)[:1]]
        for name in found.inherited:
            pending += [(inherited, 0) for inherited in _definitions(kind, name)]
        for name, at in found.passed_to:
            if isinstance(helper := _enclosed(function).get(name, function.__globals__.get(name)), FunctionType):
                pending.append((helper, at))
    return Reach(frozenset(stores), frozenset(loads), frozenset(functions))


def _definitions(kind: type, name: str) -> list[FunctionType]:
    """Return the methods or property getters called `name`, in resolution order."""
    found = (vars(base).get(name) for base in kind.__mro__)
    getters = (value.fget if isinstance(value, property) else value for value in found)
    return [function for function in getters if isinstance(function, FunctionType)]


def _decorated_by(wrapper: FunctionType) -> Iterator[FunctionType]:
    if isinstance(wrapped := vars(wrapper).get("__wrapped__"), FunctionType):
        yield wrapped
        return
    for value in _enclosed(wrapper).values():  # a decorator that does not use functools.wraps
        if isinstance(value, FunctionType) and value.__code__.co_varnames[:1] == ("self",):
            yield value


def _enclosed(function: FunctionType) -> dict[str, object]:
    values = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        try:
            values[name] = cell.cell_contents
        except ValueError:  # not assigned yet
            continue
    return values
