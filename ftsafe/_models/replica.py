"""A copy of a model, a pipeline or a plain object over the same weights.

It is a deep copy whose memo has been filled in beforehand. Each parameter becomes a fresh Parameter over the same
storage, so that gradients and `requires_grad` are the replica's own. Buffers and other tensors are cloned, since
forwards write to them. Whatever belongs to the program rather than to the model is shared: locks,
offloaded weights, and the objects that hooks report to.
"""

import copy
from collections import OrderedDict
from functools import partial
from types import CellType, FunctionType, MethodType
from typing import Any

import torch
from torch.nn import Module

from ftsafe._code.reach import Store, stores_by_class
from ftsafe._code.resolver import own_attributes
from ftsafe._errors import warn
from ftsafe._models import facts
from ftsafe._models.contents import ATOMS, MADE_FOR_THREADS
from ftsafe._models.tree import Tree, is_pipeline
from ftsafe._process.interrupts import pass_on_interruption
from ftsafe._torch import names
from ftsafe._torch.scripted import attributes_stored_by, copy_over_same_weights, is_scripted

_CONTAINERS = frozenset({dict, OrderedDict, set, list})
_REBUILT = {names.COMPILED_CALL, "_compiled_call"}  # closures over the original that a copy does without
_LARGE_BUFFER = 1 << 16


def replicate(original: Any) -> Any:
    """Raises TypeError, with the reason, for what cannot be replicated."""
    plan = Plan(original)
    memo = plan.memo()
    try:
        replica = copy.deepcopy(original, memo)
    except Exception as error:
        pass_on_interruption(error)
        raise plan.refusal(f"it cannot be copied ({type(error).__name__}: {error})") from error
    for module in plan.tree.modules:
        if is_scripted(type(module)):
            continue
        twin = memo.get(id(module))
        if twin is None or twin is module:
            raise plan.refusal(
                f"{type(module).__name__} has a __deepcopy__ that does not copy it as a part of the model"
            )
        for name in _REBUILT:
            vars(twin).pop(name, None)
        for name, weight in getattr(module, names.PARAMETERS).items():
            if weight is not None and getattr(twin, names.PARAMETERS).get(name) is not memo[id(weight)]:
                raise plan.refusal(f"copying {type(module).__name__} also copies its {name}")
    return replica


