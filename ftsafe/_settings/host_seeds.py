"""Seeding Python's and numpy's global generators."""

import random
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

from ftsafe._patching.patch import Function, Patch
from ftsafe._settings.callers import Spelling
from ftsafe._settings.flows import Flow
from ftsafe._settings.resources import Private, Resource
from ftsafe._sync.request import lookup
from ftsafe._torch import host_random

_PYTHONS = random.random.__self__  # type: ignore[attr-defined]


class _Generator(Private):
    def __init__(self, library: str) -> None:
        self.library, self.own = library, host_random.new_generator(library)

    def put_in_place(self, flow: Flow) -> None:
        flow.values[self.library, "generator"] = self.own
        host_random.put_in_place(flow, self.library, self.own, but_for="seed")


class _Seed(Resource):
    def __init__(self, library: str, getter: str, setter: str) -> None:
        super().__init__(Spelling(f"{library}'s seed", {getter}, {setter}))
        self.library, self._getter = library, getter
        self.shared: Any = None

    def generator(self) -> Any:
        return lookup((self.library, "generator")) or self.shared

    def make_private(self) -> Private:
        return _Generator(self.library)

    def watch(self) -> Callable[[], bool]:
        get_state = getattr(self.generator(), self._getter)
        before = _position(get_state())
        return lambda: _position(get_state()) != before


def _position(state: Any) -> tuple[int, int]:
    """Both libraries have a Mersenne twister, whose first word and position any draw changes."""
    if isinstance(state, dict):  # numpy, after `set_bit_generator`
        return hash(repr(state)), 0
    return int(state[1][0]), int(state[2] if len(state) > 3 else state[1][-1])


SEEDS = {"random": _Seed("random", "getstate", "setstate"), "numpy": _Seed("numpy", "get_state", "set_state")}


def keep_pythons_seed(patch: Patch) -> None:
    def by_request(stock: Function) -> Function:
        def seed(generator: random.Random, *args: Any, **kwargs: Any) -> None:
            if generator is not _PYTHONS:
                stock(generator, *args, **kwargs)
            elif not args or args[0] is None:  # asks for no particular numbers, as Python does just after a fork
                stock(setting.generator(), *args, **kwargs)
            else:
                setting.set(lambda: stock(setting.generator(), *args, **kwargs))

        return seed

    (setting := SEEDS["random"]).shared = _PYTHONS
    patch.redirect(random.Random, "seed", by_request)


def keep_numpys_seed(module: ModuleType, patch: Patch) -> None:
    def by_request(stock: Function) -> Function:
        def seed_own(*args: Any, **kwargs: Any) -> Any:
            return (stock if (own := setting.generator()) is setting.shared else own.seed)(*args, **kwargs)

        def seed(*args: Any, **kwargs: Any) -> Any:
            return setting.set(partial(seed_own, *args, **kwargs))

        return seed

    (setting := SEEDS["numpy"]).shared = module.mtrand._rand
    patch.wrap(module, "seed", by_request)
    module.seed.__module__ = module.__name__  # for pickle
