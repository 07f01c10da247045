"""autocast keeps its casts of weights in one cache for the whole process, keyed by the weight alone.

Another thread's entry may be stale, detached or of another dtype. So the cache belongs to one thread at a time,
from its first autocast block to the end of its outermost one, and the others cast afresh meanwhile.
"""

from _thread import get_ident
from types import ModuleType
from typing import Any

from ftsafe._patching.patch import Function, Patch, expect
from ftsafe._process.fork import ForkAware
from ftsafe._torch import names
from ftsafe._torch.eager import never_compiled, unless_compiling


class _Ownership(ForkAware):
    def __init__(self, torch: ModuleType) -> None:
        self._torch = torch
        self._owner: dict[None, int] = {}  # a dict for its atomic setdefault
        self._is_stale = False
        super().__init__()

    def claiming(self, stock_enter: Function) -> Function:
        def enter(block: Any, *args: Any, **kwargs: Any) -> Any:
            result = stock_enter(block, *args, **kwargs)
            wants_cache = getattr(block, names.AUTOCAST_IS_ON) and self._torch.is_autocast_cache_enabled()
            if wants_cache and self._is_stale:
                self._torch.clear_autocast_cache()
                self._is_stale = False
            if wants_cache and self._owner.setdefault(None, get_ident()) != get_ident():
                self._torch.set_autocast_cache_enabled(False)  # per thread, and the block's exit restores it
            return result

        return enter

    def releasing(self, stock_exit: Function) -> Function:
        def leave(*args: Any, **kwargs: Any) -> Any:
            try:
                return stock_exit(*args, **kwargs)  # the outermost exit empties the cache
            finally:
                if self._owner and self._owner.get(None) == get_ident():
                    self._torch.autocast_increment_nesting()  # torch has no other way to read the depth
                    if self._torch.autocast_decrement_nesting() == 0:
                        self._owner.clear()

        return leave

    def after_fork(self) -> None:
        if self._owner.get(None, get_ident()) != get_ident():
            self._owner.clear()
            self._is_stale = True  # not emptied now: the owner may have held the cache's C++ mutex, for ever here


def apply(torch: ModuleType, patch: Patch) -> None:
    expect(torch.autocast, "__enter__", "set_autocast_cache_enabled", names.AUTOCAST_IS_ON)
    expect(torch.autocast, "__exit__", "clear_autocast_cache", "prev_cache_enabled")
    ownership = _Ownership(torch)
    # Redirected, so that TorchScript still finds upstream's source and globals.
    for name, decorator in [("__exit__", ownership.releasing), ("__enter__", ownership.claiming)]:
        patch.redirect(torch.autocast, name, unless_compiling(decorator))
        never_compiled(getattr(torch.autocast, name))
