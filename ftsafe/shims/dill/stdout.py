"""dill finds a function's globals by printing its disassembly to a swapped `sys.stdout`.

Here that request's `dis.dis` is told where to print instead, so the stream is never swapped.
"""

import dis
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from importlib import import_module
from io import StringIO
from types import ModuleType
from typing import Any

from ftsafe._overrides.overrides import Overrides, read
from ftsafe._patching.patch import Function, Patch, expect


def apply(module: ModuleType, patch: Patch) -> None:
    expect(module, "nestedglobals", "capture", "dis", "getvalue")
    patch.redirect(module, "nestedglobals", _without_a_swap)


def _without_a_swap(stock: Function) -> Function:
    def nestedglobals(*args: Any, **kwargs: Any) -> Any:
        with Overrides() as scope:
            scope.override(import_module("dill.temp"), "capture", _disassembly)
            return stock(*args, **kwargs)

    return nestedglobals


@contextmanager
def _disassembly(stream: str) -> Iterator[StringIO]:
    with Overrides() as scope:
        scope.override(dis, "dis", partial(read(dis, "dis"), file=(text := StringIO())))
        yield text
