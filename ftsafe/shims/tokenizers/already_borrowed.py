"""Before 0.23, changing a Tokenizer while another thread uses it raises "Already borrowed" in one of the two.

transformers changes its truncation in ordinary calls, so even `decode` beside an encode fails. Each Tokenizer gets the
lock that later versions have: uses share it, and a change has it alone.
"""

from functools import partial
from types import ModuleType
from typing import Any

from ftsafe._errors import NotNeeded
from ftsafe._patching.patch import Function, Patch
from ftsafe._sync.lock import EXCLUSIVE, SHARED, Lock
from ftsafe._sync.modes import Mode
from ftsafe.shims._extension_classes import wrap_member

_CHANGES = ("add_", "enable_", "no_", "train", "__setstate__")
_LOCK = "_ftsafe_lock"  # in the Tokenizer's __dict__, which pickling ignores, since it cannot be weakly referenced


def apply(module: ModuleType, patch: Patch) -> None:
    if tuple(map(int, module.__version__.split(".")[:2])) >= (0, 23):
        raise NotNeeded("from 0.23 a Tokenizer has a lock of its own")
    for name, member in vars(module.Tokenizer).copy().items():
        is_bound = hasattr(member, "__get__") and not isinstance(member, staticmethod)
        if is_bound and (not name.startswith("_") or name in ("__getstate__", "__setstate__")):
            on_use = partial(_holding, EXCLUSIVE if name.startswith(_CHANGES) else SHARED, f"Tokenizer.{name}")
            wrap_member(patch, module.Tokenizer, name, on_use, partial(_holding, EXCLUSIVE, f"Tokenizer.{name} ="))


def _holding(mode: Mode, what: str, member: Function) -> Function:
    def holding(backend: Any, /, *args: Any, **kwargs: Any) -> Any:
        state = backend.__dict__
        claim = (state.get(_LOCK) or state.setdefault(_LOCK, Lock("a Tokenizer"))).hold(mode, what)
        try:
            claim.acquire()
            return member(backend, *args, **kwargs)
        finally:
            claim.release()

    return holding
