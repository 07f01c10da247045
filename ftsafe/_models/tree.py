"""The modules of a model, a pipeline or a plain object. They are what a block holds, and what a replica copies."""

from typing import Any

from torch.nn import Module

from ftsafe._code.resolver import own_attributes
from ftsafe._models import facts
from ftsafe._models.contents import can_be_a_part
from ftsafe._models.history import reference_to
from ftsafe._models.parts import Parts
from ftsafe._torch import names
from ftsafe._torch.tensors import memory_of


class Tree:
    def __init__(self, *roots: Any) -> None:
        self.owners = [each for root in roots if not isinstance(root, Module) for each in (root, *_helpers_of(root))]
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
                pending += list(children.values())
            if "forward" in state:
                self.hooks += (hooks := [hook for find in facts.hook_finders for hook in find(module)])
                pending += [moved(hook) for hook in hooks for moved in facts.moved_by_hook]
        self.ids = set(by_id)
        self.modules = list(by_id.values())

    def everything(self) -> set[int]:
        """Return the ids of the modules and owners, and of the configs, which other models may share."""
        configs = {
            id(config): config for module in self.modules if (config := module.__dict__.get("config")) is not None
        }
        shared = (key for key, config in configs.items() if facts.has_base(type(config), facts.configs))
        return self.ids.union(shared, map(id, self.owners))


def weights_of(modules: list[Module]) -> set[int]:
    """Return the keys of the parameters' memory, which replicas and other models may share."""
    tables = (module.__dict__.get(names.PARAMETERS) for module in modules)
    return {memory_of(weight) for table in tables if table for _, weight in list(table.items()) if weight is not None}


def top_modules(root: Any) -> list[Module]:
    if isinstance(root, Module):
        return [root]
    if is_pipeline(root) or not can_be_a_part(root):
        held = list(own_attributes(root).values())
    else:
        (parts := Parts(reference_to(root))).complete()
        held = [reference() for reference in parts.modules.values()]
    return [value for value in held if issubclass(type(value), Module)]


def is_pipeline(value: object) -> bool:
    return facts.has_base(type(value), facts.pipelines)


def _helpers_of(pipeline: Any) -> list[Any]:
    held = list(vars(pipeline).values()) if is_pipeline(pipeline) else []
    return [value for value in held if facts.has_base(type(value), facts.pipeline_helpers)]
