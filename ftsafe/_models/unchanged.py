"""A store of what is already there, which changes nothing for other calls."""

from collections import deque
from collections.abc import Callable
from types import MethodType
from typing import Any, NamedTuple

import torch

from ftsafe._code.resolver import UNKNOWN, attribute_of, is_plain_key, item_of
from ftsafe._models.contents import ATOMS
from ftsafe._torch import watched
from ftsafe._torch.tensors import are_equal, is_on_the_host


class Store(NamedTuple):
    owner: Any
    key: Any
    value: Any
    is_attribute: bool
    method: str
    is_known: bool
    """It is a library's own, so an equal tensor is known to be a cache and not the start of a sum."""

    @property
    def plain_key(self) -> object:
        return self.key if is_plain_key(self.key) else None

    def changes_nothing(self, is_only_replaced: Callable[[], bool]) -> bool:
        """`is_only_replaced` says that no code changes the attribute in place, so that an equal list is as good."""
        owner, key, method, kind = self.owner, self.key, self.method, type(self.owner)
        if method == "copy_":
            return self.is_known and are_equal(owner, self.key)
        if issubclass(kind, torch.Tensor) and "requires_grad" in (method[:-1], key if type(key) is str else ""):
            return watched.describe(owner, "requires_grad") is (key if method == "requires_grad_" else self.value)
        if method == "clear":
            return kind in (dict, list, set, deque) and not owner
        if not is_plain_key(key):
            return False
        if kind is set:
            return method == ("add" if key in owner else "discard")
        if method in ("setdefault", "pop"):
            return issubclass(kind, dict) and method == ("setdefault" if dict.__contains__(owner, key) else "pop")
        if self.value is UNKNOWN or (method and "set" not in method):
            return False
        if issubclass(kind, torch.Tensor):
            return (
                self.is_attribute and key == "data" and (self.value is owner or watched.is_same_view(owner, self.value))
            )
        old = attribute_of(owner, key) if self.is_attribute else item_of(owner, key)
        return self.is_as_good(old, self.value, is_only_replaced)

    def is_as_good(self, old: Any, new: Any, is_only_replaced: Callable[[], bool], depth: int = 4) -> bool:
        if old is new or type(old) is not (kind := type(new)):
            return old is new
        if kind in ATOMS:
            return bool(old == new)
        if kind is MethodType:
            return old.__func__ is new.__func__ and old.__self__ is new.__self__
        if kind is torch.Tensor:
            return self.is_known and is_on_the_host(old) and are_equal(old, new) and is_only_replaced()
        # An empty list is there to be filled.
        if kind not in (tuple, list, dict) or len(old) != len(new) or not depth or not (new or kind is tuple):
            return False
        pairs = zip(*([*each.copy().items()] if kind is dict else each[:] for each in (old, new)), strict=False)
        is_equal = all(self.is_as_good(one, other, is_only_replaced, depth - 1) for one, other in pairs)
        return is_equal and (kind is tuple or is_only_replaced())

    def make(self) -> None:
        if self.is_attribute:
            is_direct = self.method == "__setattr__"
            (object.__setattr__ if is_direct else setattr)(self.owner, self.key, self.value)
        elif self.method in ("add", "discard", "copy_", "requires_grad_"):
            getattr(self.owner, self.method)(self.key)
        elif self.method == "clear":
            self.owner.clear()
        elif self.method == "pop":
            self.owner.pop(self.key, None)
        elif self.method != "setdefault":
            self.owner[self.key] = self.value
