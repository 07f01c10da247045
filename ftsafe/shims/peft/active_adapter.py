"""A request chooses its adapter, and another chooses its own before the first has made its calls.

The choice is kept on each of peft's layers, also in the models of transformers and diffusers. The methods that make it
are changes, so this needs `torch.changes`.
"""

from collections.abc import Iterator, MutableMapping
from contextlib import contextmanager
from functools import partial
from types import ModuleType
from typing import Any

from ftsafe._models import facts
from ftsafe._patching.patch import Patch
from ftsafe._settings import attributes, callers, flows
from ftsafe._settings.attributes import OwnValue, Place
from ftsafe._settings.callers import Spelling
from ftsafe._sync.request import lookup

_ACTIVE, _DISABLED, _SCALES = ("_active_adapter", "active_adapter"), ("_disable_adapters",), "scaling"
_SWITCHES = ("adapters", "lora", "adapter_layers")
_SETTERS = {
    "set_adapter": _ACTIVE,
    "set_adapters": (*_ACTIVE, _SCALES),
    **{f"{verb}_{what}": _DISABLED for verb in ("enable", "disable") for what in _SWITCHES},
}
_ADMINISTRATION = (
    "add_adapter",
    "load_adapter",
    "delete_adapter",
    "delete_adapters",
    "load_lora_weights",
    "load_lora_adapter",
)
"""These set the active adapter only at times, and may take away one that a request has chosen."""
_GETTERS = {"active_adapter", "active_adapters", "get_active_adapters"}
_SPELLING = Spelling("the active adapter", _GETTERS)


def apply(module: ModuleType, patch: Patch) -> None:
    flows.follow_flows(patch)
    for name in (*_SETTERS, *_ADMINISTRATION):
        facts.settings[name] = _choosing
        patch.on_undo(partial(facts.settings.pop, name))


@contextmanager
def _choosing(name: str, modules: list[Any]) -> Iterator[None]:
    if callers.is_by_a_library(but_for={name}):  # such as `disable_adapter()`, which is a block of its own
        yield
        return
    layers = [each for each in modules if "_active_adapter" in vars(each) or "active_adapter" in vars(each)]
    places = [
        (_Scales if attribute == _SCALES else _Choice)(layer, attribute)
        for layer in layers
        for attribute in _SETTERS.get(name, _ACTIVE)
        if attribute in vars(layer) and (attribute != _SCALES or type(vars(layer)[attribute]) is dict)
    ]
    trained = {id(weight): (layer, adapter, weight) for layer in layers for adapter, weight in _trained_in(layer)}
    with attributes.setting(places, _SPELLING, is_certain=name in _SETTERS, reads_them=name == "set_adapters"):
        yield
    if name.startswith("delete"):
        left = {adapter for layer in layers for table in _tables_of(layer) for adapter in table}
        for place in places:
            attributes.forget_values(place, lambda choice: not left.issuperset(_names_in(choice)))
    # A choice also freezes the other adapters, and another request may be training one.
    for layer, adapter, weight in trained.values():
        if not weight.requires_grad and _is_anothers(layer, adapter):
            weight.requires_grad = True
    if block := flows.block_of(flows.chain_for(_SPELLING.name)):
        thawed = [(layer, *each) for layer in layers for each in _trained_in(layer) if id(each[1]) not in trained]
        block.at_the_end[object()] = lambda _: _freeze_again(thawed)  # after the choice itself has gone


def _is_anothers(layer: Any, adapter: str) -> bool:
    place = Place(layer, _ACTIVE[0])
    chosen = {name for choice in (*attributes.values_in(place), place.read()) for name in _names_in(choice)}
    return adapter in chosen and adapter not in _names_in(lookup(place.key, place.read()))


def _freeze_again(thawed: list[tuple[Any, str, Any]]) -> None:
    for layer, adapter, weight in thawed:
        place = Place(layer, _ACTIVE[0])
        if not any(adapter in _names_in(choice) for choice in (*attributes.values_in(place), place.read())):
            weight.requires_grad = False


def _names_in(choice: Any) -> list[str]:
    return [choice] if type(choice) is str else choice if type(choice) is list else []


def _tables_of(layer: Any) -> list[Any]:
    return [getattr(layer, name, {}) for name in getattr(layer, "adapter_layer_names", ())]


def _trained_in(layer: Any) -> Iterator[tuple[str, Any]]:
    for table in _tables_of(layer):
        for adapter, part in table.items():
            weights = part.parameters() if hasattr(part, "parameters") else [part]
            yield from ((adapter, weight) for weight in weights if weight.requires_grad)


class _OwnChoice(OwnValue):
    goes_through = True  # as when an adapter is added or deleted


class _Choice(Place):
    def split(self) -> None:
        _OwnChoice.put_on(type(self.owner()), self.name)


class _Scales(Place):
    """A table by adapter, which is changed in place and to which other requests may add."""

    def read(self) -> Any:
        return dict(super().read())

    def write(self, value: Any) -> None:
        real = super().read()
        real.update({adapter: scale for adapter, scale in value.items() if adapter in real})

    def split(self) -> None:
        _OwnScales.put_on(type(self.owner()), self.name)


class _OwnScales(OwnValue):
    goes_through = True

    def __get__(self, owner: Any, kind: Any = None) -> Any:
        scales = super().__get__(owner, kind)
        return scales if owner is None or scales is owner.__dict__[self.name] else _Over(scales, vars(owner)[self.name])


class _Over(MutableMapping[str, Any]):
    def __init__(self, own: dict[str, Any], real: dict[str, Any]) -> None:
        self._own, self._real = own, real

    def __getitem__(self, adapter: str) -> Any:
        return self._own.get(adapter, self._real[adapter])

    def __setitem__(self, adapter: str, scale: Any) -> None:
        (self._own if adapter in self._own and adapter in self._real else self._real)[adapter] = scale

    def __delitem__(self, adapter: str) -> None:
        del self._real[adapter]
        self._own.pop(adapter, None)

    def __iter__(self) -> Iterator[str]:
        return iter(self._real)

    def __len__(self) -> int:
        return len(self._real)
