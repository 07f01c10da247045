"""Wait for calls that began before their module had an interceptor.

Such a call has left no record, and reading another thread's frames can crash a free-threaded interpreter. But for
as long as it lasts it keeps one bound method alive, `module._call_impl`, which the collector can find. That search
pauses the process for about as long as a full collection, once for each module.
"""

import gc
import sys
import threading
import time
from types import FrameType, MethodType
from weakref import ref

from torch.nn import Module

from ftsafe._models.interceptors import Interceptor
from ftsafe._process import fork


def drain(interceptors: list[Interceptor], timeout: float | None) -> None:
    interceptors = [interceptor for interceptor in interceptors if not interceptor.has_drained]
    if not interceptors:
        return
    modules = [module for interceptor in interceptors if (module := interceptor.module()) is not None]
    calls, own = _bound_calls(modules), _own_calls(modules)
    deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
    # The calls of threads that a fork left behind never end.
    while sum(call() is not None for call in calls) > own and not _is_alone_after_a_fork():
        if time.monotonic() > deadline:
            raise TimeoutError(f"ftsafe.exclusive() waited {timeout:g} s for other threads to leave the model")
        time.sleep(0.001)
    for interceptor in interceptors:
        interceptor.has_drained = True


def _is_alone_after_a_fork() -> bool:
    return fork.is_child and threading.active_count() == 1


def _bound_calls(modules: list[Module]) -> list["ref[MethodType]"]:
    ids = set(map(id, modules))
    functions = {type(module)._call_impl for module in modules}
    found = [each for each in gc.get_referrers(*functions) if type(each) is MethodType and id(each.__self__) in ids]
    # One that an object holds is not a call: Module.compile() keeps one for good. Lists and tuples are searches.
    holders = [holder for holder in gc.get_referrers(*found) if type(holder) not in (list, tuple)] if found else []
    held = set(map(id, gc.get_referents(*holders)))
    return [ref(method) for method in found if id(method) not in held]


def _own_calls(modules: list[Module]) -> int:
    """Count the calls that this thread is inside, as it is when a hook asks for the model."""
    ids, count = set(map(id, modules)), 0
    frame: FrameType | None = sys._getframe()
    while frame is not None and (caller := frame.f_back) is not None:
        if caller.f_code.co_name == "_wrapped_call_impl" and frame.f_code is not Interceptor.__call__.__code__:
            count += id(caller.f_locals.get("self")) in ids
        frame = caller
    return count
