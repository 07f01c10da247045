"""A call's access set: the objects that it reads, and those that it writes.

Classes are judged once. The tree is walked again for later calls, so that an adapter, hook or layer added since is
not missed, but only while another thread is inside some model: a thread that is alone pays for no walk.

What is remembered about classes refers to them weakly, since a class can own weights, as a parametrized layer's does.
"""

import re
from collections.abc import Iterable, Iterator, Sequence, Set
from enum import IntEnum
from functools import lru_cache
from itertools import compress
from typing import Any, NamedTuple
from weakref import ref

from torch.nn import Module

from ftsafe._models.conditions import (
    Condition,
    Options,
    always,
    condition_of,
    hook_writes,
    hooks_on,
    is_rare,
    kept_per_call,
    option_writes,
)
from ftsafe._models.history import Write
from ftsafe._models.sites import sites_in
from ftsafe._models.state import is_foreign, is_from_a_library, is_ownable, own_attributes, walk
from ftsafe._models.stores import Reach, Store, reach, reach_by_class
from ftsafe._patching.side_table import SideTable
from ftsafe._sync.head_starts import after_the_first
from ftsafe._sync.modes import Access, writing
from ftsafe._torch import names
from ftsafe._torch.scripted import attributes_stored_by, is_scripted

Class = ref[type]


class Odds(IntEnum):
    """How sure it is that a store in the code will run."""

    RARE = 0
    POSSIBLE = 1
    CERTAIN = 2


class Prediction(NamedTuple):
    write: Write
    odds: Odds = Odds.CERTAIN
    path: tuple[str, ...] = ()


Plan = dict[Class, list[tuple[Condition, list[Prediction]]]]


class Tree:
    """A module, a pipeline or a plain object, with everything under it."""

    def __init__(self, *roots: Any) -> None:
        self.parts = [part for root in roots if not isinstance(root, Module) for part in (root, *_helpers_of(root))]
        """Pipelines with their schedulers and guiders, and plain objects."""
        self.hooks: list[Any] = []
        by_id: dict[int, Any] = {}
        pending: list[Any] = [module for root in roots for module in top_modules(root)]
        for module in pending:
            if module is None or (key := id(module)) in by_id:
                continue
            by_id[key] = module
            state = module.__dict__
            if children := state.get(names.CHILDREN):
                pending += children.values()
            if "forward" in state:
                self.hooks += (hooks := hooks_on(module))
                # cpu_offload_with_hook: calling this module moves the one before it off the device.
                pending += [getattr(getattr(hook, "prev_module_hook", None), "model", None) for hook in hooks]
        self.ids = set(by_id)
        self.modules = list(by_id.values())
        self._types = list(map(type, self.modules))
        self.classes = frozenset(self._types)
        self.kinds: frozenset[Class] = frozenset(map(ref, self.classes))

    def modules_of(self, kinds: Iterable[Class]) -> Iterator[Any]:
        return compress(self.modules, map({kind() for kind in kinds}.__contains__, self._types))

    def configs(self) -> list[int]:
        """Return the ids of the configs, which other models may share."""
        models = self.modules_of(_kinds_with_config(self.kinds))
        return [id(model.__dict__.get("config", model)) for model in models]

    def everything(self) -> set[int]:
        return self.ids.union(self.configs(), map(id, self.parts))


def top_modules(root: Any) -> list[Module]:
    if isinstance(root, Module):
        return [root]
    held = (
        list(own_attributes(root).values())
        if is_pipeline(root) or not is_ownable(root)
        else [each for each, _ in walk(root)]
    )
    return [value for value in held if issubclass(type(value), Module)]


def is_pipeline(value: object) -> bool:
    return any(
        base.__name__ in ("Pipeline", "DiffusionPipeline", "ModularPipeline")
        and base.__module__.startswith(("transformers.", "diffusers."))
        for base in type(value).__mro__
    )


def tree_of_call(target: Any, options: Options) -> Tree:
    return Tree(target, *(model for model in [options.get("assistant_model")] if isinstance(model, Module)))


def access_of_call(tree: Tree, helpers: Set[int], found: Sequence[Write]) -> Access:
    written = {key for write in found for key in write.objects}
    reads = tree.everything() | helpers | written
    if not found:
        return Access(reads)
    if any(write.reaches_config for write in found):
        return Access(reads, tree.everything() | written)
    written.update(map(id, tree.parts))
    # A call of a module that writes only to a helper still keeps the module's other calls out.
    reaches_modules = not tree.parts or any(write.reaches_modules for write in found)
    return Access(reads, tree.ids | written if reaches_modules else written)


def access_of_block(*targets: Any) -> Access:
    return writing(Tree(*targets).everything())


def predict(tree: Tree, target: Any, entry: str, options: Options, *, has_helpers: bool) -> Iterator[Prediction]:
    """Yield what `target.entry(**options)` may write, going by its code."""
    try:
        helpers = [value for value, _ in walk(target) if _is_helper(value)] if has_helpers else []
        yield from _known_writes(tree, helpers, target, entry, options)
    except Exception as error:  # from the program's own objects, and perhaps on a bystander's thread
        reason = f"its arguments or attributes could not be judged ({type(error).__name__})"
        yield Prediction(Write(reason, reaches_config=True))


