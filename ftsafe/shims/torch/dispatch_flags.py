"""Dispatch modes belong to a thread, but entering one also sets module globals. Each thread gets its own.

The functions that use them run as twins, whose globals are the thread's and fall back on the module's.
"""

import threading
from functools import partial
from types import FunctionType, ModuleType
from typing import Any
from weakref import WeakValueDictionary

from ftsafe._errors import ShimError
from ftsafe._overrides.flags import functions_of, globals_stored_by
from ftsafe._patching.patch import Function, Patch, names_in
from ftsafe._patching.redirect import clone, unredirected
from ftsafe._torch import names
from ftsafe._torch.eager import unless_compiling

_FLAGS = set(names.DISPATCH_FLAGS)
_IN_ANY_MODE = names.DISPATCH_FLAGS[0]
_modes_on_this_thread = names.find(names.DISPATCH_DEPTH)


class _Globals(dict[str, Any]):
    def __init__(self, module: ModuleType) -> None:
        # The interpreter reads the dunder names straight from the dict, for imports and warnings.
        super().__init__({name: value for name, value in vars(module).items() if name.startswith("__")})
        self.update(dict.fromkeys(_FLAGS, False))
        self._namespace = vars(module)

    def __missing__(self, name: str) -> Any:
        return self._namespace[name]


class _Own(threading.local):
    def __init__(self, module: ModuleType, everyones: WeakValueDictionary[int, _Globals]) -> None:
        self.globals = everyones[threading.get_ident()] = _Globals(module)
        self.twins: dict[FunctionType, FunctionType] = {}


def apply(torch: ModuleType, patch: Patch) -> None:
    module = names.find(names.DISPATCH)
    codes = {function: unredirected(function).__code__ for function in functions_of(module)}
    users = {function: globals_stored_by(code) for function, code in codes.items() if _FLAGS & names_in(code)}
    if (stored := set[str]().union(*users.values())) != _FLAGS:
        raise ShimError(f"entering a mode now sets {', '.join(sorted(stored)) or 'no global'}")
    everyones = WeakValueDictionary[int, _Globals]()
    own = _Own(module, everyones)

    def on_this_thread(is_question: bool, stock: FunctionType) -> Function:
        def call(*args: Any, **kwargs: Any) -> Any:
            if is_question and not own.globals[_IN_ANY_MODE] and _modes_on_this_thread():
                # One of autograd's threads, which has its caller's modes without having entered them.
                return any(clone(stock, namespace=each)(*args, **kwargs) for each in everyones.copy().values())
            if (twin := own.twins.get(stock)) is None:
                twin = own.twins[stock] = clone(stock, namespace=own.globals)
            return twin(*args, **kwargs)

        return call

    own.globals.update({flag: vars(module)[flag] for flag in _FLAGS})  # this thread may be inside a mode
    patch.on_undo(lambda: vars(module).update({flag: own.globals[flag] for flag in _FLAGS}))
    for function, stores in users.items():
        patch.redirect_function(function, unless_compiling(partial(on_this_thread, not stores)))
