"""Keeps saves to one folder from harming each other, on any file system and from any machine.

`flock` makes them take turns, but some file systems lack it, and on NFS a folder's lock binds only one machine. So
nothing depends on it. A staging folder's name says who owns it, and it is removed only once that owner is known to be
gone. Saves may write side by side, and only the switch is exclusive: a save raises a flag in its own staging folder,
and goes on if it then sees no other. A flag ends with its owner, so there is no stale lock for two waiters to break.

Since turns are not needed for safety, a save stops waiting for one that has stalled, which may be waiting for it.

An owner on another machine, or from before a reboot, counts as gone once its folder has been idle for a day.
"""

import hashlib
import os
import random
import shutil
import socket
import sys
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

from ftsafe._overrides.overrides import Overrides
from ftsafe._process.interrupts import pass_on_interruption, suppress
from ftsafe._sync import request

_PREFIX = ".ftsafe-staging-"
_FLAG = "switching"
_ABANDONED_AFTER = 24 * 3600
"""Seconds without a write, after which a save whose owner cannot be checked is given up for dead."""
_PATIENCE = 120
"""Seconds to wait for another save's switch, which is a few renames, before refusing."""
_STALLED_AFTER = 30
"""Seconds without a write by the save whose turn it is, after which the next goes ahead beside it."""
_random = random.SystemRandom()  # the program's seeded generator is not ours to advance


class _Owner(NamedTuple):
    kernel: str
    pid_namespace: str
    pid: str
    lock: str

    def has_ended(self, me: "_Owner") -> bool:
        if self.kernel != me.kernel:
            return False
        if self.lock == me.lock == "locked":
            return True
        if self.pid_namespace != me.pid_namespace or sys.platform == "win32":  # where signal 0 is Ctrl-C
            return False
        try:
            os.kill(int(self.pid), 0)
        except (OSError, ValueError) as error:
            pass_on_interruption(error)
            return isinstance(error, ProcessLookupError)
        return False


class Saving(Overrides):
    """Marks a request, and the work that it hands off, as being inside a save to `folder`."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self._folder = os.path.realpath(folder)
        if any(isinstance(block, Saving) and block._folder == self._folder for block in request.current()):
            raise RuntimeError(
                f"save_sharded was called for {str(folder)!r} from inside a save to that folder, which would replace "
                "this checkpoint. Save to another folder"
            )


@contextmanager
def staging_in(folder: Path) -> Iterator[Path]:
    """Yield an empty hidden folder inside `folder`, after clearing away those of saves that were killed."""
    if folder.exists() and not folder.is_dir():
        raise NotADirectoryError(f"{str(folder)!r} is a file, and a checkpoint needs a folder")
    folder.mkdir(parents=True, exist_ok=True)
    with _locked(folder) as is_locked:
        me = _Owner(*_whereabouts(), str(os.getpid()), "locked" if is_locked else "unlocked")
        staging = folder / f"{_PREFIX}{'-'.join([uuid.uuid4().hex[:12], *me])}"
        for other in _others(staging):
            if _is_abandoned(other, staging):
                shutil.rmtree(other, ignore_errors=True)
        try:
            staging.mkdir()
            yield staging
        finally:
            shutil.rmtree(staging, ignore_errors=True)


def serial_of(staging: Path) -> str:
    return staging.name.removeprefix(_PREFIX)[:12]


@contextmanager
def switching_alone(staging: Path) -> Iterator[None]:
    """No other save changes the checkpoint beside `staging` during the block."""
    flag, deadline = staging / _FLAG, time.monotonic() + _PATIENCE
    while True:
        flag.touch()
        rivals = [other for other in _others(staging) if _is_flagged(other) and not _is_abandoned(other, staging)]
        if not rivals:
            break
        flag.unlink()
        if time.monotonic() > deadline:
            raise TimeoutError(
                f"another save is replacing the checkpoint in {str(staging.parent)!r}, so this one was dropped. "
                f"If that save was killed, remove {str(rivals[0])!r}"
            )
        time.sleep(_random.uniform(0, 0.05))
    try:
        yield
    finally:
        flag.unlink(missing_ok=True)


def _others(staging: Path) -> list[Path]:
    return [other for other in _stagings_in(staging.parent) if other != staging]


def _stagings_in(folder: Path) -> list[Path]:
    return [folder / name for name in os.listdir(folder) if name.startswith(_PREFIX)]


def _is_flagged(staging: Path) -> bool:
    try:
        return _FLAG in os.listdir(staging)  # not `exists`, whose "no" NFS may answer from its cache
    except OSError as error:
        pass_on_interruption(error)
        return False


def _is_abandoned(other: Path, mine: Path) -> bool:
    me, owner = _owner_of(mine), _owner_of(other)
    assert me is not None
    return (owner is not None and owner.has_ended(me)) or time.time() - _last_write(other) > _ABANDONED_AFTER


def _last_write(staging: Path) -> float:
    try:
        return max(path.stat().st_mtime for path in (staging, *staging.iterdir()))
    except OSError as error:  # it is changing under us
        pass_on_interruption(error)
        return time.time()


def _owner_of(staging: Path) -> _Owner | None:
    fields = staging.name.removeprefix(_PREFIX).split("-")[1:]
    return _Owner(*fields) if len(fields) == len(_Owner._fields) else None


def _whereabouts() -> tuple[str, str]:
    """Name the running kernel, which containers share, and the namespace in which this process has its id."""
    try:
        names = Path("/proc/sys/kernel/random/boot_id").read_text(), os.readlink("/proc/self/ns/pid")
    except OSError as error:
        pass_on_interruption(error)
        names = socket.gethostname(), ""
    kernel, pid_namespace = (hashlib.sha256(name.encode()).hexdigest()[:10] for name in names)
    return kernel, pid_namespace


@contextmanager
def _locked(folder: Path) -> Iterator[bool]:
    """Take the kernel's lock, which a killed writer does not leave behind. Yield whether this save has it."""
    with ExitStack() as stack:
        is_locked = False
        if sys.platform != "win32":
            import fcntl

            descriptor = os.open(folder, os.O_RDONLY)
            stack.callback(os.close, descriptor)
            with suppress(OSError):
                is_locked = _wait_for_turn(folder, lambda: fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB))
            if is_locked:
                stack.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)  # a forked child may still have it open
        yield is_locked


def _wait_for_turn(folder: Path, lock: Callable[[], None]) -> bool:
    progress, deadline = None, 0.0
    while True:
        with suppress(BlockingIOError):
            lock()
            return True
        if time.monotonic() >= deadline:
            before, progress = progress, {staging: _last_write(staging) for staging in _stagings_in(folder)}
            if progress == before:
                return False
            deadline = time.monotonic() + _STALLED_AFTER
        time.sleep(0.01)
