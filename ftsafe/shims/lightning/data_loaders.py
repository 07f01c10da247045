"""Lightning wraps the methods of loaders and samplers while it asks for data, and has one place to keep the originals.

The wrappers only note arguments on the object, so requests can share them: the first wraps, and the last unwraps.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from types import ModuleType
from typing import Any

from ftsafe._overrides.overrides import Overrides
from ftsafe._patching.patch import Function, Patch, expect
from ftsafe._sync.request import WhileInUse

_wrappers: dict[object, "_Wrappers"] = {}


class _Wrappers(WhileInUse):
    def __init__(self, make_block: Function) -> None:
        super().__init__()
        self._make_block, self._open = make_block, ExitStack()

    def put_in_place(self) -> None:
        self._open.enter_context(self._make_block())

    def take_away(self) -> None:
        self._open.close()


def apply(module: ModuleType, patch: Patch) -> None:
    expect(module, "_replace_dunder_methods", "__old__init__")
    patch.redirect_context(module, "_replace_dunder_methods", _shared)
    patch.on_undo(_wrappers.clear)


def _shared(stock: Function) -> Function:
    @contextmanager
    def replace(base_cls: type, *args: Any, **kwargs: Any) -> Iterator[None]:
        key = base_cls, *args, *kwargs.values()
        with Overrides() as scope:
            _wrappers.setdefault(key, _Wrappers(partial(stock, base_cls, *args, **kwargs))).use_for(scope)
            yield

    return replace
