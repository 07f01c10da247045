"""The profiler has one session for the process, so profiles take turns, from their first step to their end."""

from contextvars import Context
from threading import get_ident
from types import ModuleType
from typing import Any
from weakref import WeakKeyDictionary, finalize

from ftsafe._overrides.propagation import HeldBlock
from ftsafe._patching.patch import Function, Patch, expect
from ftsafe._sync.lock import EXCLUSIVE, Lock
from ftsafe._torch import names
from ftsafe._torch.eager import unless_compiling

_session = Lock("the profiler")
_releases: "WeakKeyDictionary[object, finalize[[], Any]]" = WeakKeyDictionary()


def apply(torch: ModuleType, patch: Patch) -> None:
    profile = torch.autograd.profiler.profile
    expect(profile, "__enter__", names.START_PROFILE)
    patch.wrap(profile, names.START_PROFILE, unless_compiling(_taking))
    patch.wrap(profile, "__exit__", unless_compiling(_releasing))
    patch.on_undo(lambda: [release() for release in list(_releases.values())])


def _taking(prepare: Function) -> Function:
    def take_and_prepare(profile: object, /, *args: Any, **kwargs: Any) -> Any:
        # What a second profile on the same thread means is for torch to say.
        if any(claim.thread == get_ident() for claim in list(_session.holders)):
            return prepare(profile, *args, **kwargs)
        claim = HeldBlock(_session, EXCLUSIVE, "a profile")
        release = _releases[profile] = finalize(profile, claim.release)  # one may be dropped without being stopped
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
            if release := _releases.pop(profile, None):
                release()

    return leave_and_release
