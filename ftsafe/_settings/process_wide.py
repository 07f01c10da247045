"""The program's own context managers around a backend flag or a variable of the environment.

Outside such a block these are for everyone, as on stock.
"""

import os
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch

from ftsafe._overrides.environment import exported_environment, is_layered, is_private
from ftsafe._patching.patch import Function, Patch
from ftsafe._settings.callers import Access, Spelling, is_by_a_library, open_block_if_entering
from ftsafe._torch.backend_flags import Flags, attention_flags, library_flags
from ftsafe._torch.eager import unless_compiling

_KERNELS = ("flash", "mem_efficient", "math", "cudnn")


def make_blocks_of_flags(patch: Patch) -> None:
    def opening(flags: Flags, getter: str, setter: str, stock: Function) -> Function:
        def set_flag(*args: Any, **kwargs: Any) -> Any:
            _open(flags, getter, setter)
            return stock(*args, **kwargs)

        return set_flag

    def by_name(stock: Function) -> Function:
        def __setattr__(backend: Any, name: str, value: Any) -> None:
            _open(library_flags, name, name)
            stock(backend, name, value)

        return __setattr__

    names = "get_float32_matmul_precision", "set_float32_matmul_precision"
    patch.redirect(torch, names[1], unless_compiling(partial(opening, library_flags, *names)))
    for names in ((f"{kernel}_sdp_enabled", f"enable_{kernel}_sdp") for kernel in _KERNELS):
        patch.redirect(torch.backends.cuda, names[1], unless_compiling(partial(opening, attention_flags, *names)))
    for backend in (torch.backends.cudnn, torch.backends.mkldnn, torch.backends.cuda.matmul):
        patch.wrap(type(backend), "__setattr__", unless_compiling(by_name))


def _open(flags: Flags, getter: str, setter: str) -> None:
    if not is_by_a_library():
        spelling = Spelling(flags.lock.name, {getter}, {setter})
        open_block_if_entering(spelling, None, partial(flags.block, f"a block around {setter}", nullcontext()))


def make_blocks_of_variables(patch: Patch) -> None:
    def opening(stock: Function) -> Function:
        def __setitem__(environ: Any, name: Any, value: Any) -> None:
            is_plain = environ is os.environ and type(name) is type(value) is str
            if is_plain and not is_by_a_library(but_for={"update"}) and is_layered() and not is_private([name]):
                spelling = Spelling(
                    f"os.environ[{name!r}]", {"get", "getenv", "copy", "dict"}, {"[]=", "pop", "update"}, "environ"
                )
                access = Access(partial(environ.get, name), partial(_put, name))
                open_block_if_entering(spelling, access, partial(exported_environment, {name: value}, spelling.name))
            stock(environ, name, value)

        return __setitem__

    patch.wrap(type(os.environ), "__setitem__", opening)


def _put(name: str, value: str | None) -> None:
    os.environ.pop(name, None) if value is None else os.environ.update({name: value})