def _is_helper(value: object) -> bool:
    return not issubclass(type(value), Module) and is_foreign(type(value))


def _known_writes(tree: Tree, helpers: list[Any], target: Any, entry: str, options: Options) -> Iterator[Prediction]:
    if plan := _plan(ref(type(target)), entry, tree.kinds | {ref(type(helper)) for helper in helpers}):
        for owner in [*tree.parts[:1], *helpers, *tree.modules_of(plan)]:
            for condition, found in plan.get(ref(type(owner)), ()):
                if condition(owner, options):
                    yield from found
    for reason in option_writes(target, entry, options):
        yield Prediction(Write(reason, reaches_config=True))
    for name in {type(hook).__name__ for hook in tree.hooks if hook_writes(hook)}:
        yield Prediction(Write(f"{name} moves weights or keeps state around each forward"))
    for module in tree.modules_of(_scripted_kinds(tree.kinds)):
        for name in _scripted_stores[module].of(module):
            yield Prediction(Write(f"TorchScript code stores {name}"), path=(name,))


class _ScriptedStores:
    _found: set[str] | None = None

    def of(self, module: Any) -> set[str]:
        if self._found is None:
            self._found = attributes_stored_by(module)
        return self._found


_scripted_stores = SideTable(_ScriptedStores)


@lru_cache(maxsize=256)
def _scripted_kinds(kinds: frozenset[Class]) -> frozenset[Class]:
    return frozenset(kind for kind in kinds if is_scripted(kind()))


@lru_cache(maxsize=256)
def _plan(root_kind: Any, entry: str, kinds: frozenset[Any]) -> Plan:
    return after_the_first((root_kind, entry, kinds), lambda: _make_plan(root_kind, entry, kinds))


@lru_cache(maxsize=256)  # for the threads that had missed the cache above
def _make_plan(root_kind: Any, entry: str, kinds: frozenset[Any]) -> Plan:
    root, classes = root_kind(), frozenset(kind() for kind in kinds)
    stores: dict[type, set[Store]] = {}
    for kind, reached in reach_by_class(root, entry, classes):
        stores.setdefault(kind, set()).update(reached.stores, _roundabout_stores(reached))
    plan: dict[type, dict[Condition, list[Prediction]]] = {}
    for kind in stores:
        for store in sorted(stores[kind]):
            if condition := condition_of(store):
                odds = Odds.POSSIBLE if condition is always else Odds.CERTAIN
                odds = Odds.RARE if is_rare(store) or store.path[-1] in kept_per_call else odds
                prediction = Prediction(write_for(kind, store), odds, store.path)
                plan.setdefault(kind, {}).setdefault(condition, []).append(prediction)
    if any(base.__name__.endswith("Pipeline") and is_from_a_library(base.__module__) for base in root.__mro__):
        for path in sorted(reach(root, entry).loads):
            if _reconfigures(path):
                prediction = Prediction(Write(f"{root.__name__} may call {'.'.join(path)}()"))
                plan.setdefault(root, {}).setdefault(_is_module_called(path[0]), []).append(prediction)
    return {ref(kind): list(by_condition.items()) for kind, by_condition in plan.items()}


def forget_plans() -> None:
    _make_plan.cache_clear()
    _plan.cache_clear()


def _roundabout_stores(reached: Reach) -> Iterator[Store]:
    """Yield a store for each function from outside the libraries that may write through an alias, a loop or `out=`."""
    plain = {store.function for store in reached.stores}
    for code, home in reached.functions:
        if not is_from_a_library(home) and code.co_qualname not in plain:
            for site in sites_in(code).values():
                if site.may_alias and site.label:
                    yield Store(code.co_qualname, (site.label,), False, home)


def write_for(kind: type, store: Store) -> Write:
    # A closure goes by the function that made it, but a method of a local class by its own name.
    function = re.sub(r"(\.<locals>\.[^.]+)+$", "", store.function).rpartition(".")[2]
    reaches_modules = issubclass(kind, Module) or (len(store.path) > 1 and store.path[0] not in _HELPERS)
    reaches_config = any("config" in name for name in store.path) and reaches_modules
    reason = f"{kind.__name__} stores {'.'.join(store.path)} in {function}()"
    return Write(reason, reaches_config, reaches_modules)


def _reconfigures(path: tuple[str, ...]) -> bool:
    """Say whether a pipeline that uses `self.<path>` changes a component, as SDXL does to upcast its VAE."""
    return len(path) > 1 and (path[-1] in ("to", "half", "float") or path[-1].startswith(("set_", "enable_")))


def _is_module_called(name: str) -> Condition:
    return lambda pipeline, options: isinstance(vars(pipeline).get(name), Module)


_HELPERS = ("scheduler", "guider")


def _helpers_of(pipeline: Any) -> list[Any]:
    state = vars(pipeline).copy() if is_pipeline(pipeline) else {}
    return [value for name, value in state.items() if value is not None and any(word in name for word in _HELPERS)]


@lru_cache(maxsize=256)
def _kinds_with_config(kinds: frozenset[Class]) -> frozenset[Class]:
    return frozenset(kind for kind in kinds if hasattr(kind(), "config_class"))
