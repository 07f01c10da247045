"""`ftsafe.freeze`: which objects become immortal.

An immortal object keeps alive whatever it holds. So only two kinds are taken: the libraries' modules and classes, which
last until exit anyway, and functions and small constants that lead to no finalizer, no tensor and none of the program's
own code. A layer, a weight, a config, or a list or dict that the program can fill and drop, is never taken.
"""

import gc
import sys
import threading
import weakref
from collections.abc import Iterable
from enum import Enum
from types import BuiltinFunctionType, CellType, CodeType, FunctionType, ModuleType
from typing import Any

from ftsafe._code.resolver import class_attribute, own_attributes
from ftsafe._errors import warn
from ftsafe._libraries import LIBRARIES, home_of_class, is_installed
from ftsafe._models import facts
from ftsafe._models.contents import ATOMS, Sort, sort_of
from ftsafe._models.tree import Tree, top_modules
from ftsafe._process import immortal
from ftsafe._process.garbage import gc_paused
from ftsafe._torch import names

_FIXED = ATOMS | {tuple, frozenset, CodeType, CellType, BuiltinFunctionType}
_PLAIN = {"builtins", "collections", "functools", "re", "types", "typing", "weakref", "_contextvars"}
"""The modules whose classes in C only hold other objects."""
_MADE_AT_RUN_TIME = 1 << 9  # Py_TPFLAGS_HEAPTYPE
_MOST_HELD, _MOST_BYTES = 500, 4096
"""An object that leads to more, or is larger, stays as it is."""


def freeze(*models: Any) -> bool:
    """Stop threads from slowing each other down over reference counts. Call it once, before threads start.

    It makes these immortal: the loaded libraries' functions, classes and constants, those of the installed packages
    that `models` come from, and the numbers, strings and tuples on their layers and configs. Layers, weights, files and
    anything else with a finalizer are freed as usual. It takes a few seconds, and does not need `install()`.

    It returns True. With the GIL on, on another interpreter than CPython 3.14t, or while other threads are running, it
    does nothing, warns with the reason and returns False.
    """
    for model in models:
        if isinstance(model, type) or not (top_modules(model) or facts.has_base(type(model), facts.tokenizers)):
            what = f"the class {model.__name__}" if isinstance(model, type) else f"this {type(model).__name__}"
            raise TypeError(f"freeze() takes torch modules, tokenizers and objects that hold modules, not {what}.")
    if (reason := immortal.why_unsupported()) is None:
        with gc_paused():  # a finalizer could start a thread
            chosen = _Choice(Tree(*models)).objects
            _stop_tqdms_monitor()
            if not (others := immortal.wait_for_other_threads()):
                immortal.make_immortal(chosen.values())
                return True
        reason = f"other threads are running ({', '.join(others)}). Call it before they start"
    warn(f"ftsafe.freeze() did nothing: {reason}.")
    return False


def _stop_tqdms_monitor() -> None:
    """A loader's progress bar leaves that thread behind. The next bar starts a new one."""
    monitor: Any = getattr(sys.modules.get("tqdm"), "TMonitor", None)
    for thread in threading.enumerate():
        if monitor and isinstance(thread, monitor):
            thread.exit()


class _Choice:
    def __init__(self, tree: Tree) -> None:
        holders = [*tree.modules, *tree.owners]
        homes = {home_of_class(base) for kind in set(map(type, holders)) for base in kind.__mro__}
        installed = (home.partition(".")[0] for home in homes if is_installed(home))
        self._packages = {*LIBRARIES, *installed, *sys.stdlib_module_names, "ftsafe", "tokenizers"}
        modules = [
            module
            for name, module in sys.modules.copy().items()
            if name.partition(".")[0] in self._packages and issubclass(type(module), ModuleType)
        ]
        self._namespaces = {id(own_attributes(module)) for module in modules}
        self.objects: dict[int, object] = {id(each): each for each in (*modules, *names.GLOBAL_HOOKS)}
        for module in modules:
            self._add(own_attributes(module).copy().values())
        configs = [own_attributes(holder).get("config") for holder in holders]
        for holder in (*holders, *configs):
            self._add(filter(_is_a_constant, own_attributes(holder).values()))

    def _add(self, values: Iterable[Any]) -> None:
        pending = list(values)
        for value in pending:
            if id(value) in self.objects:
                continue
            if issubclass(type(value), type):
                if self._lasts(value):
                    self.objects[id(value)] = value
                    pending += (*value.__mro__, *vars(value).values())
            elif _is_fixed(value) and self._keeps_nothing_open(value):
                self.objects[id(value)] = value
                pending += gc.get_referents(value)

    def _lasts(self, kind: type) -> bool:
        """A class that a function has made may be some object's own, and hold it."""
        home = home_of_class(kind)
        is_named = own_attributes(sys.modules.get(home)).get(kind.__name__) is kind
        return home.partition(".")[0] in self._packages and (is_named or not kind.__flags__ & _MADE_AT_RUN_TIME)

    def _keeps_nothing_open(self, value: Any) -> bool:
        seen, pending = {id(value)}, [value]
        for each in pending:
            kind = type(each)
            if id(each) in self.objects or id(each) in self._namespaces or issubclass(kind, ModuleType):
                continue
            if issubclass(kind, type):
                if self._lasts(each):
                    continue
                return False
            is_the_programs = kind is FunctionType and id(each.__globals__) not in self._namespaces
            if is_the_programs or len(pending) > _MOST_HELD or _must_be_freed(each):
                return False
            held = {id(item): item for item in gc.get_referents(each) if id(item) not in seen}
            seen.update(held)
            pending += held.values()
        return True


def _is_a_constant(value: Any) -> bool:
    return ATOMS.issuperset(map(type, value if type(value) is tuple else [value]))


def _is_fixed(value: Any) -> bool:
    """Say whether it is a constant, or code: a function, a property or another descriptor."""
    kind = type(value)
    return kind in _FIXED or issubclass(kind, Enum) or callable(class_attribute(kind, "__get__"))


def _must_be_freed(value: Any) -> bool:
    kind = type(value)
    if kind in ATOMS:
        return sys.getsizeof(value) > _MOST_BYTES
    callbacks = (each.__callback__ for each in weakref.getweakrefs(value) if type(each) is weakref.ref)
    has_a_finalizer = callable(class_attribute(kind, "__del__")) or weakref.finalize in map(type, callbacks)
    # A class in C, such as `mmap`, may close something as it dies and have no `__del__`. One in Python has this name.
    is_known = all("__static_attributes__" in vars(base) or home_of_class(base) in _PLAIN for base in kind.__mro__)
    return has_a_finalizer or not is_known or sort_of(kind) in (Sort.MODULE, Sort.MEMORY)
