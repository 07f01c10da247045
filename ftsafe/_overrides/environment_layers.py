"""A request's layers over `os.environ`.

The dict behind `os.environ` never holds a layer's values. While one is open, `_Variables` stands in front of that
dict, and sends each read and write to the caller's innermost layer that covers the name.
"""

import os
import threading
from collections.abc import Iterator, MutableMapping
from typing import Any

from ftsafe._sync.request import WhileInUse, lookup

KEY = "layers of the environment"


class Layer:
    """Names and values are encoded, as in the dict behind `os.environ`. None stands for a variable that is not set."""

    def __init__(self, covers_all: bool, is_exported: bool) -> None:
        self.covers_all, self.is_exported, self.is_open = covers_all, is_exported, True
        self.values: dict[Any, Any] = {}
        self.thread = threading.get_ident()

    def covers(self, name: object) -> bool:
        return self.is_open and (self.covers_all or name in self.values)


def own_layers() -> list[Layer]:
    """Innermost first."""
    return [layer for layer in lookup(KEY, ()) if layer.is_open]


def layer_over(name: object) -> Layer | None:
    for layer in own_layers():
        if layer.covers(name):
            return layer
    return None


class _Walk:
    """`os.environ` is copied by listing its names and then reading each. Another thread may end a block in between.

    So a thread that reads the names in the order of its listing still gets the values of the blocks that it listed.
    Any other read ends the walk.
    """

    def __init__(self, layers: list[Layer]) -> None:
        self.layers, self.unread = layers, list[Any]()
        self._process, self._release = os.getpid(), in_front.use()

    def __del__(self) -> None:
        if self._process == os.getpid():  # a forked child drops other threads' values before its locks are usable
            self._release()

    def value_of_ended_block(self, name: Any) -> Any:
        return next((each.values[name] for each in self.layers if not each.is_open and name in each.values), None)


class _ThisThread(threading.local):
    walk: _Walk | None = None


_this_thread = _ThisThread()


class _Variables(MutableMapping[Any, Any]):
    common: Any = {}  # noqa: RUF012 (replaced by the dict of `os.environ`)

    def __getitem__(self, name: Any) -> Any:
        value = (self.common if (layer := layer_over(name)) is None else layer.values).get(name)
        if (walk := _this_thread.walk) is not None:
            is_next = bool(walk.unread) and walk.unread.pop() == name
            if is_next and value is None:
                value = walk.value_of_ended_block(name)
            if not is_next or not walk.unread:
                _this_thread.walk = None
        if value is None:
            raise KeyError(name)
        return value

    def __setitem__(self, name: Any, value: Any) -> None:
        (self.common if (layer := layer_over(name)) is None else layer.values)[name] = value

    def __delitem__(self, name: Any) -> None:
        if (layer := layer_over(name)) is None:
            del self.common[name]
        elif layer.values.get(name) is None:
            raise KeyError(name)
        else:
            layer.values[name] = None

    def __iter__(self) -> Iterator[Any]:
        layers, thread = own_layers(), threading.get_ident()
        walk = _this_thread.walk = _Walk(layers) if any(layer.thread != thread for layer in layers) else None
        names = list(self.copy())
        if walk is not None:
            walk.unread = names[::-1]
        return iter(names)

    def __len__(self) -> int:
        return len(self.copy())

    def __reduce__(self) -> Any:
        return dict, (self.copy(),)  # for `deepcopy(os.environ)`

    def items(self) -> Any:
        return self.copy().items()

    def copy(self) -> dict[Any, Any]:
        return seen_through_layers(self.common.copy())


def seen_through_layers(variables: dict[Any, Any]) -> dict[Any, Any]:
    for layer in reversed(own_layers()):
        variables = layer.values.copy() if layer.covers_all else variables | layer.values
    return {name: value for name, value in variables.items() if value is not None}


all_variables = _Variables()


class _InFront(WhileInUse):
    def put_in_place(self) -> None:
        self._mappings: list[Any] = [os.environ, getattr(os, "environb", os.environ)]
        if (common := self._mappings[0]._data) is not all_variables:
            all_variables.common = common
        for mapping in self._mappings:
            mapping._data = all_variables

    def take_away(self) -> None:
        for mapping in self._mappings:
            mapping._data = all_variables.common


in_front = _InFront()
