"""Keeps saves to one folder from harming each other, on any file system and from any machine.

`flock` makes them take turns, but some file systems lack it, and on NFS a folder's lock binds only one machine. So
nothing depends on it. A staging folder's name says who owns it, and it is removed only once that owner is known to be
gone. Saves may write side by side, and only the switch is exclusive: a save raises a flag in its own staging folder,
and goes on if it then sees no other. A flag ends with its owner, so there is no stale lock for two waiters to break.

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
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

_PREFIX = ".ftsafe-staging-"
_FLAG = "switching"
_ABANDONED_AFTER = 24 * 3600
"""Seconds without a write, after which a save whose owner cannot be checked is given up for dead."""
_PATIENCE = 120
"""Seconds to wait for another save's switch, which is a few renames, before refusing."""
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
            return isinstance(error, ProcessLookupError)
        return False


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
    names = os.listdir(staging.parent)
    return [staging.with_name(name) for name in names if name.startswith(_PREFIX) and name != staging.name]


def _is_flagged(staging: Path) -> bool:
    try:
        return _FLAG in os.listdir(staging)  # not `exists`, whose "no" NFS may answer from its cache
    except OSError:
        return False


def _is_abandoned(other: Path, mine: Path) -> bool:
    me, owner = _owner_of(mine), _owner_of(other)
    assert me is not None
    if me.lock == "locked" if owner is None else owner.has_ended(me):  # release 0.1 named no owner
        return True
    try:
        return time.time() - max(path.stat().st_mtime for path in (other, *other.iterdir())) > _ABANDONED_AFTER
    except OSError:  # it is changing under us, so it is in use
        return False


def _owner_of(staging: Path) -> _Owner | None:
    fields = staging.name.removeprefix(_PREFIX).split("-")[1:]
    return _Owner(*fields) if len(fields) == len(_Owner._fields) else None


def _whereabouts() -> tuple[str, str]:
    """Name the running kernel, which containers share, and the namespace in which this process has its id."""
    try:
        names = Path("/proc/sys/kernel/random/boot_id").read_text(), os.readlink("/proc/self/ns/pid")
    except OSError:
        names = socket.gethostname(), ""
    kernel, pid_namespace = (hashlib.sha256(name.encode()).hexdigest()[:10] for name in names)
    return kernel, pid_namespace


@contextmanager
def _locked(folder: Path) -> Iterator[bool]:
    """Take the kernel's lock, which a killed writer does not leave behind. Yield whether the file system has one."""
    with ExitStack() as stack:
        is_locked = False
        if sys.platform != "win32":
            import fcntl

            descriptor = os.open(folder, os.O_RDONLY)
            stack.callback(os.close, descriptor)
            with suppress(OSError):
                fcntl.flock(descriptor, fcntl.LOCK_EX)
                stack.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)  # a forked child may still have it open
                is_locked = True
        yield is_locked
