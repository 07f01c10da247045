"""A call's access set: the objects that it reads, and those that it writes.

Classes are judged once. The tree is walked again for later calls, so that an adapter, hook or layer added since is
not missed, but only while another thread is inside some model: a thread that is alone pays for no walk.

What is remembered about classes refers to them weakly, since a class can own weights, as a parametrized layer's does.
"""

import re
from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import compress
from typing import Any, NamedTuple
from weakref import ref

from torch.nn import Module

from ftsafe._models.conditions import Condition, Options, condition_of, hook_writes, hooks_on, option_writes
from ftsafe._models.stores import Store, reach, stores_by_class
from ftsafe._sync.modes import Access, writing

Kind = ref[type]


class Write(NamedTuple):
    reason: str
    reaches_config: bool = False
    reaches_modules: bool = True
    """False for what a pipeline stores on itself."""
    store: Store | None = None


class Tree:
    """A module, or a pipeline, with everything under it."""

    def __init__(self, *roots: Any) -> None:
        self.parts = [part for root in roots if not isinstance(root, Module) for part in (root, *_helpers_of(root))]
        """Pipelines, and their schedulers and guiders."""
        self.hooks: list[Any] = []
        by_id: dict[int, Any] = {}
        pending: list[Any] = [module for root in roots for module in top_modules(root)]
        for module in pending:
            if module is None or (key := id(module)) in by_id:
                continue
            by_id[key] = module
            state = module.__dict__
            if children := state.get("_modules"):
                pending += children.values()
            if "forward" in state:
                self.hooks += (hooks := hooks_on(module))
                # cpu_offload_with_hook: calling this module moves the one before it off the device.
                pending += [getattr(getattr(hook, "prev_module_hook", None), "model", None) for hook in hooks]
        self.ids = set(by_id)
        self.modules = list(by_id.values())
        self._types = list(map(type, self.modules))
        self.classes = frozenset(self._types)
        self.kinds: frozenset[Kind] = frozenset(map(ref, self.classes))

    def modules_of(self, kinds: Iterable[Kind]) -> Iterator[Any]:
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
    return [value for value in list(vars(root).values()) if isinstance(value, Module)]


def is_pipeline(value: object) -> bool:
    return any(
        base.__name__ in ("Pipeline", "DiffusionPipeline", "ModularPipeline")
        and base.__module__.startswith(("transformers.", "diffusers."))
        for base in type(value).__mro__
    )


def access_of_call(target: Any, entry: str, options: Options) -> Access:
    tree = Tree(target, *(model for model in [options.get("assistant_model")] if isinstance(model, Module)))
    found = list(writes(tree, target, entry, options))
    reads = tree.everything()
    if not found:
        return Access(reads)
    if any(write.reaches_config for write in found):
        return Access(reads, reads)
    parts = set(map(id, tree.parts))
    return Access(reads, tree.ids | parts if any(write.reaches_modules for write in found) else parts)


def access_of_block(*targets: Any) -> Access:
    return writing(Tree(*targets).everything())


def writes(tree: Tree, target: Any, entry: str, options: Options) -> Iterator[Write]:
    """Yield why `target.entry(**options)` must run alone. Nothing if it need not."""
    try:
        yield from _known_writes(tree, target, entry, options)
    except Exception as error:  # from the program's own objects, and perhaps on a bystander's thread
        yield Write(f"its arguments or attributes could not be judged ({type(error).__name__})", reaches_config=True)


def _known_writes(tree: Tree, target: Any, entry: str, options: Options) -> Iterator[Write]:
    if plan := _plan(ref(type(target)), entry, tree.kinds):
        for owner in [*tree.parts[:1], *tree.modules_of(plan)]:
            for condition, found in plan.get(ref(type(owner)), ()):
                if condition(owner, options):
                    yield from found
    for reason in option_writes(target, entry, options):
        yield Write(reason, reaches_config=True)
    for name in {type(hook).__name__ for hook in tree.hooks if hook_writes(hook)}:
        yield Write(f"{name} moves weights or keeps state around each forward")


@lru_cache(maxsize=256)
def _plan(root_kind: Any, entry: str, kinds: frozenset[Any]) -> dict[Kind, list[tuple[Condition, list[Write]]]]:
    root, classes = root_kind(), frozenset(kind() for kind in kinds)
    plan: dict[type, dict[Condition, list[Write]]] = {}
    for kind, stores in stores_by_class(root, entry, classes).items():
        for store in sorted(stores):
            if condition := condition_of(store):
                plan.setdefault(kind, {}).setdefault(condition, []).append(_write_for(kind, store))
    if not issubclass(root, Module):
        for path in sorted(reach(root, entry).loads):
            if _reconfigures(path):
                write = Write(f"{root.__name__} may call {'.'.join(path)}()")
                plan.setdefault(root, {}).setdefault(_is_module_called(path[0]), []).append(write)
    return {ref(kind): list(by_condition.items()) for kind, by_condition in plan.items()}


def _write_for(kind: type, store: Store) -> Write:
    # A closure goes by the function that made it, but a method of a local class by its own name.
    function = re.sub(r"(\.<locals>\.[^.]+)+$", "", store.function).rpartition(".")[2]
    reaches_modules = issubclass(kind, Module) or (len(store.path) > 1 and store.path[0] not in _HELPERS)
    reaches_config = any("config" in name for name in store.path) and reaches_modules
    reason = f"{kind.__name__} stores {'.'.join(store.path)} in {function}()"
    return Write(reason, reaches_config, reaches_modules, store)


def _reconfigures(path: tuple[str, ...]) -> bool:
    """Say whether a pipeline that uses `self.<path>` changes a component, as SDXL does to upcast its VAE."""
    return len(path) > 1 and (path[-1] in ("to", "half", "float") or path[-1].startswith(("set_", "enable_")))


def _is_module_called(name: str) -> Condition:
    return lambda pipeline, options: isinstance(vars(pipeline).get(name), Module)


_HELPERS = ("scheduler", "guider")


def _helpers_of(pipeline: Any) -> list[Any]:
    state = vars(pipeline).copy()
    return [value for name, value in state.items() if value is not None and any(word in name for word in _HELPERS)]


@lru_cache(maxsize=256)
def _kinds_with_config(kinds: frozenset[Kind]) -> frozenset[Kind]:
    return frozenset(kind for kind in kinds if hasattr(kind(), "config_class"))
