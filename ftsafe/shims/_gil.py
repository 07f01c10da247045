"""What the shims that keep the GIL off have in common. If another extension turns it on, they say so."""

from __future__ import annotations

import sys
from importlib.machinery import ExtensionFileLoader

from ftsafe._errors import NotNeeded, warn_and_go_on
from ftsafe._patching.patch import Function, Patch, out_of_sight
from ftsafe._process import extensions

TYPE_CHECKING = False  # see ftsafe.auto
if TYPE_CHECKING:
    from collections.abc import Callable
    from importlib.machinery import ModuleSpec
    from types import ModuleType

_TRITON = "triton._C.libtriton"
"""The usual cause, if the GIL is on before ftsafe is and Python's own warning was filtered out."""
_loading: list[str] = []
_unsaid = [True]


def expect_free_threading() -> None:
    if not extensions.IS_FREE_THREADED:
        raise NotNeeded("this Python always has the GIL")


def vouch_for(patch: Patch, name: str, is_another: Callable[[str], bool] = lambda _: False) -> None:
    """Have the extension `name`, and those that `is_another` picks, load without the GIL."""

    def vouching(stock: Function) -> Function:
        @out_of_sight
        def create_module(loader: ExtensionFileLoader, spec: ModuleSpec) -> ModuleType:
            is_vouched_for = extensions.may_choose() and (spec.name == name or is_another(spec.name))
            if is_vouched_for and (module := extensions.create_without_the_gil(spec)):
                return module
            _loading.append(spec.name)
            try:
                made: ModuleType = stock(loader, spec)
            finally:
                _loading.remove(spec.name)
            _say_if_the_gil_is_on(spec.name)
            return made

        return create_module

    patch.wrap_as_it_is(ExtensionFileLoader, "create_module", vouching)
    _say_if_the_gil_is_on(_TRITON if _TRITON in sys.modules else None)


def _say_if_the_gil_is_on(suspect: str | None) -> None:
    # Python also has it on for as long as it loads any extension.
    if not _unsaid or _loading or not extensions.is_gil_on_unasked() or _loading:
        return
    try:
        _unsaid.pop()
    except IndexError:  # another thread is saying it
        return
    culprit = extensions.extension_that_python_named() or suspect
    cause = f"Importing {culprit}" if culprit else "An extension that was imported before ftsafe (see `ftsafe doctor`)"
    remedy = (
        "Put `import ftsafe.auto` before the other imports, or set FTSAFE_AUTO=1, and do not skip its `gil` shims."
        if (culprit or "").startswith((_TRITON, "tokenizers."))
        else "Use a release of it that is built for free threading, or set PYTHON_GIL=0 to take the risk."
    )
    warn_and_go_on(f"{cause} turned the GIL on, so threads do not run Python in parallel. {remedy}")
