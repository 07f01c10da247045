"""Loading extension modules on free-threaded Python, which turns the GIL on for any that does not disclaim it.

That check is made by `_imp.create_dynamic`. A loader that calls the extension's own entry point never meets it.
"""

from __future__ import annotations

import sys

from ftsafe._process.interrupts import pass_on_interruption

TYPE_CHECKING = False  # see ftsafe.auto
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from types import ModuleType

IS_FREE_THREADED = "free-threading" in sys.version
_PYTHONS_WARNING = "The global interpreter lock (GIL) has been enabled to load module '"


def create_without_the_gil(spec: ModuleSpec) -> ModuleType | None:
    """Return None if the file cannot be loaded in this way. Python's own loader then says what is wrong with it."""
    import ctypes

    pointer, any_object, short_name = ctypes.c_void_p, ctypes.py_object, spec.name.rpartition(".")[2]
    try:
        library = ctypes.PyDLL(spec.origin, getattr(sys, "getdlopenflags", int)())
        initialise = ctypes.PYFUNCTYPE(pointer)((f"PyInit_{short_name}", library))
    except (OSError, AttributeError) as error:
        pass_on_interruption(error)
        return None
    known = set(sys.modules)
    module: ModuleType = ctypes.cast(address := initialise(), any_object).value
    if not isinstance(module, type(sys)):  # but its definition
        signature = ctypes.PYFUNCTYPE(any_object, pointer, any_object, ctypes.c_int)
        return signature(("PyModule_FromDefAndSpec2", ctypes.pythonapi))(address, spec, sys.api_version)  # type: ignore[no-any-return]
    # Of the older kind, which learns its package only from Python's loader.
    module.__name__ = spec.name
    for name in sys.modules.copy().keys() - known:
        if name.startswith(f"{short_name}.") and not hasattr(sys.modules[name], "__file__"):
            sys.modules[spec.name + name.removeprefix(short_name)] = sys.modules[name]
    return module


def may_choose() -> bool:
    """Say whether PYTHON_GIL and `-X gil` leave it to the extensions."""
    return sys.flags.gil is None  # type: ignore[attr-defined]


def is_gil_on_unasked() -> bool:
    return may_choose() and bool(sys._is_gil_enabled())  # type: ignore[attr-defined]


def extension_that_python_named() -> str | None:
    """Return the one that turned the GIL on, if Python's warning was shown and is still on record."""
    for module in sys.modules.copy().values():
        namespace = object.__getattribute__(module, "__dict__") if issubclass(type(module), type(sys)) else {}
        for key in list(namespace.get("__warningregistry__", ())):
            if isinstance(key, tuple) and str(key[0]).startswith(_PYTHONS_WARNING):
                return str(key[0]).split("'")[1]
    return None