class Plan:
    """Sorts all that `original` holds into what to share, clone or copy. Raises TypeError if that cannot be done."""

    def __init__(self, original: Any) -> None:
        self._original = original
        self.tree = Tree(original)
        self._own = self.tree.ids | set(map(id, self.tree.owners))
        self._shared: list[Any] = []
        self._empty: list[Any] = []
        self._scripted: list[Any] = []
        self._tokenizers: list[Any] = []
        self._tensors: dict[int, Any] = {}
        self._keeps_state = self._check_classes()
        self._sort()

    def refusal(self, reason: str) -> TypeError:
        return TypeError(f"per_thread() cannot replicate this {type(self._original).__name__}: {reason}")

    def memo(self) -> dict[int, Any]:
        memo = {id(value): type(value)() for value in self._empty}
        memo |= {key: self._twin_of(tensor) for key, tensor in self._tensors.items()}
        memo |= {id(value): value for value in self._shared}
        memo |= {id(module): copy_over_same_weights(module) for module in self._scripted}
        memo |= {id(tokenizer): _own_tokenizer(tokenizer) for tokenizer in self._tokenizers}
        return memo

    def _check_classes(self) -> bool:
        """Return whether a call may store anything."""
        classes = frozenset(map(type, self.tree.modules))
        for kind in classes:
            for base in kind.__mro__:
                if reason := facts.not_replicable.get(base.__name__):
                    raise self.refusal(f"it has a {base.__name__}, and {reason}")
        found = stores_by_class(type(self._original), "forward", classes)
        stores = [(kind, store) for kind in found for store in found[kind] if _always_happens(store)]
        for kind, store in stores:
            if store.is_in_place and not {"weight", "bias"}.isdisjoint(store.path):
                raise self.refusal(f"{kind.__name__} changes {'.'.join(store.path)} in place, and weights are shared")
        return bool(stores) or not (isinstance(self._original, Module) or is_pipeline(self._original))

    def _sort(self) -> None:
        seen, pending = set(), [self._original]
        for value in pending:
            kind = type(value)
            if kind in ATOMS or id(value) in seen:
                continue
            seen.add(id(value))
            if kind in _CONTAINERS and not value:
                self._empty.append(value)
            elif isinstance(value, torch.Tensor):
                if torch.nn.parameter.is_lazy(value):
                    raise self.refusal("it has lazy parameters; call it once first")
                self._tensors[id(value)] = value
            elif is_scripted(kind):
                if weights := attributes_stored_by(value) & {"weight", "bias"}:
                    raise self.refusal(f"its TorchScript code changes {min(weights)} in place, and weights are shared")
                self._scripted.append(value)
            elif kind.__module__.startswith("tokenizers") or is_tokenizer(kind):
                self._tokenizers.append(value)
            elif isinstance(value, Module) or id(value) in self._own:
                pending += self._attributes_of(value)
            elif isinstance(value, MADE_FOR_THREADS) or facts.has_base(kind, facts.shared_by_replicas):
                self._shared.append(value)
            elif kind is not FunctionType:
                offloaded = getattr(value, "__dict__", {}).get("weights_map")
                self._shared.append(offloaded)
                pending += [held for held in _contents(value) if held is not offloaded]

    def _attributes_of(self, owner: Any) -> list[Any]:
        state = owner.__getstate__() if type(owner).__name__ == "OptimizedModule" else own_attributes(owner)
        found = []
        for name, value in list(state.items()):
            if type(value) in ATOMS or name in _REBUILT:
                continue
            if type(value) in _CONTAINERS and not value:  # most of a module, so it skips the general path
                self._empty.append(value)
                continue
            if name.endswith("_hooks") and isinstance(value, dict):
                for hook in list(value.values()):
                    self._share_outsiders(hook)
            elif callable(value) and not isinstance(value, Module) and self._closes_over_original(value):
                if name != "forward" and (hasattr(Module, name) or name in ("npu", "mlu", "musa", "sdaa", "neuron")):
                    continue  # accelerate's warnings around to() and cuda()
                raise self.refusal(f"{type(owner).__name__}.{name} is a closure over the original, and would run it")
            found.append(value)
        return found

    def _share_outsiders(self, hook: Any) -> None:
        """A hook's collector must stay the one that its owner reads."""
        if isinstance(hook, MethodType | partial) or type(hook).__name__ == names.WRAPPED_HOOK:
            for part in _contents(hook):
                self._share_outsiders(part)
        elif id(hook) not in self._own and not isinstance(hook, torch.nn.Parameter):
            self._shared.append(hook)

    def _closes_over_original(self, function: Any) -> bool:
        """deepcopy rebinds methods and partials, but leaves a function, and all that it encloses, as it is."""
        seen, pending = set(), [(function, False)]
        for value, is_enclosed in pending:
            if (id(value), is_enclosed) in seen or type(value) in ATOMS or isinstance(value, MADE_FOR_THREADS):
                continue
            seen.add((id(value), is_enclosed))
            if id(value) in self._own:
                if is_enclosed:
                    return True
            elif isinstance(value, FunctionType):
                cells = [cell.cell_contents for cell in value.__closure__ or () if cell != CellType()]
                pending += [(held, True) for held in (*cells, *(value.__defaults__ or ()))]
            elif not isinstance(value, torch.Tensor | Module):
                pending += [(held, is_enclosed) for held in _contents(value)]
        return False

    def _twin_of(self, tensor: Any) -> Any:
        # An inference tensor could not be updated or trained outside the block that happened to be open.
        with torch.inference_mode(tensor.is_inference()), torch.no_grad():
            twin = tensor.detach()
            if isinstance(tensor, torch.nn.Parameter):
                if type(twin) is not type(tensor):
                    twin = names.find(names.MAKE_SUBCLASS)(type(tensor), twin)
            elif self._keeps_state or tensor.is_floating_point() or tensor.numel() < _LARGE_BUFFER:
                twin = twin.clone()  # all but the large integer buffers in which quantized layers keep their weights
            vars(twin).update(vars(tensor))
            return twin.requires_grad_(tensor.requires_grad and tensor.is_leaf)


def _always_happens(store: Store) -> bool:
    known = facts.known_store(store.module, store.function, store.path[-1])
    return known.happens is known.matters is facts.always


def is_tokenizer(kind: type) -> bool:
    return facts.has_base(kind, facts.tokenizers)


def _own_tokenizer(tokenizer: Any) -> Any:
    try:
        return copy.deepcopy(tokenizer)
    except Exception as error:  # a backend with a component written in Python
        pass_on_interruption(error)
        warn(
            f"Replicas share one {type(tokenizer).__name__}, because it cannot be copied ({error}). "
            "Pass its settings to each call, rather than setting its attributes."
        )
        return tokenizer


def _contents(value: Any) -> list[Any]:
    if isinstance(value, MethodType):
        return [value.__func__, value.__self__]
    found = list(getattr(value, "__dict__", {}).values())
    if isinstance(value, dict):
        found += value.values()
    elif isinstance(value, list | tuple | set | frozenset):
        found += value
    elif isinstance(value, partial):
        found += [value.func, *value.args, *value.keywords.values()]
    return found
