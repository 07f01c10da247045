"""Lightning wraps the methods of loaders and samplers while it asks for data, and has one place to keep the originals.

The wrappers only note arguments on the object, so requests can share them: the first wraps, and the last unwraps.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from types import ModuleType

from ftsafe._overrides.overrides import Overrides
from ftsafe._patching.patch import Function, Patch, expect
from ftsafe._sync.request import WhileInUse

_wrappers: dict[object, "_Wrappers"] = {}


class _Wrappers(WhileInUse):
    def __init__(self, module: ModuleType, stock: Function, base: type, argument: str | None) -> None:
        super().__init__()
        self._module, self._stock, self._base, self._argument = module, stock, base, argument
        self._open, self._wrapped = ExitStack(), set[type]()

    def put_in_place(self) -> None:
        self._wrapped = self._module.get_all_subclasses(self._base)
        self._open.enter_context(self._stock(self._base, self._argument))

    def take_away(self) -> None:
        self._wrapped = set()
        self._open.close()

    def wrap_newer_classes(self) -> None:
        with self.lock:
            for kind in self._module.get_all_subclasses(self._base) - self._wrapped:
                self._wrapped.add(kind)
                if (own := vars(kind).get("__init__")) is not None:
                    kind.__init__ = self._module._wrap_init_method(own, self._argument)
                    self._open.callback(setattr, kind, "__init__", own)


def apply(module: ModuleType, patch: Patch) -> None:
    expect(module, "_replace_dunder_methods", "__old__init__", "get_all_subclasses", "_wrap_init_method")
    patch.redirect_context(module, "_replace_dunder_methods", partial(_shared, module))
    patch.on_undo(_wrappers.clear)


def _shared(module: ModuleType, stock: Function) -> Function:
    @contextmanager
    def replace(base_cls: type, store_explicit_arg: str | None = None) -> Iterator[None]:
        wrappers = _wrappers.setdefault(
            (base_cls, store_explicit_arg), _Wrappers(module, stock, base_cls, store_explicit_arg)
        )
        with Overrides() as scope:
            wrappers.use_for(scope)
            wrappers.wrap_newer_classes()
            yield

    return replace
