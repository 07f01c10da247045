"""What a call may store on an object and its parts, decided from their classes' code: the coarse scan.

From each class's `forward`, and from the method that was called, every method, property, decorator and helper that
is given `self` is followed. A method that one class calls on a child is followed in every class of the tree that has
it. torch's own code is left out: what its layers store, such as BatchNorm's statistics, is meant to outlive a call.
"""

import builtins
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from types import CodeType, FunctionType
from typing import NamedTuple
from weakref import ref

from ftsafe._code.bytecode import read
from ftsafe._code.expressions import Action, Expression, Form, Path, Site
from ftsafe._code.mutators import changes_its_argument, changes_its_receiver, is_in_place
from ftsafe._libraries import is_from_a_library
from ftsafe._patching.redirect import unredirected
from ftsafe._process.interrupts import pass_on_interruption

called_by_name: dict[str, tuple[str, ...]] = {}
"""By a method's name, the others that it finds through a table, which its code does not show."""
_DEEPEST = 4
_NAMED_WRITES = {"register_buffer", "register_parameter", "add_module", "__setattr__", "setattr", "delattr"}
_MODULE_WRITES = {"register_forward_hook": "_forward_hooks", "register_forward_pre_hook": "_forward_hooks"}
_MODULE_WRITES |= {"load_state_dict": "weights"}


@dataclass
class Uses:
    """What one function does to one of its arguments. A path begins after the argument."""

    stores: set[Path] = field(default_factory=set)
    """Attributes that are assigned, deleted or changed in place."""
    in_place: set[Path] = field(default_factory=set)
    """Those of the stores that write into a tensor's memory."""
    unlocked: set[Path] = field(default_factory=set)
    """Those that are made outside any lock."""
    loads: set[Path] = field(default_factory=set)
    inherited: set[str] = field(default_factory=set)
    """Names looked up through `super()`."""
    passed_to: set[tuple[str, int, Path]] = field(default_factory=set)
    """Functions, by name, that are given the argument or a part of it, with its position."""
    calls: set[tuple[Path, bool]] = field(default_factory=set)
    """What is called, and whether that is under a lock."""
    locks: set[str] = field(default_factory=set)
    """The names of the blocks that may be locks: those that are kept somewhere, and not made on the spot."""
    is_passed_on: bool = False
    """The argument itself is given to something other than a built-in function."""


@lru_cache(maxsize=8192)
def uses(code: CodeType, argument: str) -> Uses:
    found = Uses()
    _collect(code, {argument: ()}, found)
    return found


def _collect(code: CodeType, roots: dict[str, Path], found: Uses) -> None:
    def from_roots(paths: frozenset[Path]) -> list[Path]:
        return [(*roots[path[0]], *path[1:]) for path in paths if path[0] in roots]

    listing, enclosed = read(code), dict(roots)
    if not listing.is_understood:
        found.stores.add(("*",))
    for site in listing.sites:
        target = site.target
        locks = {name_of_block(each) for each in site.locks if each.form is not Form.CALL or each.operands[0].paths}
        found.locks |= locks
        if site.action is Action.CALL:
            found.calls.update((path, bool(locks)) for path in from_roots(target.paths))
            if target.form is not Form.GLOBAL or not hasattr(builtins, target.name):
                given = (*site.arguments, *site.keywords.values())
                found.is_passed_on |= any(() in from_roots(each.paths) for each in given if each.form is Form.LOCAL)
        if site.action is Action.LOAD and target.form is Form.ATTRIBUTE:
            if (owner := target.operands[0]).form is Form.CALL and owner.operands[0].last_name == "super":
                found.inherited.add(target.name)
            else:
                found.loads.update(from_roots(target.paths))
        elif site.action is Action.CALL and target.form in (Form.GLOBAL, Form.LOCAL):
            for position, value in enumerate(site.arguments):
                if target.name == "getattr" and position == 0 and len(site.arguments) > 1:
                    found.loads.update((*path, site.arguments[1].text or "*") for path in from_roots(value.paths))
                elif target.name not in ("setattr", "delattr", "super"):
                    found.passed_to.update((target.name, position, path) for path in from_roots(value.paths))
        for paths, name, is_in_memory in changes_at(site):
            stores = [(*path, *name) or ("*",) for path in from_roots(paths)]
            found.stores.update(stores)
            found.unlocked.update(() if locks else stores)
            found.in_place.update(stores if is_in_memory else ())
    enclosed |= {name: path for name, paths in listing.cells.items() for path in from_roots(paths)}
    for inner in code.co_consts:
        names = inner.co_freevars if isinstance(inner, CodeType) else ()
        if shared := {name: enclosed[name] for name in names if name in enclosed}:
            _collect(inner, shared, found)


def name_of_block(block: Expression) -> str:
    return (block.operands[0] if block.form is Form.CALL else block).last_name


def changes_at(site: Site) -> Iterator[tuple[frozenset[Path], Path, bool]]:
    """Yield what a site seems to change, the attribute that it stores there, and whether it writes into a tensor."""
    target, arguments = site.target, site.arguments
    if site.action is Action.STORE_ATTRIBUTE:
        yield target.paths, (site.key.name,), False
    elif site.action is Action.STORE_ITEM or (site.action is Action.OPERATE and target.form is Form.LOCAL):
        yield target.paths, (), False
    elif site.action is Action.CALL:
        name, owner = target.last_name, target.operands[0] if target.form is Form.ATTRIBUTE else None
        if owner is not None and owner.paths:
            if name in _NAMED_WRITES and arguments:
                yield owner.paths, (arguments[0].text or "*",), False
            elif name in _MODULE_WRITES:
                yield owner.paths, (_MODULE_WRITES[name],), False
            elif changes_its_receiver(name) and name not in ("add", "sort", "subtract", "partition"):  # tensors' too
                yield frozenset(path for path in owner.paths if len(path) > 1), (), is_in_place(name)
        elif name in _NAMED_WRITES and len(arguments) > 1:
            yield arguments[0].paths, (arguments[1].text or "*",), False
        elif arguments and name != "next" and (changes_its_argument(name) or _says_inplace(site)):
            yield arguments[0].paths, (), is_in_place(name)
        if "out" in site.keywords:
            yield site.keywords["out"].paths, (), True


