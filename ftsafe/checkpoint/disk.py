"""Getting files, and the folder entries that lead to them, onto the disk."""

import ctypes
import errno
import os
import sys
from pathlib import Path

from ftsafe._process.interrupts import pass_on_interruption, suppress

_UNSUPPORTED = (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS)
_SYNC_FILE_RANGE_WRITE = 2

# These two are only for speed, so a refusal does not matter.
_libc = ctypes.CDLL(None) if sys.platform == "linux" else None
_fallocate = getattr(_libc, "fallocate64", None)  # os.posix_fallocate may write to every block instead
_sync_file_range = getattr(_libc, "sync_file_range", None)


def reserve(descriptor: int, size: int) -> None:
    if _fallocate:
        _fallocate(descriptor, 0, ctypes.c_int64(0), ctypes.c_int64(size))


def start_flushing(descriptor: int) -> None:
    """Set the disk to work on what has been written so far, without waiting for it."""
    if _sync_file_range:
        _sync_file_range(descriptor, ctypes.c_int64(0), ctypes.c_int64(0), _SYNC_FILE_RANGE_WRITE)


def flush(descriptor: int) -> None:
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno in _UNSUPPORTED:
            error.add_note("This file system cannot flush a file. To save there all the same, pass fsync=False.")
        raise


def flush_file(path: Path) -> None:
    with open(path, "r+b") as file:
        flush(file.fileno())


def flush_folder(folder: Path) -> None:
    """Flush the entries of a folder. Windows and some network file systems have no such step."""
    if sys.platform == "win32":
        return
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        pass_on_interruption(error)
        if error.errno not in (*_UNSUPPORTED, errno.EBADF):
            raise
    finally:
        os.close(descriptor)


def flush_path_to(folder: Path) -> None:
    """Flush the entries that lead to a folder. Any of them may be new, whether the save or its caller made it."""
    folder = folder.resolve()
    device = folder.stat().st_dev
    for parent in folder.parents:
        with suppress(PermissionError):  # one that we may only pass through holds no entry of ours
            if parent.stat().st_dev != device:
                return
            flush_folder(parent)
