"""On free-threaded Python, dynamo reads a private field of the thread state at an offset fixed when torch was built.

CPython's patch releases move that field. Where torch's offset lies past the end of this interpreter's thread state,
every call of a compiled function on a worker thread reads stray memory and may segfault. Nothing can mend that from
Python, so on such a pair worker threads run the function uncompiled, with a warning. The main thread's state lies
inside a larger structure, so it keeps its compiled code.
"""

import ctypes
import os
import platform
import re
import sys
import sysconfig
import threading
import warnings
from functools import cache
from types import ModuleType
from typing import Any

import torch

from ftsafe._errors import FtsafeWarning, NotNeeded, ShimError
from ftsafe._patching.patch import Function, Patch, expect
from ftsafe._torch import names
from ftsafe.shims.torch._tracing_lock import is_tracing

# `movslq OFFSET(%register), %register` with a four-byte offset of 8 to 64 KiB. No other structure that the
# function reads is that large.
_READ_OF_A_FAR_FIELD = re.compile(rb"[\x48-\x4f]\x63[\x80-\xbf]\x24?(.[\x20-\xff])\0\0", re.DOTALL)
_CODE_LENGTH = 600
_PROBLEM = (
    "this torch was built against another patch release of Python, and a compiled function can segfault on a worker "
    "thread, so worker threads run it uncompiled"
)


def apply(module: ModuleType, patch: Patch) -> None:
    if not sysconfig.get_config_var("Py_GIL_DISABLED") or sys.version_info < (3, 14):
        raise NotNeeded("only free-threaded Python 3.14 and later has the field")
    if platform.machine() != "x86_64" or sys.platform != "linux":
        raise ShimError("torch's build can be checked against the interpreter only on x86-64 Linux")
    if not reads_past_the_thread_state():
        raise NotNeeded("this torch reads within this interpreter's thread state")
    expect(module, names.CALLBACK_FROM_STANCE, "stance", "force_eager")
    main_thread = threading.main_thread().ident

    def is_at_risk() -> bool:
        return threading.get_ident() != main_thread and not is_tracing()  # export cannot do without dynamo

    def get_stance(stance: Any) -> Any:
        return "force_eager" if is_at_risk() else vars(stance)["stance"]

    def set_stance(stance: Any, value: str) -> None:
        vars(stance)["stance"] = value

    def with_warning(stock: Function) -> Function:
        def callback_from_stance(callback: object, *args: Any, **kwargs: Any) -> Any:
            if callback and is_at_risk():  # `torch.compiler.disable` comes here too, with None
                _warn_once()
            return stock(callback, *args, **kwargs)

        return callback_from_stance

    patch.set(module.DynamoStance, "stance", property(get_stance, set_stance))
    patch.wrap(module, names.CALLBACK_FROM_STANCE, with_warning)
    patch.notes.append(_PROBLEM)


@cache
def reads_past_the_thread_state() -> bool:
    library = ctypes.CDLL(os.path.join(torch.__path__[0], "lib", "libtorch_python.so"))
    if not hasattr(library, "dynamo_eval_custom_code"):
        raise ShimError("libtorch_python.so does not export dynamo_eval_custom_code")
    code = ctypes.string_at(ctypes.cast(library.dynamo_eval_custom_code, ctypes.c_void_p), _CODE_LENGTH)
    offsets = [int.from_bytes(offset, "little") for offset in _READ_OF_A_FAR_FIELD.findall(code)]
    return bool(offsets) and max(offsets) >= _size_of_a_thread_state()


def _size_of_a_thread_state() -> int:
    """Ask malloc about a new thread's state."""
    if sys.flags.dev_mode or os.environ.get("PYTHONMALLOC"):
        raise ShimError("the thread state cannot be measured when Python's allocator is replaced")
    own_state = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThreadState_Get", ctypes.pythonapi))
    usable_size = ctypes.CFUNCTYPE(ctypes.c_size_t, ctypes.c_void_p)(("malloc_usable_size", ctypes.CDLL(None)))
    sizes: list[int] = []
    probe = threading.Thread(target=lambda: sizes.append(usable_size(own_state())))
    probe.start()
    probe.join()
    return sizes[0]


@cache
def _warn_once() -> None:
    warnings.warn(
        f"{_PROBLEM}. FTSAFE_SKIP=torch.compile_on_threads takes the risk instead.", FtsafeWarning, stacklevel=4
    )
