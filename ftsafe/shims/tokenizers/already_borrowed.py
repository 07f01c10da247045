"""Before 0.23, changing a Tokenizer while another thread uses it raises "Already borrowed" in one of the two.

transformers changes its truncation in ordinary calls, so even `decode` beside an encode fails. Each Tokenizer gets the
lock that later versions have: uses share it, and a change has it alone. Look-ups are too quick and too many to
pay for it, so they take it only after they have met a change, and a change that meets one of them tries again.
"""

import time
from functools import partial
from types import ModuleType
from typing import Any

from ftsafe._errors import NotNeeded
from ftsafe._patching.patch import Function, Patch
from ftsafe._process.interrupts import pass_on_interruption
from ftsafe._sync.lock import EXCLUSIVE, SHARED, Lock
from ftsafe._sync.modes import Mode
from ftsafe.shims._extension_classes import wrap_member

_CHANGES = ("add_", "enable_", "no_", "train", "__setstate__")
_LOOK_UPS = ("__get__", "token_to_id", "id_to_token", "get_vocab_size", "num_special_tokens_to_add")
_BORROWED = ("Already borrowed", "Already mutably borrowed")
_PATIENCE = 10
"""Seconds of trying before the error is raised after all, as in a forked child whose look-up will never end."""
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
        lock = state.get(_LOCK) or state.setdefault(_LOCK, Lock("a Tokenizer"))
        claim, deadline = lock.hold(mode, what), 0.0
        try:
            claim.acquire()
            while True:
                try:
                    return member(backend, *args, **kwargs)
                except RuntimeError as error:
                    pass_on_interruption(error)
                    deadline = deadline or time.monotonic() + _PATIENCE
                    # Beside another holder, this is a callback that changes its own tokenizer.
                    is_alone = mode is EXCLUSIVE and len(lock.holders) == 1
                    if str(error) not in _BORROWED or not is_alone or time.monotonic() > deadline:
                        raise
                time.sleep(0)
        finally:
            claim.release()

    def look_up(*args: Any, **kwargs: Any) -> Any:
        try:
            return member(*args, **kwargs)
        except RuntimeError as error:
            pass_on_interruption(error)
            if str(error) not in _BORROWED:
                raise
        return holding(*args, **kwargs)

    return look_up if member.__name__ in _LOOK_UPS else holding
