"""The coarse scan: what a call may write, going by the code of its object's classes.

It decides where no store can be seen: in compiled code, in TorchScript and on Python 3.11. `takes_turns` uses it for
calls that have not been made yet.
"""

import re
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import Any
from weakref import ref

from torch.nn import Module

from ftsafe._code.reach import Store, reach, stores_by_class
from ftsafe._libraries import home_of_class, is_third_party
from ftsafe._models import facts
from ftsafe._models.facts import KnownStore, Options
from ftsafe._models.parts import Parts
from ftsafe._patching.side_table import SideTable
from ftsafe._process.interrupts import pass_on_interruption
from ftsafe._torch.scripted import attributes_stored_by, is_scripted

_Plan = list[tuple[ref[type], Store, KnownStore]]
_Matters = Callable[[Store, Any], bool]
"""Is given a store, and the object whose method makes it."""
_scripted_stores = SideTable(set[str])


def possible_writes(
    target: Any, parts: Parts, entry: str, options: Options, *, with_rare: bool, matters: _Matters = lambda *_: True
) -> dict[str, bool]:
    """Return a reason for each write that `target.entry(**options)` may make, and whether it may reach a module."""
    try:
        found = [*_stores(target, parts, entry, options, with_rare, matters)]
        found += (
            (reason, True) for reason in (*_indirect_writes(target, parts, entry, options), *scripted_writes(parts))
        )
        return dict(sorted(found))
    except Exception as error:  # a condition reads the program's own objects
        pass_on_interruption(error)
        return {f"its arguments or attributes could not be judged ({type(error).__name__})": True}


def scripted_writes(parts: Parts) -> list[str]:
    found = set()
    if any(is_scripted(kind) for reference in parts.own_classes.copy() if (kind := reference())):
        for module in _modules(parts):
            if is_scripted(type(module)):
                known = _scripted_stores.get(module)
                found |= _scripted_stores.setdefault(module, attributes_stored_by(module)) if known is None else known
    return [f"TorchScript code stores {name}" for name in sorted(found - parts.harmless)]


def reason_for(kind: type, attribute: str, function: str) -> str:
    # A closure goes by the function that made it, but a method of a local class by its own name.
    name = re.sub(r"(\.<locals>\.[^.]+)+$", "", function).rpartition(".")[2]
    return f"{kind.__name__} stores {attribute} in {name}()"


def _stores(
    target: Any, parts: Parts, entry: str, options: Options, with_rare: bool, matters: _Matters
) -> Iterator[tuple[str, bool]]:
    if (found := parts.derived.get(key := (_plan, entry))) is None:
        plan = _plan(ref(type(target)), entry, frozenset(parts.own_classes))
        owners: dict[ref[type], list[ref[Module]]] = {kind: [] for kind, _, _ in plan}
        for module in _modules(parts):
            owners.get(ref(type(module)), []).append(ref(module))
        found = parts.derived[key] = plan, owners
    plan, owners = found
    for weak_kind, store, known in plan:
        if (kind := weak_kind()) and parts.harmless.isdisjoint(store.path) and (with_rare or not known.is_rare):
            candidates = [each() for each in owners[weak_kind]] if issubclass(kind, Module) else [target]
            if any(
                known.happens(each, options) and known.matters(each, options) and matters(store, each)
                for each in candidates
            ):
                is_pipelines_own = facts.has_base(kind, facts.pipelines) and len(store.path) == 1
                is_apart = is_pipelines_own or facts.has_base(kind, facts.pipeline_helpers)
                yield reason_for(kind, ".".join(store.path), store.function), not is_apart


def _indirect_writes(target: Any, parts: Parts, entry: str, options: Options) -> Iterator[str]:
    for writes in facts.indirect_writes:
        yield from writes(target, entry, options)
    if (hooked := parts.derived.get(_indirect_writes)) is None:
        hooked = parts.derived[_indirect_writes] = [ref(each) for each in _modules(parts) if "forward" in vars(each)]
    for module in (each for reference in hooked if (each := reference()) is not None):
        for hook in (hook for find in facts.hook_finders for hook in find(module)):
            if any(writes(hook) for writes in facts.hook_writes):
                yield f"{type(hook).__name__} moves weights or keeps state around each forward"


def hook_stores(hook: Any, *methods: str) -> bool:
    return any(reach(type(hook), method).stores for method in methods)


@lru_cache(maxsize=256)
def _plan(weak_root: ref[type], entry: str, weak_classes: frozenset[ref[type]]) -> _Plan:
    """Classes are held weakly, since one can own weights, as a parametrized layer's does."""
    root, classes = weak_root(), filter(None, (reference() for reference in weak_classes))
    assert root is not None
    stores = stores_by_class(root, entry, frozenset(kind for kind in classes if kind is root or _keeps_state(kind)))
    return [
        (ref(kind), store, facts.known_store(store.module, store.function, store.path[-1]))
        for kind in stores
        for store in sorted(stores[kind])
    ]


def _keeps_state(kind: type) -> bool:
    return (
        issubclass(kind, Module) or is_third_party(home_of_class(kind)) or facts.has_base(kind, facts.pipeline_helpers)
    )


def _modules(parts: Parts) -> list[Module]:
    return [module for reference in list(parts.modules.values()) if (module := reference()) is not None]
