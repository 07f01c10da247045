"""`thread_map` deletes the bar class's lock afterwards if the class had none before, even while others use it.

A class that already has its lock keeps it, so give it one first, as its first bar would.
"""

from types import ModuleType
from typing import Any

from ftsafe._patching.patch import Function, Patch, expect


def apply(module: ModuleType, patch: Patch) -> None:
    expect(module, "ensure_lock", "_lock", "get_lock")
    patch.redirect_context(module, "ensure_lock", _with_lasting_lock)


def _with_lasting_lock(stock: Function) -> Function:
    def ensure_lock(tqdm_class: Any, *args: Any, **kwargs: Any) -> Any:
        if hasattr(tqdm_class, "get_lock"):
            tqdm_class.get_lock()
        return stock(tqdm_class, *args, **kwargs)

    return ensure_lock
