"""A request's layers over `os.environ`.

The dict behind `os.environ` never holds a layer's values. While one is open, `_Variables` stands in front of that
dict, and sends each read and write to the caller's innermost layer that covers the name.
"""

import os
from collections.abc import Iterator, MutableMapping
from typing import Any

from ftsafe._sync.request import WhileInUse, lookup

KEY = "layers of the environment"


class Layer:
    """Names and values are encoded, as in the dict behind `os.environ`. None stands for a variable that is not set."""

    def __init__(self, covers_all: bool, is_exported: bool) -> None:
        self.covers_all, self.is_exported, self.is_open = covers_all, is_exported, True
        self.values: dict[Any, Any] = {}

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


class _Variables(MutableMapping[Any, Any]):
    common: Any = {}  # noqa: RUF012 (replaced by the dict of `os.environ`)

    def __getitem__(self, name: Any) -> Any:
        if (layer := layer_over(name)) is None:
            return self.common[name]
        if (value := layer.values.get(name)) is None:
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
        return iter(self.copy())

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
