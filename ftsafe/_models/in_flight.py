"""Wait for calls that began before their module had an interceptor.

Such a call has left no record, and reading another thread's frames can crash a free-threaded interpreter. But for
as long as it lasts it keeps one bound method alive, `module._call_impl`, which the collector can find. That search
pauses the process for about as long as a full collection, once for each module. A claim then stands for the calls,
until those methods are gone.
"""

import gc
import sys
import threading
from collections.abc import Iterator
from types import FrameType, MethodType
from weakref import ref

from torch.nn import Module

from ftsafe._models.interceptors import Interceptor
from ftsafe._process import fork
from ftsafe._sync.lock import EXCLUSIVE, Claim, Lock
from ftsafe._torch import names


def drain(interceptors: list[Interceptor], what: str, *, is_explicit: bool) -> Iterator[Claim]:
    """Yield a claim to wait on, if one is needed. Queue for the model only then: the calls go on to its layers."""
    interceptors = [each for each in interceptors if not each.has_drained]
    # The calls of threads that a fork left behind never end.
    if interceptors and not (fork.is_child and threading.active_count() == 1):
        modules = [module for each in interceptors if (module := each.module()) is not None]
        lock, own = Lock("the model"), _own_calls(modules)
        earlier = lock.hold(EXCLUSIVE, "a call that began earlier")
        earlier.thread, earlier.never_stalls = None, is_explicit  # with no thread it would always look parked
        lock.holders[earlier] = 0.0
        calls: list[ref[MethodType]] = []
        ended: list[object] = []

        def count(call: object) -> None:
            ended.append(call)
            if len(ended) > len(calls) - own:
                earlier.release()

        calls += [ref(method, count) for method in _bound_calls(modules)]
        count(None)
        yield lock.hold(EXCLUSIVE, what)
    for interceptor in interceptors:
        interceptor.has_drained = True


def _bound_calls(modules: list[Module]) -> list[MethodType]:
    ids = set(map(id, modules))
    functions = {getattr(type(module), names.CALL) for module in modules}
    found = [each for each in gc.get_referrers(*functions) if type(each) is MethodType and id(each.__self__) in ids]
    # One that an object holds is not a call: Module.compile() keeps one for good. Lists and tuples are searches.
    holders = [holder for holder in gc.get_referrers(*found) if type(holder) not in (list, tuple)] if found else []
    held = set(map(id, gc.get_referents(*holders)))
    return [method for method in found if id(method) not in held]


def _own_calls(modules: list[Module]) -> int:
    """Count the calls that this thread is inside, as it is when a hook asks for the model."""
    ids, count = set(map(id, modules)), 0
    frame: FrameType | None = sys._getframe()
    while frame is not None and (caller := frame.f_back) is not None:
        if caller.f_code.co_name == names.OUTER_CALL and frame.f_code is not Interceptor.__call__.__code__:
            count += id(caller.f_locals.get("self")) in ids
        frame = caller
    return count
