"""Seeding Python's and numpy's global generators."""

import pickle
import random
import sys
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

from ftsafe._patching.patch import Function, Patch
from ftsafe._settings.callers import Access, Spelling
from ftsafe._settings.flows import Flow
from ftsafe._settings.resources import Private, Resource
from ftsafe._sync.request import lookup
from ftsafe._torch import host_random

_KEPT = "_random_state"
_PYTHONS = random.random.__self__  # type: ignore[attr-defined]


class _Generator(Private):
    def __init__(self, library: str) -> None:
        self.library, self.own = library, host_random.new_generator(library)

    def put_in_place(self, flow: Flow) -> None:
        flow.values[self.library, "generator"] = self.own
        host_random.put_in_place(flow, self.library, self.own, but_for="seed")


class _Seed(Resource):
    def __init__(self, library: str, getter: str, setter: str) -> None:
        def read() -> _State:
            return _State(getattr(self.generator(), getter)())

        access = Access(read, lambda state: getattr(self.generator(), setter)(state.value))
        super().__init__(Spelling(f"{'Python' if library == 'random' else library}'s seed", {getter}, {setter}), access)
        self.library, self._getter = library, getter
        self.shared: Any = None

    def generator(self) -> Any:
        return lookup((self.library, "generator")) or self.shared

    def make_private(self) -> Private:
        return _Generator(self.library)

    def watch(self) -> Callable[[], bool]:
        get_state = getattr(self.generator(), self._getter)
        before = _State(get_state())
        return lambda: _State(get_state()) != before


class _State:
    def __init__(self, value: Any) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _State) and pickle.dumps(self.value) == pickle.dumps(other.value)  # it has arrays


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


class _CallersGenerator:
    """SciPy's distributions keep numpy's global generator from when they were made."""

    def __get__(self, owner: Any, kind: type | None = None) -> Any:
        if owner is None or _KEPT not in vars(owner):
            raise AttributeError(_KEPT)
        return _numpys() if (kept := vars(owner)[_KEPT]) is SEEDS["numpy"].shared else kept

    def __set__(self, owner: Any, generator: Any) -> None:
        shared = SEEDS["numpy"].shared
        vars(owner)[_KEPT] = shared if shared is not None and generator is _numpys() else generator


def _numpys() -> Any:
    return sys.modules["numpy.random.mtrand"]._rand


def keep_scipys_seed(module: ModuleType, patch: Patch) -> None:
    for kind in filter(None, map(vars(module).get, ("rv_generic", "multi_rv_generic"))):
        patch.set(kind, _KEPT, _CallersGenerator())
