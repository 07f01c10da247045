"""`save_offload_index` reads index.json, adds its keys and rewrites the file in place.

Writers take turns, across processes too where the file system can lock a folder. Upstream's function works on a copy,
which then replaces the index in one step, so a reader needs no lock.
"""

import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from tempfile import TemporaryDirectory
from types import ModuleType
from typing import Any

from ftsafe._patching.patch import Function, Patch, expect
from ftsafe._process.interrupts import suppress
from ftsafe._sync.lock import EXCLUSIVE, Lock

_INDEX = "index.json"
_writers = Lock("the offload index")


def apply(module: ModuleType, patch: Patch) -> None:
    expect(module, "save_offload_index", _INDEX)
    patch.redirect(module, "save_offload_index", _atomic)


def _atomic(save: Function) -> Function:
    def save_atomically(index: Any, offload_folder: Any, *args: Any, **kwargs: Any) -> Any:
        if not index:
            return save(index, offload_folder, *args, **kwargs)
        final = os.path.realpath(os.path.join(offload_folder, _INDEX))
        folder = os.path.dirname(final)
        with (
            _writers.hold(EXCLUSIVE, "save_offload_index()"),
            _locked(folder),
            TemporaryDirectory(prefix=".index-", dir=folder) as scratch,
        ):
            draft = os.path.join(scratch, _INDEX)
            with suppress(FileNotFoundError):
                shutil.copy(final, draft)
            result = save(index, scratch, *args, **kwargs)
            os.replace(draft, final)
        return result

    return save_atomically


@contextmanager
def _locked(folder: str) -> Iterator[None]:
    with ExitStack() as cleanup:
        with suppress(ImportError, OSError):
            import fcntl

            descriptor = os.open(folder, os.O_RDONLY)
            cleanup.callback(os.close, descriptor)
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            # Closing alone would leave it locked by a child that was forked meanwhile.
            cleanup.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)
        yield
