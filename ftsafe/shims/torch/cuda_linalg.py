"""torch loads its CUDA linalg library in the first linalg call, and raises in a second thread that arrives meanwhile.

Loading the library replaces the lazy kernels, so do it as CUDA initialises: under torch's own lock, before any
thread can have a CUDA tensor. A program that never uses CUDA never loads it.
"""

import ctypes
import os
from types import ModuleType
from typing import Any

from ftsafe._errors import NotNeeded
from ftsafe._patching.patch import Function, Patch, expect
from ftsafe._process.interrupts import pass_on_interruption
from ftsafe._torch import names


def apply(torch: ModuleType, patch: Patch) -> None:
    library = os.path.join(torch.__path__[0], "lib", "libtorch_cuda_linalg.so")
    if not os.path.exists(library):
        raise NotNeeded("this build of torch has no lazily loaded CUDA linalg library")
    expect(torch.cuda, names.CUDA_LAZY_INIT, names.CUDA_INIT)

    def load() -> None:
        try:
            ctypes.CDLL(library)
        except OSError as error:  # torch will report it if the program does use linalg
            pass_on_interruption(error)
            patch.fall_short(f"the linalg library did not load: {error}")

    def then_load(initialise: Function) -> Function:
        def initialise_and_load(*args: Any, **kwargs: Any) -> Any:
            result = initialise(*args, **kwargs)
            load()
            return result

        return initialise_and_load

    patch.wrap(names.find(names.EXTENSION), names.CUDA_INIT, then_load)
    if torch.cuda.is_initialized():
        load()
