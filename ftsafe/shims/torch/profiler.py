"""The profiler has one session for the process, so profiles take turns, from their first step to their end.

Half of a session belongs to the thread that began it, so any other thread that would end it is refused.
"""

import os
from _thread import get_native_id
from contextvars import Context
from threading import get_ident, local
from types import ModuleType
from typing import Any
from weakref import WeakKeyDictionary, finalize

from ftsafe._overrides.propagation import HeldBlock
from ftsafe._patching.patch import Function, Patch, expect
from ftsafe._sync.lock import EXCLUSIVE, Lock
from ftsafe._torch import names
from ftsafe._torch.eager import unless_compiling
from ftsafe._torch.profiles import covers_all_threads, step_changes_session

_session = Lock("the profiler")
_releases: "WeakKeyDictionary[object, finalize[[], Any]]" = WeakKeyDictionary()
_starters: "WeakKeyDictionary[object, tuple[int, int]]" = WeakKeyDictionary()
"""The process and the thread of each running profile. Python's ids of threads are used again too soon."""
_this_thread = local()


class _LifeOfThread:
    """A thread that ends takes its profile with it, and nobody else can stop that. So its turn ends too."""

    def __init__(self, release: Function) -> None:
        self._release, self._process = release, os.getpid()

    def __del__(self) -> None:
        if self._process == os.getpid():  # a forked child drops other threads' values before its locks are usable
            self._release()


def apply(torch: ModuleType, patch: Patch) -> None:
    profile = torch.autograd.profiler.profile
    expect(profile, "__enter__", names.START_PROFILE)
    patch.wrap(profile, names.START_PROFILE, unless_compiling(_taking))
    patch.wrap(profile, "__exit__", unless_compiling(_releasing))
    patch.wrap(profile, "__exit__", unless_compiling(_only_for_its_starter))
    # Before these have changed anything, so that the right thread can still make the call.
    patch.wrap(torch.profiler.profile, "stop", unless_compiling(_only_for_its_starter))
    patch.wrap(torch.profiler.profile, "step", unless_compiling(_only_for_its_starter))
    patch.on_undo(lambda: [release() for release in list(_releases.values())])


def _taking(prepare: Function) -> Function:
    def take_and_prepare(profile: object, /, *args: Any, **kwargs: Any) -> Any:
        if not covers_all_threads(profile):
            _starters[profile] = os.getpid(), get_native_id()
        # What a second profile on the same thread means is for torch to say.
        if any(claim.thread == get_ident() for claim in list(_session.holders)):
            return prepare(profile, *args, **kwargs)
        claim = HeldBlock(_session, EXCLUSIVE, "a profile")
        release = _releases[profile] = finalize(profile, claim.release)  # one may be dropped without being stopped
        if profile in _starters:
            _this_thread.life = _LifeOfThread(release)
        try:
            # Kept out of the request, or `backward()` would move to this thread, and the profile show other times.
            Context().run(claim.acquire)
            return prepare(profile, *args, **kwargs)
        except BaseException:
            release()
            raise

    return take_and_prepare


def _releasing(leave: Function) -> Function:
    def leave_and_release(profile: object, /, *args: Any, **kwargs: Any) -> Any:
        try:
            return leave(profile, *args, **kwargs)
        finally:
            _starters.pop(profile, None)
            if release := _releases.pop(profile, None):
                release()

    return leave_and_release


def _only_for_its_starter(stock: Function) -> Function:
    def call(profile: Any, /, *args: Any, **kwargs: Any) -> Any:
        process, thread = _starters.get(getattr(profile, "profiler", None) or profile, (None, None))
        is_elsewhere = process == os.getpid() and thread != get_native_id()
        if is_elsewhere and (stock.__name__ != "step" or step_changes_session(profile)):
            raise RuntimeError(
                "A profile can be stopped, or stepped to its next phase, only by the thread that started it, and this "
                "one is still running. Make both calls on one thread, such as that of a ThreadPoolExecutor(1)."
            )
        return stock(profile, *args, **kwargs)

    return call