def _says_inplace(site: Site) -> bool:
    return "inplace" in site.keywords and site.keywords["inplace"].name is True


class Store(NamedTuple):
    function: str
    """The qualified name of the function that makes it."""
    path: Path
    is_in_place: bool
    module: str
    """The name of the module that defines the function."""
    is_locked: bool


class Reach(NamedTuple):
    stores: frozenset[Store]
    loads: frozenset[Path]
    calls: frozenset[tuple[Path, bool]]
    locks: frozenset[str]
    is_passed_on: bool
    codes: frozenset[CodeType]


def stores_by_class(root: type, entry: str, classes: frozenset[type]) -> dict[type, set[Store]]:
    """Return the stores that `root.entry` may lead to, in an object whose parts are of `classes`."""
    from torch.nn import Module  # not at the top, because tokenizers are judged here too and need no torch

    pending = [(root, entry), *((kind, "forward" if issubclass(kind, Module) else "__call__") for kind in classes)]
    if not issubclass(root, Module):
        pending = [item for item in pending if item[0] is not root or item[1] == entry]
    followed = {*dir(Module), *dir(dict)}  # `self.weight.to(...)` is no call of a model's `to`
    found: dict[type, set[Store]] = {}
    for kind, method in pending:
        if (reached := reach(kind, method)).stores:
            found.setdefault(kind, set()).update(reached.stores)
        names = {path[-1] for path in reached.loads if len(path) > 1 and path[-2] != "config"} - followed
        followed |= names
        pending += [(other, name) for name in names for other in classes if definitions(other, name)]
    return found


def reach(kind: type, method: str) -> Reach:
    """Return what `method` and all that it calls do to `self`."""
    return _reach(ref(kind), method)  # weakly: a class can own weights, as those that parametrizations make do


@lru_cache(maxsize=4096)
def _reach(weak_kind: ref[type], method: str) -> Reach:
    kind = weak_kind()
    assert kind is not None
    stores: set[Store] = set()
    loads: set[Path] = set()
    pending: list[tuple[FunctionType, int, Path]] = [(function, 0, ()) for function in definitions(kind, method)[:1]]
    calls: set[tuple[Path, bool]] = set()
    locks: set[str] = set()
    seen, codes, is_passed_on = set(), set(), False
    while pending:
        function, position, prefix = item = pending.pop()
        if item in seen or len(prefix) > _DEEPEST:
            continue
        seen.add(item)
        function = unredirected(function)
        code = function.__code__
        pending += [(inner, position, prefix) for inner in _decorated_by(function)]
        home = str(function.__globals__.get("__name__"))
        if position >= code.co_argcount or home.startswith(("torch.", "ftsafe._", "ftsafe.shims.")):
            continue
        found = uses(code, code.co_varnames[position])
        for path in found.stores:
            whole = prefix if prefix and path == ("*",) else (*prefix, *path)
            stores.add(Store(code.co_qualname, whole, path in found.in_place, home, path not in found.unlocked))
        loads.update((*prefix, *path) for path in found.loads)
        calls.update(((*prefix, *path), is_locked) for path, is_locked in found.calls)
        locks |= found.locks
        codes.add(code)
        if not prefix:
            is_passed_on |= found.is_passed_on
            for name in {path[0] for path in found.loads}.union(called_by_name.get(code.co_name, ())):
                pending += [(own, 0, ()) for own in definitions(kind, name)[:1]]
            pending += [(inherited, 0, ()) for name in found.inherited for inherited in definitions(kind, name)]
        for name, at, path in found.passed_to:
            helper = enclosed_by(function).get(name, function.__globals__.get(name))
            # The libraries' helpers are given configs and layers all the time, and change only their own copies.
            if isinstance(helper, FunctionType) and not (path and is_from_a_library(home)):
                pending.append((helper, at, (*prefix, *path)))
    return Reach(
        frozenset(stores), frozenset(loads), frozenset(calls), frozenset(locks), is_passed_on, frozenset(codes)
    )


def definitions(kind: type, name: str) -> list[FunctionType]:
    """Return the methods or property getters called `name`, in resolution order."""
    found = (vars(base).get(name) for base in kind.__mro__)
    getters = (value.fget if isinstance(value, property) else value for value in found)
    return [function for function in getters if isinstance(function, FunctionType)]


def _decorated_by(wrapper: FunctionType) -> Iterator[FunctionType]:
    if isinstance(wrapped := vars(wrapper).get("__wrapped__"), FunctionType):
        yield wrapped
        return
    for value in enclosed_by(wrapper).values():  # a decorator that does not use functools.wraps
        if isinstance(value, FunctionType) and value.__code__.co_varnames[:1] == ("self",):
            yield value


def enclosed_by(function: FunctionType) -> dict[str, object]:
    values = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        try:
            values[name] = cell.cell_contents
        except ValueError as error:  # not assigned yet
            pass_on_interruption(error)
            continue
    return values
